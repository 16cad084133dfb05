"""Carries out the reads and effects of one run of a body, and keeps them as a path of the tree.

After a replay has stopped, some effects have happened already. The body then *fast-forwards*: it runs from
its start, its reads and effects are answered from the replay's registers, and recording begins after them.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.graph.facts import Facts
from fusedsl.graph.symbolic import Expr, call, given, pack
from fusedsl.support.keys import exact_key
from fusedsl.tracing.replay.steps import Effect, Explanation, Guard, Launch, Raised, Read
from fusedsl.tracing.replay.tree import Stop, Stretch, hollowed

T = TypeVar("T")
MAX_STRETCHES = 128  # in one path
_VARIES = object()


class Recorder:
    def __init__(self, stop: Stop, history: dict[Hashable, Any]) -> None:
        """`history` holds what all the function's runs have seen, by the label of the place."""
        self.values = list(stop.registers)
        self.names: dict[int, str] = {}  # of registers
        self.history, self._facts = history, Facts(self.values)
        self.obstacle: str | None = stop.why if stop.error else None  # why this path cannot be kept
        self.effect_count = self.python_effects = 0  # with launches, and without
        self.results: list[int] = []  # the registers that its own launches and effects have filled
        self.bases: dict[Expr, Any] = {}  # of windows
        done = stop.stretch.lineage()
        steps = [step for stretch in done for step in (*stretch.checks, *stretch.effects)]
        count = len(self.values)
        self._reads = {
            step.key: step.register for step in steps if type(step) is Read and step.register < count
        }
        effects = (step for step in steps if isinstance(step, Effect | Launch))
        self._done = deque(step for step in effects if step.register < count)
        self._error = stop.error
        self._choices = deque(choice for stretch in done for choice in stretch.choices)
        self._new_choices: list[Any] = []  # since the latest effect
        self._guarded: set[Hashable] = set()
        self._occurrences: Counter[Hashable] = Counter()
        self._path = [Stretch(stop.stretch, count)]
        self.has_effects = bool(self._done or stop.error)

    @property
    def is_behind(self) -> bool:
        """Whether it is fast-forwarding."""
        return bool(self._done or self._error)

    def give_away(self, register: Expr) -> Any:
        """Its value, which this run no longer holds."""
        value, self.values[register.attr] = self.values[register.attr], None
        self._facts.assume(register, None)
        return value

    def forget(self) -> None:
        self.values, self._error = [], None
        self._facts.forget_inputs()

    def release(self, dead: Sequence[int]) -> None:
        """Makes those registers hollow. It is an effect, so no read from before it is met again."""
        is_done = self.is_behind
        self.effect(pack, stored=())
        if not is_done:
            self.values[:] = hollowed(self.values, dead)
            for register in dead:
                self._facts.assume(given(register), self.values[register])
            self._path[-1].released = dead
            self._for_checks()

    def break_count(self) -> int:
        return len(self._path) - 1

    def step_count(self) -> int:
        return sum(len(stretch.checks) + len(stretch.effects) for stretch in self._path)

    def value(self, operand: Any) -> Any:
        return self._facts.peek(operand)

    def give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def keep(self, result: Any) -> list[Stretch]:
        """Ends the path with the return of this operand, and adds it to the tree if it can be replayed."""
        self._path[-1].result = [result]
        for stretch in reversed(self._path) if not self.obstacle else ():
            assert stretch.parent
            stretch.parent.adopt(stretch)
        return self._path[-1].lineage()

    # Choices

    def choose(self, decide: Callable[[], T]) -> T:
        """For a decision that depends on earlier calls."""
        if self.is_behind and self._choices:
            return self._choices.popleft()  # type: ignore[no-any-return]
        self._new_choices.append(choice := decide())
        return choice

    def _file_choices(self) -> None:
        """With the effect that follows them. A fast-forward that ends before it makes them anew."""
        self._path[-1].choices += self._new_choices
        self._new_choices = []

    def varies(self, label: Hashable, key: Hashable) -> bool:
        """Whether the place with this label has been seen to hold two values."""

        def decide() -> bool:
            if self.history.setdefault(label, key) != key:
                self.history[label] = _VARIES
            return self.history[label] is _VARIES

        return self.choose(decide)

    # Reads and guards

    def read(self, function: Callable[..., Any], *operands: Any, is_new: bool = False, **traits: Any) -> Expr:
        """If its result `is_new` each time, two equal reads are not merged. `traits` are those of `Read`."""
        has_arrays = any(
            hasattr(type(self.value(x)), "__dlpack__")
            for x in operands
            if type(x) is Expr or type(x) is np.ndarray
        )
        traits = {"is_stable": not (is_new or has_arrays)} | traits
        key = self._key(function, operands, is_new, traits["is_stable"] and not has_arrays)
        if key not in self._reads and (key, Raised) not in self._reads:
            outcome = _attempt(function, *self._present(operands))
            is_raised = type(outcome) is Raised
            called: Any = (
                (_attempt, (function, *operands), 0, (key, Raised))
                if is_raised
                else (function, operands, 0, key)
            )
            step = Read(*called, **traits)
            self._reads[step.key] = self._register(outcome, self._for_checks().checks, step)
        if key not in self._reads:
            self._check_outcome(given(self._reads[key, Raised]))
        return given(self._reads[key])

    def build(self, function: Callable[..., Any], *operands: Any, made: Any = None) -> Expr:
        """Makes a new object, in a way that cannot fail. This run uses the one that is `made`, if given."""
        key = self._key(None, (), True)  # by its place in the order alone
        if key not in self._reads:
            stretch, value = self._path[-1], function(*self._present(operands)) if made is None else made
            steps = stretch.effects or stretch.checks
            self._reads[key] = self._register(value, steps, Read(function, operands, 0, key))
        return given(self._reads[key])

    def guard(self, operand: Any, test: str, expected: Any, why: Explanation) -> None:
        key = operand, test, expected if test == "==" else id(expected)
        if type(operand) is Expr and key not in self._guarded:
            self._guarded.add(key)
            if not self.is_behind:
                self._for_checks().checks.append(Guard(operand, test, expected, why))

    def guard_value(self, operand: Any, why: Explanation) -> Any:
        """Later calls must have an equal value here, which cannot change."""
        value = self.value(operand)
        if type(operand) is not Expr:
            return value
        kind = type(value)
        if value is None or kind is bool:
            self.guard(operand, "is", value, why)
            return value
        self.guard(call(type, operand), "is", kind, why)
        if kind in (int, str) or (kind is float and abs(value) > 0) or issubclass(kind, np.integer):
            self.guard(operand, "==", value, why)
        else:
            self.guard(call(exact_key, operand), "==", exact_key(value), why)
        return value

    def _key(
        self, function: Any, operands: Sequence[Any], is_new: bool, outlives_launches: bool = False
    ) -> Hashable:
        key = (
            self.python_effects if outlives_launches else -1 - self.effect_count,
            function,
            *map(_operand_key, operands),
        )
        if not is_new:
            return key
        self._occurrences[key] += 1
        return key, self._occurrences[key]

    def _present(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        if self._error and not self._done:  # the replay failed to build this
            self._next_done()
        if self.is_behind:
            raise FusionError("the body did not repeat what it did in an earlier call with the same values")
        return self._facts.peek_all(operands)

    def _register(self, value: Any, steps: list[Any], step: Read | Effect) -> int:
        steps.append(step._replace(register=len(self.values)))
        self.values.append(value)
        return len(self.values) - 1

    def _for_checks(self) -> Stretch:
        if self._path[-1].effects:
            self._path.append(Stretch(self._path[-1], len(self.values)))
            if len(self._path) > MAX_STRETCHES:
                self.give_up(f"it has more than {MAX_STRETCHES} breaks in one call")
        return self._path[-1]

    def _check_outcome(self, outcome: Expr) -> None:
        value = self.value(outcome)
        self.guard(call(_error_type, outcome), "is", _error_type(value), "a call raised in another way")
        if type(value) is Raised:
            raise value.error

    # Effects

    def effect(
        self, function: Callable[..., Any], *operands: Any, perform: Any = None, stored: Any = None
    ) -> Expr:
        """`perform` does the same for this run alone, if that must differ."""
        self.python_effects += 1
        self.effect_count, self.has_effects = self.effect_count + 1, True
        if self.is_behind:
            step = self._next_done()
            assert isinstance(step, Effect), "a run of the body repeats the order of its effects"
            register, may_raise = step.register, step.may_raise
        else:
            outcome = _attempt(perform or function, *self._facts.peek_all(operands))
            may_raise = type(outcome) is Raised
            function = partial(_attempt, function) if may_raise else function
            register = self._register(
                outcome, self._path[-1].effects, Effect(function, operands, 0, may_raise, stored)
            )
            self.results.append(register)
            self._file_choices()
        if may_raise:
            self._check_outcome(given(register))
        return given(register)

    def launch(self, step: Launch, run: Callable[[], Sequence[Any]]) -> dict[Hashable, Expr]:
        """The registers of the results, by their tags."""
        stretch = self._for_checks()
        self.effect_count, self.has_effects = self.effect_count + 1, True
        step = step._replace(register=len(self.values))
        try:
            self.values += [None, *run()]
        except Exception:
            self.give_up("one of its kernels or library calls raises")
            raise
        stretch.effects.append(step)
        self.results += range(step.register + 1, len(self.values))
        self._file_choices()
        return _tagged(step)

    def launched(self, flush: int, has_work: bool) -> dict[Hashable, Expr]:
        """As `launch`, while fast-forwarding."""
        step = self._done[0] if self._done else None
        if (isinstance(step, Launch) and step.flush == flush) or (step is None and has_work):
            self.effect_count += 1
            return _tagged(self._next_done())
        return {}

    def _next_done(self) -> Any:
        if self._done:
            return self._done.popleft()
        error, self._error = self._error, None
        assert error
        raise error


def _tagged(step: Launch) -> dict[Hashable, Expr]:
    return {tag: given(register) for register, tag in enumerate(step.results, step.register + 1)}


def _operand_key(operand: Any) -> Hashable:
    kind = type(operand)
    if issubclass(kind, tuple):
        return tuple(map(_operand_key, operand))
    if kind is slice:
        return kind, *map(_operand_key, (operand.start, operand.stop, operand.step))
    is_value = kind in (Expr, int, float, complex, str, bytes, range, frozenset) or issubclass(
        kind, np.generic | np.dtype
    )
    return exact_key(operand) if is_value else (id(operand),)


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:  # noqa: BLE001  # `_check_outcome` raises it again
        return Raised(error)


def _error_type(outcome: Any) -> type | None:
    return type(outcome.error) if type(outcome) is Raised else None
