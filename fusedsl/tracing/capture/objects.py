"""The objects that came from outside the body, each with the operand that finds it in a later call.

All others are the body's *own*: it made them, so they are the same in every call that passes the guards.
"""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusedsl.graph.dtypes import is_fusable
from fusedsl.graph.source import written_as
from fusedsl.graph.symbolic import Expr, call
from fusedsl.runtime.arrays import ARRAY_TYPES, Spec, can_be_input
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array
from fusedsl.runtime.kinds import kind_of
from fusedsl.runtime.kinds.kind import MEMORY_MAPS
from fusedsl.support.keys import exact_key
from fusedsl.support.trees import is_container
from fusedsl.tracing import lazy
from fusedsl.tracing.capture.values import (
    BOUND_C_METHODS,
    MAX_ITEMS,
    is_constant,
    is_fixed,
    is_known_by_name,
    is_plain_tuple,
    is_short_tuple,
    is_value,
)
from fusedsl.tracing.numbers import SymbolicNumber, named
from fusedsl.tracing.proxy import Proxy
from fusedsl.tracing.replay.explaining import changed_value
from fusedsl.tracing.session import Session
from fusedsl.tracing.sites import identifier

_ARRAY_PROTOCOLS = ("__array__", "__array_ufunc__", "__array_function__")


class DeviceScalar(NamedTuple):
    """Carries a scalar from one turn of a loop to the next. A bare 0-d array would act otherwise in `+=`."""

    array: Any


@dataclass(eq=False)
class Entry:
    seen: Any  # what the body holds: the object itself, a proxy, or after a fast-forward an own double
    operand: Any
    label: str
    is_argument: bool = False  # or inside one, where an array stays on its device


def can_be_symbolic(value: Any) -> bool:
    if isinstance(value, np.generic):
        return is_value(value) and is_fusable(value.dtype) and value.dtype != bool
    return type(value) in (int, float, complex)


def _compared_in_pairs(names: Sequence[str]) -> str:
    return " and ".join(f"{a} is not {b}" for a, b in itertools.combinations(names, 2))


@written_as(lambda *names: _compared_in_pairs(names) if len(names) <= 5 else None)
def _are_distinct(*objects: Any) -> bool:
    return len(set(map(id, objects))) == len(objects)


