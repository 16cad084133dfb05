"""Turns what a traced body returned into a recipe that rebuilds it from a program's results."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import is_fusable
from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Node
from fusedsl.graph.symbolic import Expr
from fusedsl.graph.views import Order
from fusedsl.runtime.arrays import is_traceable
from fusedsl.runtime.kinds import as_result, kind_of
from fusedsl.support.trees import assemble, children, is_container, same_items
from fusedsl.tracing import purity, selections
from fusedsl.tracing.arrays import constant_array, read
from fusedsl.tracing.numbers import SymbolicNumber, symbolic
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.storage import Storage, ViewStep, evaluated_view
from fusedsl.tracing.watcher import Watcher

# From the caller's leaves, the program's inputs and the program's results, to a returned value.
Maker = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Any]


class Outputs:
    """`wanted` lists what the program must compute, and `make` builds the returned tree from that.

    If the body `stored` values outside itself, the tree is a tuple of its result and those.
    """

    def __init__(
        self, result: Any, stored: list[Any], watcher: Watcher, arguments: dict[Storage, int]
    ) -> None:
        self._watcher, self._session, self._arguments = watcher, watcher.session, arguments
        self.wanted: list[tuple[Node, Order]] = []
        self._proxies: dict[int, Proxy] = {}
        self._find((result, stored), set())
        selections.resolve(self._proxies.values())
        self._can_replay = watcher.obstacle is None and not self._session.has_flushed
        self._sharers = Counter(proxy._storage for proxy in self._proxies.values())
        self._places: dict[Storage, int] = {}
        self._makers: dict[int, Maker] = {}
        self._is_returned = True
        self.has_captured_array = False  # or a view of one
        self.make = returned = self._maker(result)
        if stored:
            self._is_returned = False
            makers = [returned, *map(self._maker, stored)]
            self.make = lambda *sources: tuple([maker(*sources) for maker in makers])

    def _is_opened(self, value: Any) -> bool:
        """A container that the body was lent comes back as the caller's own."""
        kind: type = type(value)
        return is_container(kind) and id(value) not in self._watcher.originals

    def _find(self, tree: Any, visited: set[int]) -> None:
        if is_proxy(tree):
            tree._owner.require_usable()
            self._proxies[id(tree)] = tree
        elif self._is_opened(tree) and id(tree) not in visited:
            visited.add(id(tree))
            for child in children(tree)[1]:
                self._find(child, visited)

    def _maker(self, value: Any) -> Maker:
        if is_proxy(value):
            if id(value) not in self._makers:
                self._makers[id(value)] = self._array(value)
            return self._makers[id(value)]
        if type(value) is SymbolicNumber:
            number = symbolic(value)
            return lambda _, given, __: Facts(given).peek(number) if type(number) is Expr else number
        if self._is_opened(value):
            return self._container(value)
        if self._can_replay and type(value) is np.ndarray and is_traceable(value):
            return self._array(constant_array(value))  # each call gets its own
        real = self._watcher.originals.get(id(value), value)
        is_numeric = (type(value) is np.ndarray or isinstance(value, np.generic)) and is_fusable(value.dtype)
        if is_numeric and self._is_returned and self._session.kinds.get("cpu"):  # NumPy made it, unfused
            if type(value) is np.ndarray:
                self._watcher.give_up("it returns an array that it did not make")
            return self._as_result(lambda *_: value)
        if not purity.is_value(real) and not purity.is_constant(real):
            self._watcher.give_up(f"it returns a {type(real).__name__}")
        return lambda *_: real

    def _container(self, container: Any) -> Maker:
        kind, (keys, items) = type(container), children(container)
        makers = [self._maker(child) for child in items]
        unchanged = None if self._can_replay else container

        if kind is tuple and self._can_replay:
            return lambda leaves, given, results: tuple([maker(leaves, given, results) for maker in makers])

        def make(*sources: Sequence[Any]) -> Any:
            made = [maker(*sources) for maker in makers]
            return (
                unchanged if unchanged is not None and same_items(made, items) else assemble(kind, keys, made)
            )

        if unchanged is None:
            items = ()  # a recipe that is kept must hold no proxy
        return make

    def _array(self, proxy: Proxy) -> Maker:
        """What is the caller's keeps its kind, and what is new takes that of the call."""
        storage, make = proxy._storage, self._bare_array(proxy)
        if storage.original is None or proxy._is_scalar:
            return self._as_result(make)
        if not proxy._steps or (kind := kind_of(storage.original)) is None:
            return make
        original = self.original(storage)
        return lambda *sources: kind.wrap_view(make(*sources), original(*sources))

    def _as_result(self, make: Maker) -> Maker:
        kinds = self._session.kinds
        return (lambda *sources: as_result(kinds, make(*sources))) if any(kinds.values()) else make

    def original(self, storage: Storage) -> Maker:
        """Finds the argument or captured array, as the caller has it, that a storage mirrors."""
        slot, origin_slot, array = self._arguments.get(storage), storage.origin_slot, storage.original
        if slot is not None:
            return lambda leaves, _, __: leaves[slot]
        if self._can_replay and origin_slot is not None:
            return lambda _, given, __: given[origin_slot]
        return lambda *_: array

    def _bare_array(self, proxy: Proxy) -> Maker:
        storage, steps = proxy._storage, proxy._steps
        if storage.real is not None:
            base = self._existing(storage, as_given=not steps)
        elif self._sharers[storage] <= 1:
            self.wanted.append((read(proxy).node, proxy._order))
            is_host_scalar = proxy._is_scalar and proxy.device == "cpu"
            return _nth_result(len(self.wanted) - 1, is_host_scalar)
        else:
            if storage not in self._places:
                self._places[storage] = len(self.wanted)
                self.wanted.append((self._session.contents(storage), storage.order))
            base = _nth_result(self._places[storage], False)
        if steps:
            base = functools.partial(_view, base, steps, proxy._writeable)
        return functools.partial(_scalar, base) if proxy._is_scalar else base

    def _existing(self, storage: Storage, *, as_given: bool) -> Maker:
        slot = storage.slot
        self.has_captured_array |= storage not in self._arguments
        if self._can_replay and slot is not None and not storage.exposed:
            if as_given and (storage in self._arguments or storage.origin_slot is not None):
                return self.original(storage)
            return lambda _, given, __: given[slot]
        self._watcher.give_up("it returns an array that it did not make")
        array = storage.original if as_given and storage.original is not None else storage.real
        return lambda *_: array


def _nth_result(at: int, as_scalar: bool) -> Maker:
    if as_scalar:
        return lambda _, __, results: results[at][()]
    return lambda _, __, results: results[at]


def _view(
    base: Maker, steps: Sequence[ViewStep], writeable: bool, leaves: Any, given: Any, results: Any
) -> Any:
    return evaluated_view(base(leaves, given, results), steps, Facts(given).peek, writeable=writeable)


def _scalar(base: Maker, *sources: Any) -> Any:
    array = base(*sources)
    return array[()] if type(array) is np.ndarray else array
