"""What is kept of a run of the body, so that later calls can skip it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusedsl.graph.program import Program
from fusedsl.graph.source import Source
from fusedsl.graph.symbolic import Expr, mark_dependents
from fusedsl.runtime.arrays import ARRAY_TYPES, is_writeable, may_overlap, overlapping_pairs
from fusedsl.runtime.kinds import ResultKinds, note_writes
from fusedsl.tracing.outputs import Maker, Outputs
from fusedsl.tracing.watcher import Watcher

SIZES_CHANGED = "a size or number changed"
_MAX_COMPARED_IN_PAIRS = 16  # past this many arrays, sorting by address is quicker


@dataclass(eq=False)
class Trace:
    """All that a call needs in order to skip the body."""

    program: Program
    # Checks what a plan's key does not cover. It appends the program's other inputs to the list of
    # leaves and returns None, or returns what has changed.
    admit: Callable[[list[Any]], str | None]
    fits: Callable[[list[Any]], bool | None]  # checks the sizes of admitted inputs
    guards: dict[Expr, Any]
    make_outputs: Maker
    names: list[str]
    kinds: ResultKinds  # of the arguments, whose libraries' streams a call runs on
    returns_captured_array: bool


def keep(
    watcher: Watcher, outputs: Outputs, leaves: Sequence[Any], names: list[str], kinds: ResultKinds
) -> Trace:
    session, source = watcher.session, watcher.source
    program, inputs = session.program(), session.inputs
    others = [
        watcher.captured.get(slot) or source.refer(inputs[slot]) for slot in range(len(leaves), len(inputs))
    ]
    source.line(f"given += [{', '.join(others)}]" if others else "pass")
    arrays = [slot for slot in [*range(len(leaves)), *watcher.captured] if type(inputs[slot]) in ARRAY_TYPES]
    _guard_overlaps(watcher, arrays, set(arrays) if watcher.compares_identity else set(program.written))
    guards = session.facts.guards
    varies: dict[Expr, bool] = {}  # from one call to the next, under one plan's key
    mark_dependents(guards, lambda expr: program.is_number(expr) or expr.op is is_writeable, varies)
    sizes = Source("given")
    sizes.require({expr: value for expr, value in guards.items() if not varies[expr]})
    sizes.line("return True")
    source.require({expr: value for expr, value in guards.items() if varies[expr]}, otherwise=SIZES_CHANGED)
    make = _noting_writes(outputs.make, [outputs.original(storage) for storage in session.changed])
    admit, fits = watcher.build(), sizes.build()
    return Trace(program, admit, fits, guards, make, names, kinds, outputs.has_captured_array)


def _guard_overlaps(watcher: Watcher, arrays: list[int], watched: set[int]) -> None:
    """Later calls must repeat which of these inputs share memory with a watched one."""
    inputs, hold, changed = watcher.session.inputs, watcher.root, "other arrays share memory"
    if len(watched) > _MAX_COMPARED_IN_PAIRS:
        found = hold(overlapping_pairs(inputs, arrays, watched))
        watcher.require(
            f"{hold(overlapping_pairs)}(given, {hold(arrays)}, {hold(watched)}) == {found}", changed
        )
        return
    for a, b in itertools.combinations(arrays, 2):
        if a in watched or b in watched:
            overlap = f"{hold(may_overlap)}(given[{a}], given[{b}])"
            watcher.require(f"{overlap} == {may_overlap(inputs[a], inputs[b])}", changed)


def _noting_writes(make: Maker, written: list[Maker]) -> Maker:
    def note_and_make(*sources: Sequence[Any]) -> Any:
        note_writes([original(*sources) for original in written])
        return make(*sources)

    return note_and_make if written else make
