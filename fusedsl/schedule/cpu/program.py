"""All that decides a kernel's code, with its phases and scratch memory. It holds no size."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from fusedsl.graph.primitives import FLOATS, ITEMSIZE
from fusedsl.schedule.cpu.costs import (
    CACHE_LINE,
    crosses_lines,
    cuts_that_pay,
    instruction_count,
    neighbouring_loads,
    possible_cuts,
    profile,
    register_lanes,
    turned_loads,
    turned_stores,
)
from fusedsl.schedule.cpu.layout import EdgeTest, Layout, axis_set, classify, dependencies, varying_axes
from fusedsl.schedule.cpu.passes import Pass, Passes, plan_passes
from fusedsl.schedule.cpu.schedules import Axes, CpuSchedule, LoopSchedule, TransposeSchedule, arrange_axes
from fusedsl.schedule.cpu.target import CpuTarget
from fusedsl.schedule.cpu.work import (
    FAR_BINS,
    MERGED_BINS,
    PADDING_BYTES,
    PARALLEL_TASKS,
    TURNED_LINE_BYTES,
    Work,
    divide_work,
    wanted_tasks,
)
from fusedsl.schedule.loops.nest import LOADS, Body, Nest
from fusedsl.support.lazy import cached_property
from fusedsl.support.rounding import ceil_div, round_up

MASKED_ONLY_INSTRUCTIONS = 220
MIN_STREAMED_BYTES = 16
MAX_PREFETCHED = 8
CACHED_ROW_BYTES = 256 << 10


class Phase(NamedTuple):
    role: Literal["rows", "chunks", "merge", "columns", "turn", "bins"]
    sweep: int = 0

    @property
    def name(self) -> str:
        return f"{self.role}_{self.sweep}" if self.role in ("chunks", "merge") else self.role


class Array(NamedTuple):
    """One array in scratch memory, which belongs to value `at`, or for a turned store to that access."""

    role: Literal["total", "result", "saved", "turned", "column_block", "column_total", "bins"]
    at: int
    field: int
    dtype: str


def total_dtypes(body: Body, at: int) -> tuple[str, ...]:
    """The fields of a fold's running total."""
    value = body.values[at]
    if value.op == "squared_deviations":
        return ("float64",) * (3 if value.dtype == "float32" else 5)
    if value.op in ("argmin", "argmax"):
        return tuple(body.values[arg].dtype for arg in value.args)
    if value.op in ("sum", "column_sum") and value.dtype in FLOATS:
        return ("float64",) * (1 if value.dtype == "float32" else 2)
    return ("uint8" if value.op in ("any", "all") else value.dtype,)


