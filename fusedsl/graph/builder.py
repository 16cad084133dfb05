"""Builds a program node by node. A trace is one user of it, and a pass that writes formulas is another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusedsl.errors import DeviceMismatchError
from fusedsl.graph.dtypes import DType, native
from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Graph, Node
from fusedsl.graph.program import InputArray, Piece, Program
from fusedsl.graph.source import written_as
from fusedsl.graph.symbolic import Expr, Shape, call, given, item
from fusedsl.graph.views import Coordinate, IndexMap, Order, along, order_of


@written_as("{}.shape".format)
def shape(array: Any) -> Any:
    return array.shape


@written_as("{}.strides".format)
def strides(array: Any) -> Any:
    return array.strides


class Builder:
    """Questions about sizes are answered from `inputs`, and become the guards in `facts`."""

    def __init__(self, unwrap: Callable[[Any], Any] = lambda number: number) -> None:
        self.unwrap = unwrap  # from whatever a formula takes for a number, to a plain number or an Expr
        self.begin([])

    def begin(self, inputs: list[Any]) -> None:
        """Starts a new program."""
        self.graph, self.inputs, self.facts = Graph(), inputs, Facts(inputs)
        self.arrays: dict[int, InputArray] = {}
        self.pieces: list[Piece] = []
        self.checks: list[Node] = []
        self._claimed: set[Node] = set()

    def new_input(self, value: Any) -> Expr:
        self.inputs.append(value)
        return given(len(self.inputs) - 1)

    def new_array(self, array: Any, name: str) -> Node:
        """An input like this array or spec."""
        self.describe(slot := self.new_input(array).attr, name)
        described = self.arrays[slot]
        return self.graph.add("input", (), described.shape, described.dtype, (slot, 0), array.device)

    def describe(self, slot: int, name: str) -> None:
        """Makes this input one of the program's arrays, with symbolic sizes."""
        array = self.inputs[slot]
        layout = call(shape, given(slot)), call(strides, given(slot))
        if len(array.shape) > 1:
            self.facts.force(call(order_of, *layout))  # new results follow their inputs' order
        sizes = (tuple(item(each, axis) for axis in range(len(array.shape))) for each in layout)
        self.arrays[slot] = InputArray(name, next(sizes), next(sizes), native(array.dtype), array.device)

    def node(self, op: str, args: Iterable[Node], shape: Shape, dtype: DType, attr: Any = None) -> Node:
        operands = tuple(args)
        return self.graph.add(op, operands, shape, dtype, attr, self.common_device(operands))

    def common_device(self, nodes: Sequence[Node]) -> str | None:
        devices = {node.device for node in nodes if node.device}
        if len(devices) > 1:  # a 0-d host array goes by value
            nodes = [node for node in nodes if node.device and (node.shape or node.device != "cpu")]
            devices = {node.device for node in nodes if node.device}
        if len(devices) > 1:
            raise self.mismatch(f"{self.provenance(node)} on {node.device}" for node in nodes)
        return next(iter(devices), None)

    def mismatch(self, arrays: Iterable[str]) -> DeviceMismatchError:
        operation = self.graph.recording
        what = f"{operation.name} at {operation.location}" if operation else "one operation"
        return DeviceMismatchError(
            f"{what} mixes devices: {' and '.join(dict.fromkeys(arrays))}. Arguments never move by "
            "themselves: use fusedsl.to_device or copy_to_host"
        )

    def provenance(self, node: Node) -> str:
        source = node
        while source.op != "input" and (earlier := [a for a in source.args if a.device == node.device]):
            source = earlier[0]
        name = repr(self.arrays[source.attr[0]].name) if source.op == "input" else "an array"
        return name if source is node else f"a value from {name}"

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        if len(distinct := {*shapes} - {()}) == 1:
            return distinct.pop()
        facts = self.facts
        result = list(shapes[max(range(len(shapes)), key=lambda at: len(shapes[at]))])
        for shape in shapes:
            for axis, extent in enumerate(shape, len(result) - len(shape)):
                own = result[axis]
                if extent is own or extent == 1:
                    continue
                if own == 1 or not (facts.equal(own, extent) or facts.equal(extent, 1)):
                    if not facts.equal(own, 1):
                        shown = " ".join(str(facts.peek_all(each)).replace(" ", "") for each in shapes)
                        raise ValueError(f"operands could not be broadcast together with shapes {shown}")
                    result[axis] = extent
        return tuple(result)

    def broadcast_map(self, source: Shape, shape: Shape) -> IndexMap | None:
        facts = self.facts
        coordinates = []
        for axis, extent in enumerate(source, len(shape) - len(source)):
            if axis >= 0 and facts.equal(extent, shape[axis]):
                coordinates.append(along(axis))
            elif facts.equal(extent, 1):
                coordinates.append(Coordinate(0))
            else:
                return None
        return tuple(coordinates)

    def end_piece(
        self, wanted: Iterable[tuple[Node, Order]], writes: Iterable[tuple[int, Node]] = ()
    ) -> list[Node]:
        """Each wanted value gets a node of its own, which later pieces read from memory."""
        results = tuple((self._claim(node), order) for node, order in wanted)
        self.pieces.append(Piece(results, tuple(writes), tuple(self.checks)))
        self.checks = []
        return [node for node, _ in results]

    def _claim(self, node: Node) -> Node:
        if node in self._claimed or node.op == "input":
            node = self.graph.copy(node)
        self._claimed.add(node)
        return node

    def finish(self, default_device: str, first_op: int = 0) -> Program:
        return Program(self.graph, self.arrays, tuple(self.pieces), default_device, first_op)
