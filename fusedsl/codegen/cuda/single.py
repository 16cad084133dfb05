"""Makes one launch of one nest: its grid, its parameters, and the means to print its source."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256
from math import gcd, prod
from typing import Literal

from fusedsl.codegen.cuda.kernel import Kernel
from fusedsl.codegen.cuda.launch import KernelLaunch, Parameter, Scratch
from fusedsl.codegen.cuda.layout import Layout, Sizes, describe_accesses, vectorised_accesses
from fusedsl.codegen.cuda.row_kernel import RowKernel
from fusedsl.codegen.cuda.scan_kernel import BOARD, ScanKernel, board_words
from fusedsl.codegen.cuda.scatter_kernel import bytes_per_bin, write_with_shared_bins
from fusedsl.codegen.cuda.short_row_kernel import ShortRowKernel, Staged
from fusedsl.codegen.cuda.spelling import storage_type
from fusedsl.codegen.cuda.stencil_kernel import StencilKernel
from fusedsl.codegen.cuda.teams import ARRIVALS
from fusedsl.codegen.cuda.transpose_kernel import TransposeKernel
from fusedsl.graph.primitives import ITEMSIZE
from fusedsl.schedule.cuda.facts import facts_of
from fusedsl.schedule.cuda.pointwise import transpose_shared_bytes, transposed_axes
from fusedsl.schedule.cuda.rewrites import with_algorithms, with_answers, with_interior
from fusedsl.schedule.cuda.rows import sure_steps
from fusedsl.schedule.cuda.schedules import (
    CudaSchedule,
    RowSchedule,
    ShortRowSchedule,
    StencilSchedule,
    TransposeSchedule,
)
from fusedsl.schedule.cuda.shared_memory import cache_slots, cached_loads, exchange_bytes, state_dtypes
from fusedsl.schedule.cuda.short_rows import short_rows
from fusedsl.schedule.cuda.stencils import interior_of, stencil_of
from fusedsl.schedule.cuda.survey import Axes
from fusedsl.schedule.loops.nest import BODIES_REMEMBERED, Body, Nest
from fusedsl.support.rounding import ceil_div


@dataclass
class Memories:
    """Where each buffer of a body comes from, and the scratch of the whole sequence so far."""

    sources: Sequence[tuple[Literal["buffer", "scratch"], int]]
    scratch: list[Scratch]


@dataclass
class _Draft:
    """A launch that is being put together."""

    name: str
    body: Body
    memories: Memories
    schedule: CudaSchedule
    sizes: Sizes
    workspace: dict[Hashable, tuple[str, int]] = field(default_factory=dict)  # a name, and its scratch

    def add_workspace(self, key: Hashable, wish: str, scratch: Scratch) -> None:
        self.workspace[key] = wish, len(self.memories.scratch)
        self.memories.scratch.append(scratch)

    def launch(
        self,
        layout: Layout,
        blocks: int,
        shared_bytes: int,
        write: Callable[[Kernel], None],
        *choices: Hashable,
    ) -> KernelLaunch:
        """`choices` are all else that `write` goes by."""
        body, schedule, name = self.body, self.schedule, f"fused_{self.name}"
        facts, (sources, scratch) = facts_of(body), (self.memories.sources, self.memories.scratch)
        parameters = [
            *(
                Parameter(sources[at][0], storage_type(body.buffers[at].dtype), sources[at][1])
                for at in facts.buffers
            ),
            *(Parameter("scalar", storage_type(body.scalars[at]), at) for at in facts.scalars),
            *(Parameter("scratch", scratch[at].dtype, at) for _, at in self.workspace.values()),
            *(Parameter("size", dtype, number) for _, dtype, number in self.sizes.entries),
        ]

        def generate() -> str:
            wishes = {key: wish for key, (wish, _) in self.workspace.items()}
            kernel = Kernel(name, body, layout, [label for label, _, _ in self.sizes.entries], wishes)
            write(kernel)
            return kernel.source(f"{schedule.describe()}.")

        cluster = schedule.cluster if isinstance(schedule, RowSchedule) else 1
        return KernelLaunch(
            name=name,
            key=_key(name, body, schedule, layout, *choices),
            grid=(blocks * cluster, 1, 1),
            block=(schedule.threads, 1, 1),
            shared_bytes=shared_bytes,
            launch_bounds=schedule.threads,
            parameters=tuple(parameters),
            generate=generate,
            cluster=cluster,
        )


@lru_cache(4 * BODIES_REMEMBERED)
def _key(name: str, body: Body, *choices: object) -> str:
    return f"{name} {choices} {sha256(body.description.encode()).hexdigest()}"


def row_launch(
    name: str,
    nest: Nest,
    memories: Memories,
    schedule: RowSchedule,
    axes: tuple[Axes, Axes],
    *,
    span: int = 0,
    column_parts: tuple[int, int] | None = None,
    shown: CudaSchedule | None = None,
    shared_bins: int = 0,
) -> KernelLaunch:
    """A split row's blocks take `span` elements each, or else a tile.

    `column_parts` are the blocks that leave partial column sums, and the elements from one's to the next.
    `shown` is the schedule that the user knows, if that is not `schedule`. With `shared_bins`, each block
    scatters into so many of its own.
    """
    body, geometry = nest
    walks = bool(body.folds) or any(store.level != "row" for store in body.stores)
    if not walks:  # Each block of a split row would store the same results.
        schedule = replace(schedule, split=False)
    (across, along), extents = axes, geometry.extents
    rows, length = prod([extents[axis] for axis in across]), prod([extents[axis] for axis in along])
    row_blocks = ceil_div(rows, schedule.rows_per_block)
    parts = ceil_div(length + schedule.padding, span or schedule.tile_length) if schedule.split else 1
    meets = schedule.split and bool(body.reductions or body.scans)
    sizes = Sizes(max(geometry.reach, rows, length, row_blocks * schedule.rows_per_block * parts))
    draft = _Draft(name, body, memories, shown or schedule, sizes)
    if schedule.teams > 1:
        sizes.add("rows", rows)
    if walks:
        sizes.add("row_length", length)
    if column_parts:
        sizes.add("row_blocks", row_blocks)
        sizes.add("part_stride", column_parts[1])
    elif schedule.split and schedule.outer:
        sizes.add_divisor("row_blocks", row_blocks)
    if schedule.split and across and not schedule.outer:
        sizes.add_divisor("parts", parts)
    elif meets:
        sizes.add("parts", parts)
    if span and walks:
        sizes.add("span", span)
    sizes.add_extents(extents, across, 0)
    sizes.add_extents(extents, along, len(across))
    if meets:
        _add_meeting_place(draft, row_blocks, schedule.rows_per_block, parts)

    shared_bytes = exchange_bytes(body, schedule)
    if shared_bins:
        sizes.add("bins", shared_bins)
        shared_bytes += shared_bins * bytes_per_bin(body)
    cached = cached_loads(nest) if schedule.storage == "shared" else ()
    if len(cached) > 1:
        sizes.add("cache_slots", cache_slots(length, schedule))
    if cached:
        shared_bytes += cache_slots(length, schedule) * sum(ITEMSIZE[body.values[at].dtype] for at in cached)
    vectorised = vectorised_accesses(
        nest, across if schedule.outer else along, schedule.vector, schedule.skew
    )
    patterns = describe_accesses(nest, across + along, vectorised, sizes)
    ragged = schedule.skew or (not schedule.outer and length % schedule.vector != 0)
    layout = Layout(len(across), len(along), patterns, ragged, sure_steps(length, schedule), sizes.index)

    def write(kernel: Kernel) -> None:
        if shared_bins:
            write_with_shared_bins(kernel, schedule)
        else:
            (ScanKernel(kernel, schedule) if body.scans else RowKernel(kernel, schedule, cached)).write()

    return draft.launch(layout, column_parts[0] if column_parts else row_blocks * parts, shared_bytes, write)


def _add_meeting_place(draft: _Draft, row_blocks: int, rows_per_block: int, parts: int) -> None:
    """The memory through which the blocks of a split row tell each other their results."""
    body, rows = draft.body, row_blocks * rows_per_block
    if body.scans:
        draft.add_workspace(BOARD, BOARD, Scratch("uint64", board_words(body, rows, parts), zeroed=True))
        return
    draft.add_workspace(ARRIVALS, ARRIVALS, Scratch("uint32", row_blocks, zeroed=True, left_zeroed=True))
    for at in body.reductions:
        wish = f"{body.values[at].name or body.values[at].op}_parts"
        for number, dtype in enumerate(state_dtypes(body, at)):
            draft.add_workspace((at, number), wish, Scratch(dtype, rows * parts))


def short_row_launch(nest: Nest, memories: Memories, schedule: ShortRowSchedule) -> KernelLaunch:
    found = short_rows(nest)
    assert not isinstance(found, str)
    geometry, one_thread, axes = nest.geometry, found.one_thread, (*found.across, found.along)
    body = with_algorithms(nest, True) if nest.body.reductions else nest.body
    rows = prod(geometry.extents) // found.length
    sizes = Sizes(max(geometry.reach, rows))
    sizes.add("rows", rows)
    accesses, staged = list(geometry.accesses), []
    for access, buffer, itemsize, *_ in found.staged:
        offset = accesses[access].offset
        staged.append(Staged(access, gcd(offset, max(geometry.alignments[buffer] // itemsize, 1))))
        # The kernel knows how these rows follow one another, and needs no stride for it.
        accesses[access] = accesses[access]._replace(
            strides=tuple(int(a == found.along) for a in range(len(geometry.extents)))
        )
    seen = Nest(body, geometry._replace(accesses=tuple(accesses)))
    if any(accesses[access].strides[axis] for access in facts_of(body).accesses for axis in found.across):
        sizes.add_extents(geometry.extents, found.across, 0)
    else:
        axes = axes[-1:]
    vectorised = vectorised_accesses(Nest(body, geometry), axes, one_thread.vector)
    vectorised += [access for access, _ in staged if one_thread.vector > 1]
    patterns = describe_accesses(seen, axes, vectorised, sizes)
    layout = Layout(len(axes) - 1, 1, patterns, False, one_thread.steps, sizes.index)
    return _Draft(nest.body.kind, body, memories, schedule, sizes).launch(
        layout,
        ceil_div(rows, schedule.rows_per_block),
        found.row_bytes * schedule.rows_per_block,
        lambda kernel: ShortRowKernel(kernel, schedule, one_thread, staged).write(),
        one_thread,
        *staged,
    )


def stencil_launch(nest: Nest, memories: Memories, schedule: StencilSchedule) -> KernelLaunch:
    stencil = stencil_of(nest)
    assert stencil is not None
    geometry, axes, box = nest.geometry, stencil.axes, interior_of(stencil, schedule)
    lengths, inner = [geometry.extents[axis] for axis in axes], [length for _, length in box]
    slabs = [
        prod(inner[:at]) * (lengths[at] - inner[at]) * prod(lengths[at + 1 :]) for at in range(len(axes))
    ]
    edge_blocks = ceil_div(sum(slabs), schedule.threads)
    sizes = Sizes(max(geometry.reach, prod(lengths)))
    sizes.add("edge_blocks", edge_blocks)
    for at, (first, _) in enumerate(box):
        for name, number in (
            ("length", lengths[at]),
            ("first", first),
            ("inner", inner[at]),
            ("slab", slabs[at]),
        ):
            sizes.add(f"{name}{at}", number)
    if stencil.down is None:
        blocks = inner[0] // (schedule.team * schedule.vector * schedule.steps)
    else:
        patches = tuple(
            length // (schedule.steps if at == stencil.down else 1) for at, length in enumerate(inner[:-1])
        )
        parts = ceil_div(sum(box[-1]), schedule.team * schedule.vector)
        blocks = parts * ceil_div(prod(patches), schedule.threads // schedule.team)
        sizes.add_divisor("parts", parts)
        sizes.add_extents(patches, tuple(range(len(patches))), 0)
        if schedule.team < schedule.threads:
            sizes.add("rows", prod(patches))
    interior = Nest(with_answers(nest.body, stencil.answers), geometry)
    # The edges take an index as it is, which for one lane comes to the same.
    patterns = describe_accesses(nest, axes, vectorised_accesses(interior, axes, schedule.vector), sizes)
    layout = Layout(len(axes) - 1, 1, patterns, False, 0, sizes.index)
    choices = stencil.down, stencil.loads, stencil.stores
    return _Draft("stencil", with_interior(nest.body, stencil.answers), memories, schedule, sizes).launch(
        layout,
        edge_blocks + blocks,
        0,
        lambda kernel: StencilKernel(kernel, schedule, *choices).write(),
        *choices,
    )


def transpose_launch(nest: Nest, memories: Memories, schedule: TransposeSchedule) -> KernelLaunch:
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
    layout = Layout(len(batch), 2, describe_accesses(nest, axes, vectorised, sizes), False, 0, sizes.index)
    return _Draft("transpose", nest.body, memories, schedule, sizes).launch(
        layout,
        prod(extents[axis] for axis in batch) * tiles_high * tiles_wide,
        transpose_shared_bytes(schedule, crossing),
        lambda kernel: TransposeKernel(kernel, schedule, turned).write(),
        *turned,  # The layout does not say which loads turn, for it does not tell a stride of -1 from others.
    )
