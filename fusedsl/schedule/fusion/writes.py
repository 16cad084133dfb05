"""Decides which writes to existing arrays can be stored in place, with no buffer in between."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Node
from fusedsl.graph.program import Program
from fusedsl.graph.symbolic import Shape, Size
from fusedsl.graph.views import IndexMap, mapped_strides
from fusedsl.schedule.fusion.segment import Segment
from fusedsl.schedule.fusion.steps import KernelStep, LibraryStep, Step, memories_read
from fusedsl.schedule.loops.indices import Affine, bounds, counter
from fusedsl.schedule.loops.memory import Place

MAX_ORDERED_VALUES = 8  # an ordered kernel has one thread, so a longer one does better with a buffer
Box = tuple[tuple[Size, Size], ...]  # a part's first and last coordinate along each axis; () if unknown


class Write(NamedTuple):
    value: Node  # a private copy
    target: Place  # all or part of an array that exists already
    box: Box = ()
    direction: int = 0  # 1 or -1 if it is safe in place only with its points taken up or down the line


def private_copy(node: Node, device: str) -> Node:
    """A node that nothing else reads, so that it may be stored anywhere. It takes its source's id."""
    return Node(node.id, "copy", (node,), None, node.shape, node.dtype, device)


def patch_write(index_map: IndexMap, patch: Node, whole: Place) -> Write:
    strides, offset = mapped_strides(index_map, len(patch.shape), whole.strides)
    target = Place(whole.memory, strides, offset)
    return Write(private_copy(patch, whole.memory.device), target, box_of(index_map, patch.shape))


def box_of(index_map: IndexMap, extents: Shape) -> Box:
    if any(len(steps) > 1 for _, steps in index_map):
        return ()
    return tuple(
        (start, start + sum(step * (extents[axis] - 1) for axis, step in steps)) for start, steps in index_map
    )


def are_apart(a: Box, b: Box, facts: Facts) -> bool:
    return any(
        all(facts.less(p, q) for p in own for q in other) or all(facts.less(q, p) for p in own for q in other)
        for own, other in zip(a, b, strict=False)
    )


def in_place_writes(
    program: Program,
    facts: Facts,
    writes: Iterable[Write],
    steps: Sequence[Step],
    homes: Mapping[Node, tuple[int, Segment]],
) -> list[Write]:
    """Those of `writes` that can go straight to their targets. `homes` has each value's step."""
    last_read = {memory: at for at, step in enumerate(steps) for memory in memories_read(step)}
    by_slot = {memory.slot: at for memory, at in last_read.items()}
    # An error that data decides must leave the arguments as they were.
    risky = (at for at, step in enumerate(steps) if _may_fail(step))
    last_risk = max(risky, default=-1)
    earlier: list[tuple[Write, int]] = []  # with their steps, for writes that overlap keep their order
    directions: dict[int, int] = {}  # by step
    direct = []
    for write in writes:
        memory = write.target.memory
        at, segment = homes.get(write.value, (-1, None))
        slots = () if memory.slot is None else program.arrays[memory.slot].overlaps
        aliases = (by_slot.get(alias, -1) for alias in slots)
        overlapping = (
            step
            for other, step in earlier
            if other.target.memory is memory and not are_apart(write.box, other.box, facts)
        )
        direction = None
        if segment and at > max(last_risk, -1, *overlapping, *aliases) and last_read.get(memory, -1) <= at:
            direction = _safe_direction(write, segment, steps[at]) if last_read.get(memory) == at else 0
        if direction and directions.setdefault(at, direction) != direction:
            direction = None
        earlier.append((write, len(steps) if direction is None else at))
        if direction is not None:
            direct.append(write._replace(direction=direction))
    return direct


def _may_fail(step: Step) -> bool:
    if isinstance(step, LibraryStep):
        return step.operation.may_fail
    return isinstance(step, KernelStep) and bool(step.nest.errors)


def _safe_direction(write: Write, segment: Segment, step: Step) -> int | None:
    """0 if each point reads, of all that is written, just the element that it overwrites.

    1 or -1 if it reads only what later points overwrite, as in a shift, when they are taken that way.
    """
    assert isinstance(step, KernelStep)
    member, facts = segment.members[write.value], segment.facts
    if member.level != "point" or write.value.dtype.kind == "c":
        return None
    body, memory = step.nest.body, write.target.memory
    position = write.target.position(tuple(counter(axes, facts) for axes in member.dims), 0)
    gathered = {value.attr for value in body.values if value.op == "gather"}
    own = {at: each.position for at, each in enumerate(step.nest.addresses) if each.memory is memory}
    if not gathered.isdisjoint(own):
        return None
    others = [
        each
        for each in own.values()
        if each != position and not (write.box and _never_meet(each, position, facts))
    ]
    if not others:
        return 0
    is_line = len(step.nest.extents) == len(position.terms) == 1 and body.kind == "pointwise"
    is_cheap = step.device == "cpu" and len(body.values) <= MAX_ORDERED_VALUES and not body.scatters
    if not (is_line and is_cheap and all(each.terms == position.terms for each in others)):
        return None
    is_rising = facts.less(0, position.terms[0][1])
    ways = {1 if facts.less(position.constant, each.constant) == is_rising else -1 for each in others}
    return ways.pop() if len(ways) == 1 else None


def _never_meet(a: Affine, b: Affine, facts: Facts) -> bool:
    """As with two rows, one after the other, or two columns, which are interleaved."""
    if are_apart((bounds(a, facts),), (bounds(b, facts),), facts):
        return True
    steps = [step for _, step in (*a.terms, *b.terms)]
    pitch = min(steps, key=lambda step: abs(facts.peek(step)), default=0)
    return (
        not facts.equal(pitch, 0)
        and all(facts.divides(pitch, step) for step in steps)
        and not facts.divides(pitch, a.constant - b.constant)
    )
