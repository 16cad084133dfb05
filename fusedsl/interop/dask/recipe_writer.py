"""Writes a stage down as a recipe."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import FLOAT64, INT64
from fusedsl.graph.node import Node, Operation
from fusedsl.graph.terms import Term
from fusedsl.graph.views import Coordinate, Order, along
from fusedsl.interop.dask.recipe import Along, Recipe, Step
from fusedsl.interop.dask.stages import Part, Partition, Stage
from fusedsl.interop.dask.states import Reduction


def place_of(device: str) -> str:
    return device.partition(":")[0]


class Writer:
    """The task's results are those of the stage, and then the fields of `reductions`."""

    def __init__(self, partition: Partition, stage: Stage, homes: Mapping[Node, str]) -> None:
        """`homes` has the device of each leaf's chunks."""
        self._partition, self._flow, self._stage = partition, partition.flow, stage
        self._builder = Builder()  # its sizes are those of a recipe, and so are its inputs and scalars
        self._terms: dict[Part, Term] = {}
        self.numbers: list[Any] = []
        for slot, part in enumerate(stage.leaves):
            self._terms[part] = self._like(part, "input", (), (slot, place_of(homes[part.node])))
        for part in stage.body:
            self._follow(part.node)
            self._terms[part] = self._part(part)
        self._results = [self._terms[part] for part in stage.results]
        self.reductions: list[Reduction] = []
        for node, axes in stage.partials:
            self._follow(node)
            first, operand = len(self._results), Part(node.args[0], axes)
            self._results += self._state(node, operand)
            extents = tuple(_shape_in_task(operand)[axis] for axis in node.attr)
            self.reductions.append(Reduction(node.op, node.dtype, slice(first, len(self._results)), extents))

    def recipe(self, orders: Mapping[Node, Order], default_device: str, options: Mapping[str, Any]) -> Recipe:
        graph = self._builder.graph
        steps = tuple(map(_step, graph.nodes, graph.origins))
        wanted = dict(enumerate(orders.get(node) for node, _ in self._stage.results))
        results = tuple((term.node.id, wanted.get(at)) for at, term in enumerate(self._results))
        return Recipe(steps, results, len(self._stage.grid), place_of(default_device), tuple(options.items()))

    def _follow(self, node: Node) -> None:
        self._builder.graph.recording = self._flow.graph.origins[node.id]

    def _like(self, part: Part, op: str, args: Iterable[Term], attr: Any) -> Term:
        node, operands = part.node, tuple(arg.node for arg in args)
        device = node.device and place_of(node.device)
        made = self._builder.graph.add(op, operands, _shape_in_task(part), node.dtype, attr, device)
        return Term(self._builder, made)

    def _source(self, op: str, shape: Any, attr: Any = None) -> Term:
        return Term(self._builder, self._builder.node(op, (), shape, INT64, attr))

    def _number(self, value: Any) -> tuple[str, int]:
        self.numbers.append(value)
        return "number", len(self.numbers) - 1

    def _size(self, size: int | Along) -> Term:
        return self._source(
            "scalar", (), ("length", size.axis) if isinstance(size, Along) else self._number(size)
        )

    def _from_start(self, position: Term, cut: int | None) -> Term:
        """From a position in the chunk to one in the whole array, along an axis that is cut like this."""
        return position if cut is None else position + self._source("scalar", (), ("start", cut))

    def _part(self, part: Part) -> Term:
        node = part.node
        args = [self._terms[each] for each in self._partition.needs(part)]
        if node.op == "scalar":
            return self._like(part, "scalar", (), self._number(self._flow.numbers[node.attr]))
        if node.op == "gather":
            return self._like(part, "gather", [args[0], *self._indices(part, args[1:])], None)
        made = self._like(part, node.op, args, node.attr)
        return self._from_start(made, part.axes[0]) if node.op == "iota" else made

    def _indices(self, part: Part, looked_up: list[Term]) -> list[Term]:
        """An index that merely counts starts again in each chunk."""
        shape, others = _shape_in_task(part)[: len(part.node.args[1].shape)], iter(looked_up)

        def counter(axis: int) -> Term:
            return self._source("iota", (shape[axis],)).moved("view", shape, (along(axis),))

        return [next(others) if axis is None else counter(axis) for axis in part.node.attr]

    def _state(self, node: Node, operand: Part) -> list[Term]:
        """The fields that `states` describes, but for a count."""
        values, axes, shape = self._terms[operand], node.attr, _shape_in_task(operand)
        own = values.reduced(node.op, axes)
        if node.op in ("argmin", "argmax"):
            return [values.reduced(node.op.removeprefix("arg"), axes), self._position(own, operand, axes)]
        if node.op != "squared_deviations":
            return [own.cast(FLOAT64) if node.op == "sum" and node.dtype.kind == "f" else own]
        # Gaps from one of the elements are exact where the data lie close together.
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        corner = tuple(along(kept.index(a)) if a in kept else Coordinate(0) for a in range(len(shape)))
        pivot = values.moved("view", own.node.shape, corner)
        gaps = values - pivot.moved("view", shape, tuple(map(along, kept)))
        count = functools.reduce(operator.mul, (self._size(shape[axis]) for axis in axes))
        pivot, offset = pivot.cast(FLOAT64), gaps.reduced("sum", axes).cast(FLOAT64) / count.cast(FLOAT64)
        mean = pivot + offset
        return [mean, (pivot - mean) + offset, own.cast(FLOAT64)]

    def _position(self, local: Term, operand: Part, axes: tuple[int, ...]) -> Term:
        """From a flat position among the chunk's reduced axes to one among the whole array's."""
        extents: Any = operand.node.shape
        terms = []
        for at, axis in reversed(list(enumerate(axes))):
            coordinate = local
            if at:
                length = self._size(_shape_in_task(operand)[axis])
                coordinate, local = local.apply("modulo", length), local.apply("quotient", length)
            weight = math.prod(extents[inner] for inner in axes[at + 1 :])
            terms.append(self._from_start(coordinate, operand.axes[axis]) * self._size(weight))
        return functools.reduce(operator.add, terms)


def _shape_in_task(part: Part) -> Any:
    return tuple(
        n if axis is None else Along(axis) for n, axis in zip(part.node.shape, part.axes, strict=True)
    )


def _step(node: Any, op: Operation | None) -> Step:
    origin = (op.index, op.name, op.location) if op else None
    return Step(
        node.op, tuple(arg.id for arg in node.args), node.shape, node.dtype, node.attr, node.device, origin
    )
