"""Draws a plan as SVG: a band for each segment, with its words on the left and its ops on the right.

Text takes the page's colour and all fills are translucent, so one picture suits light and dark themes.
"""

from __future__ import annotations

import linecache
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusedsl.api.plan import Plan, folded, remarks, short_location, shown_shape
from fusedsl.driver.segments import Segment
from fusedsl.exploring.boxes import Box, Flow, condensed, flows_of
from fusedsl.exploring.layout import (
    MAX_DETAIL,
    MAX_TITLE,
    STUB,
    Layout,
    Spot,
    clipped,
    height_of,
    lay_out,
    width_of,
)
from fusedsl.exploring.markup import as_text

COLOURS = ("#3b82f6", "#10a37f", "#a463f2", "#e0559b", "#0ea5c4", "#84a314")
FALLBACK_COLOUR = "#e8890c"
MAX_BANDS = 40
_WORDS_WIDTH, _WORDS_PER_LINE, _CODE_PER_LINE, _CODE_LINES, _LINE = 290, 42, 40, 3, 16
_MARGIN, _CUT_HEIGHT, _MIN_GRAPH_WIDTH = 14, 22, 300
_RUNS, _MAX_GRAPH_WIDTH = (8, 4, 2, 1), 800
_MONOSPACED = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"
_PROSE = 'font-family="system-ui,sans-serif"'


class Bar(NamedTuple):
    share: float  # of a band's width
    words: str


class _Band(NamedTuple):
    layout: Layout
    drawn: dict[Box, Box]
    left: float  # of the layout
    top: float

    def spot(self, box: Box) -> Spot:
        return self.moved(self.layout.spots[box])

    def moved(self, spot: Spot) -> Spot:
        return Spot(spot.x + self.left, spot.top + self.top, spot.bottom + self.top)


def colour_of(index: int, segment: Segment) -> str:
    return FALLBACK_COLOUR if segment.kind == "fallback" else COLOURS[index % len(COLOURS)]


def source_line(location: str) -> str:
    path, _, line = location.rpartition(":")
    return linecache.getline(path, int(line)).strip() if line.isdecimal() else ""


def plan_svg(
    plan: Plan,
    flows: Sequence[Flow] | None = None,
    bars: Mapping[int, Bar] | None = None,
    *,
    standalone: bool = False,
) -> str:
    """`bars` go by segment. A `standalone` picture has no page to take colours from, and brings its own."""
    flows, runs = flows or flows_of(plan.segments), folded(plan.segments)
    indices = [at for run in runs for at in run.first]
    notes = {run.first[-1]: run.note() for run in runs if run.turns > 1}
    graphs = {at: _fitted(flows[at]) for at in indices[:MAX_BANDS]}
    room = max([_MIN_GRAPH_WIDTH, *(layout.width for layout, _ in graphs.values())])
    width = _WORDS_WIDTH + room + 2 * _MARGIN
    colours = [colour_of(*pair) for pair in enumerate(plan.segments)]
    bands: dict[int, _Band] = {}
    parts, top = [], 1.0
    for index, (layout, drawn) in graphs.items():
        if index:
            parts.append(_cut_line(top - _CUT_HEIGHT / 2, width))
        words, words_height = _words(index, plan.segments[index], top, (bars or {}).get(index))
        height = max(words_height, layout.height) + 2 * _MARGIN
        bands[index] = _Band(layout, drawn, _WORDS_WIDTH + _MARGIN + (room - layout.width) / 2, top + _MARGIN)
        parts += [
            f'<rect x="1" y="{top:.0f}" width="{width - 2:.0f}" height="{height:.0f}" rx="8" '
            f'fill="{colours[index]}" fill-opacity=".07" stroke="{colours[index]}" stroke-opacity=".6"/>',
            *words,
            *_graph(bands, index, colours),
        ]
        top += height + _CUT_HEIGHT
        if index in notes:
            parts.append(_text(_MARGIN, top - 3, notes[index], f'{_PROSE} font-weight="600"'))
            top += _CUT_HEIGHT
    if len(indices) > MAX_BANDS:
        parts.append(
            _text(_MARGIN, top, f"and {len(plan.segments) - indices[MAX_BANDS]} more segments", _PROSE)
        )
        top += _CUT_HEIGHT + _LINE
    height = max(1, top - _CUT_HEIGHT + 1)
    pad = _MARGIN if standalone else 0
    frame = f'x="{-pad}" y="{-pad}" width="{width + 2 * pad:.0f}" height="{height + 2 * pad:.0f}"'
    if standalone:
        parts.insert(0, f'<rect {frame} rx="8" fill="#fff"/>')
    # It shrinks to fit a narrow page only while it stays legible, and then scrolls.
    on_a_page = f'style="max-width:100%;height:auto;min-width:{0.8 * width:.0f}px"'
    look = 'color="#1f2328"' if standalone else on_a_page
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="The plan of {as_text(plan.name)}" '
        f'width="{width + 2 * pad:.0f}" height="{height + 2 * pad:.0f}" '
        f'viewBox="{-pad} {-pad} {width + 2 * pad:.0f} {height + 2 * pad:.0f}" {look} '
        f'font-family="{_MONOSPACED}" font-size="12" fill="currentColor">\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _fitted(flow: Flow) -> tuple[Layout, dict[Box, Box]]:
    """Independent runs of ops lie side by side, so a wide segment is drawn with fewer, longer ones."""
    for runs in _RUNS:
        drawn = condensed(flow.boxes, runs)
        layout = lay_out(list(dict.fromkeys(drawn.values())))
        if layout.width <= _MAX_GRAPH_WIDTH:
            break
    return layout, drawn


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{as_text(text)}</text>'


