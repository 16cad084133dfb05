"""Plans a program: chooses roots, groups them into segments, and gives each stored value its memory."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

from fusedsl.graph.facts import Facts
from fusedsl.graph.node import SOURCES, VIEWS, Node, Operation
from fusedsl.graph.program import Piece, Program
from fusedsl.graph.symbolic import product
from fusedsl.graph.views import Order, dense_strides, mapped_strides
from fusedsl.schedule.fusion.chains import BY_PARTS
from fusedsl.schedule.fusion.controls import Controls
from fusedsl.schedule.fusion.nest_writer import write_nest
from fusedsl.schedule.fusion.roots import Roots
from fusedsl.schedule.fusion.segment import Reason, Segment
from fusedsl.schedule.fusion.segmenter import Segmenter
from fusedsl.schedule.fusion.stages import Stage, Stager
from fusedsl.schedule.fusion.steps import EmptyStep, KernelStep, LibraryStep, Operand, Step, UploadStep
from fusedsl.schedule.fusion.writes import Write, in_place_writes, private_copy
from fusedsl.schedule.loops.memory import Memory, Place

MAX_POINTS_BESIDE_BLAS = 1 << 16  # a kernel of no more takes one thread


def plan_program(program: Program, facts: Facts, controls: Controls) -> tuple[list[Step], list[Memory]]:
    """The steps, and the memories of the results. They hold for any call that passes `facts.guards`."""
    excluded = controls.exclusions(op for op in program.graph.operations if op.call)
    while True:
        planner = _Planner(program, facts, controls, excluded)
        steps = [step for piece in program.pieces for step in planner.plan(piece)]
        kernels = [step for step in steps if isinstance(step, KernelStep)]
        unwanted = _left_alone(kernels, facts) | controls.too_few(step.operations for step in kernels)
        if not (more := {op: why for op, why in unwanted.items() if op.call and op not in excluded}):
            return steps, [planner.places[node].memory for node, _ in program.pieces[-1].results]
        excluded |= more


def _left_alone(kernels: Sequence[KernelStep], facts: Facts) -> dict[Operation, str]:
    """The ops that gain only by fusing, and have kernels to themselves.

    There are none beside another large kernel: after a call, BLAS's threads spin on the cores that it needs.
    """
    alone, others = {}, []
    for step in kernels:
        working = [op for op in step.operations if not _only_views(op)]
        if len(working) == 1 and working[0].if_alone:
            alone[working[0]] = working[0].if_alone
        else:
            others.append(step)
    is_crowded = alone and any(facts.less(MAX_POINTS_BESIDE_BLAS, product(step.shape)) for step in others)
    return {} if is_crowded else alone


def _only_views(operation: Operation) -> bool:
    return bool(operation.results) and all(node is None or node.op in VIEWS for node in operation.results)


class _Planner:
    def __init__(
        self, program: Program, facts: Facts, controls: Controls, excluded: dict[Operation, str]
    ) -> None:
        self.program, self.facts, self.controls, self.excluded = program, facts, controls, excluded
        self.graph = program.graph
        self.by_library = {
            node: op
            for op in self.graph.operations
            for node in op.results
            if node and (op in excluded or node.op == "library")
        }
        self.inputs = {
            slot: Memory(array.name, array.shape, array.strides, array.dtype, array.device, slot)
            for slot, array in program.arrays.items()
        }
        self.places = {n: Place.whole(self.inputs[n.attr[0]]) for n in self.graph.nodes if n.op == "input"}
        self._has_updates = any(node.op in BY_PARTS for node in self.graph.nodes)

    def plan(self, piece: Piece) -> list[Step]:
        # A stage's places hold only within its piece: later ones may compute an equal node afresh.
        lasting, self.places = self.places, dict(self.places)
        steps: list[Step] = []
        for stage in self._stages(piece):
            own = self._stage_steps(stage)
            first = next((step for step in own if isinstance(step, KernelStep)), None)
            if first and not first.reason and any(isinstance(step, KernelStep) for step in steps):
                first.reason = Reason(
                    "parts of an array are written in place, and it needs the array as it then is"
                )
            steps += own
            self.places |= stage.results | stage.moves
        self.places = lasting | {node: self.places[node] for node, _ in piece.results}
        return steps

    def _stages(self, piece: Piece) -> Iterable[Stage]:
        checks = [node for node in piece.checks if self.graph.origins[node.id] not in self.excluded]
        if not piece.writes and not self._has_updates:
            device = self.program.default_device
            return [
                Stage(
                    {n: self._allocate(n, n.device or device, order) for n, order in piece.results},
                    [],
                    checks,
                )
            ]
        roots = self._roots(
            [*(node for node, _ in piece.results), *(node for _, node in piece.writes)], checks
        )
        inputs = {slot: Place.whole(memory) for slot, memory in self.inputs.items()}
        return Stager(piece, roots, self.places, inputs, self._allocate).stages()

    def _roots(self, wanted: Collection[Node], checks: list[Node]) -> Roots:
        pending = {node: op for node, op in self.by_library.items() if node not in self.places}
        return Roots(self.program, self.facts, self.controls, wanted, checks, self.places, pending)

    def _stage_steps(self, stage: Stage) -> list[Step]:
        wanted = dict.fromkeys([*(write.value for write in stage.writes), *stage.results])
        roots = self._roots(wanted, stage.checks)
        segmenter = Segmenter(roots, self.controls.size_limit)
        targets = {
            node: stage.results.get(node) or self._allocate(node, roots.device(node), None)
            for node in roots.nodes
            if node in wanted or node in segmenter.shared or self.facts.is_empty(node.shape)
        }
        steps, homes = self._steps(segmenter, targets)
        direct = in_place_writes(self.program, self.facts, stage.writes, steps, homes)
        if direct:
            steps, _ = self._steps(segmenter, targets, direct)
        stored = {write.value for write in direct}
        copies = [
            self._copy(write, targets, segmenter) for write in stage.writes if write.value not in stored
        ]
        return [*map(EmptyStep, stage.blanks), *steps, *copies]

    def _allocate(self, node: Node, device: str, order: Order) -> Place:
        origin = self.graph.origins[node.id]
        name = (origin.variable if origin and node in origin.results else "") or "out"
        strides = dense_strides(node.shape, order, node.dtype.itemsize)
        return Place.whole(Memory(name, node.shape, strides, node.dtype, device))

    def _steps(
        self, segmenter: Segmenter, targets: Mapping[Node, Place], direct: Sequence[Write] = ()
    ) -> tuple[list[Step], dict[Node, tuple[int, Segment]]]:
        """The steps, and the one that computes each member of a segment."""
        roots, existing = segmenter.roots, {write.target.memory for write in direct}
        targets = {**targets, **{write.value: write.target for write in direct}}
        steps: list[Step] = [
            EmptyStep(place.memory)
            for node, place in targets.items()
            if node not in roots.by_library and self.facts.is_empty(node.shape)
        ]
        homes: dict[Node, tuple[int, Segment]] = {}
        uploads: dict[tuple[Memory, str], Place] = {}

        def place_on(device: str, node: Node) -> Place | None:
            place = self.places.get(node) or targets.get(node)
            if (
                not place
                or place.memory.device == device
                or (place.memory.slot is not None and not node.shape)
            ):
                return place
            source = place.memory
            if (source, device) not in uploads:
                strides = dense_strides(source.shape, None, source.dtype.itemsize)
                copy = Memory(source.name, source.shape, strides, source.dtype, device)
                steps.append(UploadStep(source, copy))
                uploads[source, device] = Place.whole(copy)
            return uploads[source, device]

        for step in segmenter.steps:
            if isinstance(step, Operation):
                steps.append(self._library_step(step, roots, targets))
                continue
            place_of = functools.partial(place_on, step.device)
            nest = write_nest(step, self.graph, place_of, targets, existing, self.controls.fastmath)
            if nest.body.stores:
                homes |= dict.fromkeys(step.members, (len(steps), step))
                operations = self._operations(nest.nodes, step, roots)
                direction = next((w.direction for w in direct if w.direction and w.value in step.members), 0)
                steps.append(KernelStep(step.device, operations, step.reason, step.shape, nest, direction))
        return steps, homes

    def _operations(self, nodes: Iterable[Node], segment: Segment, roots: Roots) -> list[Operation]:
        """The user's calls behind `nodes`."""
        found = set()
        for node in nodes:
            origin = self.graph.origins[node.id]
            if origin is None or origin in self.excluded or node.op in SOURCES:
                continue
            only_addresses = node.op in VIEWS and roots.stretch(node) != segment.stretch
            # Such as a cast that a later call needs too, and finds made already.
            is_inner_step = origin.results and node not in origin.results and node not in segment.members
            if not only_addresses and not is_inner_step:
                found.add(origin)
        return sorted(found, key=lambda op: op.index)

    def _library_step(self, operation: Operation, roots: Roots, targets: Mapping[Node, Place]) -> LibraryStep:
        assert operation.call
        leaves = [
            Operand(leaf, self._viewed(leaf, targets, roots)) if type(leaf) is Node else leaf
            for leaf in operation.call.leaves
        ]
        first = next(filter(None, operation.results))
        has_rule = first.op != "library"
        if has_rule and self.excluded[operation] == operation.if_alone:
            reason = Reason(operation.if_alone)
        elif has_rule:
            reason = Reason(self.excluded[operation], advice="Drop that option to fuse it")
        else:
            advice = "If it is slow, write it with ops that fuse, or move it out of the way of those that do"
            reason = Reason(f"{operation.name} has no fusion rule", advice=advice)
        results = [targets[node].memory if node and node in targets else None for node in operation.results]
        return LibraryStep(roots.device(first), operation, reason, has_rule, leaves, results)

    def _viewed(self, node: Node, targets: Mapping[Node, Place], roots: Roots) -> Place:
        if roots.is_free_view(node):
            source = self._viewed(node.args[0], targets, roots)
            strides, offset = mapped_strides(node.attr, len(node.shape), source.strides)
            return Place(source.memory, strides, source.offset + offset)
        return self.places.get(node) or targets[node]

    def _copy(self, write: Write, targets: Mapping[Node, Place], segmenter: Segmenter) -> KernelStep:
        node, device = private_copy(write.value, write.target.memory.device), write.target.memory.device
        segment = Segment.around(segmenter.candidate(node), self.facts, device, 0)
        nest = write_nest(
            segment, self.graph, targets.get, {node: write.target}, [write.target.memory], fastmath=False
        )
        reason = f"it copies the new values into {write.target.memory.name}, once the old ones have been read"
        advice = "Return a new array, or write to a second one and swap the two"
        return KernelStep(device, [], Reason(reason, advice=advice), node.shape, nest)
