"""Arrays whose values come after the call has returned, as Dask's do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fusedsl.graph.dtypes import DType
from fusedsl.graph.node import Node
from fusedsl.graph.views import dense_strides


class Deferred:
    """What a trace holds in place of a lazy array. A write to it replaces `node`."""

    writeable = True
    pointer = 0

    def __init__(self, owner: Deferrer, node: Node, device: str) -> None:
        self.owner, self.node, self.device = owner, node, device
        self.shape: tuple[Any, ...] = node.shape
        self.strides: tuple[Any, ...] = dense_strides(node.shape, None, node.dtype.itemsize)
        self.dtype: DType = node.dtype

    def __getitem__(self, key: tuple[()]) -> Deferred:
        """Lazy arrays have no scalars."""
        return self


class Deferrer(Protocol):
    """Keeps the graph that the deferred arrays of one call belong to."""

    def is_lazy(self, leaf: Any) -> bool:
        """Whether this is one of the library's own arrays."""

    def obstacle(self, array: Any) -> str | None:
        """Why one of those cannot be traced."""

    def has_attribute(self, name: str) -> bool:
        """Whether they have it."""

    def adopted(self, leaf: Any) -> Any:
        """A Deferred for a lazy array that can be traced. Anything else comes back as it is."""

    def measured(self, lazy: Any) -> Deferred:
        """The same for an array of unknown length, which must be computed to find that."""

    def viewed(self, array: Deferred, steps: Sequence[Any]) -> Deferred: ...

    def computed(self, array: Deferred) -> np.ndarray[Any, Any]:
        """A copy of the values on the host."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Hand a call that has no rule to the library, with lazy arrays in place of the deferred ones."""

    def delivered(self, tree: Any) -> Any:
        """`tree` with lazy arrays in place of the deferred ones."""
