"""Turns a scheduled nest into launches, and gives each the geometry of the scratch that it uses."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from fusedsl.codegen.cuda import stages
from fusedsl.codegen.cuda.launch import KernelLaunch, LaunchSequence, Scratch
from fusedsl.codegen.cuda.scatter_kernel import MAX_SHARED_BYTES, bytes_per_bin
from fusedsl.codegen.cuda.scatter_stages import scatter_stages, word_bits
from fusedsl.codegen.cuda.single import (
    Memories,
    row_launch,
    short_row_launch,
    stencil_launch,
    transpose_launch,
)
from fusedsl.schedule.cuda import choose
from fusedsl.schedule.cuda.device import DeviceProperties
from fusedsl.schedule.cuda.facts import facts_of
from fusedsl.schedule.cuda.pointwise import as_rows, pointwise_axes
from fusedsl.schedule.cuda.rewrites import with_algorithms
from fusedsl.schedule.cuda.rows import column_blocks, merge_schedule, part_span
from fusedsl.schedule.cuda.schedules import (
    CudaSchedule,
    PointwiseSchedule,
    RowSchedule,
    ShortRowSchedule,
    StencilSchedule,
    TransposeSchedule,
)
from fusedsl.schedule.cuda.survey import VECTOR_BYTES, Axes, row_axes, varying_accesses
from fusedsl.schedule.loops.nest import Access, Geometry, Nest
from fusedsl.support.rounding import ceil_div, round_up


def launches(nest: Nest, schedule: CudaSchedule, device: DeviceProperties) -> LaunchSequence:
    """The launches that run `nest`, in order. `schedule` must be one that `refusal` accepts."""
    memories = Memories([("buffer", at) for at in range(len(nest.body.buffers))], [])
    found = _launches(nest, memories, schedule, device)
    return LaunchSequence(tuple(memories.scratch), tuple(found))


def _launches(
    nest: Nest, memories: Memories, schedule: CudaSchedule, device: DeviceProperties
) -> list[KernelLaunch]:
    match schedule:
        case TransposeSchedule():
            return [transpose_launch(nest, memories, schedule)]
        case StencilSchedule():
            return [stencil_launch(nest, memories, schedule)]
        case ShortRowSchedule():
            return [short_row_launch(nest, memories, schedule)]
        case PointwiseSchedule() if nest.body.scatters:
            return _scatter_passes(nest, memories, schedule, device)
        case PointwiseSchedule():
            axes = pointwise_axes(nest, schedule.flat)
            return [row_launch("pointwise", nest, memories, as_rows(schedule), axes, shown=schedule)]
        case RowSchedule(storage="registers", outer=False) if nest.body.column_sums:
            return _rows_with_columns(nest, memories, schedule, device)
        case RowSchedule() if facts_of(nest.body).has_columns:
            return _rows_then_columns(nest, memories, schedule, device)
    name, nest = nest.body.kind, Nest(with_algorithms(nest, schedule.storage == "registers"), nest.geometry)
    if schedule.split and not nest.body.scans:
        return _split_passes(nest, memories, schedule, device)
    return [row_launch(name, nest, memories, schedule, row_axes(nest.geometry))]


def _scatter_passes(
    nest: Nest, memories: Memories, schedule: PointwiseSchedule, device: DeviceProperties
) -> list[KernelLaunch]:
    passes, finish, scratch = scatter_stages(nest.body)
    bins, points = nest.bins, prod(nest.geometry.extents)
    geometry, memories = _with_scratch(nest.geometry, memories, scratch, (), bins, zeroed=True)
    bits = Access(word_bits(points), (0,) * len(geometry.extents))
    geometry, axes = geometry._replace(accesses=(*geometry.accesses, bits)), pointwise_axes(nest, flat=True)
    rows = as_rows(schedule)
    resident = device.multiprocessors * device.max_threads_per_multiprocessor // schedule.threads
    span = round_up(max(ceil_div(points, resident), bins), rows.tile_length)
    found = []
    for body in passes:
        each = Nest(body, geometry)
        if bins * bytes_per_bin(body) <= MAX_SHARED_BYTES and 2 * bins <= points:
            streamed = replace(rows, storage="stream")
            found.append(
                row_launch(
                    "binning", each, memories, streamed, axes, span=span, shown=schedule, shared_bins=bins
                )
            )
        else:
            found.append(row_launch("scatter", each, memories, rows, axes, shown=schedule))
    dense = (
        Access(offset, (int(at is not None),))
        for (offset, _), at in zip(geometry.accesses, finish.accesses, strict=True)
    )
    last = Nest(finish, geometry._replace(extents=(bins,), reduced=(False,), accesses=tuple(dense)))
    return found + _launches(last, memories, choose(last, device), device)


def _split_passes(
    nest: Nest, memories: Memories, schedule: RowSchedule, device: DeviceProperties
) -> list[KernelLaunch]:
    axes = row_axes(nest.geometry)
    span = part_span(nest.geometry.rows, nest.geometry.row_length, schedule, device)
    bodies, scratch = stages.split_reductions(nest.body, varying_accesses(nest, axes[1]))
    geometry, memories = _with_scratch(nest.geometry, memories, scratch, axes[0], nest.geometry.rows)
    return [
        row_launch(body.kind, Nest(body, geometry), memories, schedule, axes, span=span) for body in bodies
    ]


def _rows_with_columns(
    nest: Nest, memories: Memories, schedule: RowSchedule, device: DeviceProperties
) -> list[KernelLaunch]:
    (rows, columns), scratch = stages.split_column_sums(with_algorithms(nest, True))
    axes, length = row_axes(nest.geometry), nest.geometry.row_length
    blocks = column_blocks(nest.geometry.rows, schedule, device)
    count, stride = (
        blocks * schedule.rows_per_block,
        round_up(length, VECTOR_BYTES),
    )  # which keeps vectors aligned
    geometry, memories = _with_scratch(nest.geometry, memories, scratch, axes[1], count * stride)
    first = row_launch(
        "rows_and_columns", Nest(rows, geometry), memories, schedule, axes, column_parts=(blocks, stride)
    )
    # The second launch's rows are the columns, and its one reduced axis is the parts.
    accesses = [
        Access(offset, (*strides, stride if access >= len(nest.geometry.accesses) else 0))
        for access, (offset, strides) in enumerate(geometry.accesses)
    ]
    merged = Nest(columns, geometry._replace(extents=(*geometry.extents, count), accesses=tuple(accesses)))
    turned = axes[1], (len(geometry.extents),)
    return [first, row_launch("merge_parts", merged, memories, merge_schedule(length), turned)]


def _rows_then_columns(
    nest: Nest, memories: Memories, schedule: RowSchedule, device: DeviceProperties
) -> list[KernelLaunch]:
    (rows, columns), scratch = stages.rows_then_columns(nest.body)
    across = row_axes(nest.geometry)[0]
    geometry, memories = _with_scratch(nest.geometry, memories, scratch, across, nest.geometry.rows)
    first = _launches(Nest(rows, geometry), memories, schedule, device) if rows.stores else []
    turned = Nest(columns, geometry._replace(reduced=tuple(not folded for folded in geometry.reduced)))
    return first + _launches(turned, memories, choose(turned, device), device)


def _with_scratch(
    geometry: Geometry,
    memories: Memories,
    dtypes: tuple[str, ...],
    axes: Axes,
    size: int,
    zeroed: bool = False,
) -> tuple[Geometry, Memories]:
    """Add a buffer of `size` elements for each of `dtypes`, with an access that is dense over `axes`."""
    strides = [0] * len(geometry.extents)
    for at, axis in enumerate(axes):
        strides[axis] = prod([geometry.extents[later] for later in axes[at + 1 :]])
    sources = list(memories.sources)
    for dtype in dtypes:
        sources.append(("scratch", len(memories.scratch)))
        memories.scratch.append(Scratch(dtype, size, zeroed))
    wider = geometry._replace(
        accesses=geometry.accesses + (Access(0, tuple(strides)),) * len(dtypes),
        alignments=geometry.alignments + (VECTOR_BYTES,) * len(dtypes),
        reach=max(geometry.reach, size),
    )
    return wider, Memories(sources, memories.scratch)
