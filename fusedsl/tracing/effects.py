"""The places outside a call where its body may have left proxies, which must end up holding real values."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from types import CellType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from fusedsl.support.trees import assemble, children, refill, same_items
from fusedsl.tracing import purity
from fusedsl.tracing.numbers import SymbolicNumber
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.stand_ins import is_watched

Setter = Callable[[Any], Any]

MAX_OBJECTS_SEARCHED = 10_000


class Lent(NamedTuple):
    """A mutable container that the body was given, or given a copy of."""

    real: Any
    copy: Any
    keys: tuple[Any, ...] | None
    items: Sequence[Any]


class Variable(NamedTuple):
    """An attribute, global or cell that the body may assign."""

    read: Callable[[], list[Any]]  # its value, or nothing if it has none
    assign: Setter
    delete: Callable[[], Any]
    before: list[Any]


def cell_contents(cell: CellType) -> list[Any]:
    with contextlib.suppress(ValueError):
        return [cell.cell_contents]
    return []


class Effects:
    def __init__(self) -> None:
        self._lent: list[Lent] = []
        self._variables: dict[Hashable, Variable] = {}
        self.unwatched: list[Any] = []  # objects that the body got as they are

    def lend(self, real: Any, keys: tuple[Any, ...] | None, items: Sequence[Any], seen: Sequence[Any]) -> Any:
        """The container that the body gets, with `seen` in place of `items`."""
        copy = real if same_items(items, seen) else assemble(type(real), keys, seen)
        if not isinstance(real, tuple | slice):
            self._lent.append(Lent(real, copy, keys, seen))
        return copy

    def note_loan(self, real: list[Any], copy: list[Any]) -> None:
        """The body gets this copy of a list of numbers."""
        self._lent.append(Lent(real, copy, None, tuple(real)))

    def _track(
        self, key: Hashable, read: Callable[[], list[Any]], assign: Setter, delete: Callable[[], Any]
    ) -> None:
        if key not in self._variables:
            self._variables[key] = Variable(read, assign, delete, read())

    def track_attribute(self, owner: Any, name: str) -> None:
        self._track(
            (id(owner), name),
            lambda: [getattr(owner, name)] if hasattr(owner, name) else [],
            functools.partial(setattr, owner, name),
            functools.partial(delattr, owner, name),
        )

    def is_tracked(self, owner: Any, name: str) -> bool:
        return (id(owner), name) in self._variables

    def track_stores(self, function: FunctionType) -> None:
        """The globals and cells that an uncopied function assigns."""
        scan, space = purity.scan(function.__code__), function.__globals__
        for name in scan.stored_globals:
            read = functools.partial(_entry, space, name)
            self._track(
                (id(space), name),
                read,
                functools.partial(space.__setitem__, name),
                functools.partial(space.pop, name),
            )
        for cell in purity.cells_assigned_by(function):
            changes = (functools.partial(change, cell, "cell_contents") for change in (setattr, delattr))
            self._track(id(cell), functools.partial(cell_contents, cell), next(changes), next(changes))

    def changed_containers(self) -> list[Lent]:
        now = ((lent, *children(lent.copy)) for lent in self._lent)
        return [lent for lent, keys, items in now if keys != lent.keys or not same_items(items, lent.items)]

    def _changed_variables(self) -> list[Variable]:
        return [each for each in self._variables.values() if not same_items(each.read(), each.before)]

    def stored(self) -> list[tuple[Setter, Any]]:
        """What the body stored, each with a way to store its real value instead."""
        contents = ((lent.real, *children(lent.copy)) for lent in self.changed_containers())
        found: list[tuple[Setter, Any]] = [
            (functools.partial(refill, real, keys), list(items)) for real, keys, items in contents
        ]
        return found + [(each.assign, value) for each in self._changed_variables() for value in each.read()]

    def undo(self) -> None:
        """Put back what was there, where the new values will never be computed."""
        for lent in self.changed_containers():
            if lent.copy is lent.real:
                refill(lent.real, lent.keys, lent.items)
        for variable in self._changed_variables():
            variable.assign(*variable.before) if variable.before else variable.delete()


def _entry(space: dict[str, Any], name: str) -> list[Any]:
    return [space[name]] if name in space else []


def held_by(objects: Sequence[Any]) -> list[tuple[Setter, Any]]:
    """The stand-ins inside objects that are no containers of ours, each with a way to replace it."""
    found = []
    pending = list(objects)
    visited: set[int] = set()
    while pending and len(visited) < MAX_OBJECTS_SEARCHED:
        holder = pending.pop()
        if id(holder) in visited or _is_stand_in(holder) or purity.is_value(holder):
            continue
        visited.add(id(holder))
        for assign, value in _slots(holder):
            if assign and any(map(_is_stand_in, _immutable_leaves(value))):
                found.append((assign, value))
            pending.append(value)
    return found


def _is_stand_in(value: Any) -> bool:
    return is_proxy(value) or type(value) is SymbolicNumber or is_watched(value)


def _immutable_leaves(value: Any) -> list[Any]:
    """A tuple must be replaced whole, where a list or dict is mended in place."""
    return (
        [leaf for item in value for leaf in _immutable_leaves(item)]
        if issubclass(type(value), tuple)
        else [value]
    )


def _slots(holder: Any) -> list[tuple[Setter | None, Any]]:
    if isinstance(holder, tuple):
        return [(None, item) for item in holder]
    if isinstance(holder, dict | list | collections.deque):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return [(functools.partial(holder.__setitem__, key), value) for key, value in items]
    if isinstance(holder, FunctionType):
        cells = holder.__closure__ or ()
        return [
            (functools.partial(setattr, c, "cell_contents"), value)
            for c in cells
            for value in cell_contents(c)
        ]
    kind = type(holder)
    if isinstance(holder, ModuleType) or (
        purity.is_library(kind.__module__) and kind not in (type, SimpleNamespace)
    ):
        return []
    members = (item for base in kind.__mro__ for item in vars(base).items())
    attributes = {
        name: getattr(holder, name, None) for name, member in members if type(member) is MemberDescriptorType
    }
    attributes |= getattr(holder, "__dict__", {})
    assign: Any = setattr if isinstance(holder, type) else object.__setattr__
    return [
        (functools.partial(assign, holder, name), value)
        for name, value in attributes.items()
        if name[:2] != "__"
    ]
