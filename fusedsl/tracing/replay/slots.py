"""Ties the inputs of the program that is being recorded to the recorder's operands.

A program numbers its inputs from 0, as *slots*, so that equal programs can share their plans.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusedsl.graph.facts import Facts
from fusedsl.graph.symbolic import Expr, call, given, mark_dependents, substituted
from fusedsl.runtime.arrays import (
    is_traceable,
    is_writeable,
    layout_of,
    may_overlap,
    overlapping_pairs,
)
from fusedsl.tracing.replay.explaining import changed_guard, changed_layout
from fusedsl.tracing.replay.recorder import Recorder

_BOUNDS_OVERLAP = np.may_share_memory.__wrapped__  # type: ignore[attr-defined]  # with no dispatch
_MAX_COMPARED_IN_PAIRS = 48  # past this many pairs, sorting by address is quicker


def _overlaps(watched: int, *arrays: Any) -> frozenset[tuple[int, int]]:
    return frozenset(overlapping_pairs(arrays, range(len(arrays)), range(watched)))


class Slots:
    def __init__(self, recorder: Recorder, facts: Facts) -> None:
        self._recorder, self._facts = recorder, facts
        self.sources: list[Any] = []  # the operand of each slot
        self._places: dict[Expr, int] = {}
        self._imports: dict[Expr, Any] = {}
        self._exports: dict[Expr, Any] = {}
        self._varying: dict[Expr, bool] = {}
        self._exported_guards = 0

    def add(self, source: Any) -> int:
        if type(source) is Expr and source in self._places:
            return self._places[source]
        if type(source) is Expr:
            self._places[source] = len(self.sources)
        self.sources.append(source)
        self._facts.inputs.append(self._recorder.value(source))  # type: ignore[attr-defined]
        return len(self.sources) - 1

    def name(self, slot: int) -> str:
        source = self.sources[slot]
        return self._recorder.names.get(source.attr, "array") if type(source) is Expr else "constant"

    def exported(self, number: Any) -> Any:
        return substituted(number, self.sources.__getitem__, self._exports)

    def imported(self, operand: Any, on_slot: Callable[[int], None]) -> Any:
        def slot_for(register: int) -> Expr:
            on_slot(slot := self.add(given(register)))
            return given(slot)

        return substituted(operand, slot_for, self._imports)

    def varies(self, number: Any, arrays: Mapping[int, Any]) -> bool:
        """Whether it can differ between calls whose arrays have the same shapes and strides."""
        if type(number) is Expr and number not in self._varying:
            mark_dependents(
                [number],
                lambda e: e.op is is_writeable or (e.op == "given" and e.attr not in arrays),
                self._varying,
            )
        return type(number) is Expr and self._varying[number]

    # Guards

    def export_guards(self, arrays: Mapping[int, Any]) -> None:
        """Has each call check all that was assumed so far. A launch checks sizes once for each shape."""
        recorder = self._recorder
        for slot in arrays:
            if type(source := self.sources[slot]) is Expr:
                layout = call(layout_of, source)
                why = partial(changed_layout, self.name(slot), source.attr)
                recorder.guard(layout, "==", recorder.value(layout), why)
        for expr, expected in itertools.islice(self._facts.guards.items(), self._exported_guards, None):
            self._export(expr, expected)
        self._exported_guards = len(self._facts.guards)

    def export_number_guards(self, arrays: Mapping[int, Any]) -> dict[Expr, Any]:
        """The result is the other guards, those on sizes."""
        sizes = {}
        for expr, expected in self._facts.guards.items():
            if self.varies(expr, arrays):
                self._export(expr, expected)
            else:
                sizes[expr] = expected
        return sizes

    def _export(self, expr: Expr, expected: Any) -> None:
        operand = self.exported(expr)
        self._recorder.guard(
            operand, "==", expected, partial(changed_guard, operand, expected, self._recorder.names)
        )

    def _overlap_test(self, a: Any, b: Any) -> Any:
        """For windows on arrays that lie apart, it is enough that those do."""
        recorder, bases = self._recorder, [self._recorder.bases.get(each, each) for each in (a, b)]
        operands = (a, b) if may_overlap(*map(recorder.value, bases)) else bases
        are_plain = all(type(x) is np.ndarray and is_traceable(x) for x in map(recorder.value, operands))
        return call(_BOUNDS_OVERLAP if are_plain else may_overlap, *operands)

    def guard_overlaps(self, watched: Sequence[Any], others: Sequence[Any]) -> None:
        """Later calls must repeat which of these arrays share memory with a watched one."""
        first = [each for each in watched if type(each) is Expr]
        arrays = list(dict.fromkeys([*first, *(each for each in others if type(each) is Expr)]))
        if len(first) * len(arrays) > _MAX_COMPARED_IN_PAIRS:
            tests = [call(_overlaps, len(first), *arrays)]
        else:
            tests = [self._overlap_test(a, b) for at, a in enumerate(first) for b in arrays[at + 1 :]]
        for test in tests:
            self._recorder.guard(test, "==", self._recorder.value(test), "other arrays share memory")
