"""Lets a value be differentiated as what it means, and not as the formula that computes it.

A formula may pick a special value at one point, or overflow on the way to a finite result. Its value is
then right and its derivative is not. A model is a node that nothing computes, and that says what to
differentiate in its place.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from fusedsl.graph.node import Graph, Node
from fusedsl.graph.terms import Term


class Model(NamedTuple):
    """The attr of a copy that is differentiated by the op and the operands of another node."""

    id: int


def modelled_by(value: Term, model: Node) -> Term:
    value = value.stretched(model.shape)
    return Term(value.builder, value.builder.node("copy", [value.node], model.shape, value.dtype, Model(model.id)))


def modelled(value: Term, op: str, operands: Iterable[Term], attr: Any = None) -> Term:
    """`value`, which is `op` of `operands`. The op needs a gradient rule, and need not be a primitive."""
    builder, nodes = value.builder, [operand.node for operand in operands]
    shape = builder.broadcast_shapes(value.node.shape, *(node.shape for node in nodes))
    return modelled_by(value, builder.node(op, nodes, shape, value.dtype, attr))


def meaning(graph: Graph, node: Node) -> Node:
    """The node whose op, operands and attr give this one's gradient."""
    return graph.nodes[node.attr.id] if type(node.attr) is Model else node