def _cut_line(y: float, width: float) -> str:
    return (
        _text(_MARGIN, y + 4, "cut", f'{_PROSE} font-size="11" opacity=".7"')
        + f'<path d="M{_MARGIN + 26} {y:.0f}H{width - _MARGIN:.0f}" stroke="currentColor" '
        'stroke-opacity=".35" stroke-dasharray="2 5"/>'
    )


def _words(index: int, segment: Segment, top: float, bar: Bar | None) -> tuple[list[str], float]:
    """The band's title and, under it, why it starts here and at which line."""
    facts = [
        segment.device,
        f"loops {shown_shape(segment)}" * bool(segment.shape),
        f"{len(segment.ops)} ops" * (len(segment.ops) > 1),
    ]
    quiet = f'{_PROSE} opacity=".75"'
    lines = [
        (f"#{index} {segment.kind}", f'{_PROSE} font-size="14" font-weight="600"'),
        (" · ".join(filter(None, facts)), quiet),
    ]
    parts = []
    if bar:
        place = f'x="{_MARGIN}" y="{top + _MARGIN + 2 * _LINE + 5:.0f}" height="10" rx="2"'
        for share, opacity in ((1, 0.2), (bar.share, 1)):
            look = f'fill="{colour_of(index, segment)}" fill-opacity="{opacity}"'
            parts.append(f'<rect {place} width="{share * (_WORDS_WIDTH - 2 * _MARGIN):.0f}" {look}/>')
        lines += [("", "")] * 2 + [(line, _PROSE) for line in textwrap.wrap(bar.words, _WORDS_PER_LINE)]
    for label, words in remarks(segment):
        wrapped = textwrap.wrap(f"{label.title()}: {words}", _WORDS_PER_LINE, max_lines=8, placeholder=" …")
        lines += [("", ""), *((line, _PROSE) for line in wrapped)]
    if segment.location:
        lines += [("", ""), (clipped(short_location(segment.location), _WORDS_PER_LINE), quiet)]
        lines += [(line, 'font-size="11"') for line in _wrapped_code(source_line(segment.location))]
    y = top + _MARGIN - 3
    for line, attributes in lines:
        y += _LINE if line else _LINE / 2
        parts += [_text(_MARGIN, y, line, attributes)] * bool(line)
    return parts, y - top - _MARGIN + 3


