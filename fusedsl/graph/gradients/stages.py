"""Cuts out of a graph what its gradient will need after the graph has run, and pastes that into another.

Costly values are kept in memory. The others are computed again, or left blank if no rule reads them.
A checkpoint, which is a stretch of a loop, keeps only its inputs, and can compute its results again too.
"""

from __future__ import annotations

import enum
import math
import weakref
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import DType, is_inexact
from fusedsl.graph.gradients.reverse import values_read
from fusedsl.graph.node import CUT, Meaning, Node, Operation
from fusedsl.graph.primitives import REDUCTIONS, SCANS, SCATTERS
from fusedsl.graph.symbolic import Expr, Shape, given, product
from fusedsl.graph.terms import Term
from fusedsl.support.keys import Interned, exact_key
from fusedsl.support.walks import reachable

_COSTLY = {"input", "library", *REDUCTIONS, *SCANS, *SCATTERS}
MIN_SHRINKAGE = 4  # a view or a gather is kept in place of a source that is this many times as large
MIN_SHRINKAGE_IN_LOOPS = 64  # where it is kept for every turn


class Mark(enum.Enum):
    KEPT = enum.auto()
    BLANK = enum.auto()
    OPERAND = enum.auto()  # among a library call's leaves


class Formula(NamedTuple):
    op: str
    args: tuple[int, ...]  # positions among the stage's items
    attr: Any


class Item(NamedTuple):
    """A node. Its sizes and scalars are written in the stage's numbers: `given(0)` is the first."""

    value: Formula | Mark
    meaning: Formula | None  # where its gradient does not follow from `value`
    shape: Shape
    dtype: DType
    device: str | None
    origin: int | None  # among the stage's operations


class Link(NamedTuple):
    """Which checkpoint carried a kept array out."""

    distance: int  # 1 for the stage before
    position: int  # among what it carries


class Stage(Interned):
    """It holds no values, so the turns of a loop share one."""

    __slots__ = ("__weakref__", "carried", "items", "links", "operations", "results", "sources")

    items: tuple[Item, ...]
    operations: tuple[tuple[str, str], ...]  # the name and the location of each
    sources: tuple[int, ...]
    results: tuple[int, ...]
    carried: tuple[int, ...]  # what it can compute again for later stages
    links: tuple[Link | None, ...]  # for each kept item


_stages: weakref.WeakValueDictionary[Hashable, Stage] = weakref.WeakValueDictionary()


def _interned(*fields: Any) -> Stage:
    stage = Stage()
    stage.items, stage.operations, stage.sources, stage.results, stage.carried, stage.links = fields
    return _stages.setdefault(_mapped(fields, exact_key), stage)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(value, tuple):
        return function(value)
    return tuple.__new__(type(value), [_mapped(each, function) for each in value])


def _rewritten(value: Any, atom: Callable[[Expr], Any]) -> Any:
    """Sums and products of sizes keep their form, by which rules see that two sizes are equal."""

    def rewrite(leaf: Any) -> Any:
        if type(leaf) is not Expr:
            return Mark.OPERAND if type(leaf) is Node else leaf
        if leaf.op != "polynomial":
            return atom(leaf)
        return sum(weight * product(map(atom, factors)) for factors, weight in leaf.attr)

    return _mapped(value, rewrite)


class Cutting(NamedTuple):
    stage: Stage
    kept: list[Node]
    numbers: list[Expr]
    sources: list[Node]
    results: list[Node]  # those asked for, and the kept ones, through which a second derivative flows


