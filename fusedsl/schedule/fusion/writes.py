"""Decides which updates of the arguments can be stored in place, with no buffer in between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Node
from fusedsl.graph.program import Program
from fusedsl.graph.symbolic import Size
from fusedsl.graph.views import mapped_strides
from fusedsl.schedule.fusion.segment import Segment
from fusedsl.schedule.fusion.steps import KernelStep, Step, memories_read
from fusedsl.schedule.loops.indices import counter
from fusedsl.schedule.loops.memory import Place

MAX_PATCHES = 16  # past this, one pass over the whole array beats a launch for each


class Write(NamedTuple):
    value: Node
    target: Place  # all or part of an input
    box: tuple[tuple[Size, Size], ...] = ()  # for a part, its first and last coordinate along each axis


def split_write(contents: Node, whole: Place, readers: Counter[Node]) -> list[Write]:
    """Slice assignments that nothing reads back are stored one by one, and leave the rest untouched."""
    patches: list[Write] = []
    node = contents
    while node.op == "update" and readers[node] == 1 and len(patches) < MAX_PATCHES:
        strides, offset = mapped_strides(node.attr, len(node.args[1].shape), whole.strides)
        patches.append(Write(node.args[1], Place(whole.memory, strides, offset), _box(node)))
        node = node.args[0]
    if patches and node.op == "input" and node.attr[0] == whole.memory.slot:
        return patches[::-1]
    return [Write(contents, whole)]


def _box(update: Node) -> tuple[tuple[Size, Size], ...]:
    extents = update.args[1].shape
    return tuple(
        (start, start + sum(step * (extents[axis] - 1) for axis, step in steps))
        for start, steps in update.attr
    )


def _are_apart(a: Write, b: Write, facts: Facts) -> bool:
    return a.target.memory is not b.target.memory or any(
        all(facts.less(p, q) for p in own for q in other) or all(facts.less(q, p) for p in own for q in other)
        for own, other in zip(a.box, b.box, strict=False)
    )


def in_place_writes(
    program: Program,
    facts: Facts,
    writes: Iterable[Write],
    steps: Sequence[Step],
    homes: Mapping[Node, tuple[int, Segment]],
) -> list[Write]:
    """Those of `writes` that can go straight to their targets. `homes` has each value's step."""
    last_read = {memory.slot: at for at, step in enumerate(steps) for memory in memories_read(step)}
    # An error that data decides must leave the arguments as they were.
    risky = (at for at, step in enumerate(steps) if isinstance(step, KernelStep) and step.nest.errors)
    last_risk = max(risky, default=-1)
    earlier: list[tuple[Write, int]] = []  # with their steps, for writes that overlap keep their order
    direct = []
    for write in writes:
        slot = write.target.memory.slot
        assert slot is not None
        at, segment = homes.get(write.value, (-1, None))
        aliases = (last_read.get(alias, -1) for alias in program.arrays[slot].overlaps)
        overlapping = (step for other, step in earlier if not _are_apart(write, other, facts))
        is_safe = (
            segment is not None
            and at > max(last_risk, -1, *overlapping, *aliases)
            and (
                last_read.get(slot, -1) < at
                or (last_read[slot] == at and _lines_up(write, segment, steps[at]))
            )
        )
        earlier.append((write, at if is_safe else len(steps)))
        if is_safe:
            direct.append(write)
    return direct


def _lines_up(write: Write, segment: Segment, step: Step) -> bool:
    """Whether each point reads just the element of the target that it overwrites."""
    assert isinstance(step, KernelStep)
    member = segment.members[write.value]
    if member.level != "point" or write.value.dtype.kind == "c":
        return False
    body, memory = step.nest.body, write.target.memory
    position = write.target.position(tuple(counter(axes, segment.facts) for axes in member.dims), 0)
    gathered = {value.attr for value in body.values if value.op == "gather"}
    return all(
        address.position == position and at not in gathered
        for at, address in enumerate(step.nest.addresses)
        if address.memory is memory
    )
