"""The gradient that PyTorch will ask for, of a function that reads tensors which require one."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedsl.graph.dtypes import DType, is_inexact, widened
from fusedsl.graph.gradients.cotangents import Cotangent
from fusedsl.graph.node import Node
from fusedsl.graph.views import Order
from fusedsl.runtime.kinds import kind_of
from fusedsl.support.keys import Interned
from fusedsl.support.trees import leaves_of
from fusedsl.tracing import selections
from fusedsl.tracing.arrays import current, fresh, read
from fusedsl.tracing.gradients.backward import Backward
from fusedsl.tracing.gradients.checkpoints import Record
from fusedsl.tracing.gradients.levels import Level
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.session import Session
from fusedsl.tracing.storage import Storage


class Input(Interned):
    """The label of a tensor that requires grad, and how its gradient is laid out."""

    def __init__(self, label: int, dtype: DType, order: Order) -> None:
        self.label, self.dtype, self.order = label, dtype, order


_input = functools.cache(Input)


class Recorded(NamedTuple):
    """What such a function returns, until its tensors are joined to autograd's graph."""

    result: Any
    stored: tuple[Any, ...]  # what the body left in objects that outlive the call
    labels: tuple[int | None, ...]  # of the leaves of those two
    sharing: tuple[int, ...]  # which of the result's leaves share their memory with another
    tensors: tuple[Any, ...]
    inputs: tuple[Input, ...]  # for each of those tensors
    written: tuple[Any, ...]  # tensors that were changed in place
    written_labels: tuple[int | None, ...]
    records: tuple[Record, ...]
    kept_labels: tuple[int | None, ...]


class AutogradLevel(Level):
    """Its arguments are the tensors themselves, wherever the function finds them."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._inputs: dict[Storage, Input] = {}
        self.rewritten: weakref.WeakSet[Storage] = weakref.WeakSet()  # while autograd was recording

    def adopt(self, storage: Storage) -> None:
        if storage not in self._inputs:
            self.labels[storage] = label = self.new_label()
            self._inputs[storage] = _input(label, storage.dtype, storage.order)
            self.session.kinds[storage.real.device] = kind_of(storage.original)

    def concluded(
        self, result: Any, stored: tuple[Any, ...], keeper: Callable[[], Callable[[Node], Any]]
    ) -> Recorded:
        session, leaves = self.session, leaves_of((result, stored))
        selections.resolve(leaves)
        kinds = {kind_of(storage.original) for storage in self._inputs}
        tensors = [storage for storage in list(session.storages) if kind_of(storage.original) in kinds]
        written = {storage: session.contents(storage) for storage in tensors if storage in self.rewritten}
        nodes = [read(leaf).node if _is_new(leaf, kinds) else None for leaf in leaves]
        unchanged = {storage.node: storage for storage in tensors if storage not in session.written}
        copy = keeper()

        def keep(node: Node) -> Any:
            """Autograd notices if a tensor that it holds is changed, so that needs no copy."""
            return Proxy(session, unchanged[node]) if node in unchanged else copy(node)

        labels = self.record([*filter(None, nodes), *written.values()], keep)
        written = {s: node for s, node in written.items() if node in labels or s in self._inputs}
        return Recorded(
            result,
            stored,
            tuple(labels.get(node) if node else None for node in nodes),
            _sharing(result, stored),
            tuple(Proxy(session, storage) for storage in self._inputs),
            tuple(self._inputs.values()),
            tuple(Proxy(session, storage) for storage in written),
            tuple(map(labels.get, written.values())),
            tuple(self.records),
            tuple(self.kept_labels),
        )


def _sharing(result: Any, stored: Sequence[Any]) -> tuple[int, ...]:
    arrays = {id(leaf): leaf for leaf in leaves_of((result, stored)) if is_proxy(leaf)}
    counts = Counter(array._storage for array in arrays.values() if array._storage.original is None)
    shared = {key for key, array in arrays.items() if counts[array._storage] > 1} - set(map(id, stored))
    return tuple(at for at, leaf in enumerate(leaves_of(result)) if id(leaf) in shared)


def _is_new(leaf: Any, kinds: set[Any]) -> bool:
    """Whether it comes back as a tensor that the caller does not have already."""
    if not is_proxy(leaf) or not is_inexact(leaf.dtype):
        return False
    original = leaf._storage.original
    return original is None or leaf._is_scalar or (bool(leaf._steps) and kind_of(original) in kinds)


def backward(
    records: tuple[Record, ...], inputs: Sequence[Input], cotangents: Sequence[tuple[int, Any]]
) -> tuple[Any, ...]:
    """The body of the backward pass. A gradient is None if no cotangent leads to it."""
    sweep = Backward(current())
    with sweep.recording():
        for label, array in cotangents:
            sweep.add(int(label), Cotangent(read(array).cast(widened(array.dtype))))
    sweep.through_records(list(records))
    with sweep.recording():
        totals = (sweep.totals.get(each.label) for each in inputs)
        return tuple(
            total and fresh(read(total.array).cast(each.dtype), each.order)
            for total, each in zip(totals, inputs, strict=True)
        )
