"""Column sums beside row reductions: each task sums its own rows, and a last phase adds the tasks."""

from __future__ import annotations

from collections.abc import Sequence

from fusedsl.codegen.cpu.loops import row_steps, run_points
from fusedsl.codegen.cpu.rows import run_rows, task_range
from fusedsl.codegen.cpu.scope import Scope
from fusedsl.codegen.cpu.vectors import Registers
from fusedsl.schedule.cpu.passes import Pass
from fusedsl.schedule.cpu.work import COLUMN_SUM_ROWS


def run_rows_with_column_sums(root: Scope) -> None:
    frame = root.frame
    function, work, lanes = frame.function, frame.work, frame.program.lanes
    sums = {at: frame.accumulators[at] for at in frame.body.column_sums}
    with function.loop(frame.first_task, frame.end_task, name="task") as task:
        with function.loop(0, work.spots, lanes, "clear") as spot:
            for at, accumulator in sums.items():
                frame.store_fields("column_total", at, task * work.spots + spot, lanes, accumulator.start())
                frame.store_fields("column_block", at, spot, lanes, accumulator.open())
        with function.spans(*task_range(frame, task, task + 1), COLUMN_SUM_ROWS, "band") as (first, end):
            run_rows(root, first, end)
            with function.loop(0, work.spots, lanes, "flush") as spot:
                entry = task * work.spots + spot
                for at, accumulator in sums.items():
                    total = frame.load_fields("column_total", at, entry, lanes)
                    block = frame.load_fields("column_block", at, spot, lanes)
                    closed = accumulator.close(block, total, frame.emit.size(end - first))
                    frame.store_fields("column_total", at, entry, lanes, accumulator.merge(total, closed))
                    frame.store_fields("column_block", at, spot, lanes, accumulator.open())


def store_columns(root: Scope) -> None:
    frame, work = root.frame, root.frame.work
    stores = frame.program.passes.column_stores

    def visit(points: Sequence[Scope]) -> None:
        (point,) = points
        for at in frame.body.column_sums:
            accumulator = frame.accumulators[at]
            total = Registers(frame.emit, accumulator.start(), point.lanes)
            with frame.function.loop(0, work.tasks, name="task") as task:
                part = frame.load_fields("column_total", at, task * work.spots + point.spot, point.lanes)
                total.set(accumulator.merge(total.get(), part))
            point.values[at] = accumulator.finish(total.get())
        point.store(stores)

    row = root.enter(dict.fromkeys(frame.axes.outer, 0))
    run_points([row], 0, row_steps(frame), Pass((), (), (), (), (), ()), visit)
