"""The steps of a planned program. Their sizes are symbolic, so one plan serves many shapes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from fusedsl.graph.node import Node, Operation
from fusedsl.graph.symbolic import Shape
from fusedsl.schedule.fusion.nest_writer import SymbolicNest
from fusedsl.schedule.fusion.segment import Reason
from fusedsl.schedule.loops.memory import Memory, Place


@dataclass
class KernelStep:
    device: str
    operations: list[Operation]
    reason: Reason | None
    shape: Shape  # of its loops, as the user would write it
    nest: SymbolicNest
    direction: int = 0  # 1 or -1 if its one loop must go up or down in order, as a shift in place does


@dataclass
class LibraryStep:
    device: str
    operation: Operation
    reason: Reason
    has_rule: bool  # whether other options would let it fuse
    leaves: list[Any]  # the call's, with an Operand for each array
    results: list[Memory | None]  # None for one that nothing reads


@dataclass
class Operand:
    node: Node
    place: Place


@dataclass
class UploadStep:
    source: Memory
    result: Memory


@dataclass
class EmptyStep:
    """Makes a result that has no elements, or that later steps fill part by part."""

    result: Memory


Step: TypeAlias = KernelStep | LibraryStep | UploadStep | EmptyStep


def memories_read(step: Step) -> list[Memory]:
    if isinstance(step, KernelStep):
        return step.nest.memories[: len(step.nest.memories) - step.nest.fresh]
    if isinstance(step, LibraryStep):
        return [leaf.place.memory for leaf in step.leaves if type(leaf) is Operand]
    return [step.source] if isinstance(step, UploadStep) else []


def memories_made(step: Step) -> list[Memory]:
    if isinstance(step, KernelStep):
        return step.nest.memories[len(step.nest.memories) - step.nest.fresh :]
    return list(filter(None, step.results)) if isinstance(step, LibraryStep) else [step.result]