@dataclass(frozen=True)
class Program:
    body: Body
    layout: Layout
    schedule: CpuSchedule
    target: CpuTarget
    whole_lines: bool  # each line is one piece
    one_block: bool  # each row is one block
    cached_rows: bool  # a unit stays in cache from one pass to the next
    ordered_extrema: tuple[int, ...]  # argmins and argmaxes whose positions count up from 0
    offset_dtype: str  # of the offsets that gathers and scatters take
    far_bins: bool  # a scatter's, which are prefetched
    edge_tests: tuple[EdgeTest, ...]  # at which lines are cut into spans

    @cached_property
    def key(self) -> str:
        return repr(self)

    @cached_property
    def loops(self) -> LoopSchedule:
        """The schedule of the loops; for a transpose, of those that read the turned tiles."""
        schedule = self.schedule
        if isinstance(schedule, LoopSchedule):
            return schedule
        return LoopSchedule(
            schedule.vector_axis, unroll=schedule.unroll, prefetch=schedule.prefetch, stream=schedule.stream
        )

    @cached_property
    def axes(self) -> Axes:
        return arrange_axes(self.body, self.layout.reduced, self.loops.vector_axis, self.loops.across)

    @cached_property
    def passes(self) -> Passes:
        body, layout, axes, schedule = self.body, self.layout, self.axes, self.schedule
        turned: tuple[int, ...] = ()
        if isinstance(schedule, TransposeSchedule):
            turned = turned_loads(body, layout, axes.vector, schedule.tile_axis)
        elif schedule.turned:
            turned = turned_loads(body, layout, axes.vector, axes.swept[0])
        passes = plan_passes(body, layout, axes, self.loops.save, turned)
        if not body.scans or not self.loops.split:
            return passes
        # A first pass finds the total of each chunk.
        operands = tuple(body.values[at].args[0] for at in body.scans)
        return passes._replace(sweeps=(Pass(body.scans, (), (), (), (), operands), *passes.sweeps))

    @cached_property
    def turned_stores(self) -> tuple[int, ...]:
        axes = self.axes
        return turned_stores(self.body, self.layout, axes.vector, axes.swept[0]) if self.loops.turned else ()

    @cached_property
    def lanes(self) -> int:
        return register_lanes(self.body, self.target)

    @cached_property
    def wide_lanes(self) -> int:
        return self.lanes * self.schedule.unroll

    @cached_property
    def masked_only(self) -> bool:
        """Whether one masked loop serves for whole vectors too, which halves the time to compile."""
        long = profile(self.body).instructions > MASKED_ONLY_INSTRUCTIONS
        return long and self.schedule.unroll == 1 and self.target.has_mask_registers and not self.streamed

    @cached_property
    def forks(self) -> bool:
        """Whether a test of indices that all lanes share is a branch, as blends need mask registers."""
        return not self.loops.across and not self.target.has_mask_registers

    @cached_property
    def streamed(self) -> dict[int, int]:
        """The accesses that take non-temporal stores, each with the alignment that those need."""
        body, layout = self.body, self.layout
        if not self.loops.stream or self.loops.across:
            return {}
        read = {body.accesses[value.attr] for value in body.values if value.op in LOADS}
        sizes = {
            store.access: ITEMSIZE[body.values[store.value].dtype] * self.wide_lanes
            for store in self.passes.sweeps[-1].stores
            if layout.strides(store.access)[self.axes.vector] == 1 and body.accesses[store.access] not in read
        }
        # Only stores with the same strides come to a boundary together.
        lead = min(sizes, key=sizes.__getitem__, default=0)
        return {
            access: min(size, CACHE_LINE)
            for access, size in sorted(sizes.items(), key=lambda item: item[1])
            if size >= MIN_STREAMED_BYTES and layout.places[access].group == layout.places[lead].group
        }

    @cached_property
    def prefetched(self) -> tuple[int, ...]:
        """The dense loads that are broadcast least: the others stay in cache."""
        layout = self.layout
        loads = {
            layout.places[value.attr].anchor: value.attr for value in self.body.values if value.op == "load"
        }
        spans = {access: sum(stride != 0 for stride in layout.strides(access)) for access in loads.values()}
        return tuple(
            access
            for access, span in spans.items()
            if span == max(spans.values()) and layout.strides(access)[self.axes.vector] == 1
        )[:MAX_PREFETCHED]

    @cached_property
    def neighbouring_loads(self) -> dict[int, tuple[int, ...]]:
        return neighbouring_loads(self.body, self.layout, self.axes.vector, self.lanes)

    @cached_property
    def longest_later_pass(self) -> Pass | None:
        def length(sweep: Pass) -> int:
            computed = dependencies(self.body, sweep.wanted, sweep.restores)
            return sum(instruction_count(self.body.values[at].op) for at in computed if varying[at] & swept)

        varying, swept = varying_axes(self.body, self.layout), axis_set(self.axes.swept)
        return max(reversed(self.passes.sweeps[1:]), key=length, default=None)

    @cached_property
    def rereads_lines(self) -> bool:
        return _rereads_lines(self.body, self.layout, self.axes)

    @cached_property
    def turned_pitch(self) -> int:
        """Entries from one line of a turned tile to the next; padded, so that they use all cache sets."""
        line = TURNED_LINE_BYTES * self.lanes // self.target.vector_bytes
        return round_up(line, self.wide_lanes) + max(self.lanes, 16)

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        return self._loop_phases() + (Phase("bins"),) * bool(self.body.scatters)

    def _loop_phases(self) -> tuple[Phase, ...]:
        if isinstance(self.schedule, TransposeSchedule):
            return (Phase("turn"),)
        if not self.schedule.split:
            return (Phase("rows"), Phase("columns")) if self.body.column_sums else (Phase("rows"),)
        phases = []
        for number, sweep in enumerate(self.passes.sweeps):
            phases.append(Phase("chunks", number))
            if sweep.folds and not (number and self.body.scans):
                phases.append(Phase("merge", number))
        return tuple(phases)

    @cached_property
    def arrays(self) -> tuple[Array, ...]:
        body = self.body
        arrays = [Array("bins", at, 0, body.values[at].dtype) for at in body.scatters]
        arrays += (Array("saved", at, 0, body.values[at].dtype) for at in self.passes.saved)
        arrays += (Array("turned", access, 0, body.dtype_of(access)) for access in self.turned_stores)
        for at in body.column_sums:
            arrays.append(Array("column_block", at, 0, body.values[at].dtype))
            arrays += (Array("column_total", at, *field) for field in enumerate(total_dtypes(body, at)))
        if self.loops.split or self.loops.tiled:
            for at in body.reductions + body.scans:
                arrays.append(Array("result", at, 0, body.values[at].dtype))
                arrays += (Array("total", at, *field) for field in enumerate(total_dtypes(body, at)))
        return tuple(arrays)

    def is_shared(self, array: Array) -> bool:
        return array.role in ("column_total", "bins") or (
            self.loops.split and array.role in ("total", "result")
        )


