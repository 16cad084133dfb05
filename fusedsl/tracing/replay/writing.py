"""Writes a stretch out as a Python function, or as the body of a loop."""

from __future__ import annotations

import contextlib
import itertools
import keyword
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import numpy as np

from fusedsl.graph.builder import shape, strides
from fusedsl.graph.facts import Facts
from fusedsl.graph.source import Source, tuple_of
from fusedsl.graph.symbolic import Expr, given
from fusedsl.runtime.arrays import is_writeable, layout_of
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.streams import chosen
from fusedsl.tracing.replay.steps import MISS, Effect, Explanation, Guard, Launch, Read, Registers

_MAX_UNPACKED = 8
# Whatever reads a DeviceArray sends for its kernels, so to store one is safe. To store a tensor is not.
_QUIET_TYPES = frozenset([DeviceArray, bool, int, float, np.float64, str])


def registers_in(variables: dict[str, Any], first: int) -> Registers:
    values: list[Any] = []
    while (name := f"r{first + len(values)}") in variables:
        values.append(variables[name])
    return tuple(values)


class StretchWriter:
    _may_search = "True"

    def __init__(self, stretch: Any, signature: str = "given") -> None:
        self._stretch, self._source = stretch, Source(signature)
        self._made: list[str] = []

    def function(self) -> Callable[[Registers], Any]:
        stretch, source = self._stretch, self._source
        self._unpack()
        self._steps("given")
        if stretch.result:
            source.line(f"return {source.number(stretch.result[0])}")
        elif stretch.released:
            source.line(f"return {source.hold(stretch.handback)}(given + {tuple_of(self._made)})")
        else:
            me = source.hold(stretch)
            source.line(f"outcome = (child := {me}.children[0]).run(given := given + {tuple_of(self._made)})")
            source.line(f"return {me}.follow(given, child) if outcome is {source.hold(MISS)} else outcome")
        return source.build()

    def size_function(self) -> Callable[[Registers], int | None]:
        """One that only reads, and gives the size of the largest ndarray, or None if a check fails."""
        source, checks = self._source, self._stretch.checks
        arrays = {at: each.operand.args[0] for at, each in enumerate(checks) if _admits_ndarray(each)}
        of_arguments = len(list(itertools.takewhile(lambda check: type(check) is Guard, checks)))
        self._unpack()
        with source.block("try:"):
            for check in checks[: max(of_arguments, max(arrays, default=0) + 1)]:
                if isinstance(check, Guard):
                    source.line(f"if not {self._test(check)}: return None")
                else:
                    self._call(check)
        source.line("except Exception: return None")
        source.line("largest = 0")
        for array in map(source.number, arrays.values()):
            source.line(f"if {array}.size > largest: largest = {array}.size")
        source.line("return largest")
        return source.build()

    def _unpack(self) -> None:
        if 0 < (count := self._stretch.first_register) <= _MAX_UNPACKED:
            for at in range(count):
                self._source.bind(given(at), f"v{at}")
            self._source.line(f"{tuple_of(f'v{at}' for at in range(count))} = given")

    def _checks(self) -> None:
        stretch, source = self._stretch, self._source
        launch = next((step for step in stretch.effects if type(step) is Launch), None)
        # What a read raises, the body must meet in its own frames, where its handlers are.
        with source.block("try:"):
            for check in stretch.checks:
                self._check(check)
            if launch:
                source.line(f"inputs = {tuple_of(map(source.number, launch.operands))}")
                self._lookup(launch)
        source.line(f"except Exception: return {self._miss('something that it read is gone')}")

    def _steps(self, registers: str) -> None:
        stretch, source = self._stretch, self._source
        self._checks()
        with source.block("try:"):
            for step in stretch.effects:
                if isinstance(step, Launch):
                    done, results = self._register(), tuple_of(self._register() for _ in step.results)
                    source.line(f"{results} = {step.plans.run_code(source)}; {done} = None")
                else:
                    if type(step) is Effect and stretch.is_of_turn:
                        self._pause_batches(step)
                    self._call(step)
        failed = f"{source.hold(stretch.failed)}({registers}, locals(), error)"
        source.line(f"except Exception as error: return {failed}")

    def _pause_batches(self, effect: Effect) -> None:
        """Other code must not meet an array whose kernels a loop still holds back."""
        source = self._source
        types = tuple_of(f"type({source.number(each)})" for each in effect.stored or ())
        is_seen = "" if effect.stored is None else f" and not {source.hold(_QUIET_TYPES)}.issuperset({types})"
        source.line(f"if (batcher := {source.hold(chosen)}.batcher){is_seen}: batcher.pause()")

    def _check(self, check: Read | Guard) -> None:
        self._guard(check) if isinstance(check, Guard) else self._call(check)

    def _register(self) -> str:
        register = self._stretch.first_register + len(self._made)
        self._made.append(name := f"r{register}")
        self._source.bind(given(register), name)
        return name

    def _miss(self, why: Explanation) -> str:
        return self._source.hold(MISS)

    def _guard(self, guard: Guard) -> None:
        self._source.line(f"if not {self._test(guard)}: return {self._miss(guard.why)}")

    def _test(self, guard: Guard) -> str:
        source = self._source
        expected = (source.refer if guard.test == "==" else source.hold)(guard.expected)
        operand = guard.operand
        is_type = operand.op is type
        value = f"type({source.number(operand.args[0])})" if is_type else source.number(operand)
        return f"{value} {guard.test} {expected}"

    def _lookup(self, launch: Launch) -> None:
        def explain(registers: Registers) -> str:
            return launch.plans.explain(list(Facts(registers).peek_all(launch.operands)))

        inputs = [self._source.number(operand) for operand in launch.operands]
        launch.plans.write_lookup(self._source, inputs, self._miss(explain), self._may_search)

    def _call(self, step: Read | Effect) -> None:
        source, operands = self._source, step.operands
        if step.function is getattr and len(operands) == 2 and _is_plain_name(operands[1]):
            text = f"{source.number(operands[0])}.{operands[1]}"
        else:
            text = source.call(step.function, operands)
        source.line(f"{self._register()} = {text}")


