"""Stores to outside objects, which wait here until they must happen, so that they cut no kernel short."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Hashable
from types import MappingProxyType
from typing import Any, NamedTuple

from fusedsl.tracing.bytecode.operations import MISSING
from fusedsl.tracing.capture.objects import Entry, Objects

_SHOW_OTHERS = (MappingProxyType, *weakref.ProxyTypes, type({}.keys()), type({}.values()), type({}.items()))
_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
WHOLE: Any = object()  # the key of a store that may move or add any item


class Store(NamedTuple):
    function: Callable[..., Any]
    target: Entry
    args: tuple[Any, ...]


class Journal:
    """A key is an attribute's name, a dict's key or a list's index."""

    def __init__(self, objects: Objects, commit: Callable[[], None]) -> None:
        self._objects, self._commit = objects, commit
        self.stores: list[Store] = []
        self._values: dict[Hashable, dict[Entry, Any]] = {}  # by key, and then by target
        self._containers: dict[Entry, None] = {}  # whose lengths or keys may change

    def add(self, store: Store, key: Hashable, *, resizes: bool = False) -> None:
        self.stores.append(store)
        self._values.setdefault(key, {})[store.target] = store.args[-1]
        if resizes:
            self._containers[store.target] = None

    def values(self) -> list[Any]:
        return [arg for store in self.stores for arg in store.args]

    def taken(self, is_carried_out: Callable[[Store], bool]) -> list[Store]:
        """Empties the journal of these stores. The values of the others can still be read."""
        taken = [store for store in self.stores if is_carried_out(store)]
        self.stores, self._containers = [], {}
        targets = {store.target for store in taken}
        kept = (
            (key, {t: v for t, v in found.items() if t not in targets}) for key, found in self._values.items()
        )
        self._values = {key: found for key, found in kept if found}
        return taken

    def stored(self, target: Entry, key: Hashable) -> Any:
        """The value that waits to be stored here. If it is MISSING, the object itself can be read."""
        if not self._values:
            return MISSING
        whole = self._values.get(WHOLE, {})
        others = [each for each in (*self._values.get(key, ()), *whole) if each is not target]
        # An instance shows its class's attributes, and a dict may be an instance's own.
        if target in whole or any(_may_show(target.seen, each.seen) for each in others):
            self._commit()
        else:
            self._guard_apart(target, others)
        return self._values.get(key, {}).get(target, MISSING)

    def before_reading_all(self, target: Entry, *, values: bool = False) -> None:
        """Before its length or its keys are read, or its `values` too."""
        changed = [store.target for store in self.stores] if values else self._containers
        # In a subclass of dict, a store to an attribute may add a key too.
        others = (s.target for s in self.stores if s.target is not target or type(target.seen) not in _DICTS)
        if target in changed or any(_may_show(target.seen, other.seen) for other in others):
            self._commit()
        else:
            self._guard_apart(target, changed)

    def _guard_apart(self, target: Entry, others: Any) -> None:
        for other in others:
            if type(other.seen) is type(target.seen):
                self._objects.guard_identity(target, other.operand)


def _may_show(reader: Any, written: Any) -> bool:
    """Whether reading the one could show a store to the other, which is not the same object."""
    if issubclass(type(written), type):
        return written in (reader if issubclass(type(reader), type) else type(reader)).__mro__
    if type(reader) in _SHOW_OTHERS:
        return True
    names = _names_of(reader)
    return names is not None and names is _names_of(written)


def _names_of(value: Any) -> Any:
    """A dict itself, or that of an instance."""
    if issubclass(type(value), dict):
        return value
    has_dict = type(value).__dictoffset__ and not issubclass(type(value), type)
    return object.__getattribute__(value, "__dict__") if has_dict else None
