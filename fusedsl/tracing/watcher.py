"""Sees all that a function reaches besides its arguments, and writes a guard for each thing.

The function runs as a copy whose globals, cells and attributes come through `watch`. If it reaches
nothing that cannot be guarded, later calls that pass the guards may skip its body.
"""

from __future__ import annotations

import contextlib
import functools
import keyword
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusedsl.graph.source import Source
from fusedsl.graph.symbolic import exact_key
from fusedsl.graph.trees import assemble, children, is_container, refill, same_items
from fusedsl.runtime.arrays import is_traceable, signature_of
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array
from fusedsl.tracing import purity
from fusedsl.tracing.proxy import Proxy
from fusedsl.tracing.session import Session
from fusedsl.tracing.sites import identifier
from fusedsl.tracing.stand_ins import Globals, Watched, WatchedCallable
from fusedsl.tracing.substitutes import FUNCTIONS

MAX_GUARDED_ITEMS = 256  # checking a longer container would cost more than running the body


class Lent(NamedTuple):
    """A mutable container that the body was given, or given a copy of."""

    real: Any
    copy: Any
    keys: tuple[Any, ...] | None
    items: Sequence[Any]


class Watcher:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.source = Source("given")  # returns why the trace does not apply, or None if it does
        self.obstacle: str | None = None  # why the body must run on every call
        self.compares_identity = False
        self.captured: dict[int, str] = {}  # code that finds the array for each of these inputs
        self.assigned: dict[int, dict[str, Any]] = {}  # attributes that the body set, with their owners
        self.lent: list[Lent] = []
        self.originals: dict[int, Any] = {}  # what each stand-in replaces
        self.stores: list[FunctionType] = []  # functions that ran uncopied and assign outside themselves
        self._seen: dict[int, tuple[Any, str, Any]] = {}  # by the id of the real object
        self._paths: dict[str, tuple[Any, Any]] = {}
        self._required: set[str] = set()
        self._roots: dict[int, str] = {}
        self._keys: dict[str, str] = {}
        self._globals: dict[int, Globals] = {}
        self.source.line("try:")
        self.source.indent *= 2

    # Writing guards

    def root(self, value: Any) -> str:
        if id(value) not in self._roots:
            self._roots[id(value)] = self.source.refer(value)
        return self._roots[id(value)]

    def key(self, name: str) -> str:
        return self._keys.get(name) or self._keys.setdefault(name, self.source.refer(name))

    def attribute(self, path: str, name: str) -> str:
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{path}.{name}" if is_plain else f"getattr({path}, {self.key(name)})"

    def require(self, test: str, otherwise: str) -> None:
        if test not in self._required and self.obstacle is None:
            self._required.add(test)
            self.source.line(f"if not ({test}): return {self.source.refer(otherwise)}")

    def give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def _named(self, path: str) -> str:
        name = f"p{len(self.source.lines)}"
        self.source.line(f"{name} = {path}")
        return name

    # Standing in

    def watch(self, value: Any, path: str, label: str) -> Any:
        """What the body gets in place of `value`. The code `path` finds its like in a later call."""
        if not self.session.is_open or id(value) in self.originals or isinstance(value, Proxy):
            return value
        if path in self._paths and self._paths[path][0] is value:
            return self._paths[path][1]
        result = self._stand_in(value, path, label)
        self._paths[path] = value, result
        return result

    def _stand_in(self, value: Any, path: str, label: str) -> Any:
        refer, changed = self.source.refer, f"{label} changed"
        if purity.is_value(value):
            same = f"{refer(exact_key)}({path}) == {refer(exact_key(value))}"
            self.require(
                f"{path} is {self.root(value)} or {same}" if type(value) is not int else same, changed
            )
            return value
        if purity.is_constant(value):
            self.require(f"{path} is {self.root(value)}", changed)
            return FUNCTIONS.get(value, value) if callable(value) else value
        if id(value) in self._seen:
            _, first, result = self._seen[id(value)]
            self.require(f"{path} is {first}", changed)
            return result
        path = self._named(path)
        self._seen[id(value)] = value, path, value  # what a cycle finds
        self.require(f"type({path}) is {self.root(type(value))}", changed)
        result = self._replacement(value, path, label)
        self._seen[id(value)] = value, path, result
        if result is not value:
            self.originals[id(result)] = value
        return result

    def _replacement(self, value: Any, path: str, label: str) -> Any:
        kind: type = type(value)
        if isinstance(value, ModuleType):
            self.require(f"{path} is {self.root(value)}", f"{label} changed")
            return Watched(self, value, path, label)
        if kind is FunctionType and not purity.is_library(value.__globals__.get("__name__")):
            return self._function(value, path, label)
        if kind is MethodType:
            function = self.watch(value.__func__, f"{path}.__func__", label)
            return MethodType(
                function, self.watch(value.__self__, f"{path}.__self__", label.rpartition(".")[0] or "self")
            )
        if kind is functools.partial:
            parts = [
                self.watch(getattr(value, name), f"{path}.{name}", label)
                for name in ("func", "args", "keywords")
            ]
            return functools.partial(parts[0], *parts[1], **parts[2])
        if isinstance(value, purity.Inlined):
            return self.watch(value.__wrapped__, f"{path}.__wrapped__", label)
        if kind is np.ndarray or is_device_array(value):
            return self._array(value, path, label)
        if kind in (tuple, list, dict, slice) or (is_container(kind) and isinstance(value, tuple)):
            return self._container(value, path, label)
        if kind in (set, frozenset) and all(map(purity.is_value, value)):
            self.require(f"{path} == {self.source.refer(frozenset(value))}", f"{label} changed")
            if kind is set:
                self.give_up(f"it reaches the set {label}, which it may change")
            return value
        if isinstance(value, type) and is_container(value) and purity.is_record(value):
            self.require(f"{path} is {self.root(value)}", f"{label} changed")
            self.watch_class(value)
            return value
        if purity.is_plain_instance(value):
            return (WatchedCallable if callable(value) else Watched)(self, value, path, label)
        self.give_up(f"it reaches {label}, which may have effects or change unseen")
        return value

    def watch_class(self, kind: type) -> None:
        """Guard a container's class, whose members the body reaches unseen through its instances."""
        if kind in (tuple, list, dict, slice):
            return
        if not purity.is_record(kind):
            self.give_up(f"the methods of {kind.__name__} cannot be watched")
        for name in purity.class_values(kind):
            value = getattr(kind, name)
            if (
                self.watch(value, self.attribute(self.root(kind), name), f"{kind.__name__}.{name}")
                is not value
            ):
                self.give_up(f"{kind.__name__}.{name} cannot be watched")

    def _array(self, value: Any, path: str, label: str) -> Any:
        session = self.session
        array = value if type(value) is np.ndarray else as_device_array(value)
        if not is_traceable(array):
            self.give_up(f"it reaches {label}, an array of a type that is not traced")
            return value
        if array is not value:
            path = self._named(f"{self.source.refer(as_device_array)}({path})")
        signature = self.source.refer(signature_of(array))
        self.require(
            f"{self.source.refer(signature_of)}({path}) == {signature}", f"{label} changed shape or type"
        )
        real = session.host.workable(array) if session.has_flushed else array
        name = identifier(label.rpartition(".")[2]) or "captured"
        storage = session.mirror(real, name=name, original=value, movable=array.device == "cpu")
        # Code that we cannot see may hold it too.
        storage.exposed = self.obstacle is not None and array.device == "cpu" and real is array
        storage.slot = session.new_input(real).attr
        self.captured[storage.slot] = path
        return Proxy(session, storage)

    def _container(self, value: Any, path: str, label: str) -> Any:
        keys, items = children(value)
        if len(items) > MAX_GUARDED_ITEMS:
            self.give_up(f"{label} holds more than {MAX_GUARDED_ITEMS} items")
            return self.lend(value, keys, items, items)
        self.watch_class(type(value))
        contents = self._named(f"{self.source.refer(children)}({path})")
        same_keys = f"{self.source.refer(exact_key)}({contents}[0]) == {self.source.refer(exact_key(keys))}"
        self.require(f"len({contents}[1]) == {len(items)} and {same_keys}", f"{label} changed")
        labels = [f"{label}[{key!r}]" for key in keys or range(len(items))]
        seen = [self.watch(item, f"{contents}[1][{at}]", labels[at]) for at, item in enumerate(items)]
        return self.lend(value, keys, items, seen)

    def lend(self, real: Any, keys: tuple[Any, ...] | None, items: Sequence[Any], seen: Sequence[Any]) -> Any:
        """The container that the body gets, with `seen` in place of `items`."""
        copy = real if same_items(items, seen) else assemble(type(real), keys, seen)
        if not isinstance(real, tuple | slice):
            self.lent.append(Lent(real, copy, keys, seen))
            self.originals[id(copy)] = real
        return copy

    def _function(self, function: FunctionType, path: str, label: str) -> Any:
        code, changed = function.__code__, f"{label} changed"
        scan = purity.scan(code)
        self.compares_identity |= scan.compares_identity
        if not scan.can_be_copied:
            self.give_up(f"{label} assigns a global or nonlocal name, or looks at its namespace")
            self.stores.append(function)
            return function
        space = function.__globals__
        self.require(
            f"{path}.__code__ is {self.root(code)} and {path}.__globals__ is {self.root(space)}", changed
        )
        if id(space) not in self._globals:
            self._globals[id(space)] = Globals(self, space)
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, self._globals[id(space)], function.__name__, None, cells)
        self._seen[id(function)] = function, path, copy
        contents = [self._cell_contents(cell) for cell in function.__closure__ or ()]
        assigned = _cells_assigned_by([value for each in contents for value in each])
        shared = list(cells)
        for at, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            if not contents[at]:
                self.give_up(f"{name} has no value yet")
            seen = [
                self.watch(value, f"{path}.__closure__[{at}].cell_contents", name) for value in contents[at]
            ]
            if same_items(seen, contents[at]) or id(cell) in assigned:
                shared[at] = cell  # so that it sees what others assign meanwhile
            for value in seen:
                cells[at].cell_contents = value
        copy = FunctionType(code, copy.__globals__, function.__name__, None, tuple(shared))
        copy.__defaults__ = self.watch(function.__defaults__, f"{path}.__defaults__", f"a default of {label}")
        copy.__kwdefaults__ = self.watch(
            function.__kwdefaults__, f"{path}.__kwdefaults__", f"a default of {label}"
        )
        copy.__qualname__, copy.__doc__, copy.__dict__ = (
            function.__qualname__,
            function.__doc__,
            function.__dict__,
        )
        if any(not name.startswith("__") for name in vars(function)):
            self.give_up(f"{label} has attributes")
        return copy

    @staticmethod
    def _cell_contents(cell: CellType) -> list[Any]:
        with contextlib.suppress(ValueError):
            return [cell.cell_contents]
        return []

    # After the body has run

    def changed_containers(self) -> list[Lent]:
        changed = []
        for lent in self.lent:
            keys, items = children(lent.copy)
            if keys != lent.keys or not same_items(items, lent.items):
                changed.append(lent)
        return changed

    def escapes(self) -> list[tuple[Callable[[Any], Any], Any]]:
        """What the body stored outside itself, each with a way to store its real value instead."""
        found: list[tuple[Callable[[Any], Any], Any]] = []
        for lent in self.changed_containers():
            self.give_up(f"it changes a {type(lent.real).__name__} that outlives the call")
            keys, items = children(lent.copy)
            found.append((functools.partial(refill, lent.real, keys), list(items)))
        for owners in self.assigned.values():
            stored = ((name, owner) for name, owner in owners.items() if hasattr(owner, name))
            found += [
                (functools.partial(setattr, owner, name), getattr(owner, name)) for name, owner in stored
            ]
        for function in self.stores:
            scan, space = purity.scan(function.__code__), function.__globals__
            found += [
                (functools.partial(space.__setitem__, n), space[n]) for n in scan.stored_globals if n in space
            ]
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if name in scan.stored_cells:
                    found += [
                        (functools.partial(setattr, cell, "cell_contents"), v)
                        for v in self._cell_contents(cell)
                    ]
        return found


def _cells_assigned_by(values: Sequence[Any]) -> set[int]:
    functions = [value for value in values if type(value) is FunctionType]
    return {
        id(cell)
        for function in functions
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if name in purity.scan(function.__code__).stored_cells
    }
