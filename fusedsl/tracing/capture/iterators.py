"""Iterators that the interpreter can advance by itself, because each step of theirs passes the gate."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusedsl.graph.symbolic import Expr
from fusedsl.tracing.bytecode.operations import MISSING
from fusedsl.tracing.capture import polyfills
from fusedsl.tracing.capture.attributes import overrides
from fusedsl.tracing.capture.gate import SEQUENCES, SETS, Gate
from fusedsl.tracing.capture.recipes import Remade, compiled_base
from fusedsl.tracing.capture.values import MAX_ITEMS, is_builtin
from fusedsl.tracing.numbers import SymbolicNumber, force, peek, symbolic


class Pulled(Remade):
    """Draws on an iterator that is outside, or the user's own."""

    def __init__(self, gate: Gate, source: Any) -> None:
        self._gate, self.source = gate, source

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        gate = self._gate
        has_left = gate.objects.find(self)  # so its real counterpart has taken over
        item = Pulled(gate, self).advance() if has_left else self.advance()
        return item if gate.session.is_open else gate.settled(item)

    def advance(self) -> Any:
        if (item := self._gate.call(next, self.source, MISSING)) is MISSING:
            raise StopIteration
        return item

    def recipe(self) -> tuple[Any, ...]:
        return _advancing, self.source


def _advancing(source: Any) -> Any:
    """The user's `__iter__` may rewind, so a loop must not call it again."""
    return source if is_builtin(type(source)) else map(next, itertools.repeat(source))


class Indexed(Pulled):
    """Goes through a sequence by position."""

    position = 0

    def remaining(self) -> Any:
        return self._gate.call(len, self.source) - self.position

    def advance(self) -> Any:
        gate, items = self._gate, self.source
        if force(self.remaining()) <= 0:
            self.source, self.position = (), 0
            raise StopIteration
        self.position += 1
        if type(items) is SymbolicNumber and _has_fixed_steps(symbolic(items)):
            items = peek(items)
        is_subclass = not is_builtin(type(items)) and isinstance(items, SEQUENCES)
        item_at = compiled_base(type(items)).__getitem__ if is_subclass else operator.getitem
        return gate.call(item_at, items, self.position - 1)

    def recipe(self) -> tuple[Any, ...]:
        return _resumed, self.source, self.position


class Queued(Indexed):
    """Goes through a deque. Once that may have changed, a real iterator takes over, for it alone can tell."""

    _successor: Pulled | None = None

    def __init__(self, gate: Gate, queue: Any) -> None:
        super().__init__(gate, queue)
        self._real = gate.objects.admit(gate.recorder.build(iter, gate.operand(queue)), "an iterator")
        self._effects = gate.recorder.python_effects

    def advance(self) -> Any:
        gate = self._gate
        if not self._successor and (entry := gate.objects.find(self.source)):
            gate.journal.before_reading_all(entry)
            if gate.recorder.python_effects != self._effects:
                maker, *args = self.recipe()
                self._successor = Pulled(gate, gate.call_externally(maker, args, {}, only_holds=True))
        return self._successor.advance() if self._successor else super().advance()

    def recipe(self) -> tuple[Any, ...]:
        if self._successor:
            return self._successor.recipe()
        return (itertools.islice, self._real, self.position, None) if self.source != () else super().recipe()


def is_window_of_arrays(gate: Gate, value: Any) -> bool:
    """Whether it is a deque of arrays to trace through. On the host, that pays once its length is steady."""
    if type(value) is not collections.deque or not (entry := gate.objects.find(value)):
        return False
    gate.journal.before_reading_all(entry)
    is_full = gate.recorder.read(_is_full_of_arrays, entry.operand)
    return bool(gate.recorder.guard_value(is_full, f"{entry.label} has filled up, or is no longer full"))


def _is_full_of_arrays(queue: collections.deque[Any]) -> bool:
    if not (queue and hasattr(type(queue[0]), "__dlpack__")):
        return False
    return type(queue[0]) is not np.ndarray or (len(queue) == queue.maxlen and len(queue) <= MAX_ITEMS)


class Keys(Indexed):
    """Goes through a snapshot of a dict's keys or of a set, and raises as Python does if they change."""

    _successor: Pulled | None = None

    def __init__(self, gate: Gate, container: Any) -> None:
        if entry := gate.objects.find(container):
            gate.journal.before_reading_all(entry)
            self._listed: Any = gate.recorder.read(_listed, entry.operand)
            keys = gate.objects.admit(self._listed, f"the keys of {entry.label}")
        else:
            keys = self._listed = _listed(container)
        super().__init__(gate, keys)
        self._entry, self._effects = entry, gate.recorder.python_effects
        self._watched = None if overrides(type(container), "__len__") else container
        # It keeps in step, for only it can tell how a loop goes on over a dict whose keys have changed.
        self._real = _resumed(gate.objects.real(container), 0)

    def advance(self) -> Any:
        if self._successor:
            return self._successor.advance()
        watched, has_ended = self._watched, force(self.remaining()) <= 0
        if isinstance(watched, collections.OrderedDict):
            if not has_ended and (self._has_other_size() or self._has_other_keys()):
                raise RuntimeError("OrderedDict mutated during iteration")
        elif watched is not None and self._has_other_size():
            raise RuntimeError(
                f"{'dictionary' if isinstance(watched, dict) else 'Set'} changed size during iteration"
            )
        elif isinstance(watched, dict) and self._has_other_keys():
            return self._handed_over().advance()
        with contextlib.suppress(RuntimeError):  # in a fast-forward, later effects have happened
            next(self._real, None)
        self._watched = None if has_ended else watched
        return super().advance()

    def _handed_over(self) -> Pulled:
        gate, real = self._gate, self._real
        gate.recorder.give_up("it changes the keys of a dict that it is going through")
        source = gate.objects.admit(gate.recorder.build(lambda: real), "an iterator") if self._entry else real
        self._successor = Pulled(gate, source)
        return self._successor

    def _has_other_size(self) -> bool:
        return bool(self._gate.call(len, self._watched) != self._gate.call(len, self.source))

    def _has_other_keys(self) -> bool:
        recorder = self._gate.recorder
        if not self._entry:
            return _ends_otherwise(self._watched, self._listed)
        if recorder.python_effects == self._effects or not self._gate.session.is_open:
            return False
        has_changed = recorder.read(_ends_otherwise, self._entry.operand, self._listed)
        return bool(recorder.guard_value(has_changed, f"the keys of {self._entry.label} changed"))

    def recipe(self) -> tuple[Any, ...]:
        if self._successor:
            return self._successor.recipe()
        # A real iterator notices a change. But an own set may be remade in another order.
        is_watched = isinstance(self._watched, dict) or self._gate.is_shut(self._watched)
        return _resumed, self._watched if is_watched else self.source, self.position


