"""Sees all that a function reaches besides its arguments, and writes a guard for each thing.

The function runs as a copy whose globals, cells and attributes come through `watch`. If it reaches
nothing that cannot be guarded, later calls that pass the guards may skip its body.
"""

from __future__ import annotations

import builtins
import enum
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fusedsl.graph.source import Source
from fusedsl.runtime.arrays import can_be_input, signature_of
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array
from fusedsl.runtime.kinds import kind_of
from fusedsl.runtime.kinds.kind import MEMORY_MAPS, Kind
from fusedsl.support.keys import exact_key
from fusedsl.support.trees import children, is_container, same_items
from fusedsl.tracing import cupy_names, lazy, purity
from fusedsl.tracing.effects import Effects, cell_contents
from fusedsl.tracing.guards import Guards
from fusedsl.tracing.lists import LongList
from fusedsl.tracing.proxy import Proxy
from fusedsl.tracing.session import Session
from fusedsl.tracing.sites import identifier
from fusedsl.tracing.stand_ins import Globals, Opaque, Watched, WatchedCallable, globals_of
from fusedsl.tracing.storage import Storage
from fusedsl.tracing.substitutes import for_constant

MAX_GUARDED_ITEMS = 256  # checking a longer container would cost more than running the body
_ERRSTATE_WRAPPER = np.errstate()(len).__code__  # what `@np.errstate(...)` puts around a function