class Binding(NamedTuple):
    """A program and the numbers of one call."""

    program: Program
    phases: tuple[tuple[str, int, bool], ...]  # name, tasks, whether threads share them
    sizes: tuple[int, ...]  # the geometry's numbers, the work, then each scratch array's byte offset
    scratch_bytes: tuple[int, int]  # shared, and private to each thread


_interned = lru_cache(maxsize=512)(Program)


def bind_sizes(nest: Nest, schedule: CpuSchedule, target: CpuTarget, threads: int = 1) -> Binding:
    body, geometry = nest
    layout, numbers = classify(nest)
    loops = schedule if isinstance(schedule, LoopSchedule) else LoopSchedule(schedule.vector_axis)
    axes = arrange_axes(body, layout.reduced, loops.vector_axis, loops.across)
    work = divide_work(nest, layout, schedule, axes, target, threads)
    whole = not loops.split and not loops.tiled
    one_block = whole and profile(body).blocked and work.steps <= work.block
    unit_bytes = geometry.row_length * (work.tile if loops.tiled else 1) * profile(body).itemsize
    cached = body.kind == "normalization" and not loops.split and unit_bytes <= CACHED_ROW_BYTES
    ordered = tuple(at for at in body.reductions if _counts_up(nest, layout, axes, at))
    offset_dtype = "int32" if geometry.reach < 1 << 30 else "int64"
    variant = (whole and work.pieces == 1, one_block, cached, ordered, offset_dtype, work.bins >= FAR_BINS)
    tests = possible_cuts(body, layout, axes, loops.across)
    cuts = cuts_that_pay(tests, geometry.extents[axes.vector], register_lanes(body, target), target)
    program = _interned(body, layout, schedule, target, *variant, cuts)

    used = [0, 0]
    offsets = []
    for array in program.arrays:
        private = not program.is_shared(array)
        offsets.append(used[private])
        # The extra line keeps arrays whose sizes are powers of two out of the same cache sets.
        used[private] += (
            round_up(_entries(program, work, array) * ITEMSIZE[array.dtype], CACHE_LINE) + CACHE_LINE
        )

    worth_threads = wanted_tasks(body, geometry, target) >= PARALLEL_TASKS and not geometry.is_ordered
    phases = []
    for phase in program.phases:
        tasks = _tasks(work, phase)
        phases.append((phase.name, tasks, worth_threads and tasks > 1))
    return Binding(program, tuple(phases), (*numbers, *work, *offsets), (used[0], used[1]))


def _rereads_lines(body: Body, layout: Layout, axes: Axes) -> bool:
    """Whether a row's next line reads the same memory again, so that pieces should go outermost."""
    vector, _, swept = axes
    loads = (layout.strides(value.attr) for value in body.values if value.op == "load")
    same = any(strides[vector] != 0 and any(strides[axis] == 0 for axis in swept) for strides in loads)
    return same or crosses_lines(body, layout, axes)


def _counts_up(nest: Nest, layout: Layout, axes: Axes, at: int) -> bool:
    """Whether the value is an argmin or argmax whose positions rise from 0 as the sweep goes."""
    value = nest.body.values[at]
    if value.op not in ("argmin", "argmax") or not axes.swept:
        return False
    if axes.vector in axes.swept[:-1] or (axes.swept[1:] and _rereads_lines(nest.body, layout, axes)):
        return False
    position = nest.body.values[value.args[1]]
    if position.op != "index":
        return False
    offset, strides = nest.geometry.accesses[position.attr]
    extents = nest.geometry.extents
    are_nested = all(strides[a] >= strides[b] * extents[b] for a, b in itertools.pairwise(axes.swept))
    rises = are_nested and strides[axes.swept[-1]] > 0
    return offset == 0 and rises and not any(strides[axis] for axis in axes.outer)


def _entries(program: Program, work: Work, array: Array) -> int:
    if array.role == "bins":
        copies = work.tasks * work.replicas
        return copies * work.bin_pitch + PADDING_BYTES if copies > 1 else 0
    if isinstance(program.schedule, TransposeSchedule):
        return work.steps * program.turned_pitch
    return {
        "total": work.chunks * work.slots,
        "result": work.slots,
        "saved": work.spots,
        "turned": work.spots,
        "column_block": work.spots,
        "column_total": work.tasks * work.spots,
    }[array.role]


def _tasks(work: Work, phase: Phase) -> int:
    if phase.role == "bins":
        return ceil_div(work.bins, MERGED_BINS) if work.tasks > 1 or work.replicas > 1 else 1
    if phase.role == "merge":
        return ceil_div(work.units // work.chunks, work.merged_per_task)
    return 1 if phase.role == "columns" else work.tasks * work.slices
