"""The segments of a plan, as a user sees them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from fusedsl.backends.interface import Kernel, Schedule
from fusedsl.driver.templates import Scheduled, SizedPlan
from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Operation
from fusedsl.graph.program import Program
from fusedsl.runtime.arrays import ARRAY_TYPES, Spec
from fusedsl.schedule.fusion.segment import Reason
from fusedsl.schedule.fusion.steps import KernelStep, LibraryStep, memories_read
from fusedsl.support.units import shown_bytes
from fusedsl.tracing.session import Break


class Origin(NamedTuple):
    """The part of a traced program that a segment runs, for drawing it."""

    program: Program
    step: KernelStep | LibraryStep
    facts: Facts


@dataclass(frozen=True)
class Segment:
    """Ops that run together as generated kernels, or one library call or graph break."""

    kind: str
    ops: tuple[str, ...]
    op_indices: tuple[int, ...]  # what `op_range` counts
    device: str
    reason: str | None  # why it was cut from the one before, or why it falls back
    location: str  # the file and line of its first op
    shape: tuple[int, ...] | None = None  # of its loops
    _scheduled: Scheduled | None = field(default=None, repr=False, compare=False)
    _has_rule: bool = field(default=True, repr=False)
    _origin: Origin | None = field(default=None, repr=False, compare=False)
    cost: str | None = None  # of what `reason` tells, in words
    advice: str | None = None  # what to change, where something can be

    @property
    def schedule(self) -> Schedule | None:
        return self._scheduled.schedule if self._scheduled else None

    def candidates(self) -> list[Schedule]:
        """Legal schedules for `schedule=`, with the one that fusedsl would choose first."""
        return list(self._scheduled.backend.candidates(self._scheduled.nest)) if self._scheduled else []

    @property
    def kernels(self) -> list[Kernel]:
        scheduled = self._scheduled
        return list(scheduled.backend.kernels(scheduled.nest, scheduled.schedule)) if scheduled else []


def segments_of(plan: SizedPlan, inputs: Sequence[Any]) -> list[Segment]:
    facts, kernel_steps = Facts([_without_data(each) for each in inputs]), iter(plan.steps)

    def words(reason: Reason | None) -> str | None:
        return reason and (
            reason.text.format(*map(facts.peek_all, reason.shapes)) if reason.shapes else reason.text
        )

    segments = []
    seen: set[Operation] = set()
    for step in plan.template.segments:
        operations = [step.operation] if isinstance(step, LibraryStep) else step.operations
        names, indices = tuple(op.name for op in operations), tuple(op.index for op in operations)
        # Cheap ops are computed again where needed, so the cut is at the first op that is new here.
        fresh = [op for op in operations if op not in seen] or operations
        seen.update(operations)
        fields = names, indices, step.device, words(step.reason), fresh[0].location if fresh else ""
        more: dict[str, Any] = {"_origin": Origin(plan.template.program, step, facts)}
        if step.reason:
            more |= {"cost": _cost_of(step, facts), "advice": step.reason.advice}
        if isinstance(step, LibraryStep):
            segments.append(Segment("fallback", *fields, _has_rule=step.has_rule, **more))
        else:
            bound = next(kernel_steps)
            body = step.nest.body
            kind = "scatter" if body.scatters else getattr(bound.schedule, "kind", body.kind)
            segments.append(Segment(kind, *fields, facts.peek_all(step.shape), bound, **more))
    return segments


def _cost_of(step: KernelStep | LibraryStep, facts: Facts) -> str:
    between = (memory for memory in set(memories_read(step)) if memory.slot is None)
    stored = sum(prod(facts.peek_all(memory.shape)) * memory.dtype.itemsize for memory in between)
    cost = "one more launch" if isinstance(step, KernelStep) else "a library call, at its usual speed"
    return f"{cost}, and {shown_bytes(stored)} stored to be read here" if stored else cost


def _without_data(given: Any) -> Any:
    """A plan may live long, as a notebook's output does, and must not keep large arrays alive."""
    if type(given) not in ARRAY_TYPES or not given.shape:
        return given
    return Spec(given.shape, given.strides, given.dtype, given.device, None)


def segment_of_break(event: Break) -> Segment:
    ops, indices = ((event.name,), (event.index,)) if event.name else ((), ())
    reason = f"graph break at {event.location}: {event.cause}"
    cost = "what comes before is stored, and nothing fuses across this line"
    cost += "" if event.device == "cpu" else "; the host may wait for the GPU"
    if event.name:
        advice = f"If {event.name} is slow, write it with ops that fuse, or call it less often"
    else:
        advice = "Choose between arrays with np.where, and print or convert values after the call"
    fields = ops, indices, event.device, reason, event.location
    return Segment("fallback", *fields, _has_rule=False, cost=cost, advice=advice)


def segment_of_plain_call(function: Callable[..., Any], why: str) -> Segment:
    """For a call that runs as if it had no decorator."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    location = f"{code.co_filename}:{code.co_firstlineno}" if code else ""
    cost = "the whole function runs unfused, at its usual speed"
    advice = "Move the work on plain numeric arrays into a function of its own, and fuse that"
    return Segment("fallback", (), (), "cpu", why, location, cost=cost, advice=advice)
