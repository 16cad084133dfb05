"""Counts a nest's bytes and operations, and models what a schedule costs on a GPU that is not here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from fusedsl.graph.primitives import ITEMSIZE, REDUCTIONS
from fusedsl.runtime.strides import offset_bounds
from fusedsl.schedule.cuda.device import KIB, DeviceProperties
from fusedsl.schedule.cuda.passes import plan_passes
from fusedsl.schedule.cuda.rewrites import with_algorithms
from fusedsl.schedule.cuda.schedules import PointwiseSchedule, RowSchedule, ShortRowSchedule, StencilSchedule
from fusedsl.schedule.cuda.survey import row_axes, varying_accesses
from fusedsl.schedule.loops.nest import ADDRESSED, LOADS, Nest
from fusedsl.support.rounding import ceil_div

# Round figures for one multiprocessor of an H100. The model only ranks, so other cards share them.
BYTES_IN_FLIGHT = 16 * KIB  # bandwidth times latency: with fewer outstanding, memory idles
LAUNCH_AS_BYTES = 64 * KIB  # what it could move in the time that a launch takes
RIDGE = 10.0  # the operations that it can do for each byte that it moves

_FREE = ("constant", "scalar", *ADDRESSED)


def least_traffic(nest: Nest) -> int:
    """The bytes that move if each element is read at most once, and written at most once."""
    body = nest.body
    stored = {store.access for store in body.stores}
    return _loaded_bytes(nest, range(len(body.values))) + sum(_footprint(nest, access) for access in stored)


def _footprint(nest: Nest, access: int, gathered: bool = False) -> int:
    strides = nest.geometry.accesses[access].strides
    extents = (n for n, stride in zip(nest.geometry.extents, strides, strict=True) if stride or gathered)
    return prod(extents) * ITEMSIZE[nest.body.dtype_of(access)]


def _loaded_bytes(nest: Nest, positions: Iterable[int]) -> int:
    """Loads of one buffer that overlap, as a stencil's do, count for no more than the span they share."""
    body, geometry = nest
    loads = {(v.attr, v.op == "gather") for v in map(body.values.__getitem__, positions) if v.op in LOADS}
    total = sum(_footprint(nest, access, True) for access, gathered in loads if gathered)
    footprints: Counter[int] = Counter()
    ends: dict[int, list[int]] = {}
    for access, gathered in loads:
        buffer, (offset, strides) = body.buffer_of(access), geometry.accesses[access]
        if not gathered:
            footprints[buffer] += _footprint(nest, access)
            ends.setdefault(buffer, []).extend(
                offset + end for end in offset_bounds(geometry.extents, strides)
            )
    for buffer, footprint in footprints.items():
        span = max(ends[buffer]) - min(ends[buffer]) + 1
        total += min(footprint, span * ITEMSIZE[body.buffers[buffer].dtype])
    return total


def operation_count(nest: Nest) -> int:
    """Each primitive counts as one, `exp` too, at each point along the axes where it varies."""
    body, geometry = nest
    everywhere = frozenset(range(len(geometry.extents)))
    kept = frozenset(axis for axis in everywhere if not geometry.reduced[axis])
    varies: list[frozenset[int]] = []
    total = 0
    for value in body.values:
        axes = frozenset[int]().union(*(varies[arg] for arg in value.args))
        if value.op in ADDRESSED:
            axes |= {axis for axis, stride in enumerate(geometry.accesses[value.attr].strides) if stride}
        if value.op not in _FREE:
            total += prod(geometry.extents[axis] for axis in axes)
        varies.append(axes & kept if value.op in REDUCTIONS else axes)
    return total


class Modelled(NamedTuple):
    traffic: int  # bytes
    cost: float  # the bytes that memory at full speed would move in the same time


def modelled(nest: Nest, schedule: Any, kernels: Sequence[Any], device: DeviceProperties) -> Modelled:
    """Traffic over the share of the bandwidth that the resident threads can use, by Little's law."""
    threads = [prod(kernel.grid) * prod(kernel.block) for kernel in kernels]
    resources = [kernel.resources() for kernel in kernels]
    spilled = sum(count * each.spill_bytes for count, each in zip(threads, resources, strict=True))
    traffic = least_traffic(nest) + _bytes_read_again(nest, schedule) + spilled
    main = threads.index(max(threads))
    room = resources[main].occupancy * device.max_threads_per_multiprocessor
    resident = min(room, threads[main] / device.multiprocessors)
    if isinstance(schedule, RowSchedule | PointwiseSchedule | StencilSchedule):
        elements = schedule.vector * schedule.steps
    elif isinstance(schedule, ShortRowSchedule):
        elements = ceil_div(prod(nest.geometry.extents), threads[main])
    else:
        elements = schedule.edge**2 // schedule.threads
    per_point = _loaded_bytes(nest, range(len(nest.body.values))) / prod(nest.geometry.extents)
    # With too few points to go round, a thread's tile is partly empty.
    filled = min(elements, prod(nest.geometry.extents) / threads[main])
    used = min(1.0, max(resident, 1) * filled * max(per_point, 1) / BYTES_IN_FLIGHT)
    launches = len(kernels) * LAUNCH_AS_BYTES * device.multiprocessors
    return Modelled(traffic, max(traffic / used, operation_count(nest) / RIDGE) + launches)


def _bytes_read_again(nest: Nest, schedule: Any) -> int:
    if not isinstance(schedule, RowSchedule) or schedule.storage != "stream" or nest.body.scans:
        return 0
    nest = Nest(with_algorithms(nest, False), nest.geometry)
    passes = plan_passes(nest.body, varying_accesses(nest, row_axes(nest.geometry)[1])).passes
    once = _loaded_bytes(nest, (at for each in passes for at in each.loads))
    return sum(_loaded_bytes(nest, each.loads) for each in passes) - once