def cut_out(
    builder: Builder,
    results: Collection[Node],
    sources: Container[Node],
    active: Container[Node],
    links: Mapping[Node, Link],
    carried: Sequence[Node] = (),
) -> Cutting:
    """With `carried`, it is a checkpoint."""
    graph = builder.graph
    costly, shrinkage = ({"input"}, MIN_SHRINKAGE_IN_LOOPS) if carried else (_COSTLY, MIN_SHRINKAGE)

    def meant(node: Node) -> Node | Meaning:
        return graph.meanings.get(node, node)

    def size(node: Node) -> int:
        return math.prod(builder.facts.peek_all(node.shape))

    def is_kept(node: Node) -> bool:
        shrinks = node.op in ("view", "gather") and size(node) * shrinkage <= size(node.args[0])
        return shrinks or node in sources or node.op in costly or (node.attr == CUT and not carried)

    def is_followed(node: Node) -> bool:
        return node in active and node not in sources

    on_the_way = reachable(results, lambda node: meant(node).args if is_followed(node) else ())
    read = (n for node in filter(is_followed, on_the_way) for n in values_read(node, meant(node), active))
    needed = set(
        reachable([*read, *carried], lambda node: () if is_kept(node) else (*node.args, *meant(node).args))
    )
    followed = set(filter(is_followed, on_the_way))
    nodes = sorted(needed.union(on_the_way), key=lambda node: node.id)
    places = {node: at for at, node in enumerate(nodes)}
    numbers: dict[Expr, Expr] = {}
    operations: dict[Operation, int] = {}

    def formula(node: Node | Meaning) -> Formula:
        op, attr = ("copy", None) if node.op == "checked" or node.attr == CUT else (node.op, node.attr)
        args = node.args[:1] if op == "copy" else node.args
        return Formula(
            op, tuple(places[arg] for arg in args), None if type(attr) is int and op == "copy" else attr
        )

    def item(node: Node) -> Item:
        value = Mark.BLANK if node not in needed else Mark.KEPT if is_kept(node) else formula(node)
        has_meaning = node in followed if isinstance(value, Mark) else node in graph.meanings
        origin = graph.origins[node.id]
        index = operations.setdefault(origin, len(operations)) if origin else None
        made = Item(
            value, formula(meant(node)) if has_meaning else None, node.shape, node.dtype, node.device, index
        )
        return _rewritten(made, lambda atom: numbers.setdefault(atom, given(len(numbers))))  # type: ignore[no-any-return]

    items = tuple(map(item, nodes))
    kept = [node for node in nodes if node in needed and is_kept(node)]
    starts = [node for node in nodes if node in sources]
    ends = list(dict.fromkeys([*results, *(n for n in kept if n in followed and is_inexact(n.dtype))]))
    names = tuple((operation.name, operation.location) for operation in operations)
    positions = (tuple(places[node] for node in each) for each in (starts, ends, carried))
    stage = _interned(items, names, *positions, tuple(map(links.get, kept)))
    return Cutting(stage, kept, list(numbers), starts, ends)


def pasted(
    builder: Builder,
    stage: Stage,
    kept: Iterable[Term],
    numbers: Sequence[Any],
    new_operation: Callable[[str, str], Operation],
) -> tuple[list[Node], dict[Node, Meaning]]:
    """A node for each item, and the meanings of those that are not computed.

    Those hold only for this stage's gradient. To a gradient of that, a kept value is what it is in memory.
    """
    graph, values = builder.graph, iter(kept)
    operations = [new_operation(*each) for each in stage.operations]
    nodes: list[Node] = []
    meanings: dict[Node, Meaning] = {}

    def meaning(formula: Formula) -> Meaning:
        return Meaning(formula.op, tuple(nodes[at] for at in formula.args), formula.attr)

    for recorded in stage.items:
        item: Item = _rewritten(recorded, lambda atom: numbers[atom.attr])
        graph.recording = None if item.origin is None else operations[item.origin]
        if isinstance(item.value, Mark):
            blank = math.nan if is_inexact(item.dtype) else 0
            term = next(values) if item.value is Mark.KEPT else Term.number(builder, blank, item.dtype)
            node = graph.alias(term.stretched(item.shape).node)
            if item.meaning:
                meanings[node] = meaning(item.meaning)
        elif item.meaning:
            node = graph.alias(nodes[item.value.args[0]], meaning(item.meaning))
        else:
            op, args, attr = meaning(item.value)
            if op == "scalar" and type(attr) is not Expr:
                attr = builder.new_input(attr)
            elif op == "library":
                operands = iter(args)
                leaves = (next(operands) if leaf is Mark.OPERAND else leaf for leaf in attr.leaves)
                attr = attr._replace(leaves=tuple(leaves))
            node = graph.add(op, args, item.shape, item.dtype, attr, item.device)
            if op == "library":
                assert graph.recording
                graph.recording.call, graph.recording.results = attr, (node,)
        nodes.append(node)
    return nodes, meanings
