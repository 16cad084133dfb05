"""A plan as a notebook shows it: the picture, then a card for each segment that has kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusedsl.api.plan import Plan, folded, remarks, short_location, shown_ops, shown_shape
from fusedsl.driver.segments import Segment
from fusedsl.exploring import markup
from fusedsl.exploring.boxes import Flow, flows_of
from fusedsl.exploring.costs import least_traffic
from fusedsl.exploring.extra import HOW_TO_INSTALL, optional
from fusedsl.exploring.picture import MAX_BANDS, Bar, colour_of, plan_svg
from fusedsl.support.units import shown_bytes

MAX_CARDS = 12


def plan_html(plan: Plan, assembly: bool) -> markup.Html:
    flows = flows_of(plan.segments)
    heading = [markup.paragraph(plan.summary(), lead=plan.name), *map(markup.paragraph, plan.notes())]
    return markup.page([*heading, *drawn(plan, flows), *_cards(plan, flows, assembly)])


def drawn(plan: Plan, flows: Sequence[Flow], bars: Mapping[int, Bar] | None = None) -> list[str]:
    if optional("fast_sugiyama") is None:
        return [_table(plan), markup.paragraph(f"For a picture: {HOW_TO_INSTALL}.", quiet=True)]
    forms = (plan_svg(plan, flows, bars, standalone=standalone) for standalone in (False, True))
    parts = [markup.picture(next(forms), next(forms), f"The plan of {plan.name}")] if plan.segments else []
    if len(_distinct(plan)) > MAX_BANDS:
        parts.append(f"<details><summary>All segments</summary>{_table(plan)}</details>")
    return parts


def _distinct(plan: Plan) -> list[int]:
    return [index for run in folded(plan.segments) for index in run.first]


def _table(plan: Plan) -> str:
    rows: list[Sequence[object]] = []
    for run in folded(plan.segments):
        for index in run.first:
            s = plan.segments[index]
            why = "; ".join(f"{label}: {words}" for label, words in remarks(s)).removeprefix("why: ")
            cells = s.kind, s.device, shown_shape(s), shown_ops(s), why, short_location(s.location)
            rows.append((index, run.turns, *cells))
    return markup.table(("#", "times", "kind", "device", "shape", "ops", "why", "where"), rows)


def _cards(plan: Plan, flows: Sequence[Flow], assembly: bool) -> list[str]:
    fused = [index for index in _distinct(plan) if plan.segments[index].schedule]
    cards = [_card(index, plan.segments[index], flows[index], assembly) for index in fused[:MAX_CARDS]]
    if rest := fused[MAX_CARDS:]:
        note = f"{len(rest)} more segments have kernels: see plan.segments[{rest[0]}].kernels and later."
        cards.append(markup.paragraph(note, quiet=True))
    if fused:
        note = "Bytes are the least that each could move: they are counted from shapes, not measured."
        cards.append(markup.paragraph(note, quiet=True))
    return cards


def _card(index: int, segment: Segment, flow: Flow, assembly: bool) -> str:
    assert segment._scheduled and segment.schedule
    colour = colour_of(index, segment)
    ours, theirs = least_traffic(segment._scheduled.nest), sum(flow.unfused_bytes.values())
    parts = [markup.paragraph(segment.schedule.describe(), lead=f"#{index} {segment.kind}")]
    bars = [(ours, colour, "fused")]
    if theirs:
        bars.append((theirs, markup.GREY, f"in unfused NumPy, {theirs / ours:.1f} times as much"))
    for count, fill, words in bars:
        parts.append(markup.bar(count / max(ours, theirs), fill, f"{shown_bytes(count)} {words}"))
    for kernel in segment.kernels:
        parts.append(markup.listing(kernel, segment.device, "source"))
        if assembly:
            parts.append(markup.listing(kernel, segment.device, "assembly"))
    return f'<div class="card" style="border-left-color:{colour}">{"".join(parts)}</div>'
