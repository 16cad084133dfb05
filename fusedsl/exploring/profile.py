"""What `profile` returns: where the time of a call goes, as text or as the plan with bars on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusedsl.api.plan import Plan, aligned, folded, remarks, short_location, shown_ops
from fusedsl.exploring import markup
from fusedsl.exploring.boxes import flows_of
from fusedsl.exploring.page import drawn
from fusedsl.exploring.picture import Bar, colour_of
from fusedsl.support.units import shown_seconds

_NEAR_THE_ROOF = 0.7
_LEAST_BOUND_BY_MEMORY = 1 << 16  # bytes; a smaller kernel costs little more than its launch
_MAX_BARS = 8
_PYTHON = "Python between segments"


class SegmentTime(NamedTuple):
    segment: int  # its index in the plan
    seconds: float  # of all its runs in one call
    calls: int
    traffic: int | None = None  # the least bytes that one run of a kernel moves
    roof_share: float | None = None  # its bandwidth over that of `x + 1` on as many bytes


@dataclass(frozen=True, repr=False)
class Profile:
    plan: Plan
    rows: list[SegmentTime]  # one for each segment
    seconds: float  # of a whole warm call
    plain_seconds: float | None  # of the undecorated function
    _plain_failure: str | None = None
    _unlisted_seconds: float = 0.0  # in steps that the timed call took, and the planned one did not

    @property
    def python_seconds(self) -> float:
        """What no segment accounts for."""
        return max(0.0, self.seconds - self._unlisted_seconds - sum(row.seconds for row in self.rows))

    def summary(self) -> str:
        fused = f"{shown_seconds(self.seconds)} a call"
        if self.plain_seconds is None:
            return f"{fused}. Undecorated, it cannot run on these arguments ({self._plain_failure})."
        ratio = self.plain_seconds / self.seconds
        verdict = f"{ratio:.1f} times as fast" if ratio >= 1 else f"{1 / ratio:.1f} times as slow"
        return f"{fused}, against {shown_seconds(self.plain_seconds)} undecorated: {verdict}."

    def _folded(self) -> list[SegmentTime]:
        """A row for each segment of a repeat's first turn, with the time of all its turns."""
        merged = []
        for run in folded(self.plan.segments):
            for index in run.first:
                turns = self.rows[index :: len(run.first)][: run.turns]
                seconds, calls = sum(row.seconds for row in turns), sum(row.calls for row in turns)
                at_roof = sum((row.roof_share or 0) * row.seconds for row in turns)
                share = at_roof / seconds if at_roof else None
                merged.append(SegmentTime(index, seconds, calls, turns[0].traffic, share))
        return merged

    def _outside_segments(self) -> list[tuple[str, float]]:
        unlisted = [("a branch that the plan did not take", self._unlisted_seconds)]
        return [*unlisted * bool(self._unlisted_seconds), (_PYTHON, self.python_seconds)]

    def _timing(self, seconds: float) -> tuple[str, str]:
        return shown_seconds(seconds), f"{seconds / self.seconds:.0%}"

    def _advice(self, rows: Sequence[SegmentTime]) -> str:
        """For whatever takes the most time."""
        row = max(rows, key=lambda row: row.seconds, default=None)
        if row is None or row.seconds < self.python_seconds:
            reruns = self.plan.reruns_body
            why = f"The body runs on every call: {reruns}." if reruns else "Give each call more work to do."
            return f"Python takes the most time. {why}"
        segment = self.plan.segments[row.segment]
        where = f" ({short_location(segment.location)})" * bool(segment.location)
        if segment.kind == "fallback":
            words = f"{dict(remarks(segment)).get('why')}." + f" {segment.advice}." * bool(segment.advice)
        elif (row.traffic or 0) < _LEAST_BOUND_BY_MEMORY:
            words = "it is so small that its launch may be most of that. Give each launch more work to do."
        elif (row.roof_share or 0) >= _NEAR_THE_ROOF:
            words = "it runs at about the speed of memory, so only fewer bytes or fewer cuts will help."
        else:
            words = "it is below the speed of memory. Try cheaper arithmetic, or fusedsl.explore."
        return f"#{row.segment}{where} takes the most time: {words}"

    def __repr__(self) -> str:
        rows = self._folded()
        table = [("#", "kind", "time", "share", "calls", "of roof", "where", "ops")]
        for row in rows:
            segment, roof = self.plan.segments[row.segment], f"{row.roof_share or 0:.0%}"
            counts = str(row.calls), roof * bool(row.roof_share)
            place = short_location(segment.location), shown_ops(segment)
            table.append((str(row.segment), segment.kind, *self._timing(row.seconds), *counts, *place))
        for words, seconds in self._outside_segments():
            table.append(("", "", *self._timing(seconds), "", "", "", words))
        return "\n".join([f"{self.plan.name}: {self.summary()}", *aligned(table), self._advice(rows)])

    def _bar(self, row: SegmentTime) -> Bar:
        words = "{}, {} of the call".format(*self._timing(row.seconds))
        words += f", in {row.calls:,} runs" * (row.calls > 1)
        words += f"; at {row.roof_share:.0%} of the memory roof" if row.roof_share else ""
        return Bar(row.seconds / self.seconds, words)

    def _repr_html_(self) -> str:
        rows, segments = self._folded(), self.plan.segments
        longest = sorted(rows, key=lambda row: -row.seconds)[:_MAX_BARS]
        bars = []
        for row in longest:
            segment = segments[row.segment]
            words = f"#{row.segment} {segment.kind}, {short_location(segment.location)}".rstrip(", ")
            bars.append((row.seconds, colour_of(row.segment, segment), words))
        if rest := [row.seconds for row in rows if row not in longest]:
            bars.append((sum(rest), markup.GREY, f"{len(rest)} more segments"))
        bars += [(seconds, markup.GREY, words) for words, seconds in self._outside_segments()]
        parts = [
            markup.paragraph(self.summary(), lead=self.plan.name),
            *(
                markup.bar(seconds / self.seconds, fill, f"{shown_seconds(seconds)}: {words}")
                for seconds, fill, words in bars
            ),
            markup.paragraph(self._advice(rows)),
            *drawn(self.plan, flows_of(segments), {row.segment: self._bar(row) for row in rows}),
        ]
        return str(markup.page(parts))