def _wrapped_code(code: str) -> list[str]:
    """It breaks after a space, a bracket or a comma, and so never inside a name."""
    lines = [""]
    for piece in re.findall(r"[^ (\[,]*[ (\[,]*", code):
        if lines[-1] and len(lines[-1] + piece.rstrip()) > _CODE_PER_LINE:
            lines.append("")
        lines[-1] += piece
    lines[_CODE_LINES - 1 :] = ["".join(lines[_CODE_LINES - 1 :])]
    return [clipped(line.rstrip(), _CODE_PER_LINE) for line in lines if line]


def _graph(bands: Mapping[int, _Band], index: int, colours: Sequence[str]) -> list[str]:
    """The boxes and edges of one band."""
    band, colour = bands[index], colours[index]
    parts = []
    for start, lanes, end in band.layout.routes:
        first = band.spot(start)
        parts.append(
            _edge([Spot(first.x, first.bottom, first.bottom + STUB), *map(band.moved, lanes)], band.spot(end))
        )
    for box in band.layout.spots:
        spot = band.spot(box)
        parts.append(
            _box(box, spot, colours[box.source[0]] if box.source else None if box.role == "read" else colour)
        )
        if box.source and box.source[0] == index - 1 and (before := bands.get(index - 1)):
            written = before.drawn[box.source[1]]
            origin = before.spot(written)
            # Only where the line would cross no box. Elsewhere the name and colour say enough.
            leaving = Spot(origin.x, origin.bottom, band.top - _CUT_HEIGHT - _MARGIN)
            arriving = Spot(spot.x, band.top - 4, spot.top - 4)
            if _is_clear(before, leaving) and _is_clear(band, arriving):
                parts.append(_edge([leaving, arriving], spot, 'stroke-dasharray="4 3"'))
    return parts


def _is_clear(band: _Band, line: Spot) -> bool:
    spots = ((band.spot(box), width_of(box) / 2) for box in band.layout.spots)
    return not any(
        abs(spot.x - line.x) < half and spot.top < line.bottom and line.top < spot.bottom
        for spot, half in spots
    )


def _edge(stretches: Sequence[Spot], end: Spot, attributes: str = "") -> str:
    """It runs straight down through each stretch, and curves from one to the next."""
    x, y = stretches[0].x, stretches[0].top
    path = f"M{x:.0f} {y:.0f}"
    for stretch in [*stretches, Spot(end.x, end.top - 4, end.top - 4)]:
        if stretch.x != x:
            middle = (y + stretch.top) / 2
            path += f"C{x:.0f} {middle:.0f} {stretch.x:.0f} {middle:.0f} {stretch.x:.0f} {stretch.top:.0f}"
        x, y = stretch.x, stretch.bottom
        path += f"V{y:.0f}"
    return (
        f'<g opacity=".55"><path d="{path}" fill="none" stroke="currentColor" {attributes}/>'
        f'<path d="M{x - 3:.0f} {y - 1:.0f}h6l-3 5z"/></g>'
    )


def _box(box: Box, spot: Spot, colour: str | None) -> str:
    """Ops are filled and square; arrays in memory are hollow and round."""
    width, colour = width_of(box), colour or "#8b949e"
    shape = (
        'rx="4" fill-opacity=".25"' if box.role == "op" else 'rx="11" fill-opacity=".04" stroke-width="1.5"'
    )
    parts = [
        f"<title>{as_text(box.hint or box.title)}</title>",
        f'<rect x="{spot.x - width / 2:.0f}" y="{spot.top:.0f}" width="{width:.0f}" '
        f'height="{height_of(box):.0f}" fill="{colour}" stroke="{colour}" {shape}/>',
        _text(spot.x, spot.top + 15, clipped(box.title, MAX_TITLE), 'text-anchor="middle"'),
    ]
    if box.detail:
        detail = clipped(box.detail, MAX_DETAIL)
        parts.append(_text(spot.x, spot.top + 29, detail, 'text-anchor="middle" font-size="10"'))
    if box.value:
        parts.append(_text(spot.x + 5, spot.bottom + 11, box.value, 'font-size="10" opacity=".8"'))
    return f"<g>{''.join(parts)}</g>"
