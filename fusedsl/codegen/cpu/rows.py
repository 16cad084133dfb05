"""The phases that take units of rows through their passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from fusedsl.codegen.cpu.branches import row_test
from fusedsl.codegen.cpu.frame import Frame
from fusedsl.codegen.cpu.function import Size
from fusedsl.codegen.cpu.loops import Visitor, row_steps, run_lanes
from fusedsl.codegen.cpu.scope import Scope
from fusedsl.codegen.cpu.sweeps import run_scans, run_sweep, start_totals
from fusedsl.codegen.cpu.turned_rows import turn_in, turn_out
from fusedsl.codegen.cpu.vectors import Registers, Vector


class Unit(NamedTuple):
    root: Scope
    indices: dict[int, Size]  # of the outer axes; on a tiled one, the tile's number
    chunk: Size
    slot: Size  # where its first row lies in the arrays of totals and results


def task_range(frame: Frame, first_task: Size, end_task: Size) -> tuple[Size, Size]:
    work = frame.work
    return first_task * work.units_per_task, frame.function.least(end_task * work.units_per_task, work.units)


def run_rows(root: Scope, first: Size, end: Size) -> None:
    """Every pass of the units from `first` to `end`, each of which holds whole rows."""
    program = root.frame.program
    with _units(root, first, end, chunked=False) as unit:
        if not program.loops.tiled:
            _each_row(unit, _passes_in_registers)
            return
        for number in range(len(program.passes.sweeps)):
            _accumulate(unit, number, 0, root.frame.work.steps)
            _conclude(unit, number)


def run_chunks(root: Scope, number: int) -> None:
    """One pass over chunks of split rows."""
    frame, work = root.frame, root.frame.work
    with _units(root, *task_range(frame, frame.first_task, frame.end_task), chunked=True) as unit:
        first = unit.chunk * work.chunk
        end = frame.function.least(first + work.chunk, work.steps)
        (_scan_chunk if frame.body.scans and number else _accumulate)(unit, number, first, end)


def merge_chunks(root: Scope, number: int) -> None:
    frame, work = root.frame, root.frame.work
    end = frame.function.least(frame.end_task * work.merged_per_task, work.units // work.chunks)
    with _units(root, frame.first_task * work.merged_per_task, end, chunked=False) as unit:
        if frame.body.scans:
            _carry_totals(unit)
        else:
            _conclude(unit, number)


@contextmanager
def _units(root: Scope, first: Size, end: Size, chunked: bool) -> Iterator[Unit]:
    frame, work, axes, loops = root.frame, root.frame.work, root.frame.axes, root.frame.program.loops
    counts = {axis: work.tiles if axis == axes.vector else frame.extents[axis] for axis in axes.outer}
    if axes.neighbour is not None:
        counts[axes.neighbour] = (counts[axes.neighbour] + (loops.row_tile - 1)) // loops.row_tile
    extents = [*counts.values(), *[work.chunks] * chunked]
    with frame.function.walk(extents, first, end, "unit") as (position, digits):
        chunk = digits.pop() if chunked else 0
        slot = (position // work.chunks if chunked else position) * work.tile if loops.split else 0
        yield Unit(root, dict(zip(counts, digits, strict=True)), chunk, slot)


def _each_row(unit: Unit, visit: Visitor, masked_only: bool = False) -> None:
    frame = unit.root.frame
    function, loops, axes = frame.function, frame.program.loops, frame.axes
    rows = [unit.root.enter({axis: index for axis, index in unit.indices.items() if axis != axes.vector})]
    if axes.neighbour is not None and loops.row_tile > 1:
        # Past the end the last row is repeated, which only stores its results again.
        first, last = unit.indices[axes.neighbour] * loops.row_tile, frame.extents[axes.neighbour] - 1
        indices = [function.least(first + row, last) for row in range(loops.row_tile)]
        rows = [rows[0].enter({axes.neighbour: index}) for index in indices]
    if not loops.across:
        visit(rows)
        return
    start = unit.indices[axes.vector] * frame.work.tile

    def visit_lanes(offset: Size, lanes: int, mask: Vector | None) -> None:
        vectors = [row.enter_lanes(start + offset, lanes, mask) for row in rows]
        for vector in vectors:
            vector.slot = offset
        visit(vectors)

    count = function.least(frame.extents[axes.vector] - start, frame.work.tile)
    run_lanes(frame, count, visit_lanes, masked_only)


def _passes_in_registers(rows: Sequence[Scope]) -> None:
    frame = rows[0].frame
    passes = frame.program.passes
    for row in rows:
        # A row of one element may be updated in place, and must be read before that.
        row.hoist(store.value for store in passes.row_stores)
    turn_in(rows[0])
    for sweep in passes.sweeps:
        totals = [start_totals(row, sweep.folds) for row in rows]
        run_sweep(rows, totals, sweep, 0, row_steps(frame))
        for row, row_totals in zip(rows, totals, strict=True):
            row.values.update(
                {at: frame.accumulators[at].finish(total.get()) for at, total in row_totals.items()}
            )
    turn_out(rows[0])
    for row in rows:
        row.store(passes.row_stores)


def _load_results(unit: Unit, row: Scope, passes_done: int) -> None:
    frame = row.frame
    for sweep in frame.program.passes.sweeps[:passes_done]:
        for at in sweep.folds:
            (row.values[at],) = frame.load_fields("result", at, unit.slot + row.slot, row.lanes)


def _accumulate(unit: Unit, number: int, first: Size, end: Size) -> None:
    """Leaves the totals of these steps of one pass in scratch memory."""
    frame = unit.root.frame
    function, sweep, tiled = frame.function, frame.program.passes.sweeps[number], frame.program.loops.tiled
    test = row_test(frame, sweep) if tiled else None
    # Steps that may be skipped go one at a time, or one that is taken would bring its whole band along.
    band = None if not tiled else frame.work.block if test is None else 1
    with function.spans(first, end, band, "band" if test is None else "test") as (start, stop):

        def visit(rows: Sequence[Scope]) -> None:
            (row,) = rows
            _load_results(unit, row, number)
            totals, entry = (
                start_totals(row, sweep.folds),
                unit.chunk * frame.work.slots + unit.slot + row.slot,
            )
            if tiled:
                with function.when(function.compare(start, "!=", first)):
                    for at, total in totals.items():
                        total.set(frame.load_fields("total", at, entry, row.lanes))
            run_sweep(
                rows, [totals], sweep, start, stop, function.compare(start, "==", first) if tiled else None
            )
            for at, total in totals.items():
                frame.store_fields("total", at, entry, row.lanes, total.get())

        with function.when(None if test is None else _is_step_needed(unit, test, first, start)):
            _each_row(unit, visit)


def _is_step_needed(unit: Unit, test: int, first: Size, step: Size) -> ir.Value:
    """Whether `test` holds there. The first step starts the totals, and so always is."""
    frame = unit.root.frame
    function, swept = frame.function, frame.axes.swept
    outer = {axis: index for axis, index in unit.indices.items() if axis != frame.axes.vector}
    indices = function.unravel([frame.extents[axis] for axis in swept], step)
    (holds,) = unit.root.enter(outer | dict(zip(swept, indices, strict=True))).evaluate([test])
    return function.builder.or_(function.compare(step, "==", first), frame.emit.any_lane(holds))


def _carry_totals(unit: Unit) -> None:
    """Replaces each chunk's total of a scan by that of the chunks before it."""
    frame, work = unit.root.frame, unit.root.frame.work
    carries = start_totals(unit.root, frame.body.scans)
    with frame.function.loop(0, work.chunks, name="chunk") as chunk:
        for at, carry in carries.items():
            own = frame.load_fields("total", at, chunk * work.slots + unit.slot, 1)
            frame.store_fields("total", at, chunk * work.slots + unit.slot, 1, carry.get())
            carry.set(frame.accumulators[at].fold(carry.get(), own))