class Objects:
    def __init__(self, session: Session, runs_hooks: Callable[[Any], bool]) -> None:
        self.runs_hooks = runs_hooks  # whether a code object is a rewritten one
        self._session, self._recorder = session, session.recorder
        self._entries: dict[int, Entry] = {}  # by the ids of the real object and of what is seen
        self._admitted: dict[Expr, Any] = {}
        self._by_type: dict[type, list[Expr]] = {}  # the operands of those that later calls may replace
        self._made_tuples: dict[int, Any] = {}  # by the body, or by what it called
        self._unchecked: dict[type, None] = {}

    def forget(self) -> None:
        self._entries, self._admitted, self._made_tuples = {}, {}, {}

    def proxies(self) -> list[Proxy]:
        """Each as often as this refers to it."""
        held = (*(entry.seen for entry in {*self._entries.values()}), *self._admitted.values())
        return [each for each in held if type(each) is Proxy]

    def forget_proxies(self, is_unused: Callable[[Proxy], bool]) -> None:
        """An array that turns up again gets a new proxy."""
        self._forget(lambda seen: type(seen) is Proxy and is_unused(seen))

    def forget_made_tuples(self) -> None:
        """They would keep their proxies. Whether two tuples are one is chance, so each may be made again."""
        made, self._made_tuples = self._made_tuples, {}
        self._forget(lambda seen: id(seen) in made)

    def note_made(self, value: Any) -> None:
        if is_short_tuple(value):
            self._made_tuples[id(value)] = value

    def _forget(self, is_gone: Callable[[Any], bool]) -> None:
        gone = {operand for operand, seen in self._admitted.items() if is_gone(seen)}
        self._entries = {key: each for key, each in self._entries.items() if not is_gone(each.seen)}
        self._admitted = {operand: seen for operand, seen in self._admitted.items() if operand not in gone}
        self._by_type = {kind: [x for x in each if x not in gone] for kind, each in self._by_type.items()}

    def replaced_cells(self) -> list[tuple[Any, Any]]:
        """Each of the body's own, with the one that a replay made in its place."""
        seen = (entry.seen for entry in dict.fromkeys(self._entries.values()) if type(entry.seen) is CellType)
        return [(cell, self.real(cell)) for cell in seen if self.real(cell) is not cell]

    def find(self, value: Any) -> Entry | None:
        entry = self._entries.get(id(value))
        if entry is None and issubclass(type(value), type | ModuleType) and not is_constant(value):
            return self.constant(value, value.__name__)  # the body makes none without a call to the outside
        return entry

    def real(self, value: Any) -> Any:
        entry = self._entries.get(id(value))
        return self._recorder.value(entry.operand) if entry else value

    def constant(self, value: Any, label: str) -> Entry:
        """For an object that the guards so far have fixed."""
        return self._entries.get(id(value)) or self.enter(Entry(value, value, label))

    def enter(self, entry: Entry) -> Entry:
        self._entries[id(self._recorder.value(entry.operand))] = entry
        self._entries.setdefault(id(entry.seen), entry)
        return entry

    def pin(self, value: Any) -> None:
        """Later calls must have this very object here."""
        if entry := self._entries.get(id(value)):
            self._recorder.guard(entry.operand, "is", self.real(value), f"{entry.label} is another object")

    def guard_identity(self, first: Entry, second: Any) -> None:
        """Later calls must repeat whether the operand gives that entry's object."""
        recorder, operands = self._recorder, (first.operand, second)
        is_same = recorder.value(first.operand) is recorder.value(second)
        why = f"{first.label} is {'no longer' if is_same else 'now'} known by a second name"
        variable, other = sorted(operands, key=lambda operand: type(operand) is not Expr)
        if type(other) is not Expr:
            recorder.guard(variable, "is" if is_same else "is not", other, why)
        elif variable is not other:
            recorder.guard(call(operator.is_, variable, other), "is", is_same, why)

    def admit_constant(self, value: Any, label: str) -> Any:
        """For a part of a constant that can never be swapped for another."""
        if is_fixed(value):
            return value
        if type(value) is tuple and len(value) <= MAX_ITEMS:
            return tuple(self.admit_constant(item, f"{label}[{at}]") for at, item in enumerate(value))
        if type(value) in (dict, FunctionType, ModuleType) or isinstance(value, type):
            return self.constant(value, label).seen
        return self.admit(self._recorder.read(operator.getitem, (value,), 0), label)

    def guard_distinct(self) -> None:
        """Before an effect. A fast-forward past it must find no two of these objects to be one."""
        for kind in self._unchecked:
            if len(operands := self._by_type[kind]) > 1:
                why = f"one {kind.__name__} is now known by two names"
                self._recorder.guard(call(_are_distinct, *operands), "is", True, why)
        self._unchecked = {}

    def admit(
        self, operand: Expr, label: str, *, is_symbolic: bool = False, is_argument: bool = False
    ) -> Any:
        """What the body gets for a register. Unless `is_symbolic`, a number is fixed until it changes."""
        if operand not in self._admitted:
            self._recorder.names.setdefault(operand.attr, label)
            self._admitted[operand] = self._seen(operand, label, is_symbolic or is_argument, is_argument)
        return self._admitted[operand]

    def _seen(self, operand: Expr, label: str, is_symbolic: bool, is_argument: bool) -> Any:
        session, recorder = self._session, self._recorder
        value, why = recorder.value(operand), partial(changed_value, label, operand.attr)
        kind: Any = type(value)
        # Whether two tuples are one is chance, and tells nothing.
        if (known := self._entries.get(id(value))) and not is_short_tuple(value):
            self.guard_identity(known, operand)
            return known.seen
        is_number = can_be_symbolic(value)
        if is_number or kind in (str, range):
            is_free = is_symbolic and (is_number or not is_argument)
            if is_free or recorder.varies(label, exact_key(value)):
                recorder.guard(call(type, operand), "is", kind, why)
                return named(SymbolicNumber(session, session.imported(operand), value), identifier(label))
        if is_value(value):
            return recorder.guard_value(operand, why)
        if kind in BOUND_C_METHODS and type(value.__self__) is np.ufunc:  # made anew each time
            recorder.guard(operand, "==", value, why)
            return value
        is_code = kind is FunctionType and (
            is_known_by_name(value)
            or not ((is_argument and value.__closure__) or recorder.varies(label, id(value)))
        )
        if is_code or is_constant(value) or issubclass(kind, type | ModuleType | enum.Enum):
            recorder.guard(operand, "is", value, why)
            return value if is_constant(value) else self.constant(value, label).seen
        recorder.guard(call(type, operand), "is", kind, why)
        if not (recorder.obstacle or is_plain_tuple(kind) or kind in (slice, MethodType)):
            self._by_type.setdefault(kind, []).append(operand)
            self._unchecked[kind] = None
        if kind is DeviceScalar:
            source = recorder.read(operator.getitem, operand, 0)
            return self.enter(
                Entry(self._proxy(source, label, is_argument, is_scalar=True), source, label)
            ).seen
        # A tensor that PyTorch makes in a call on ndarrays is for PyTorch to go on with.
        library = kind_of(value) if is_symbolic and not is_argument else None
        is_apart = library and not library.acts_as_ndarray and library not in session.kinds.values()
        seen = (
            value
            if is_apart and not session.devices - {"cpu"}
            else self._array(operand, value, label, is_argument)
        )
        if kind is slice or is_short_tuple(value):
            seen = self._taken_apart(operand, value, label, is_symbolic, is_argument)
            if not value:
                return seen  # there is just one empty tuple
            if is_symbolic and not is_argument:
                self.note_made(seen)
        elif is_plain_tuple(kind):
            recorder.guard(
                call(operator.gt, call(len, operand), MAX_ITEMS), "is", True, f"{label} is shorter"
            )
        return self.enter(Entry(seen, operand, label, is_argument and is_container(kind))).seen

    def _taken_apart(
        self, operand: Expr, value: Any, label: str, is_symbolic: bool, is_argument: bool
    ) -> Any:
        recorder, admit = (
            self._recorder,
            partial(self.admit, is_symbolic=is_symbolic, is_argument=is_argument),
        )
        if type(value) is slice:
            names = ("start", "stop", "step")
            return slice(*(admit(recorder.read(getattr, operand, name), f"{label}.{name}") for name in names))
        recorder.guard(call(len, operand), "==", len(value), f"{label} has another length")
        fields = enumerate(getattr(value, "_fields", range(len(value))))
        items = [
            admit(recorder.read(tuple.__getitem__, operand, at), f"{label}[{name}]") for at, name in fields
        ]
        return tuple.__new__(type(value), items)

    # Arrays

    def _array(self, operand: Expr, value: Any, label: str, is_argument: bool) -> Any:
        """A proxy, or else `value`."""
        session, recorder, source = self._session, self._recorder, operand
        is_elsewhere = type(value) is Spec or (
            type(value) not in ARRAY_TYPES and any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS)
        )
        if is_elsewhere and (successor := session.executor.successor(value)) and not recorder.has_effects:
            session.unwind(successor=successor)
        if (deferrer := session.executor.deferrer) and deferrer.is_lazy(value):
            if is_argument and not recorder.has_effects and (obstacle := deferrer.obstacle(value)):
                session.unwind(reason=obstacle)
            return lazy.proxy_for(session, value, identifier(label))
        if kind := kind_of(value):
            traits = call(kind.traits, operand)
            recorder.guard(traits, "==", recorder.value(traits), f"{label} is now another kind of array")
            source = recorder.read(kind.view, operand)
        elif type(value) not in ARRAY_TYPES and is_device_array(value):
            source = recorder.read(as_device_array, operand)
        array = recorder.value(source)
        if can_be_input(array):
            if is_argument and kind is not MEMORY_MAPS and not session.kinds.get(array.device):
                session.kinds[array.device] = kind
            elif array.device != "cpu":  # with no argument there, what it captured decides
                session.kinds.setdefault(array.device, kind)
            return self._proxy(source, label, is_argument, original=value, origin=operand)
        if type(array) in ARRAY_TYPES:
            recorder.guard(call(can_be_input, source), "is", False, f"{label} has another type")
        if (
            is_argument
            and not recorder.has_effects
            and any(hasattr(type(array), p) for p in _ARRAY_PROTOCOLS)
        ):
            what = (
                f"an array of type {array.dtype}"
                if type(array) in ARRAY_TYPES
                else f"a {type(value).__name__}"
            )
            session.unwind(reason=f"{what} is not traced")
        return value

    def _proxy(
        self, source: Expr, label: str, is_argument: bool, *, is_scalar: bool = False, **fields: Any
    ) -> Proxy:
        session, array = self._session, self._recorder.value(source)
        self._recorder.names[source.attr] = name = identifier(label) or "array"
        if is_argument and (array.shape or array.device != "cpu"):
            session.devices.add(array.device)
        storage = session.mirror(
            source,
            name=name,
            is_captured=not is_argument,
            movable=not is_argument and array.device == "cpu",
            **fields,
        )
        session.described(storage)  # and so its type and rank are guarded
        return Proxy(session, storage, is_scalar=is_scalar)

    def window(self, source: Expr, whole: Proxy) -> Proxy:
        if source not in self._admitted:
            base = whole._storage
            fields = {"original": base.original, "origin": base.origin, "is_window": True}
            self._admitted[source] = window = self._proxy(source, base.name, False, **fields)
            window._storage.movable = base.movable
        return self._admitted[source]  # type: ignore[no-any-return]
