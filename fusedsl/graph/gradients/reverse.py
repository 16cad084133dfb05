"""The reverse pass: it visits each node after all that read it, and applies its op's rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import is_inexact
from fusedsl.graph.gradients import elementwise, folds, moves
from fusedsl.graph.gradients.cotangents import Cotangent, Rule, Step
from fusedsl.graph.node import MOVES, Meaning, Node, Operation
from fusedsl.graph.terms import Term

RULES: dict[Any, Rule] = elementwise.RULES | moves.RULES | folds.RULES

_PIECEWISE_CONSTANT = frozenset(op for op, slopes in elementwise.SLOPES.items() if not any(slopes))
# The rules of these read no float. Those of the next read the operands that they are not asked about.
_LINEAR = {*MOVES, "add", "subtract", "negative", "where", "cast", "checked", "complex", "part"}
_LINEAR |= {"sum", "cumsum", "scatter_sum"}
_MULTILINEAR = {"multiply", "matmul", "einsum", "multi_dot", "convolve", "correlate"}


def rule_key(meant: Node | Meaning) -> Any:
    """An op's name, or the function of a library call."""
    return meant.attr.function if meant.op == "library" else meant.op


def add_dependents(active: dict[Node, None], nodes: Iterable[Node], meanings: Mapping[Node, Meaning]) -> None:
    """Adds the floats that vary with the active ones, and the integers that hold their bits."""
    for node in nodes:
        meant = meanings.get(node, node)
        operands = [arg for arg in meant.args if arg in active]
        if not operands or node.dtype.kind == "b" or meant.op in _PIECEWISE_CONSTANT:
            continue
        if meant.op == "bitcast" or any(is_inexact(arg.dtype) == is_inexact(node.dtype) for arg in operands):
            active[node] = None


def values_read(node: Node, meant: Node | Meaning, active: Container[Node]) -> list[Node]:
    """The nodes whose values the gradient of `node` depends on."""
    name = getattr(rule_key(meant), "__name__", meant.op)
    if name in _LINEAR or "fft" in name:
        return [arg for arg in meant.args if not is_inexact(arg.dtype)]
    if name in _MULTILINEAR:
        asked = {at for at, arg in enumerate(meant.args) if arg in active}
        return [arg for at, arg in enumerate(meant.args) if asked - {at}]
    return [node, *meant.args]


def pull_back(
    builder: Builder,
    seeds: Iterable[tuple[Node, Cotangent]],
    sources: Collection[Node],
    rules: Mapping[Any, Rule],
    meanings: Mapping[Node, Meaning],
    begin: Callable[[Operation | None], None],
) -> dict[Node, Cotangent]:
    """The cotangents of those `sources` on which a seed's node depends.

    `begin` is told whose gradient the next nodes are, and makes an operation for them.
    """
    graph, active = builder.graph, dict.fromkeys(sources)
    nodes = graph.nodes[min((source.id for source in sources), default=len(graph.nodes)) :]
    add_dependents(active, nodes, meanings)
    cotangents: dict[Node, Cotangent] = {}

    def add(node: Node, part: Cotangent) -> None:
        part = part.summed_to(node.shape)
        cotangents[node] = cotangents[node] + part if node in cotangents else part

    latest = None
    begin(latest)
    for node, seed in seeds:
        if node in active:
            add(node, seed)
    for node in reversed(nodes):
        if node in sources or node not in cotangents or builder.facts.is_empty(node.shape):
            continue
        meant, origin = meanings.get(node, node), graph.origins[node.id]
        if (rule := rules.get(rule_key(meant))) is None:
            raise no_gradient(origin, "fusedsl has no gradient rule for it")
        if origin is not latest:
            begin(latest := origin)
        operands = [Term(builder, arg) for arg in meant.args]
        step = Step(cotangents.pop(node), Term(builder, node), operands, meant.attr, meanings)
        for position, arg in enumerate(meant.args):
            is_wanted = arg in active and is_inexact(arg.dtype) and not builder.facts.is_empty(arg.shape)
            if is_wanted and (part := rule(step, position)):
                add(arg, part)
    return {node: cotangent for node, cotangent in cotangents.items() if node in sources}


def no_gradient(operation: Operation | None, reason: str) -> FusionError:
    call = f"{operation.name} at {operation.location}" if operation else "the function"
    return FusionError(f"{call} cannot be differentiated: {reason}")