def _scan_chunk(unit: Unit, number: int, first: Size, end: Size) -> None:
    """It repeats the steps that made its total, so its last value is the one that the next starts from."""
    frame, row = unit.root.frame, unit.root.enter(unit.indices)
    sweep, entry = frame.program.passes.sweeps[number], unit.chunk * frame.work.slots + unit.slot
    before = {at: frame.load_fields("total", at, entry, 1) for at in sweep.folds}
    run_scans(row, start_totals(row, sweep.folds), sweep, first, end, before)


def _conclude(unit: Unit, number: int) -> None:
    """Turns the totals of one pass into results, and after the last reduction stores the rows."""
    frame = unit.root.frame
    passes, work = frame.program.passes, frame.work
    folds = passes.sweeps[number].folds
    if not folds or frame.body.scans:
        return

    def visit(rows: Sequence[Scope]) -> None:
        (row,) = rows
        entry = unit.slot + row.slot
        _load_results(unit, row, number)
        for at in folds:
            accumulator = frame.accumulators[at]
            total = Registers(frame.emit, frame.load_fields("total", at, entry, row.lanes), row.lanes)
            if frame.program.loops.split:
                with frame.function.loop(1, work.chunks, name="chunk") as chunk:
                    part = frame.load_fields("total", at, chunk * work.slots + entry, row.lanes)
                    total.set(accumulator.merge(total.get(), part))
            row.values[at] = accumulator.finish(total.get())
            frame.store_fields("result", at, entry, row.lanes, (row.values[at],))
        if not any(later.folds for later in passes.sweeps[number + 1 :]):
            row.store(passes.row_stores)

    _each_row(unit, visit, masked_only=True)
