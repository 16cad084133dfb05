"""Makes one launch of one nest: its grid, its parameters, and the means to print its source."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from hashlib import sha256
from math import prod
from typing import Literal, NamedTuple

from fusedsl.codegen.cuda.kernel import Kernel
from fusedsl.codegen.cuda.launch import KernelLaunch, Parameter
from fusedsl.codegen.cuda.layout import Layout, Sizes, describe_accesses, vectorised_accesses
from fusedsl.codegen.cuda.row_kernel import RowKernel
from fusedsl.codegen.cuda.scan_kernel import ScanKernel
from fusedsl.codegen.cuda.spelling import storage_type
from fusedsl.codegen.cuda.transpose_kernel import TransposeKernel
from fusedsl.graph.primitives import ITEMSIZE
from fusedsl.schedule.cuda.facts import facts_of
from fusedsl.schedule.cuda.pointwise import transpose_shared_bytes, transposed_axes
from fusedsl.schedule.cuda.rows import sure_steps
from fusedsl.schedule.cuda.schedules import RowSchedule, TransposeSchedule
from fusedsl.schedule.cuda.shared_memory import cache_slots, cached_loads, exchange_bytes
from fusedsl.schedule.cuda.survey import Axes
from fusedsl.schedule.loops.nest import BODIES_REMEMBERED, Body, Nest
from fusedsl.support.rounding import ceil_div

# Where each buffer of a body comes from.
Sources = Sequence[tuple[Literal["buffer", "scratch"], int]]


class Parts(NamedTuple):
    """How rows are shared out among blocks, and the accesses that have a copy for each share."""

    blocks: int = 1  # that share a row or, with column sums, all the rows
    span: int = 0  # elements of a row in each part
    accesses: Collection[int] = ()
    stride: int = 0


def row_launch(
    name: str, nest: Nest, sources: Sources, schedule: RowSchedule, axes: tuple[Axes, Axes], parts: Parts
) -> KernelLaunch:
    body, geometry = nest
    (across, along), extents = axes, geometry.extents
    rows, length = prod([extents[axis] for axis in across]), prod([extents[axis] for axis in along])
    row_blocks = ceil_div(rows, schedule.rows_per_block)
    sizes = Sizes(max(geometry.reach, rows, length))
    if schedule.team < schedule.threads:
        sizes.add("rows", rows)
    sizes.add("row_length", length)
    if body.column_sums:
        sizes.add("row_blocks", row_blocks)
    elif schedule.split and schedule.outer:
        sizes.add_divisor("row_blocks", row_blocks)
    elif schedule.split and across:
        sizes.add_divisor("parts", parts.blocks)
    if schedule.split and schedule.storage == "stream":
        sizes.add("span", parts.span)
    if any(access in parts.accesses for access in facts_of(body).accesses):
        sizes.add("part_stride", parts.stride)
    sizes.add_extents(extents, across, 0)
    sizes.add_extents(extents, along, len(across))

    shared_bytes, cached = (
        exchange_bytes(body, schedule),
        cached_loads(nest) if schedule.storage == "shared" else (),
    )
    if cached:
        sizes.add("cache_slots", cache_slots(length, schedule))
        shared_bytes += cache_slots(length, schedule) * sum(ITEMSIZE[body.values[at].dtype] for at in cached)
    vectorised = vectorised_accesses(nest, across if schedule.outer else along, schedule.vector)
    patterns = describe_accesses(nest, across + along, vectorised, parts.accesses, sizes)
    ragged = not schedule.outer and length % schedule.vector != 0
    layout = Layout(len(across), len(along), patterns, ragged, sure_steps(length, schedule), sizes.index)

    def write(kernel: Kernel) -> str:
        tile = f"One tile of {schedule.tile_length} elements"
        (ScanKernel(kernel, schedule) if body.scans else RowKernel(kernel, schedule, cached)).write()
        return kernel.source(
            f"{schedule.describe()}." if name != "pointwise" else f"{tile} per team of {schedule.team}."
        )

    blocks = parts.blocks if body.column_sums else row_blocks * parts.blocks
    return _launch(name, body, sources, schedule, layout, sizes, blocks, shared_bytes, write)


def transpose_launch(nest: Nest, sources: Sources, schedule: TransposeSchedule) -> KernelLaunch:
    found = transposed_axes(nest)
    assert found is not None
    axes, crossing = found
    extents, batch = nest.geometry.extents, axes[:-2]
    height, width = extents[axes[-2]], extents[axes[-1]]
    tiles_high, tiles_wide = ceil_div(height, schedule.edge), ceil_div(width, schedule.edge)
    sizes = Sizes(max(nest.geometry.reach, height, width))
    sizes.add("height", height)
    sizes.add("width", width)
    sizes.add_divisor("tiles_wide", tiles_wide)
    if batch:
        sizes.add_divisor("tiles_high", tiles_high)
    sizes.add_extents(extents, batch, 0)
    turned = [item.access for item in crossing]
    vectorised = [
        access for access in vectorised_accesses(nest, axes[:-1], schedule.vector) if access in turned
    ]
    vectorised += vectorised_accesses(nest, axes, schedule.vector)
    layout = Layout(
        len(batch), 2, describe_accesses(nest, axes, vectorised, (), sizes), False, 0, sizes.index
    )

    def write(kernel: Kernel) -> str:
        TransposeKernel(kernel, schedule, turned).write()
        return kernel.source(f"{schedule.describe()}.")

    blocks = prod(extents[axis] for axis in batch) * tiles_high * tiles_wide
    shared_bytes = transpose_shared_bytes(schedule, crossing)
    # Which loads turn does not follow from the layout, for it does not tell a stride of -1 from others.
    return _launch(
        "transpose", nest.body, sources, schedule, layout, sizes, blocks, shared_bytes, write, turned
    )


def _launch(
    name: str,
    body: Body,
    sources: Sources,
    schedule: RowSchedule | TransposeSchedule,
    layout: Layout,
    sizes: Sizes,
    blocks: int,
    shared_bytes: int,
    write: Callable[[Kernel], str],
    turned: Sequence[int] = (),
) -> KernelLaunch:
    facts = facts_of(body)
    parameters = [
        Parameter(sources[at][0], storage_type(body.buffers[at].dtype), sources[at][1])
        for at in facts.buffers
    ]
    parameters += [Parameter("scalar", storage_type(body.scalars[at]), at) for at in facts.scalars]
    parameters += [Parameter("size", dtype, number) for _, dtype, number in sizes.entries]
    name = f"fused_{name}"
    return KernelLaunch(
        name=name,
        key=_key(name, body, schedule, layout, tuple(turned)),
        grid=(blocks, 1, 1),
        block=(schedule.threads, 1, 1),
        shared_bytes=shared_bytes,
        launch_bounds=schedule.threads,
        parameters=tuple(parameters),
        generate=lambda: write(Kernel(name, body, layout, [label for label, _, _ in sizes.entries])),
    )


@lru_cache(4 * BODIES_REMEMBERED)
def _key(name: str, body: Body, *choices: object) -> str:
    return f"{name} {choices} {sha256(body.description.encode()).hexdigest()}"
