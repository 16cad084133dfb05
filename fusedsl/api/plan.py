"""What a fused function will do for given arguments, and why."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fusedsl.backends.interface import Kernel
from fusedsl.driver.dry_run import Branch, RolledLoop
from fusedsl.driver.segments import Segment

_MAX_OPS_SHOWN = 12
_MAX_PERIOD = 24  # segments in a turn that folds


@dataclass(frozen=True, repr=False)
class Plan:
    name: str
    segments: list[Segment]  # in running order
    complete: bool = True  # False if specs met a graph break, past which nothing is known
    reruns_body: str | None = None  # why the Python body runs on every call, if it does
    loops: Sequence[RolledLoop] = ()  # those that are not unrolled. `segments` has one turn of each
    branches: Sequence[Branch] = ()  # tests of computed values, with the outcomes that these arguments give
    _host_draws: Sequence[str] = ()  # the places where NumPy draws for a GPU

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

    if TYPE_CHECKING:  # `exploring/methods.py` adds what draws a plan

        def to_html(self, assembly: bool = False) -> str: ...
        def to_svg(self) -> str: ...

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
        notes = [_loop_note(loop) for loop in self.loops]
        notes += [
            f"The test at {short_location(at)} is {taken} here." for at, taken in dict.fromkeys(self.branches)
        ]
        notes += [
            f"NumPy draws the random numbers at {short_location(at)} on the host, so each call uploads them. "
            "fusedsl.random.default_rng draws them in the kernel."
            for at in dict.fromkeys(self._host_draws)
        ]
        notes += [] if self.complete else ["The rest depends on values that the plan does not have."]
        return notes + [f"The Python body runs on every call: {self.reruns_body}."] * bool(self.reruns_body)

    def __repr__(self) -> str:
        lines = [f"{self.name}: {self.summary()}"]
        rows = [("#", "kind", "device", "shape", "ops")]
        runs = folded(self.segments)
        shown = [(at, self.segments[at]) for run in runs for at in run.first]
        rows += [(str(at), s.kind, s.device, shown_shape(s), shown_ops(s)) for at, s in shown]
        indent, (heads, *table) = " " * (len(rows[-1][0]) + 2), aligned(rows)
        notes = {run.first[-1]: run.note() for run in runs if run.turns > 1}
        lines.append(heads)
        for line, (at, segment) in zip(table, shown, strict=True):
            lines += [line, *(f"{indent}{label}: {words}" for label, words in remarks(segment, located=True))]
            if segment.schedule:
                lines.append(f"{indent}how: {segment.schedule.describe()}")
            lines += [notes[at]] if at in notes else []
        return "\n".join(lines + self.notes())


def _loop_note(loop: RolledLoop) -> str:
    turns = "as many turns as its values ask for" if loop.turns is None else f"{loop.turns} turns"
    text, shown = f"The loop at {short_location(loop.location)} has {turns}", loop.segments
    if loop.why_plain or not shown:
        return f"{text}, and runs plain: {loop.why_plain}." if loop.why_plain else f"{text}."
    return f"{text}. Each runs #{shown[0]}{f' to #{shown[-1]}' * (len(shown) > 1)}."


class Run(NamedTuple):
    """Segments that come `turns` times in a row."""

    first: range  # the indices of the first turn
    turns: int

    def note(self) -> str:
        start, last = self.first[0], self.first[0] + len(self.first) * self.turns - 1
        these = f"#{start} runs" if len(self.first) == 1 else f"#{start} to #{self.first[-1]} run"
        return f"{these} {self.turns} times in a row, as #{start} to #{last}."


def folded(segments: Sequence[Segment]) -> list[Run]:
    """Covers the segments. They count as the same if they differ only in the indices of their ops."""
    keys = [(s.kind, s.ops, s.device, s.shape, s.location, s.reason, s.schedule) for s in segments]
    runs, start = [], 0

    def run_with(period: int) -> Run:
        turns, first = 1, keys[start : start + period]
        while keys[start + turns * period : start + (turns + 1) * period] == first:
            turns += 1
        return Run(range(start, start + period), turns)

    while start < len(keys):
        options = (run_with(period) for period in range(1, min(_MAX_PERIOD, len(keys) - start) + 1))
        runs.append(max(options, key=lambda run: len(run.first) * (run.turns - 1)))
        start += len(runs[-1].first) * runs[-1].turns
    return runs


def remarks(segment: Segment, *, located: bool = False) -> list[tuple[str, str]]:
    """Why it stands apart, what that costs and what to try, each with its label."""
    where = f" ({short_location(segment.location)})" if located and segment.location else ""
    why = segment.reason and short_reason(segment) + where
    labelled = ("why", why), ("cost", segment.cost), ("try", segment.advice)
    return [(label, words) for label, words in labelled if words]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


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
