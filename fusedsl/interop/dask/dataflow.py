"""All that one call has recorded, as one graph whose sizes are plain integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import DType
from fusedsl.graph.facts import Facts
from fusedsl.graph.node import CUT, LibraryCall, Node, Operation
from fusedsl.graph.symbolic import Shape
from fusedsl.graph.terms import Term
from fusedsl.graph.views import Coordinate, IndexMap, along, compose, evaluated, is_whole
from fusedsl.interop.dask.detection import is_dask_array


class LibraryResult(NamedTuple):
    """How a library would make a node."""

    operation: Operation
    call: LibraryCall
    position: int  # among the call's results

    @property
    def operands(self) -> list[Node]:
        return [leaf for leaf in self.call.leaves if type(leaf) is Node]


class Dataflow:
    """Its ops are a program's, but for these:

    input, scalar   `attr` is an index into `arrays` or `numbers`
    view            either only moves, repeats and pairs whole axes, or only slices and makes windows
    gather          `attr` has, for each index that merely counts along an axis of the result, that axis
    """

    def __init__(self) -> None:
        self._builder = Builder()
        self.graph = self._builder.graph
        self.arrays: list[Any] = []  # Dask's, and copies of the others
        self.numbers: list[Any] = []
        self.calls: dict[Node, LibraryResult] = {}
        self.from_dask: set[Node] = set()  # these depend on the values of a Dask array
        self.lazy: set[Node] = set()  # those, and the ones that take a size from one

    def add(
        self,
        op: str,
        args: Sequence[Node],
        shape: Shape,
        dtype: DType,
        attr: Any,
        device: str | None,
        *,
        is_lazy: bool = False,
    ) -> Node:
        if op == "copy" and attr != CUT and device == args[0].device:
            return args[0]
        if op == "update" and 0 in args[1].shape:
            return args[0]
        newest = len(self.graph.nodes)
        if 0 in shape:  # nothing needs computing
            node = self.graph.add(
                "view", (Term.number(self._builder, 0, dtype).node,), shape, dtype, (), device
            )
            return self.made_lazy(node, device) if is_lazy or not self.lazy.isdisjoint(args) else node
        if op == "view":
            node = self._view(args[0], attr, shape, device)
        else:
            attr = _counting_axes(args, shape) if op == "gather" else attr
            node = self.graph.add(op, tuple(args), shape, dtype, attr, device)
        self._inherit(node, args)
        if is_lazy and node.id >= newest:  # an older node may have users that are not lazy
            self.lazy.add(node)
        return node

    def made_lazy(self, node: Node, device: str | None) -> Node:
        if node not in self.lazy:
            node = self.graph.add("copy", (node,), node.shape, node.dtype, "lazy", device)
            self.lazy.add(node)
        return node

    def _inherit(self, node: Node, args: Sequence[Node]) -> None:
        for group in (self.lazy, self.from_dask):
            if not group.isdisjoint(args):
                group.add(node)

    def _view(self, source: Node, index_map: IndexMap, shape: Shape, device: str | None) -> Node:
        index_map = tuple(
            Coordinate(start, tuple((axis, step) for axis, step in steps if step and shape[axis] != 1))
            for start, steps in index_map
        )
        if not all(n == 1 or is_whole(c, n, shape) for c, n in zip(index_map, source.shape, strict=True)):
            axes = [axis for coordinate in index_map for axis, _ in coordinate.steps]
            own = iter(range(len(axes)))
            slices = tuple(
                Coordinate(start, tuple((next(own), step) for _, step in steps)) for start, steps in index_map
            )
            sliced = self.graph.add(
                "view", (source,), tuple(shape[axis] for axis in axes), source.dtype, slices, device
            )
            self._inherit(sliced, [source])
            source, index_map = sliced, tuple(map(along, axes))
        is_same = source.shape == shape and all(
            n == 1 or index_map[axis] == along(axis) for axis, n in enumerate(shape)
        )
        if is_same and device == source.device:
            return source
        return self.graph.add("view", (source,), shape, source.dtype, index_map, device)

    def input(self, array: Any, dtype: DType, device: str | None) -> Node:
        self.arrays.append(array)
        node = self.graph.add("input", (), tuple(map(int, array.shape)), dtype, len(self.arrays) - 1, device)
        if is_dask_array(array):
            self.lazy.add(node)
            self.from_dask.add(node)
        return node

    def translated(self, node: Node, known: dict[Node, Node], facts: Facts, *, is_lazy: bool) -> Node:
        """A program's node at one call's sizes. `known` has its operands."""
        attr = node.attr
        if node.op == "scalar":
            self.numbers.append(facts.peek(attr))
            attr = len(self.numbers) - 1
        elif node.op in ("view", "update"):
            attr = evaluated(attr, lambda number: int(facts.peek(number)))
        elif node.op == "library":
            attr = None
        elif node.op == "copy" and attr != CUT:
            attr = "placed"
        shape, args = tuple(map(int, facts.peek_all(node.shape))), [known[arg] for arg in node.args]
        return self.add(node.op, args, shape, node.dtype, attr, node.device, is_lazy=is_lazy)


def _counting_axes(args: Sequence[Node], shape: Shape) -> tuple[int | None, ...]:
    """As in `x[np.arange(n), labels]`, where each chunk of the result needs only its own rows."""
    found: list[int | None] = []
    for index, extent in zip(args[1:], args[0].shape, strict=False):
        index_map = tuple(map(along, range(len(index.shape))))
        while True:
            if index.op == "view":
                index, index_map = index.args[0], compose(index.attr, index_map)
            elif unchecked := _before_bounds_check(index):
                index = unchecked
            else:
                break
        counts = index.op == "iota" and is_whole(index_map[0], extent, shape)
        found.append(index_map[0].steps[0][0] if counts else None)
    return tuple(found)


def _before_bounds_check(index: Node) -> Node | None:
    """The operand of the tracer's `in_bounds`, which changes no index that is in bounds."""
    if index.op != "checked" or index.attr[0] is not IndexError or index.args[0].op != "where":
        return None
    wrapped = index.args[0].args[2]
    return wrapped.args[2] if wrapped.op == "where" else None
