"""The reverse pass: it visits each node after all that read it, and applies its op's rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from fusedsl.errors import FusionError
from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import is_float, part_of
from fusedsl.graph.gradients import elementwise, folds, moves
from fusedsl.graph.gradients.cotangents import Cotangent, Rule, Step
from fusedsl.graph.gradients.models import meaning
from fusedsl.graph.node import Graph, Node, Operation
from fusedsl.graph.terms import Term

RULES: dict[str, Rule] = elementwise.RULES | moves.RULES | folds.RULES


def is_inexact(node: Node) -> bool:
    return is_float(part_of(node.dtype))


def dependents(graph: Graph, sources: Collection[Node]) -> dict[Node, None]:
    """The floats that follow from `sources`, in graph order, and the integers that hold their bits."""
    found: dict[Node, None] = {}
    for node in graph.nodes[min((source.id for source in sources), default=len(graph.nodes)) :]:
        meant = meaning(graph, node)
        operands = [arg for arg in meant.args if arg in found]
        if is_inexact(node):
            follows = operands and (meant.op == "bitcast" or any(map(is_inexact, operands)))
        else:
            follows = operands and node.dtype.kind != "b" and (meant.op == "bitcast" or not is_inexact(operands[0]))
        if follows or node in sources:
            found[node] = None
    return found


def pull_back(
    builder: Builder,
    seeds: Collection[tuple[Node, Cotangent]],
    sources: Collection[Node],
    rules: Mapping[str, Rule],
    begin: Callable[[Operation | None], None],
) -> dict[Node, Cotangent]:
    """The cotangents of those `sources` on which a seed's node depends.

    `begin` is told whose gradient the next nodes are, and makes an operation for them.
    """
    graph, active = builder.graph, dependents(builder.graph, sources)
    cotangents: dict[Node, Cotangent] = {}

    def add(node: Node, part: Cotangent) -> None:
        part = part.summed_to(node.shape)
        cotangents[node] = cotangents[node] + part if node in cotangents else part

    latest = None
    begin(latest)
    for node, seed in seeds:
        if node in active:
            add(node, seed)
    for node in reversed(active):
        if node in sources or node not in cotangents or builder.facts.is_empty(node.shape):
            continue
        meant, origin = meaning(graph, node), graph.origins[node.id]
        if meant.op not in rules:
            call = f"{origin.name} at {origin.location}" if origin else "the function"
            raise FusionError(f"{call} cannot be differentiated: {meant.op!r} has no gradient rule")
        if origin is not latest:
            begin(latest := origin)
        operands = [Term(builder, arg) for arg in meant.args]
        step = Step(cotangents.pop(node), Term(builder, node), operands, meant.attr)
        for position, arg in enumerate(meant.args):
            is_wanted = arg in active and is_inexact(arg) and not builder.facts.is_empty(arg.shape)
            if is_wanted and (part := rules[meant.op](step, position)):
                add(arg, part)
    return {node: cotangent for node, cotangent in cotangents.items() if node in sources}
