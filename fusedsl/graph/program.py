"""What a trace hands to the planner: a graph, and what is wanted of it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedsl.graph.dtypes import DType
from fusedsl.graph.node import Graph, LibraryCall, Node
from fusedsl.graph.symbolic import Expr, Shape
from fusedsl.graph.views import Order
from fusedsl.support.keys import exact_key
from fusedsl.support.lazy import cached_property


class InputArray(NamedTuple):
    name: str
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    device: str
    overlaps: tuple[int, ...] = ()  # the inputs that share its memory, if it is written


class Piece(NamedTuple):
    """A stretch of the graph whose reads all see memory as it was before any of its writes."""

    results: tuple[tuple[Node, Order], ...]  # each gets new memory of its own
    writes: tuple[tuple[int, Node], ...]  # (input number, its new contents)
    checks: tuple[Node, ...]  # "checked" nodes, which must raise even if their value is unused


@dataclass(frozen=True, eq=False)
class Program:
    """It takes a list of inputs, and returns the results of its last piece."""

    graph: Graph
    arrays: dict[int, InputArray]  # by input number; the other inputs are numbers
    pieces: tuple[Piece, ...]
    default_device: str  # for what depends on no argument
    first_op: int  # op indices count from here in the key, so that the turns of a loop share a plan

    @cached_property
    def written(self) -> frozenset[int]:
        """The numbers of the inputs that it changes."""
        return frozenset(slot for piece in self.pieces for slot, _ in piece.writes)

    def is_number(self, expr: Expr) -> bool:
        """Whether it is an input other than an array, whose value may differ under one plan."""
        return expr.op == "given" and expr.attr not in self.arrays

    @cached_property
    def key(self) -> Hashable:
        """Equal for programs that can share a plan."""

        def numbered(value: Any) -> Hashable:
            return ("node", value.id) if type(value) is Node else exact_key(value)

        def call_key(call: LibraryCall | None) -> Hashable:
            return call and (call.function, call.structure, tuple(map(numbered, call.leaves)))

        nodes = tuple(
            (n.op, tuple(a.id for a in n.args), n.op == "library" or n.attr, n.shape, n.dtype, n.device)
            for n in self.graph.nodes
        )
        origins = tuple(op and op.index - self.first_op for op in self.graph.origins)
        operations = tuple(
            (op.name, op.location, call_key(op.call), op.if_alone) for op in self.graph.operations
        )
        pieces = tuple(
            (tuple((n.id, order) for n, order in piece.results), tuple((k, n.id) for k, n in piece.writes))
            for piece in self.pieces
        )
        return nodes, origins, operations, pieces, tuple(self.arrays.items()), self.default_device
