"""What a fused function will do for given arguments, and why."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusedsl.backends.interface import Kernel, Schedule
from fusedsl.driver.executor import Scheduled, Template
from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Operation
from fusedsl.graph.program import Program
from fusedsl.runtime.arrays import ARRAY_TYPES, Spec
from fusedsl.schedule.fusion.segment import Reason
from fusedsl.schedule.fusion.steps import KernelStep, LibraryStep
from fusedsl.tracing.session import Break

_MAX_OPS_SHOWN = 12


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

    def to_html(self, assembly: bool = False) -> str:
        """The picture, and each kernel's schedule, traffic and source; with `assembly`, its PTX or assembly.

        Without the `notebook` extra, a table takes the picture's place. A notebook shows the result.
        """
        from fusedsl.exploring.page import plan_html

        return plan_html(self, assembly)

    def to_svg(self) -> str:
        """The picture alone, as the text of an SVG file. It needs the `notebook` extra."""
        from fusedsl.exploring.picture import plan_svg

        return plan_svg(self, standalone=True)

    def _repr_html_(self) -> str:
        return str(self.to_html())

    def summary(self) -> str:
        counts = (
            (len(self.segments), "segment"),
            (len(self.kernels), "kernel"),
            (len(self.fallbacks), "fallback"),
        )
        return ", ".join(f"{n} {word}{'s' * (n != 1)}" for n, word in counts)

    def notes(self) -> list[str]:
        notes = [] if self.complete else ["The rest depends on values, which specs do not have."]
        return notes + [f"The Python body runs on every call: {self.reruns_body}."] * bool(self.reruns_body)

    def __repr__(self) -> str:
        lines = [f"{self.name}: {self.summary()}"]
        rows = [("#", "kind", "device", "shape", "ops")]
        rows += [
            (str(at), s.kind, s.device, shown_shape(s), shown_ops(s)) for at, s in enumerate(self.segments)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        indent = " " * (widths[0] + 2)
        for row, segment in zip(rows, [None, *self.segments], strict=True):
            lines.append(
                "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
            )
            if segment and segment.reason:
                where = f" ({short_location(segment.location)})" if segment.location else ""
                lines.append(f"{indent}why: {short_reason(segment)}{where}")
            if segment and segment.schedule:
                lines.append(f"{indent}how: {segment.schedule.describe()}")
        return "\n".join(lines + self.notes())


def short_location(location: str) -> str:
    """The file's name and the line. A notebook's cells are temporary files, whose names mean nothing."""
    in_cell = re.search(r"(?:ipykernel_\d+[/\\]\d+\.py|<ipython-input-.*>):(\d+)$", location)
    return f"cell line {in_cell[1]}" if in_cell else os.path.basename(location)


def short_reason(segment: Segment) -> str:
    """The reason, for showing beside the location, which a graph break's also holds."""
    return (segment.reason or "").replace(f" at {segment.location}:", ":")


def shown_shape(segment: Segment) -> str:
    return "" if segment.shape is None else "x".join(map(str, segment.shape)) or "scalar"


def shown_ops(segment: Segment) -> str:
    ops = [f"{index}:{name}" for index, name in zip(segment.op_indices, segment.ops, strict=True)]
    if len(ops) > _MAX_OPS_SHOWN:
        ops[_MAX_OPS_SHOWN - 2 : -1] = [f"({len(ops) - _MAX_OPS_SHOWN + 1} more)"]
    return " ".join(ops)


def segments_of(template: Template, scheduled: Sequence[Scheduled], inputs: Sequence[Any]) -> list[Segment]:
    facts, kernel_steps = Facts([_without_data(each) for each in inputs]), iter(scheduled)

    def words(reason: Reason | None) -> str | None:
        return reason and (
            reason.text.format(*map(facts.peek_all, reason.shapes)) if reason.shapes else reason.text
        )

    segments = []
    seen: set[Operation] = set()
    for step in template.segments:
        operations = [step.operation] if isinstance(step, LibraryStep) else step.operations
        names, indices = tuple(op.name for op in operations), tuple(op.index for op in operations)
        # Cheap ops are computed again where needed, so the cut is at the first op that is new here.
        fresh = [op for op in operations if op not in seen] or operations
        seen.update(operations)
        fields = names, indices, step.device, words(step.reason), fresh[0].location if fresh else ""
        origin = Origin(template.program, step, facts)
        if isinstance(step, LibraryStep):
            segments.append(Segment("fallback", *fields, _has_rule=step.has_rule, _origin=origin))
        else:
            bound = next(kernel_steps)
            kind = (
                "transpose" if getattr(bound.schedule, "kind", None) == "transpose" else step.nest.body.kind
            )
            segments.append(Segment(kind, *fields, facts.peek_all(step.shape), bound, _origin=origin))
    return segments


def _without_data(given: Any) -> Any:
    """A plan may live long, as a notebook's output does, and must not keep large arrays alive."""
    if type(given) not in ARRAY_TYPES or not given.shape:
        return given
    return Spec(given.shape, given.strides, given.dtype, given.device, None)


def segment_of_break(event: Break) -> Segment:
    ops, indices = ((event.name,), (event.index,)) if event.name else ((), ())
    reason = f"graph break at {event.location}: {event.cause}"
    return Segment("fallback", ops, indices, event.device, reason, event.location, _has_rule=False)
