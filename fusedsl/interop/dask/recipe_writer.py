"""Writes a stage down as a recipe."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from fusedsl.graph.dtypes import FLOAT64, INT64, DType
from fusedsl.graph.node import Node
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
        self._steps: list[Step] = []
        self._origin: tuple[int, str, str] | None = None
        self._places: dict[Part, int] = {}
        self.numbers: list[Any] = []
        for slot, part in enumerate(stage.leaves):
            self._places[part] = self._like(part, "input", (), (slot, place_of(homes[part.node])))
        for part in stage.body:
            self._follow(part.node)
            self._places[part] = self._part(part)
        self._results = [self._places[part] for part in stage.results]
        self.reductions: list[Reduction] = []
        for node, axes in stage.partials:
            self._follow(node)
            first = len(self._results)
            operand = Part(node.args[0], axes)
            self._results += self._state(node, operand)
            extents = tuple(self._steps[self._places[operand]].shape[axis] for axis in node.attr)
            self.reductions.append(Reduction(node.op, node.dtype, slice(first, len(self._results)), extents))

    def recipe(self, orders: Mapping[Node, Order], default_device: str, options: Mapping[str, Any]) -> Recipe:
        wanted = dict(enumerate(orders.get(node) for node, _ in self._stage.results))
        results = tuple((step, wanted.get(at)) for at, step in enumerate(self._results))
        rank = len(self._stage.grid)
        return Recipe(tuple(self._steps), results, rank, place_of(default_device), tuple(options.items()))

    def _follow(self, node: Node) -> None:
        origin = self._flow.graph.origins[node.id]
        self._origin = (origin.index, origin.name, origin.location) if origin else None

    def _append(self, op: str, args: Any, shape: Any, dtype: DType, attr: Any, device: str | None) -> int:
        self._steps.append(Step(op, tuple(args), shape, dtype, attr, device, self._origin))
        return len(self._steps) - 1

    def _like(self, part: Part, op: str, args: Any, attr: Any) -> int:
        node, axes = part
        shape = tuple(n if axis is None else Along(axis) for n, axis in zip(node.shape, axes, strict=True))
        return self._append(op, args, shape, node.dtype, attr, node.device and place_of(node.device))

    def _apply(
        self, op: str, *args: int, dtype: DType | None = None, attr: Any = None, shape: Any = None
    ) -> int:
        """An op whose result is like its first operand, unless told otherwise."""
        first = self._steps[args[0]]
        shape, dtype = first.shape if shape is None else shape, first.dtype if dtype is None else dtype
        return self._append(op, args, shape, dtype, attr, first.device)

    def _cast(self, step: int, dtype: DType) -> int:
        return step if self._steps[step].dtype == dtype else self._apply("cast", step, dtype=dtype)

    def _number(self, value: Any) -> tuple[str, int]:
        self.numbers.append(value)
        return "number", len(self.numbers) - 1

    def _integer(self, value: int | Along | tuple[str, int]) -> int:
        if isinstance(value, Along):
            value = "length", value.axis
        return self._append(
            "scalar", (), (), INT64, self._number(value) if isinstance(value, int) else value, None
        )

    def _part(self, part: Part) -> int:
        node = part.node
        args = [self._places[each] for each in self._partition.needs(part)]
        if node.op == "scalar":
            return self._like(part, "scalar", (), self._number(self._flow.numbers[node.attr]))
        if node.op == "gather":
            return self._like(part, "gather", [args[0], *self._indices(part, args[1:])], None)
        made = self._like(part, node.op, args, node.attr)
        if node.op == "iota" and part.axes[0] is not None:
            return self._apply("add", made, self._integer(("start", part.axes[0])))
        return made

    def _indices(self, part: Part, looked_up: list[int]) -> list[int]:
        """An index that merely counts starts again in each chunk."""
        node, others = part.node, iter(looked_up)
        picked = zip(node.args[1].shape, part.axes, strict=False)
        shape = tuple(n if axis is None else Along(axis) for n, axis in picked)

        def counter(axis: int) -> int:
            iota = self._append("iota", (), (shape[axis],), INT64, None, None)
            return self._apply("view", iota, attr=(along(axis),), shape=shape)

        return [next(others) if axis is None else counter(axis) for axis in node.attr]

    def _state(self, node: Node, operand: Part) -> list[int]:
        """The fields that `states` describes, but for a count."""
        values, axes = self._places[operand], node.attr
        shape = self._steps[values].shape
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        result_shape = tuple(shape[axis] for axis in kept)

        def fold(op: str, source: int, dtype: DType | None = None) -> int:
            return self._apply(op, source, dtype=dtype, attr=axes, shape=result_shape)

        own = fold(node.op, values, node.dtype)
        if node.op in ("argmin", "argmax"):
            return [fold(node.op.removeprefix("arg"), values), self._position(own, operand, axes)]
        if node.op != "squared_deviations":
            return [self._cast(own, FLOAT64) if node.op == "sum" and node.dtype.kind == "f" else own]
        # Gaps from one of the elements are exact where the data lie close together.
        corner = tuple(along(kept.index(a)) if a in kept else Coordinate(0) for a in range(len(shape)))
        pivot = self._apply("view", values, attr=corner, shape=result_shape)
        spread = self._apply("view", pivot, attr=tuple(map(along, kept)), shape=shape)
        total = self._cast(fold("sum", self._apply("subtract", values, spread)), FLOAT64)
        count = self._integer(shape[axes[0]])
        for axis in axes[1:]:
            count = self._apply("multiply", count, self._integer(shape[axis]))
        pivot, offset = self._cast(pivot, FLOAT64), self._apply("divide", total, self._cast(count, FLOAT64))
        mean = self._apply("add", pivot, offset)
        remainder = self._apply("add", self._apply("subtract", pivot, mean), offset)
        return [mean, remainder, self._cast(own, FLOAT64)]

    def _position(self, local: int, operand: Part, axes: tuple[int, ...]) -> int:
        """From a flat position among the chunk's reduced axes to one among the whole array's."""
        lengths = self._steps[self._places[operand]].shape
        extents: Any = operand.node.shape
        terms = []
        for at, axis in reversed(list(enumerate(axes))):
            coordinate = local
            if at:
                length = self._integer(lengths[axis])
                coordinate, local = (
                    self._apply("modulo", local, length),
                    self._apply("quotient", local, length),
                )
            if (cut := operand.axes[axis]) is not None:
                coordinate = self._apply("add", coordinate, self._integer(("start", cut)))
            weight = math.prod(extents[inner] for inner in axes[at + 1 :])
            terms.append(self._apply("multiply", coordinate, self._integer(weight)))
        total = terms[0]
        for term in terms[1:]:
            total = self._apply("add", total, term)
        return total
