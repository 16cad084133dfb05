"""Decides which nodes become Dask arrays, and which of those one task computes together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fusedsl.graph.node import SOURCES, VIEWS, Node, Operation
from fusedsl.graph.primitives import REDUCTIONS, SCANS
from fusedsl.interop.dask import chunking, handover
from fusedsl.interop.dask.chunking import Axes, Chunks, Links, Preference
from fusedsl.interop.dask.dataflow import Dataflow, LibraryResult
from fusedsl.interop.dask.detection import is_dask_array
from fusedsl.schedule.fusion.controls import Controls
from fusedsl.schedule.fusion.roots import cost_of
from fusedsl.support.walks import reachable

# Instructions per element that we spend to keep a chunk out of Dask's hands, which may spill or send it.
RECOMPUTE_BUDGET = 256

Grid: TypeAlias = Chunks  # the axes along which a stage's tasks differ


class Part(NamedTuple):
    """What one task sees of a node: each axis is cut as an axis of the grid is, or is whole (None)."""

    node: Node
    axes: Axes


@dataclass
class Stage:
    """One task for each chunk of the grid."""

    grid: Grid
    is_lazy: bool
    results: list[Part] = field(default_factory=list)
    # Reductions across chunks, each with the axes of its operand.
    partials: list[Part] = field(default_factory=list)
    leaves: list[Part] = field(default_factory=list)
    body: list[Part] = field(default_factory=list)  # operands first


class Partition:
    """`steps` are stages, and nodes that are handed over, in an order in which they can be built."""

    def __init__(
        self, flow: Dataflow, wanted: Collection[Node], controls: Controls, lazy: Container[Node]
    ) -> None:
        self.flow, self.lazy = flow, lazy
        self._models = [chunking.without_empty_chunks(x.chunks) for x in flow.arrays if is_dask_array(x)]
        operations = dict.fromkeys(call.operation for call in flow.calls.values())
        self.excluded = controls.exclusions(operations)
        while True:
            self._divide(wanted)
            too_few = controls.too_few(
                self.operations(each) for each in self.steps if isinstance(each, Stage)
            )
            more = {op: why for op, why in too_few.items() if op in operations and op not in self.excluded}
            if not more:
                return
            self.excluded |= more

    def _divide(self, wanted: Collection[Node]) -> None:
        self.links: dict[Node, Links] = {}
        self._preferences: dict[Node, Preference] = {}
        self._costs: dict[Node, int] = {}
        self._depths: dict[Node, int] = {}
        self.handed: set[Node] = set()
        self.merged: set[Node] = set()
        self.stored: set[Node] = set()  # other tasks read these, and never compute them again
        live = sorted(reachable(wanted, self.operands), key=lambda node: node.id)
        for node in live:
            self._survey(node)
        self.steps = self._grouped(self._roots(live, set(wanted)))

    def call_of(self, node: Node) -> LibraryResult | None:
        call = self.flow.calls.get(node)
        if not call or (node.op != "library" and call.operation not in self.excluded):
            return None
        # Such as `np.zeros_like(x)`, where that is needed at once: the library would want all of `x`.
        return call if node in self.lazy or self.flow.from_dask.isdisjoint(call.operands) else None

    def operands(self, node: Node) -> list[Node]:
        call = self.call_of(node)
        return call.operands if call else list(node.args)

    def chunks(self, node: Node) -> Chunks:
        if node not in self.lazy:
            return chunking.whole(node.shape)
        return chunking.settled(node.shape, self._preferences[node], self._models)

    def operations(self, stage: Stage) -> list[Operation]:
        nodes = (node for node, _ in (*stage.body, *stage.partials) if node.op not in SOURCES)
        return list(dict.fromkeys(filter(None, (self.flow.graph.origins[node.id] for node in nodes))))

    def _survey(self, node: Node) -> None:
        """The node's chunks, and whether each can be computed from one chunk of each operand."""
        call, operands = self.call_of(node), self.operands(node)
        links = self.links[node] = Links([]) if call else chunking.links_of(node)
        crosses = any(
            axis is None and extent != 1 and len(self.chunks(arg)[at]) > 1
            for arg, axes in links.operands
            for at, (axis, extent) in enumerate(zip(axes, arg.shape, strict=True))
        )
        if call or (crosses and node.op not in REDUCTIONS and handover.has_equivalent(node)):
            self.handed.add(node)
        elif crosses and node.op in REDUCTIONS:
            self.merged.add(node)
        if node not in self.lazy:
            self._preferences[node] = (None,) * len(node.shape)
        elif node.op == "input":
            self._preferences[node] = chunking.without_empty_chunks(self.flow.arrays[node.attr].chunks)
        elif node in self.handed:
            chunks = handover.chunks_of(node, call, operands, [self.chunks(arg) for arg in operands])
            self._preferences[node] = chunking.without_empty_chunks(chunks)
        else:
            of_operands = [self._preferences[arg] for arg, _ in links.operands]
            self._preferences[node] = chunking.preferred(node, links, of_operands)
        is_barrier = node in self.handed or node in self.merged
        self._depths[node] = max((self._depths[arg] for arg in operands), default=0) + is_barrier
        if is_barrier or node.op == "input":
            self.stored.add(node)
        self._costs[node] = (
            0 if node in self.stored else cost_of(node, map(self._costs.__getitem__, set(operands)))
        )

    def _own_grid(self, node: Node) -> tuple[Grid, Part]:
        """The tasks that make a root, and their part of it or, if it is merged, of its operand."""
        chunks = self.chunks(node)
        if node in self.merged:
            ((node, axes),) = self.links[node].operands
            chunks = tuple(
                c if a is None else chunks[a] for a, c in zip(axes, self.chunks(node), strict=True)
            )
        cut = [axis for axis, cuts in enumerate(chunks) if len(cuts) > 1]
        axes = tuple(cut.index(axis) if axis in cut else None for axis in range(len(chunks)))
        return tuple(chunks[axis] for axis in cut), Part(node, axes)

    def needs(self, part: Part) -> list[Part]:
        return [
            Part(arg, tuple(None if axis is None else part.axes[axis] for axis in axes))
            for arg, axes in self.links[part.node].operands
        ]

    def _roots(self, live: list[Node], wanted: set[Node]) -> list[Node]:
        """The nodes that become arrays. Going backwards, each knows all the tasks that would compute it."""
        uses: defaultdict[Node, set[tuple[int, int, Axes]]] = defaultdict(set)  # depth, grid, axes
        grids: dict[Grid, int] = {}
        ranks: dict[int, int] = {}
        roots = []
        for node in reversed(live):
            own = uses.pop(node, set())
            if node.op == "input":
                continue
            if node in self.handed:
                roots.append(node)
                wanted.update(self.operands(node))
                continue
            if any(not self._fits(node, axes, ranks[grid]) for _, grid, axes in own):
                self.stored.add(node)
            if node in wanted or node in self.stored or self._is_costly(node, len(own)):
                roots.append(node)
                grid, part = self._own_grid(node)
                ranks[grids.setdefault(grid, len(grids))] = len(grid)
                use = self._depths[part.node], grids[grid], part.axes
                if node in self.merged:
                    uses[part.node].add(use)
                    continue
                if self._is_costly(node, len(own | {use})):
                    self.stored.add(node)
                own = {use} if node in self.stored else own | {use}
            for depth, number, axes in own:
                for arg, its_axes in self.needs(Part(node, axes)):
                    uses[arg].add((depth, number, its_axes))
        return roots[::-1]

    def _fits(self, node: Node, axes: Axes, rank: int) -> bool:
        """Whether the tasks of a grid can each compute their own part, and would not repeat a loop."""
        if any(axes[axis] is not None for axis in self.links[node].uncut):
            return False
        return (node.op not in REDUCTIONS and node.op not in SCANS) or len(set(axes) - {None}) == rank

    def _is_costly(self, node: Node, uses: int) -> bool:
        return node.op not in VIEWS and (uses - 1) * self._costs[node] > RECOMPUTE_BUDGET

    def _grouped(self, roots: list[Node]) -> list[Stage | Node]:
        levels: dict[Node, int] = {}
        stages: dict[tuple[int, Grid, bool, str | None], Stage] = {}
        steps: list[tuple[int, Stage | Node]] = []
        for node in roots:
            if node in self.handed:
                levels[node] = 1 + max((levels.get(arg, 0) for arg in self.operands(node)), default=0)
                steps.append((levels[node], node))
                continue
            grid, part = self._own_grid(node)
            leaves, _ = self._leaves_and_body([part], [node])
            level = levels[node] = 1 + max((levels.get(leaf.node, 0) for leaf in leaves), default=0)
            key = level, grid, node in self.lazy, node.device
            if key not in stages:
                stages[key] = Stage(grid, node in self.lazy)
                steps.append((level, stages[key]))
            (stages[key].partials if node in self.merged else stages[key].results).append(
                Part(node, part.axes)
            )
        for stage in stages.values():
            operands = [Part(node.args[0], axes) for node, axes in stage.partials]
            stage.leaves, stage.body = self._leaves_and_body(
                stage.results + operands, [n for n, _ in stage.results]
            )
        return [step for _, step in sorted(steps, key=lambda pair: pair[0])]

    def _leaves_and_body(self, parts: list[Part], own: Container[Node]) -> tuple[list[Part], list[Part]]:
        """The stored parts that `parts` are computed from, and all that lies between."""

        def is_leaf(part: Part) -> bool:
            return part.node in self.stored and part.node not in own

        found = reachable(parts, lambda part: () if is_leaf(part) else self.needs(part))
        found.sort(key=lambda part: part.node.id)
        return list(filter(is_leaf, found)), [part for part in found if not is_leaf(part)]
