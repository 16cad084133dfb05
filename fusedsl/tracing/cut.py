"""Lets a user end a segment where they choose."""

from __future__ import annotations

from typing import Any, TypeVar

from fusedsl.graph.node import CUT
from fusedsl.tracing.proxy import is_proxy

T = TypeVar("T")


def cut(x: T) -> T:
    """Store `x`, so that what reads it starts a new segment. It always returns `x` itself."""
    array: Any = x
    if not is_proxy(array):
        return x
    with array._session.lock:
        if (node := array._storage.node) and node.op != "input":
            graph = array._session.graph
            graph.recording = graph.origins[node.id]
            array._storage.node = graph.add("copy", (node,), node.shape, node.dtype, CUT, node.device)
            graph.recording = None
    return x
