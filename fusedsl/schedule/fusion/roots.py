"""Chooses the roots: the nodes that are computed once, in one segment, and stored if others need them.

Every other node is computed afresh by each segment that uses it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from typing import NamedTuple

from fusedsl.graph.facts import Facts
from fusedsl.graph.node import CUT, MOVES, REUSED, SOURCES, VIEWS, Node, Operation
from fusedsl.graph.primitives import ELEMENTWISE, FOLDS, REDUCTIONS, SCANS, SCATTERS
from fusedsl.graph.program import Program
from fusedsl.graph.symbolic import Shape, product
from fusedsl.graph.views import is_whole
from fusedsl.schedule.fusion.controls import Controls
from fusedsl.support.walks import reachable

RECOMPUTE_BUDGET = 64  # instructions per element that we spend to save a store and a load
MAX_UNROLLED = 32  # elements of a reduction that may be written out inside another
MAX_UNROLLED_COST = 512
MIN_REUSED_COST = 1 << 17  # instructions saved that are worth a launch
MIN_REPEATS, FUNCTION_COST = 4, 16
# Instructions: for each point, those that hide behind its memory traffic; in all, those worth a segment.
_REPEATS_ON_CPU, _REPEATS_ON_GPU = (32, 1 << 21), (RECOMPUTE_BUDGET, 1 << 26)
COST_CEILING = 1 << 20  # costs add up as if the graph were a tree


class Use(NamedTuple):
    """One way in which a node is evaluated. Equal uses will most likely share a loop."""

    stretch: int
    device: str
    shape: tuple[int, ...]  # of the root's loops
    depth: int  # reductions and library calls upstream of the root
    path: int = 0  # stands for the views between the root and the node
    share: float = 1  # of the node's elements, where those views pick one place of a short axis


def cost_of(node: Node, of_operands: Iterable[int]) -> int:
    """Rough instructions for one element, if its operands are computed again too."""
    own = ELEMENTWISE[node.op].cost if node.op in ELEMENTWISE else int(node.op not in (*VIEWS, *SOURCES))
    return min(own + sum(of_operands), COST_CEILING)


def loop_shape(node: Node) -> Shape:
    return node.args[0].shape if node.op in REDUCTIONS or node.op in SCATTERS else node.shape


class Roots:
    """`nodes` are the roots in graph order, with the results of library calls among them."""

    def __init__(
        self,
        program: Program,
        facts: Facts,
        controls: Controls,
        wanted: Collection[Node],
        checks: Iterable[Node],
        stored: Container[Node],
        by_library: Mapping[Node, Operation],
    ) -> None:
        self.program, self.facts, self.by_library, self.stored = program, facts, by_library, stored
        self.checks = set(checks)
        live = reachable([*wanted, *self.checks], self.operands)
        # Private copies have their sources' ids.
        self.live = sorted(live, key=lambda node: (node.id, node.op == "copy" and node.attr is None))
        origins = program.graph.origins
        fused = (origins[n.id] for n in self.live if n not in by_library and n.op not in SOURCES)
        self._stretches = controls.stretches(sorted(set(filter(None, fused)), key=lambda op: op.index))
        self._last_stretch = max(self._stretches.values(), default=0)
        self._tables = {
            self.viewed_array(n.args[0]) for n in self.live if n.op == "gather" and self.operands(n)
        }
        self._measure(wanted)
        self.nodes = self._choose(set(wanted))

    def operands(self, node: Node) -> Iterable[Node]:
        if operation := self.by_library.get(node):
            assert operation.call
            return [leaf for leaf in operation.call.leaves if type(leaf) is Node]
        return () if node in self.stored or self.facts.is_empty(node.shape) else node.args

    def risks(self) -> list[Node]:
        """The nodes that raise for some data."""
        calls = (node for node in self.live if node in self.by_library and self.by_library[node].may_fail)
        return [*self.checks, *calls]

    def stretch(self, node: Node) -> int:
        origin = self.program.graph.origins[node.id]
        return self._stretches.get(origin, self._last_stretch) if origin else self._last_stretch

    def device(self, node: Node) -> str:
        return node.device or self.program.default_device

    def has_loop(self, node: Node) -> bool:
        """Whether `node` is a reduction or scan over more than one element."""
        if node.op not in REDUCTIONS and node.op not in SCANS:
            return False
        return self.facts.less(1, product(node.args[0].shape[axis] for axis in node.attr))

    def is_free_view(self, node: Node) -> bool:
        """Whether a library can take `node` as strides over its source's memory."""
        is_made = node in self.by_library or node in self.stored
        return node.op == "view" and not is_made and not self.facts.is_empty(node.shape)

    def viewed_array(self, node: Node) -> Node:
        while self.is_free_view(node):
            node = node.args[0]
        return node

    def _measure(self, wanted: Container[Node]) -> None:
        """What the choice needs to know of each node. None of it can make a plan wrong, so no guards."""
        self.size = {node: math.prod(self.facts.peek_all(node.shape)) for node in self.live}
        self.cost: dict[Node, int] = {}
        self.depth: dict[Node, int] = {}
        self.largest_input: dict[Node, int] = {}
        self.finishes_reduction: set[Node] = set()  # the same size as a reduction that it follows
        self.has_gather: set[Node] = set()
        self._has_function: set[Node] = set()  # such as exp. A sort's long network is best left whole
        for node in self.live:
            operands = list(self.operands(node))
            folds = node.op in SCATTERS or self.has_loop(node)
            ends_loop = node in self.by_library or (node not in self.stored and folds)
            self.depth[node] = max((self.depth[arg] for arg in operands), default=0) + ends_loop
            if ends_loop or not operands:
                self.cost[node] = int(node.op != "constant")
                self.largest_input[node] = self.size[node]
            else:
                costs = (1 if arg in wanted else self.cost[arg] for arg in set(operands))
                self.cost[node] = cost_of(node, costs)
                self.largest_input[node] = max(self.largest_input[arg] for arg in operands)
                if cost_of(node, ()) >= FUNCTION_COST or not self._has_function.isdisjoint(operands):
                    self._has_function.add(node)
                if node.op == "gather" or not self.has_gather.isdisjoint(operands):
                    self.has_gather.add(node)
            follows = any(
                arg in self.finishes_reduction and self.size[arg] == self.size[node] for arg in operands
            )
            if (node.op in REDUCTIONS and ends_loop) or (
                follows and (node.op in ELEMENTWISE or node.op in VIEWS)
            ):
                self.finishes_reduction.add(node)

    def _choose(self, wanted: set[Node]) -> list[Node]:
        uses: defaultdict[Node, set[Use]] = defaultdict(set)
        paths: dict[tuple[object, ...], int] = {}
        outside_reductions: set[Node] = set()  # some root that evaluates it is no reduction
        read_whole: set[Node] = set()
        roots = []
        for node in reversed(self.live):
            own = uses.pop(node, set())
            if node in self.stored:
                continue
            if node in self.by_library:
                roots.append(node)
                wanted.update(self.viewed_array(arg) for arg in self.operands(node))
                continue
            unread_check = node in self.checks and node not in read_whole
            if (
                node in wanted
                or unread_check
                or self._pays_to_store(node, own, node not in outside_reductions)
            ):
                roots.append(node)
                shape = self.facts.peek_all(loop_shape(node))
                own = {Use(self.stretch(node), self.device(node), shape, self.depth[node])}
                read_whole.add(node)
                (outside_reductions.discard if node.op in REDUCTIONS else outside_reductions.add)(node)
            for position, arg in enumerate(self.operands(node)):
                if node.op in MOVES and node.op != "copy" and (node.op, position) != ("update", 0):
                    step, share = (node.op, node.attr, node.shape, position), self._share(node)
                    for use in own:
                        path = paths.setdefault((use.path, step), len(paths) + 1)
                        uses[arg].add(use._replace(path=path, share=use.share * share if share else 1))
                else:
                    uses[arg] |= own
                if node in outside_reductions:
                    outside_reductions.add(arg)
                if node in read_whole and self._reads_all(node, position):
                    read_whole.add(arg)
        return roots[::-1]

    def _pays_to_store(self, node: Node, uses: set[Use], feeds_only_reductions: bool) -> bool:
        if node.op in SOURCES or node.op in VIEWS or not uses or self.facts.is_empty(node.shape):
            return False
        if any(use.stretch != self.stretch(node) or node.device not in (None, use.device) for use in uses):
            return True
        if node.attr == CUT or node.op in SCATTERS:
            return True
        if self.has_loop(node):
            return not (feeds_only_reductions and self._unrolls(node, uses))
        is_broadcast = [math.prod(use.shape) > self.size[node] for use in uses]
        if node in self.finishes_reduction and any(is_broadcast):
            return True
        if self._is_repeated(node, uses):
            return True
        times = sum(use.share for use in uses) if node.op in ELEMENTWISE else len(uses)
        return (times - 1) * self.cost[node] > RECOMPUTE_BUDGET

    def _is_repeated(self, node: Node, uses: set[Use]) -> bool:
        """Whether broadcasts, windows or gathers would compute each of its elements too many times."""
        size, extra = self.size[node], self.cost[node] - 2  # beyond a load, and its own step
        repeats = max(math.prod(use.shape) for use in uses) // size
        if node.attr == REUSED:
            return extra * (repeats - 1) > RECOMPUTE_BUDGET and extra * repeats * size > MIN_REUSED_COST
        hidden, launch = _REPEATS_ON_CPU if self.device(node) == "cpu" else _REPEATS_ON_GPU
        is_costly = node.op in ELEMENTWISE and node in self._has_function and extra > hidden
        if node in self._tables:  # each of its loads would be a gather
            is_costly = node in self._has_function or node.op in ("concatenate", "update")
        return is_costly and size > 1 and repeats >= MIN_REPEATS and extra * repeats * size > launch

    def _share(self, node: Node) -> float | None:
        """How much of its source a view reads, as far as it takes short axes apart."""
        if node.op != "view":
            return None
        extents, own = self.facts.peek_all(node.args[0].shape), self.facts.peek_all(node.shape)
        picked = (n for c, n in zip(node.attr, extents, strict=True) if all(own[a] == 1 for a, _ in c.steps))
        return 1 / math.prod(extent for extent in picked if extent <= MAX_UNROLLED)

    def _unrolls(self, node: Node, uses: set[Use]) -> bool:
        """A short reduction inside another, whose result would be larger than what it is made from."""
        source = node.args[0]
        length = self.size[source] // self.size[node]
        return (
            node.op in FOLDS
            and length <= MAX_UNROLLED
            and length * self.cost[source] <= MAX_UNROLLED_COST
            and self.largest_input[source] < self.size[source]
            and [math.prod(use.shape) for use in uses] == [self.size[node]]
        )

    def _reads_all(self, node: Node, position: int) -> bool:
        if node.op != "view":
            return node.op not in ("update", "gather") or position > 0
        pairs = zip(node.attr, node.args[0].shape, strict=True)
        return all(extent == 1 or is_whole(coordinate, extent, node.shape) for coordinate, extent in pairs)
