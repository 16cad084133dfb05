"""Reads that need not wait for an update, because it writes elsewhere."""

from __future__ import annotations

from fusedsl.graph.node import Node
from fusedsl.graph.views import IndexMap

MAX_SKIPPED = 32  # this keeps a trace of many updates linear


def before_other_updates(node: Node, index_map: IndexMap) -> Node:
    """An earlier state that is the same under this view, as for `a[:, 1]` after `a[:, 0] = b`."""
    for _ in range(MAX_SKIPPED):
        if node.op != "update" or not _are_apart(node.attr, index_map):
            break
        node = node.args[0]
    return node


def _are_apart(first: IndexMap, second: IndexMap) -> bool:
    """Whether they pick different places of one axis, whatever the sizes."""
    return any(
        not a.steps and not b.steps and type(a.start) is type(b.start) is int and a.start != b.start
        for a, b in zip(first, second, strict=True)
    )