class Watcher(Guards):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.compares_identity = False
        self.captured: dict[int, str] = {}  # code that finds the array for each of these inputs
        self.effects = Effects()
        self.originals: dict[int, Any] = {}  # what each stand-in replaces
        self._shares_captured = False  # whether code that we cannot see may reach the captured arrays
        self._host_arrays: list[Storage] = []
        self._in_place: set[Hashable] = set()
        self._seen: dict[int, tuple[Any, str, Any]] = {}  # by the id of the real object
        self._paths: dict[str, tuple[Any, Any]] = {}
        self._sets: list[tuple[Any, frozenset[Any], str]] = []
        self._lists: list[LongList] = []
        self._classes: list[tuple[type, list[Any]]] = []
        self._functions: list[tuple[FunctionType, str, str]] = []
        self._names: set[str] = set()  # all that the code reached mentions
        self._globals: dict[int, Globals] = {}

    def lose_sight(self, obstacle: str) -> None:
        """Some of the user's code will run unwatched, and may read or change any captured array."""
        self.give_up(obstacle)
        self._shares_captured = True
        with self.session.lock:
            while self._host_arrays and self.session.is_open:
                self.session.expose(self._host_arrays.pop())

    def watch(self, value: Any, path: str, label: str) -> Any:
        """What the body gets in place of `value`. The code `path` finds its like in a later call."""
        with self.session.lock:
            if not self.session.is_open or id(value) in self.originals or isinstance(value, Proxy):
                return value
            if path in self._paths and self._paths[path][0] is value:
                return self._paths[path][1]
            result = self._stand_in(value, path, label)
            self._paths[path] = value, result
            return result

    def close(self) -> None:
        """Its stand-ins refer back to it, so what it saw would otherwise live until the collector runs."""
        for seen in (self.originals, self._seen, self._paths, self._globals):
            seen.clear()
        self.effects, self.source, self._lists, self._functions = Effects(), Source("given"), [], []

    def _stand_in(self, value: Any, path: str, label: str) -> Any:
        changed = f"{label} changed"
        if isinstance(value, enum.Enum | enum.EnumType):
            self.watch_class(value if isinstance(value, type) else type(value))
        if purity.is_value(value):
            if not self._is_root(path):
                same = f"{self.root(exact_key)}({path}) == {self.source.refer(exact_key(value))}"
                self.require(f"{path} is {self.source.hold(value)} or {same}", changed)
            return value
        if purity.is_constant(value):
            self._require_same(path, value, label)
            return for_constant(value)
        if (substitute := cupy_names.substitute_for(value, self)) is not None:
            self._require_same(path, value, label)
            return substitute
        if id(value) in self._seen:
            _, first, result = self._seen[id(value)]
            self.require(f"{path} is {first}", changed)
            return result
        if isinstance(value, ModuleType | type):
            self._require_same(path, value, label)
            path = self.root(value)
        elif not self._is_root(path):
            path = self._named(path)
            self.require(f"type({path}) is {self.root(type(value))}", changed)
        self._seen[id(value)] = value, path, value  # what a cycle finds
        result = self._replacement(value, path, label)
        self._seen[id(value)] = value, path, result
        if result is not value:
            self.originals[id(result)] = value
        return result

    def _replacement(self, value: Any, path: str, label: str) -> Any:
        kind: type = type(value)

        def part(name: str, label: str = label) -> Any:
            return self.watch(
                getattr(value, name), self._fixed(path, f".{name}", getattr(value, name)), label
            )

        if isinstance(value, ModuleType):
            return Watched(self, value, path, label)
        if kind is FunctionType and value.__code__ is _ERRSTATE_WRAPPER:
            cells = dict(zip(value.__code__.co_freevars, value.__closure__, strict=True))
            self._require_same(path, value, label)
            return cells["self"].cell_contents(part("__wrapped__"))
        if kind is FunctionType and purity.runs_users_code(value):
            return self._function(value, path, label)
        if kind is MethodType:
            return MethodType(part("__func__"), part("__self__", label.rpartition(".")[0] or "self"))
        if kind is functools.partial:
            return functools.partial(part("func"), *part("args"), **part("keywords"))
        if lazy.is_lazy_array(self.session, value):
            self.give_up(f"it reaches {label}, a Dask array")
            return lazy.proxy_for(self.session, value)
        if isinstance(value, purity.Inlined):
            return part("__wrapped__")
        if library := kind_of(value):
            return self._library_array(library, value, path, label)
        if kind is np.ndarray or is_device_array(value):
            return self._array(value, path, label)
        if is_container(kind) and (isinstance(value, tuple) or not purity.user_functions(kind)):
            return self._container(value, path, label)
        if kind in (set, frozenset) and all(map(purity.is_value, value)):
            self.require(f"{path} == {self.source.refer(frozenset(value))}", f"{label} changed")
            self._sets.append((value, frozenset(value), label))
            return value
        if isinstance(value, type) and purity.is_users_class(value):
            self.watch_class(value)
            return value
        if purity.is_plain_instance(value):
            return (WatchedCallable if callable(value) else Watched)(self, value, path, label)
        obstacle = f"it reaches {label}, which may have effects or change unseen"
        is_library = purity.is_library(getattr(value, "__module__", None) or kind.__module__)
        self.give_up(obstacle) if is_library else self.lose_sight(obstacle)
        self.effects.unwatched.append(value)
        return Opaque(value) if purity.needs_real_arrays(value) else value

    def watch_class(self, kind: type) -> None:
        """Guard a container's class, whose members the body reaches unseen through its instances."""
        if kind in (tuple, list, dict, slice) or id(kind) in self._in_place:
            return
        self._in_place.add(id(kind))
        self._classes.append((kind, list(vars(kind).values())))
        for name, member in purity.user_members(kind).items():
            static = f"{self.source.refer(inspect.getattr_static)}({self.root(kind)}, {self.key(name)})"
            is_own = name in vars(kind)
            path = f"{self.root(vars(kind))}[{self.key(name)}]" if is_own else static
            self.require(f"{path} is {self.root(member)}", f"{kind.__name__}.{name} changed")
            for value in purity.functions_of(member) or [member]:
                self._watch_in_place(value, self.root(value), f"{kind.__name__}.{name}", ())

    def _watch_in_place(self, value: Any, path: str, label: str, names: Collection[str]) -> None:
        """Guard what uncopied code reaches. `names` are the attributes that the code might read of it."""
        if isinstance(value, ModuleType) or (type(value) is FunctionType and not purity.is_constant(value)):
            self._require_same(path, value, label)
        if isinstance(value, ModuleType):
            for name in (
                name for name in names if name in vars(value) and (id(value), name) not in self._in_place
            ):
                self._in_place.add((id(value), name))
                self._watch_in_place(vars(value)[name], self.attribute(path, name), f"{label}.{name}", names)
        elif type(value) is FunctionType and not purity.is_library(value.__globals__.get("__name__")):
            scan, space = purity.scan(value.__code__), globals_of(value)
            self.compares_identity |= scan.compares_identity
            self._names |= scan.names
            self._functions.append((value, path, label))
            self.effects.track_stores(value)
            if not scan.can_be_copied or "__import__" in scan.loaded_globals:
                return self.lose_sight(f"{label} cannot be watched")
            if id(value) not in self._in_place:
                self._in_place.add(id(value))
                for name in scan.loaded_globals & (space.keys() | vars(builtins).keys()):
                    home = space if name in space else vars(builtins)
                    self._watch_in_place(home[name], f"{self.root(home)}[{self.key(name)}]", name, scan.names)
                for cell in value.__closure__ or ():
                    for each in cell_contents(cell):
                        self._watch_in_place(each, f"{self.root(cell)}.cell_contents", label, scan.names)
                for part in ("__defaults__", "__kwdefaults__"):
                    self._watch_in_place(getattr(value, part), f"{path}.{part}", label, ())
        elif self.watch(value, path, label) is not value and not purity.is_constant(value):
            self.lose_sight(f"{label} is read by a method, where it cannot be watched")
        return None

    def _library_array(self, kind: Kind, value: Any, path: str, label: str) -> Any:
        """One that is left as it is can still meet a proxy, which traces it from there or refuses it."""
        if kind.refusal(value) or kind.is_lazy(value):
            self.give_up(f"it reaches {label}, a tensor that cannot be read as it is")
            return value
        if kind is not MEMORY_MAPS:
            device = kind.memory(value).device
            if self.session.kinds.setdefault(device, kind) is None and device == "cpu":
                self.give_up(f"it reaches {label}, a tensor, and is called with NumPy arrays")
                return value
        unfit = (
            f"{self.root(kind)}.refusal({path}) or {self.root(kind)}.traits({path}) != {kind.traits(value)}"
        )
        self.require(f"not ({unfit})", f"{label} can no longer be read as it is")
        return self._array(value, path, label, kind.memory)

    def _array(self, value: Any, path: str, label: str, view: Callable[[Any], Any] = as_device_array) -> Any:
        session, origin_slot = self.session, None
        array = value if type(value) is np.ndarray else view(value)
        if not can_be_input(array):
            self.give_up(f"it reaches {label}, an array of a type that is not traced")
            return value
        if array is not value:
            origin_slot = session.new_input(value).attr
            self.captured[origin_slot] = path
            path = self._named(f"{self.source.refer(view)}({path})")
        signature = self.source.refer(signature_of(array))
        self.require(
            f"{self.source.refer(signature_of)}({path}) == {signature}", f"{label} changed shape or type"
        )
        real = session.executor.workable(array) if session.has_flushed else array
        name = identifier(label.rpartition(".")[2]) or "captured"
        storage = session.mirror(real, name=name, original=value, movable=array.device == "cpu")
        storage.slot, storage.origin_slot = session.new_input(real).attr, origin_slot
        self.captured[storage.slot] = path
        session.catch_up(real)
        if array.device == "cpu" and real is array:
            session.expose(storage) if self._shares_captured else self._host_arrays.append(storage)
        return Proxy(session, storage)

    def _container(self, value: Any, path: str, label: str) -> Any:
        keys, items = children(value)
        if len(items) > MAX_GUARDED_ITEMS:
            self.give_up(f"{label} holds more than {MAX_GUARDED_ITEMS} items")
            return self.lend(value, keys, items, items)
        self.watch_class(type(value))
        changed, indices = f"{label} changed", range(len(items))
        if isinstance(value, tuple | list):
            paths = [
                self._fixed(path, f"[{at}]", items[at]) if isinstance(value, tuple) else f"{path}[{at}]"
                for at in indices
            ]
            if isinstance(value, list) or not self._is_root(path):
                self.require(f"len({path}) == {len(items)}", changed)
        elif type(value) is dict and all(type(key) is str for key in value):
            paths = [f"{path}[{self.key(key)}]" for key in value]
            self.require(f"tuple({path}) == {self.source.refer(keys)}" if value else f"not {path}", changed)
        else:
            contents = self._named(f"{self.root(children)}({path})")
            paths = [f"{contents}[1][{at}]" for at in indices]
            self.require(
                f"{self.root(exact_key)}({contents}[0]) == {self.source.refer(exact_key(keys))}", changed
            )
        labels = [f"{label}[{key!r}]" for key in keys or indices]
        seen = [self.watch(*each) for each in zip(items, paths, labels, strict=True)]
        return self.lend(value, keys, items, seen)

    def lend(self, real: Any, keys: tuple[Any, ...] | None, items: Sequence[Any], seen: Sequence[Any]) -> Any:
        copy = self.effects.lend(real, keys, items, seen)
        if not isinstance(real, tuple | slice):
            self.originals[id(copy)] = real
        return copy

    def lend_long_list(self, real: list[Any], array: Proxy, label: str) -> LongList:
        def on_use() -> None:
            self.give_up(f"it uses {label}, a long list, as a list and not as an array")
            # Its rows are the caller's own, and a call that fails or only plans must put them back.
            rows = real
            while type(rows[0]) in (list, tuple):
                for row in rows:
                    self.effects.lend(row, None, items := tuple(row), items)
                rows = [item for row in rows for item in row]

        self._lists.append(copy := LongList(real, array, on_use))
        self.effects.note_loan(real, copy)
        self.originals[id(copy)] = real
        return copy

    def _function(self, function: FunctionType, path: str, label: str) -> Any:
        code, space = function.__code__, globals_of(function)
        scan = purity.scan(code)
        self.compares_identity |= scan.compares_identity
        self._names |= scan.names
        if not scan.can_be_copied:
            self.lose_sight(f"{label} assigns a global or nonlocal name, or looks at its namespace")
            self.effects.track_stores(function)
            return function
        self._require_same(f"{path}.__code__", code, label)
        self._require_same(
            self._fixed(path, ".__globals__", function.__globals__), function.__globals__, label
        )
        if id(space) not in self._globals:
            self._globals[id(space)] = Globals(self, space)
        closure = function.__closure__ or ()
        contents = [cell_contents(cell) for cell in closure]
        helpers = [value for each in contents for value in each if type(value) is FunctionType]
        assigned = {id(cell) for helper in helpers for cell in purity.cells_assigned_by(helper)}
        # A cell that needs no stand-in stays shared, so that the copy sees what others assign meanwhile.
        is_shared = [
            id(cell) in assigned
            or name == "__class__"
            or all(purity.is_value(value) or value is None for value in each)
            for name, cell, each in zip(code.co_freevars, closure, contents, strict=True)
        ]
        cells = tuple(cell if shared else CellType() for cell, shared in zip(closure, is_shared, strict=True))
        copy = FunctionType(code, self._globals[id(space)], function.__name__, None, cells)
        self._seen[id(function)] = function, path, copy
        for at, name in enumerate(code.co_freevars):
            if not contents[at]:
                self.give_up(f"{name} has no value yet")
            for value in contents[at] if name != "__class__" else ():  # only `super` reads that one
                seen = self.watch(
                    value, self._fixed(path, f".__closure__[{at}]", closure[at]) + ".cell_contents", name
                )
                if not is_shared[at]:
                    cells[at].cell_contents = seen
        for part in ("__defaults__", "__kwdefaults__")[: 1 + bool(code.co_kwonlyargcount)]:
            setattr(
                copy, part, self.watch(getattr(function, part), f"{path}.{part}", f"a default of {label}")
            )
        copy.__qualname__, copy.__doc__, copy.__dict__ = (
            function.__qualname__,
            function.__doc__,
            vars(function),
        )
        self._functions.append((function, path, label))
        return copy

    def check_unseen_uses(self) -> None:
        """After the body has run: what it did to sets, classes and functions went by unseen."""
        for each in self._lists:
            each._array = None  # from here on it is we who read it
        for now, before, label in self._sets:
            if now != before:
                self.give_up(f"it changes {label}")
        for kind, members in self._classes:
            if not same_items(members, list(vars(kind).values())):
                self.give_up(f"it assigns an attribute of {kind.__name__}")
                self.effects.unwatched.append(kind)
        for function, path, label in self._functions:
            if self._names & vars(function).keys():
                self.give_up(f"it may use an attribute of {label}")
            if self._names & {"getattr", "hasattr"}:
                self.require(f"len({path}.__dict__) == {len(vars(function))}", f"{label} changed")
