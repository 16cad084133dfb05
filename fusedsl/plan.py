"""What a fused function will do for given arguments, and why."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fusedsl.graph.facts import Facts
from fusedsl.runtime.backend import Kernel, Schedule
from fusedsl.runtime.executor import Scheduled, Template
from fusedsl.schedule.segment import Reason
from fusedsl.schedule.steps import LibraryStep
from fusedsl.tracing.session import Break

_MAX_OPS_SHOWN = 12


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


@dataclass(frozen=True, repr=False)
class Plan:
    name: str
    segments: list[Segment]  # in running order
    complete: bool = True  # False if specs met a graph break, past which nothing is known
    reruns_body: str | None = None  # why the Python body runs on every call, if it does

    @property
    def fallbacks(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.kind == "fallback"]

    @property
    def kernels(self) -> list[Kernel]:
        """One for each launch."""
        return [kernel for segment in self.segments for kernel in segment.kernels]

    def unsupported_ops(self, skip_after_last_kernel: bool = False) -> set[str]:
        """The names of the ops that have no fusion rule."""
        segments = list(self.segments)
        while skip_after_last_kernel and segments and segments[-1].kind == "fallback":
            segments.pop()
        return {op for segment in segments if not segment._has_rule for op in segment.ops}

    def __repr__(self) -> str:
        counts = (
            (len(self.segments), "segment"),
            (len(self.kernels), "kernel"),
            (len(self.fallbacks), "fallback"),
        )
        lines = [f"{self.name}: " + ", ".join(f"{n} {word}{'s' * (n != 1)}" for n, word in counts)]
        rows = [("#", "kind", "device", "shape", "ops")]
        rows += [
            (str(at), s.kind, s.device, _shown_shape(s), _shown_ops(s)) for at, s in enumerate(self.segments)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        indent = " " * (widths[0] + 2)
        for row, segment in zip(rows, [None, *self.segments], strict=True):
            lines.append(
                "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
            )
            if segment and segment.reason:
                lines.append(
                    f"{indent}why: {segment.reason}"
                    + f" ({os.path.basename(segment.location)})" * bool(segment.location)
                )
            if segment and segment.schedule:
                lines.append(f"{indent}how: {segment.schedule.describe()}")
        if not self.complete:
            lines.append("The rest depends on values, which specs do not have.")
        if self.reruns_body:
            lines.append(f"The Python body runs on every call: {self.reruns_body}.")
        return "\n".join(lines)


def _shown_shape(segment: Segment) -> str:
    return "" if segment.shape is None else "x".join(map(str, segment.shape)) or "scalar"


def _shown_ops(segment: Segment) -> str:
    ops = [f"{index}:{name}" for index, name in zip(segment.op_indices, segment.ops, strict=True)]
    if len(ops) > _MAX_OPS_SHOWN:
        ops[_MAX_OPS_SHOWN - 2 : -1] = [f"({len(ops) - _MAX_OPS_SHOWN + 1} more)"]
    return " ".join(ops)


def segments_of(template: Template, scheduled: Sequence[Scheduled], inputs: Sequence[Any]) -> list[Segment]:
    facts, kernel_steps = Facts(inputs), iter(scheduled)

    def words(reason: Reason | None) -> str | None:
        return reason and (
            reason.text.format(*map(facts.peek_all, reason.shapes)) if reason.shapes else reason.text
        )

    segments = []
    for step in template.segments:
        operations = [step.operation] if isinstance(step, LibraryStep) else step.operations
        names, indices = tuple(op.name for op in operations), tuple(op.index for op in operations)
        fields = names, indices, step.device, words(step.reason), operations[0].location if operations else ""
        if isinstance(step, LibraryStep):
            segments.append(Segment("fallback", *fields, _has_rule=step.has_rule))
        else:
            bound = next(kernel_steps)
            kind = (
                "transpose" if getattr(bound.schedule, "kind", None) == "transpose" else step.nest.body.kind
            )
            segments.append(Segment(kind, *fields, facts.peek_all(step.shape), bound))
    return segments


def segment_of_break(event: Break) -> Segment:
    ops, indices = ((event.name,), (event.index,)) if event.name else ((), ())
    reason = f"graph break at {event.location}: {event.cause}"
    return Segment("fallback", ops, indices, event.device, reason, event.location, _has_rule=False)
