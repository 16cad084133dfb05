"""Prints a program as an LLVM module, with one function for each phase."""

from __future__ import annotations

from contextlib import nullcontext

from llvmlite import ir

from fusedsl.codegen.cpu.columns import run_rows_with_column_sums, store_columns
from fusedsl.codegen.cpu.frame import Frame
from fusedsl.codegen.cpu.rows import merge_chunks, run_chunks, run_rows, task_range
from fusedsl.codegen.cpu.scatters import each_task, merge_bins
from fusedsl.codegen.cpu.scope import Scope
from fusedsl.codegen.cpu.transposes import run_turned_tiles
from fusedsl.schedule.cpu.program import Phase, Program
from fusedsl.schedule.cpu.schedules import TransposeSchedule


def print_module(program: Program) -> str:
    module = ir.Module(program.body.kind)
    module.triple = program.target.triple
    for phase in program.phases:
        frame = Frame(module, phase.name, program)
        _write_phase(Scope(frame), phase)
        frame.function.builder.ret_void()
    return f"; {program.schedule.describe()}\n{module}"


def _write_phase(root: Scope, phase: Phase) -> None:
    frame, program = root.frame, root.frame.program
    if phase.role == "columns":
        store_columns(root)
        return
    if phase.role == "bins":
        merge_bins(root)
        return
    if phase.role == "merge":
        merge_chunks(root, phase.sweep)
        return

    sweeps = [program.passes.sweeps[phase.sweep]] if phase.role == "chunks" else program.passes.sweeps
    root.hoist(at for sweep in sweeps for at in sweep.wanted)
    with each_task(root) if frame.body.scatters else nullcontext():
        if isinstance(program.schedule, TransposeSchedule):
            run_turned_tiles(root, program.schedule.tile_axis)
        elif phase.role == "chunks":
            run_chunks(root, phase.sweep)
        elif frame.body.column_sums:
            run_rows_with_column_sums(root)
        else:
            run_rows(root, *task_range(frame, frame.first_task, frame.end_task))
    if program.streamed and sweeps[-1].stores:
        frame.memory.fence()