def _listed(container: Any) -> tuple[Any, ...]:
    return tuple(container if type(container) is dict else compiled_base(type(container)).__iter__(container))


def _ends_otherwise(mapping: Any, keys: tuple[Any, ...]) -> bool:
    """A new key comes last."""
    return bool(keys) and next(compiled_base(type(mapping)).__reversed__(mapping)) is not keys[-1]


def _has_fixed_steps(expr: Any) -> bool:
    """Whether it is a range of which only the end varies."""
    return (
        type(expr) is Expr
        and expr.op is range
        and Expr not in map(type, expr.args[::2] if expr.args[1:] else ())
    )


def _resumed(items: Any, position: int) -> Iterator[Any]:
    iterator: Iterator[Any] = (
        compiled_base(type(items)).__iter__(items)
        if isinstance(items, (*SEQUENCES, *SETS, dict))
        else iter(items)
    )
    next(itertools.islice(iterator, position, position), None)
    return iterator


class Reversed(Pulled):
    """Goes back through a list, which may change on the way."""

    def __init__(self, gate: Gate, items: list[Any]) -> None:
        super().__init__(gate, items)
        self.place = force(gate.call(len, items)) - 1

    def advance(self) -> Any:
        if not 0 <= self.place < force(self._gate.call(len, self.source)):
            self.place = -1
            raise StopIteration
        self.place -= 1
        return self._gate.call(operator.getitem, self.source, self.place + 1)

    def recipe(self) -> tuple[Any, ...]:
        return _reversed_from, self.source, self.place


def _reversed_from(items: list[Any], place: int) -> Any:
    iterator: Any = reversed(items)
    iterator.__setstate__(place)
    return iterator


class Pooled(Pulled):
    """One of those in `itertools` that keep all their items, where no stand-in could be replaced."""

    position = 0

    def __init__(self, gate: Gate, make: Callable[[], Iterator[Any]]) -> None:
        super().__init__(gate, make())
        self._make = make

    def advance(self) -> Any:
        self.position += 1
        return next(self.source)

    def recipe(self) -> tuple[Any, ...]:
        return _made_and_resumed, self._make, self.position


def _made_and_resumed(make: Callable[[], Iterator[Any]], position: int) -> Iterator[Any]:
    return _resumed(make(), position)


class Remembering(Pulled):
    """A `cycle` or a `pairwise`, which keeps items that it has drawn: all of them, or the latest."""

    position = 0

    def __init__(self, gate: Gate, kind: Any, source: Any) -> None:
        super().__init__(gate, source)
        self._kind, self._kept = kind, list[Any]()
        self._items = kind(map(functools.partial(_kept_in, self._kept, kind is itertools.cycle), source))

    def advance(self) -> Any:
        self.position += self._kind is itertools.cycle
        return next(self._items)

    def recipe(self) -> tuple[Any, ...]:
        return _rejoined, self._kind, tuple(self._kept), self.source, self.position


def _kept_in(kept: list[Any], keeps_all: bool, item: Any) -> Any:
    kept[len(kept) if keeps_all else 0 :] = [item]
    return item


def _rejoined(kind: Any, kept: tuple[Any, ...], source: Any, position: int) -> Iterator[Any]:
    return _resumed(kind(itertools.chain(kept, source)), position)


class Callback(Remade):
    """A function for compiled code to call."""

    def __init__(self, gate: Gate, function: Any) -> None:
        self._gate, self._function = gate, function

    def __call__(self, *args: Any) -> Any:
        return self._gate.call(self._function, *args)

    def recipe(self) -> tuple[Any, ...]:
        return functools.partial, self._function


class View(Remade):
    """A dict's keys, values or items."""

    def __init__(self, gate: Gate, mapping: Any, name: str) -> None:
        self._gate, self._mapping, self._name = gate, mapping, name

    def __len__(self) -> Any:
        return self._gate.call(len, self._mapping)

    def __iter__(self) -> Iterator[Any]:
        gate, keys = self._gate, Keys(self._gate, self._mapping)
        if self._name == "keys":
            return keys
        lookup = dict.__getitem__ if self._name == "values" else polyfills.item_under
        return map(Callback(gate, functools.partial(lookup, self._mapping)), keys)

    def recipe(self) -> tuple[Any, ...]:
        return getattr(compiled_base(type(self._mapping)), self._name), self._mapping
