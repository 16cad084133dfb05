"""A function's traces, as a tree of stretches. Each is written out as one Python function.

A *register* holds one value of a call: an argument, something that was read, or the result of an effect.
An *operand* is an expression over registers, or else a constant. A *stretch* first reads and checks, which
changes nothing, and then has its effects. Its children are the ways in which calls have gone on from there.
"""

from __future__ import annotations

import keyword
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from fusedsl.graph.facts import Facts
from fusedsl.graph.source import Source, tuple_of
from fusedsl.graph.symbolic import given, pack

MAX_CHILDREN = 64
Registers = tuple[Any, ...]
Explanation = str | Callable[[Registers], str]


class Read(NamedTuple):
    """Changes nothing that existed before."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    register: int
    key: Hashable  # by which a later run of the body finds it


class Guard(NamedTuple):
    operand: Any
    test: str  # "is", "is not" or "=="
    expected: Any
    why: Explanation  # if it fails


class Effect(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    register: int
    may_raise: bool  # whether the result may be `Raised`


class Plans(Protocol):
    """Finds the launch-ready plan of one program."""

    def write_lookup(self, source: Source, inputs: list[str], miss: str) -> str:
        """Writes code that returns `miss` if none fits. The result is code that runs the one found."""

    def explain(self, inputs: list[Any]) -> str: ...


class Launch(NamedTuple):
    """The first effect of its stretch. Its own register marks it as done, and those of its results follow."""

    plans: Plans
    operands: tuple[Any, ...]
    register: int
    results: tuple[Hashable, ...]  # a tag for each
    flush: int  # the number of the flush that it is for


class Raised(NamedTuple):
    error: Exception


class Stop(NamedTuple):
    """Where a replay had to end. The body takes over from there."""

    stretch: Stretch  # the last that had effects
    registers: Registers
    why: str
    error: Exception | None = None  # that the effect after the last register raised


class _Miss(NamedTuple):
    why: Explanation
    registers: Registers = ()


class Stretch:
    def __init__(self, parent: Stretch | None, first_register: int) -> None:
        self.parent, self.first_register = parent, first_register
        self.checks: list[Read | Guard] = []
        self.effects: list[Read | Effect | Launch] = []
        self.choices: list[Any] = []  # those made while it was recorded, which a new run must make again
        self.result: list[Any] = []  # the operand that is returned, if the call ends here
        self.children: tuple[Stretch, ...] = ()  # the one that served last comes first
        self.run: Callable[[Registers], Any] = self._first_run

    def adopt(self, child: Stretch) -> None:
        self.children = (child, *self.children[: MAX_CHILDREN - 1])

    def size(self) -> int:
        return 1 + sum(child.size() for child in self.children)

    def lineage(self) -> list[Stretch]:
        return [*self.parent.lineage(), self] if self.parent else []

    def follow(self, registers: Registers) -> Any:
        """Goes on with the child whose checks hold. The result is the call's, or a `Stop`."""
        children, first_miss = self.children, None
        for child in children:
            outcome = child.run(registers)
            if type(outcome) is not _Miss:
                if first_miss and self.children is children:
                    self.children = (child, *(each for each in children if each is not child))
                return outcome
            first_miss = first_miss or outcome
        why, read = first_miss or ("it was the first call", ())
        return Stop(self, registers, why if isinstance(why, str) else why((*registers, *read)))

    def _first_run(self, registers: Registers) -> Any:
        """A stretch that no later call comes to is never compiled."""
        self.run = _Writer(self).function()
        return self.run(registers)

    def _failed(self, registers: Registers, variables: dict[str, Any], error: Exception) -> Stop:
        return Stop(self, (*registers, *_registers_in(variables, len(registers))), "an effect raised", error)


def _registers_in(variables: dict[str, Any], first: int) -> Registers:
    values: list[Any] = []
    while (name := f"r{first + len(values)}") in variables:
        values.append(variables[name])
    return tuple(values)


class _Writer:
    def __init__(self, stretch: Stretch) -> None:
        self._stretch, self._source = stretch, Source("given")
        self._made: list[str] = []

    def function(self) -> Callable[[Registers], Any]:
        stretch, source = self._stretch, self._source
        launch = next((step for step in stretch.effects if type(step) is Launch), None)
        # What a read raises, the body must meet in its own frames, where its handlers are.
        with source.block("try:"):
            for check in stretch.checks:
                self._guard(check) if isinstance(check, Guard) else self._call(check)
            run = self._lookup(launch) if launch else ""
        source.line(f"except Exception: return {source.hold(_Miss('something that it read is gone'))}")
        with source.block("try:"):
            for step in stretch.effects:
                if isinstance(step, Launch):
                    done = self._register()
                    source.line(f"{tuple_of(self._register() for _ in step.results)} = {run}; {done} = None")
                else:
                    self._call(step)
        source.line(
            f"except Exception as error: return {source.hold(stretch._failed)}(given, locals(), error)"
        )
        if stretch.result:
            source.line(f"return {source.number(stretch.result[0])}")
        else:
            source.line(f"return {source.hold(stretch.follow)}(given + {tuple_of(self._made)})")
        return source.build()

    def _register(self) -> str:
        register = self._stretch.first_register + len(self._made)
        self._made.append(name := f"r{register}")
        self._source.bind(given(register), name)
        return name

    def _miss(self, why: Explanation) -> str:
        if isinstance(why, str):
            return self._source.hold(_Miss(why))
        read = f"{self._source.hold(_registers_in)}(locals(), {self._stretch.first_register})"
        return f"{self._source.hold(_Miss)}({self._source.hold(why)}, {read})"

    def _guard(self, guard: Guard) -> None:
        source = self._source
        expected = (source.refer if guard.test == "==" else source.hold)(guard.expected)
        source.line(
            f"if not {source.number(guard.operand)} {guard.test} {expected}: return {self._miss(guard.why)}"
        )

    def _lookup(self, launch: Launch) -> str:
        def explain(registers: Registers) -> str:
            return launch.plans.explain(list(Facts(registers).peek_all(launch.operands)))

        inputs = [self._source.number(operand) for operand in launch.operands]
        return launch.plans.write_lookup(self._source, inputs, self._miss(explain))

    def _call(self, step: Read | Effect) -> None:
        text = _inlined(step.function, step.operands, names := [*map(self._source.number, step.operands)])
        text = text or f"{self._source.hold(step.function)}({', '.join(names)})"
        self._source.line(f"{self._register()} = {text}")


def _inlined(function: Any, operands: Sequence[Any], names: list[str]) -> str | None:
    if function is getattr and len(operands) == 2 and _is_plain_name(operands[1]):
        return f"{names[0]}.{operands[1]}"
    if function is operator.getitem:
        return f"{names[0]}[{names[1]}]"
    return tuple_of(names) if function is pack else None


def _is_plain_name(name: Any) -> bool:
    return type(name) is str and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
