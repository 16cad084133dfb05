"""Groups roots into segments, in one pass over the graph.

Steps stay in an order in which they can run. A root joins a segment only if all else that it needs
comes earlier in that order, so no merge can make a cycle, through a library call or otherwise.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import TypeAlias

from fusedsl.graph.node import CUT, SOURCES, VIEWS, Node, Operation
from fusedsl.graph.primitives import SCANS, SCATTERS
from fusedsl.graph.views import dense_strides
from fusedsl.schedule.fusion.roots import FUNCTION_COST, Roots, loop_shape
from fusedsl.schedule.fusion.segment import Candidate, Reason, Segment, shapes_differ
from fusedsl.schedule.loops.indices import Axis, Index, combine, counter, leaves
from fusedsl.schedule.loops.lowering import Lowering, Request, Rule, parts_of
from fusedsl.schedule.loops.reshaping import AxisWasSplit

Step: TypeAlias = Segment | Operation  # an operation here is a library call

SEGMENTS_TRIED = 4  # of a root's producers, and again of its siblings: this keeps planning linear


class Segmenter:
    """`steps` are in running order. `shared` holds the roots that some other step reads."""

    def __init__(self, roots: Roots, size_limit: int) -> None:
        self.roots, self.facts, self.size_limit = roots, roots.facts, size_limit
        self.shared: set[Node] = set()
        self._producers: dict[Node, Step] = {}
        self._positions: dict[Step, int] = {}
        self._needed: set[Step] = set()
        self._clock = itertools.count()
        self._siblings: defaultdict[tuple[object, ...], dict[Segment, Node]] = defaultdict(dict)
        self._readers: dict[Node, Segment] = {}  # the latest of each large array
        self._latest: Step | None = None
        for node in roots.nodes:
            if operation := roots.by_library.get(node):
                self._positions.setdefault(operation, next(self._clock))
                self._place(node, operation, [roots.viewed_array(arg) for arg in roots.operands(node)])
            elif node.op != "input" and not self.facts.is_empty(node.shape):
                self._add(self.candidate(node))
        self.steps = sorted(self._positions, key=self._positions.__getitem__)

    def candidate(self, node: Node) -> Candidate:
        """Lower `node` in loops of its own, to see what it reads."""
        folded = node.attr if self.roots.has_loop(node) else ()
        has_own_loops = bool(folded) or node.op in SCATTERS
        shape = loop_shape(node) if has_own_loops else node.shape
        dims = [
            []
            if self.facts.can_assume_equal(n, 1)
            else [Axis(n, splittable=node.op not in SCANS or dim not in folded)]
            for dim, n in enumerate(shape)
        ]
        loads: list[tuple[Node, Index]] = []

        def read(lowering: Lowering, request: Request) -> int | None:
            source = request.node
            if source not in self._producers and source.op != "input" and source not in self.roots.stored:
                return None
            loads.append((source, request.at))
            return lowering.draft.emit("load", "int64", attr=request)

        def evaluate(at: Index) -> Rule:
            for each, part in itertools.product(node.args if has_own_loops else [node], parts_of(node)):
                value = yield Request(each, at, None, part)
            return value

        while True:
            try:
                at = tuple(counter(axes, self.facts) for axes in dims)
                (lowering := Lowering(self.roots.program.graph, self.facts, read)).run(evaluate(at))
                break
            except AxisWasSplit:
                loads.clear()
        points = math.prod(self.facts.peek_all(shape))
        return Candidate(
            node,
            shape,
            dims,
            folded,
            reads=[load for load in loads if load[0] in self._producers],
            grain=self._grain(loads, leaves(itertools.chain(*dims))),
            streams=tuple({each: None for each, _ in loads if self.roots.size.get(each, 0) >= points}),
            computed={each for each in lowering.visited if each.op not in SOURCES + VIEWS and each.shape},
            length=len(lowering.draft.values),
            is_cheap=self.roots.cost.get(node, 0) < FUNCTION_COST,
        )

    def _grain(self, loads: list[tuple[Node, Index]], axes: list[Axis]) -> Axis | None:
        """The one of `axes` along which memory runs, in every array that is read at all of their points."""
        found: set[Axis] = set()
        for node, index in loads if len(axes) > 1 else ():
            if node.op == "input":  # the order of its axes is guarded already
                strides = self.roots.program.arrays[node.attr[0]].strides
            else:
                strides = dense_strides(node.shape, None, 1)
            steps = dict(combine(0, zip(index, self.facts.peek_all(strides), strict=True)).terms)
            if all(axis in steps for axis in axes):
                found.add(min(axes, key=lambda axis: abs(self.facts.peek(steps[axis]))))
        return found.pop() if len(found) == 1 else None

    def _add(self, candidate: Candidate) -> None:
        node, roots = candidate.node, self.roots
        device, stretch = roots.device(node), roots.stretch(node)
        sources = [source for source, _ in candidate.reads]
        producers = sorted({self._producers[source] for source in sources}, key=lambda s: -self._positions[s])
        siblings = self._siblings[device, stretch, self.facts.peek_all(candidate.shape)]
        options: dict[Step, Node | None] = dict.fromkeys(producers[:SEGMENTS_TRIED])
        readers = (each for array in candidate.streams if (each := self._readers.get(array)) in siblings)
        for sibling in (*itertools.islice(readers, 1), *itertools.islice(reversed(siblings), SEGMENTS_TRIED)):
            options.setdefault(sibling, siblings[sibling])
        reasons = []
        for step, like in options.items():
            too_early = bool(producers) and self._positions[producers[0]] > self._positions[step]
            reason = self._obstacle(step, device, stretch)
            if not reason and any(
                source.attr == CUT and self._producers[source] is step for source in sources
            ):
                reason = Reason("fusedsl.cut asks for it", advice="Remove the cut to fuse the two")
            if not reason and too_early and step in self._needed:
                reason = Reason("another step must run between the segment before and this one")
            if not reason and isinstance(step, Segment):
                reason = step.join(candidate, like)
            if not reason:
                if too_early:
                    self._positions[step] = next(self._clock)
                break
            reasons.append(reason)
        else:
            # Asking makes a guard, so that a call in which these shapes do agree is planned anew.
            for earlier in itertools.islice(reversed(self._positions), SEGMENTS_TRIED):
                if isinstance(earlier, Segment):
                    self.facts.same_shape(earlier.shape, candidate.shape)
            step = Segment.around(candidate, self.facts, device, stretch)
            step.reason = reasons[0] if reasons else self._why_apart(step)
            self._positions[step] = next(self._clock)
        assert isinstance(step, Segment)
        if candidate.folded or step.members[node].level != "column":
            siblings[step] = node
        self._readers |= dict.fromkeys(candidate.streams, step)
        self._place(node, step, sources)

    def _obstacle(self, step: Step, device: str, stretch: int) -> Reason | None:
        if isinstance(step, Operation):
            return Reason(f"it follows {step.name}, which runs through a library")
        if step.device != device:
            return Reason(
                f"it runs on {device}, and the segment before on {step.device}",
                advice="Keep the arrays on one device",
            )
        if step.stretch != stretch:
            return Reason(
                f"a segment holds at most {self.size_limit} ops", advice="max_segment_size= sets this limit"
            )
        return None

    def _why_apart(self, segment: Segment) -> Reason | None:
        """For a segment that has nothing to do with those before it."""
        if self._latest is None:
            return None
        if obstacle := self._obstacle(self._latest, segment.device, segment.stretch):
            return obstacle
        assert isinstance(self._latest, Segment)
        return shapes_differ(self._latest.shape, segment.shape)

    def _place(self, node: Node, step: Step, sources: list[Node]) -> None:
        self._producers[node] = self._latest = step
        for source in sources:
            producer = self._producers.get(source)
            if producer and producer is not step:
                self.shared.add(source)
                self._needed.add(producer)
