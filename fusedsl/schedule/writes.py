"""Decides which updates of the arguments can be stored in place, with no buffer in between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fusedsl.graph.node import Node
from fusedsl.graph.program import Program
from fusedsl.graph.views import mapped_strides
from fusedsl.schedule.indices import counter
from fusedsl.schedule.lowering import Place
from fusedsl.schedule.segment import Segment
from fusedsl.schedule.steps import KernelStep, Step, memories_read


class Write(NamedTuple):
    value: Node
    target: Place  # all or part of an input


def split_write(contents: Node, whole: Place, readers: Counter[Node]) -> list[Write]:
    """Slice assignments that nothing reads back are stored one by one, and leave the rest untouched."""
    patches = []
    node = contents
    while node.op == "update" and readers[node] == 1:
        strides, offset = mapped_strides(node.attr, len(node.args[1].shape), whole.strides)
        patches.append(Write(node.args[1], Place(whole.memory, strides, offset)))
        node = node.args[0]
    if patches and node.op == "input" and node.attr[0] == whole.memory.slot:
        return patches[::-1]
    return [Write(contents, whole)]


def in_place_writes(
    program: Program,
    writes: Iterable[Write],
    steps: Sequence[Step],
    homes: Mapping[Node, tuple[int, Segment]],
) -> list[Write]:
    """Those of `writes` that can go straight to their targets. `homes` has each value's step."""
    last_read = {memory.slot: at for at, step in enumerate(steps) for memory in memories_read(step)}
    # An error that data decides must leave the arguments as they were.
    risky = (at for at, step in enumerate(steps) if isinstance(step, KernelStep) and step.nest.errors)
    last_risk = max(risky, default=-1)
    previous: dict[int | None, int] = {}  # the step of each input's last write, as writes keep their order
    direct = []
    for write in writes:
        slot = write.target.memory.slot
        assert slot is not None
        at, segment = homes.get(write.value, (-1, None))
        aliases = (last_read.get(alias, -1) for alias in program.arrays[slot].overlaps)
        is_safe = (
            segment is not None
            and at > max(last_risk, previous.get(slot, -1), *aliases)
            and (
                last_read.get(slot, -1) < at
                or (last_read[slot] == at and _lines_up(write, segment, steps[at]))
            )
        )
        previous[slot] = at if is_safe else len(steps)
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
