"""A function's traces, as a tree of stretches.

A *stretch* first reads and checks, which changes nothing, and then has its effects. Its children are the
ways in which calls have gone on from there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedsl.runtime.hollow import hollows_for
from fusedsl.support.lazy import cached_property
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.support.walks import reachable
from fusedsl.tracing.replay.steps import MISS, Effect, Explanation, Guard, Launch, Read, Registers
from fusedsl.tracing.replay.writing import ExplanationWriter, StretchWriter, registers_in

MAX_CHILDREN = 64


class Stop(NamedTuple):
    """Where a replay had to end. The body takes over from there."""

    stretch: Stretch  # the last that had effects
    registers: Registers
    why: str
    error: Exception | None = None  # that the effect after the last register raised


def _is_no_tuple(container: Any) -> bool:
    return not isinstance(container, tuple)


def inside_tuples(value: Any) -> list[Any]:
    return leaves_of(value, _is_no_tuple)


def hollowed(registers: Sequence[Any], dead: Sequence[int]) -> list[Any]:
    """With hollow arrays in those registers, each of which has an array or a tuple with some of them."""
    values = list(registers)
    hollows = hollows_for(values[at] for at in dead if _is_no_tuple(values[at]) and values[at].size)
    for at in dead:
        values[at] = map_leaves(lambda leaf: hollows.get(id(leaf), leaf), values[at], _is_no_tuple)
    return values


class Handback:
    """A replay that has left its frames, which would keep the arrays that its latest stretch releases."""

    def __init__(self, stretch: Stretch, registers: Registers) -> None:
        self.stretch, self.registers = stretch, tuple(hollowed(registers, stretch.released))


def resumed(outcome: Any) -> Any:
    """What a replay comes to in the end."""
    while type(outcome) is Handback:
        registers, outcome.registers = outcome.registers, ()
        outcome = outcome.stretch.follow(registers)
    return outcome


class Stretch:
    def __init__(self, parent: Stretch | None, first_register: int) -> None:
        self.parent, self.first_register = parent, first_register
        self.is_of_turn: bool = bool(parent and parent.is_of_turn)
        self.checks: list[Read | Guard] = []
        self.effects: list[Read | Effect | Launch] = []
        self.choices: list[Any] = []  # those made while it was recorded, which a new run must make again
        self.result: list[Any] = []  # the operand that is returned, if the call ends here
        self.released: Sequence[int] = ()  # the registers that are made hollow at its end
        self.gain = 0  # of a first stretch: that of the run which made it, as `Effort` counts
        self.children: tuple[Stretch, ...] = ()  # the one that served last comes first
        self.run: Callable[[Registers], Any] = self._first_run

    @property
    def latest(self) -> Stretch:
        """The child that served last, or else this. Another thread may drop the children at any time."""
        return children[0] if (children := self.children) else self

    def adopt(self, child: Stretch) -> None:
        self.children = (child, *self.children[: MAX_CHILDREN - 1])

    def size(self) -> int:
        return len(reachable([self], lambda stretch: stretch.children))

    def lineage(self) -> list[Stretch]:
        path, stretch = [], self
        while stretch.parent:  # a path may be longer than Python's stack
            path.append(stretch)
            stretch = stretch.parent
        return path[::-1]

    def follow(self, registers: Registers, tried: Stretch | None = None) -> Any:
        """Goes on with the child whose checks hold. The result is the call's, a `Stop` or a `Handback`."""
        children = self.children
        for child in children:
            if child is not tried and (outcome := child.run(registers)) is not MISS:
                if child is not children[0] and self.children is children:
                    at = children.index(child)
                    self.children = (child, *children[:at], *children[at + 1 :])
                return outcome
        why, read = children[0].failed_check(registers) if children else ("it was the first call", ())
        return Stop(self, registers, why if isinstance(why, str) else why((*registers, *read)))

    @cached_property
    def failed_check(self) -> Callable[[Registers], tuple[Explanation, Registers]]:
        return ExplanationWriter(self).function()

    @cached_property
    def largest_array(self) -> Callable[[Registers], int | None]:
        return StretchWriter(self).size_function()

    def _first_run(self, registers: Registers) -> Any:
        """A stretch that no later call comes to is never compiled."""
        self.run = StretchWriter(self).function()
        return self.run(registers)

    def handback(self, registers: Registers) -> Handback:
        return Handback(self, registers)

    def failed(self, registers: Registers, variables: dict[str, Any], error: Exception) -> Stop:
        return Stop(self, (*registers, *registers_in(variables, len(registers))), "an effect raised", error)
