"""What a session tells the gradients that are being taken, and what it asks them."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.graph.dtypes import DType, is_inexact
from fusedsl.graph.node import Meaning, Node, Operation
from fusedsl.graph.terms import Term
from fusedsl.runtime.arrays import ARRAY_TYPES
from fusedsl.runtime.kinds import grad_mode_reader, kind_of
from fusedsl.tracing.arrays import fresh
from fusedsl.tracing.gradients import autograd, ufuncs, unfused
from fusedsl.tracing.gradients.checkpoints import Pacer
from fusedsl.tracing.gradients.holders import Holders
from fusedsl.tracing.gradients.levels import Level
from fusedsl.tracing.lazy import is_untraced
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.session import Break, Session
from fusedsl.tracing.sites import Site, current_site, own_location
from fusedsl.tracing.storage import Storage


class Tape:
    """It is false while no gradient is being taken."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.levels: list[Level] = []  # the outermost first
        self._autograd: autograd.AutogradLevel | None = None
        self._serves_autograd = self._is_grad_mode_on()
        self._pacer, self._ends_stretch = Pacer(), False
        self.holders = Holders()
        # A matrix that each turn of a loop reads is copied only once.
        self._copies: weakref.WeakKeyDictionary[Storage, Proxy] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self.levels)

    @contextlib.contextmanager
    def level(self) -> Iterator[Level]:
        self.levels.append(level := Level(self._session))
        try:
            yield level
        finally:
            self.levels.remove(level)
            self._copies.clear()
            self._pacer = Pacer()
            self.holders = self.holders if self.levels else Holders()

    def varies(self, value: Any) -> bool:
        """Whether it is an array through which a gradient may flow."""
        if not is_proxy(value) or not is_inexact(value.dtype):
            return False
        if not self.levels and (is_untraced(value) or not self._needs_gradient(value._storage)):
            return False
        with self._session.lock:
            node = self._session.contents(value._storage)
            return any(level.varies(node) for level in self.levels if not self._is_paused(level))

    def is_expected(self) -> bool:
        """Whether a gradient is being taken, or will be once a tensor that the body holds is read."""
        return bool(self.levels) or any(map(self._needs_gradient, list(self._session.storages)))

    def _needs_gradient(self, storage: Storage) -> bool:
        kind = kind_of(storage.original) if self._serves_autograd else None
        return kind is not None and kind.requires_gradient(storage.original)

    def _is_paused(self, level: Level) -> bool:
        """Whether the body has turned this gradient off, with `torch.no_grad`."""
        return level is self._autograd and not self._is_grad_mode_on()

    def _is_grad_mode_on(self) -> bool:
        return bool((reader := grad_mode_reader()) and self._session.observed(reader, "PyTorch's grad mode"))

    def _is_hidden(self, node: Node | None) -> bool:
        """Whether it varies, but only for a gradient that is turned off."""
        if not (self._autograd and self._is_paused(self._autograd) and self._autograd.varies(node)):
            return False
        if any(level.varies(node) for level in self.levels[1:]):
            raise FusionError(
                f"torch.no_grad at {current_site().location} is inside a function that fusedsl.grad "
                "differentiates, and hides a value from only one of two gradients. Use detach()"
            )
        return True

    # What the session reports

    def note_input(self, storage: Storage, node: Node) -> None:
        """`node` is what the storage has in memory."""
        if self._needs_gradient(storage):
            if self._autograd is None:
                self._autograd = autograd.AutogradLevel(self._session)
                self.levels.insert(0, self._autograd)
            self._autograd.adopt(storage)
        for level in self.levels:
            level.note_input(storage, node)

    def checkpoint(self, site: Site) -> None:
        """After each of the user's ops. In a long loop, it runs what was recorded from time to time."""
        if self._pacer.is_due(site, len(self._session.storages)):
            self._ends_stretch = True
            self._session.flush()

    def before_flush(self, event: Break | None) -> None:
        session = self._session
        self._check_writes()
        keep, in_loop = self.keeper(), self._ends_stretch
        self._pacer, self._ends_stretch = Pacer(), False
        for level in reversed(self.levels):  # what an inner one keeps may vary for an outer one
            level.carry_over(
                [s for s in list(session.storages) if s.real is None or s in session.written], keep, in_loop
            )
        if event and not event.only_reads:
            self._copies.clear()
            for level in self.levels:
                level.carriers.clear()

    def _check_writes(self) -> None:
        for storage in self._session.written:
            others = self._session.aliases(storage)
            for each in (storage, *others):
                self._copies.pop(each, None)
                for level in self.levels:
                    level.carriers.pop(each, None)
            for level in self.levels if others else ():
                if level.varies(storage.node) or any(each in level.labels for each in others):
                    raise FusionError(
                        f"the write to {storage.name!r} at {current_site().location} cannot be "
                        "differentiated: another array sees the same memory"
                    )

    def keeper(self) -> Callable[[Node], Any]:
        """Gives arrays that nothing else can change, for the nodes of the graph as it is now."""
        session = self._session
        holders = {storage.node: storage for storage in list(session.storages)}
        for storage in session.written:
            self._copies.pop(storage, None)

        @functools.cache
        def keep(node: Node) -> Any:
            holder = holders.get(node)
            if holder is None:
                return fresh(Term(session, node))
            if holder not in self._copies or holder.real is None:
                self._copies[holder] = fresh(Term(session, node), holder.order)
            return self._copies[holder]

        return keep

    # What the session asks

    def as_operand(self, node: Node) -> Node:
        return self._session.graph.alias(node, Meaning("constant", ())) if self._is_hidden(node) else node

    def as_written(self, storage: Storage, new: Node) -> Node:
        """A write that autograd does not see leaves an array's history as it was."""
        if self._autograd and not self._is_paused(self._autograd):
            self._autograd.rewritten.add(storage)
        if type(storage.original) in ARRAY_TYPES and any(level.varies(new) for level in self.levels):
            self.holders.add(storage.original)
        old = storage.node
        return (
            self._session.graph.alias(new, Meaning("copy", (old,))) if old and self._is_hidden(old) else new
        )

    def release(self, array: Any, use: str = "goes to code that cannot be traced") -> None:
        """Raises if the array must not leave the trace."""
        if self.varies(array):
            raise _lost(use)

    def note_store(self, holder: Any, values: Iterable[Any]) -> None:
        if self.levels and any(map(self.varies, values)):
            self.holders.add(holder)

    def release_objects(self, values: Iterable[Any]) -> None:
        """Raises if untraced code could find a differentiated value by way of these."""
        if self.holders.are_reached_from(values):
            raise _lost("is held by an object that goes to code that cannot be traced")

    def substitute(self, function: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
        """NumPy's way to do what a function of Python numbers does, where a gradient has to follow."""
        replacement = unfused.for_numbers(function)
        return replacement if replacement and any(map(self.varies, args)) else None

    def converted(self, array: Any, method: str, args: Sequence[Any]) -> Any:
        return unfused.converted(array, method, *args)

    def with_meanings(
        self, ufunc: np.ufunc, operands: Sequence[Any], types: Sequence[DType], results: Sequence[Term]
    ) -> Sequence[Term]:
        return ufuncs.with_meanings(ufunc.__name__, operands, types, results)

    def run_unfused(
        self,
        run: Callable[[], Any],
        operation: Operation,
        function: Any,
        args: Any,
        kwargs: Any,
        mutates: bool,
    ) -> Any:
        """The result of a call that breaks the graph. `run` has NumPy make it."""
        return unfused.call(self.varies, run, operation, function, args, kwargs, mutates)

    def concluded(self, result: Any, stored: Sequence[Any] = ()) -> Any:
        """What the outermost function returns: with its history, if PyTorch's autograd needs that."""
        if self._autograd is None:
            return result
        self._check_writes()
        recorded = self._autograd.concluded(result, tuple(stored), self.keeper)
        self.levels.clear()
        return recorded


def _lost(use: str) -> FusionError:
    return FusionError(
        f"a value that is being differentiated {use} at {own_location()}, so its gradient "
        "would be lost. Compute with NumPy's functions there, or return the value with has_aux=True"
    )