class ExplanationWriter(StretchWriter):
    """Writes the checks alone. The function gives the one that fails, and the registers read before it."""

    def function(self) -> Callable[[Registers], Any]:
        self._unpack()
        self._checks()
        self._source.line(f"return {self._miss('something that it read keeps changing')}")
        return self._source.build()

    def _miss(self, why: Explanation) -> str:
        hold = self._source.hold
        return f"{hold(why)}, {hold(registers_in)}(locals(), {self._stretch.first_register})"


class TurnsWriter(StretchWriter):
    """For a stretch that is a whole turn of a loop, and has no effect but its launch.

    What cannot differ from turn to turn is read and checked in the first alone. The function that it writes
    takes the runner's head, items, state and fixed values. It gives the next state, and an item that it
    could not serve or else None. If the launch raises, it gives a `Stop`.
    """

    _may_search = "is_first"  # new shapes go back to the runner, which counts them

    def __init__(self, stretch: Any, first_item: int, items: int, carried: int) -> None:
        super().__init__(stretch, "head, items, state, fixed")
        self._varying = [given(at) for at in range(first_item, first_item + items + carried)]
        self._item, self._state = (
            tuple_of(f"v{e.attr}" for e in part) for part in (self._varying[:items], self._varying[items:])
        )
        self._marks: dict[Expr, bool] = dict.fromkeys(self._varying, True)
        self._windows: set[Expr] = set()  # that move from turn to turn, but keep their layout
        self._blanks = "None, " * len(self._varying)

    def function(self) -> Callable[..., Any]:
        source = self._source
        for register in self._varying:
            source.bind(register, f"v{register.attr}")
        source.line(f"given, is_first = (*head, {self._blanks}*fixed), True")
        with source.block("for item in items:"):
            source.line(f"{self._item}, {self._state} = item, state")
            self._steps("(*head, *item, *state, *fixed)")
            source.line(f"state, is_first = {source.number(self._stretch.result[0])}[1], False")
            source.line(f"{'del ' + ', '.join(self._results) if self._results else 'pass'}")
        source.line("return state, None")
        return source.build()

    @property
    def _results(self) -> list[str]:
        """Those of the effects, which `Stretch.failed` must not find left from the turn before."""
        return self._made[len([step for step in self._stretch.checks if type(step) is Read]) :]

    def _varies(self, operand: Any) -> bool:
        if type(operand) is Expr and operand not in self._marks:
            is_layout = (
                operand.op in (shape, strides, is_writeable, layout_of) and operand.args[0] in self._windows
            )
            self._marks[operand] = not is_layout and any(map(self._varies, operand.args))
        return type(operand) is Expr and self._marks[operand]

    def _unless_repeated(self, varies: bool, test: str = "is_first") -> Any:
        return contextlib.nullcontext() if varies else self._source.block(f"if {test}:")

    def _check(self, check: Read | Guard) -> None:
        if isinstance(check, Guard):
            varies = self._varies(check.operand)
        else:
            varies = not check.is_stable or any(map(self._varies, check.operands))
            self._marks[given(check.register)] = varies
            if check.keeps_layout and not self._varies(check.operands[0]):
                self._windows.add(given(check.register))
        with self._unless_repeated(varies):
            super()._check(check)

    def _lookup(self, launch: Launch) -> None:
        moving: Iterable[Any] = (launch.operands[slot] for slot in launch.plans.array_slots())
        with self._unless_repeated(
            any(self._varies(x) and x not in self._windows for x in moving), "is_first or entry.steering"
        ):
            super()._lookup(launch)

    def _miss(self, why: Explanation) -> str:
        return "state, item"


def _admits_ndarray(check: Any) -> TypeGuard[Guard]:
    return type(check) is Guard and check.operand.op is type and check.expected is np.ndarray


def _is_plain_name(name: Any) -> bool:
    return type(name) is str and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
