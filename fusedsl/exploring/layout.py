"""Places one segment's boxes in layers. fast-sugiyama ranks and orders them; we give each its width."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fusedsl.exploring.boxes import Box
from fusedsl.exploring.extra import required

CHARACTER, SMALL_CHARACTER = 7.3, 6.1  # widths in the picture's two monospaced sizes
MAX_TITLE, MAX_DETAIL = 28, 44
STUB = 15  # the straight start of an edge, beside which its label stands
_LINE, _DETAIL_LINE, _BEND, _GAP, _LANE = 22, 13, 15, 16, 12
_SPACING = 110


class Spot(NamedTuple):
    x: float  # of the middle
    top: float
    bottom: float


class Layout(NamedTuple):
    spots: dict[Box, Spot]
    routes: list[tuple[Box, list[Spot], Box]]  # each edge, with its lanes in the layers that it skips
    width: float
    height: float


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def width_of(box: Box) -> float:
    title, detail = min(len(box.title), MAX_TITLE), min(len(box.detail), MAX_DETAIL)
    return 20 + max(title * CHARACTER, detail * SMALL_CHARACTER, 20)


def height_of(box: Box) -> float:
    return _LINE + _DETAIL_LINE * bool(box.detail)


def lay_out(boxes: Sequence[Box]) -> Layout:
    from_edges = required("fast_sugiyama", "drawing a plan").from_edges
    numbers = {box: at for at, box in enumerate(boxes)}
    edges = [(numbers[operand], numbers[box]) for box in boxes for operand in box.operands]
    parts = from_edges(edges, vertex_spacing=_SPACING, dummy_vertices=True, dummy_size=0.3) if edges else []
    linked = {end for edge in edges for end in edge}
    components = [(dict(positions), links or []) for positions, _, _, links in parts]
    components += [({at: (0.0, 0.0)}, []) for at in range(len(boxes)) if at not in linked]
    spots: dict[Box, Spot] = {}
    routes = []
    left = height = 0.0
    for positions, links in components:
        # Any other vertex is a bend that the library added.
        real = {at: boxes[at] for at in positions if at in linked or len(positions) == 1}
        placed, left = _place(positions, real, left)
        spots |= {box: placed[at] for at, box in real.items()}
        height = max(height, *(spot.bottom for spot in placed.values()))
        following = dict(links)
        for start, end in links:
            if start in real:
                lanes = []
                while end not in real:
                    lanes.append(placed[end])
                    end = following[end]
                routes.append((real[start], lanes, real[end]))
    return Layout(spots, routes, max(0, left - _GAP), height)


def _place(
    positions: dict[int, tuple[float, float]], real: dict[int, Box], left: float
) -> tuple[dict[int, Spot], float]:
    """The spots of one connected part that starts at `left`, and where the next part can start."""
    layers = defaultdict(list)
    for at, (_, y) in sorted(positions.items(), key=lambda item: (-item[1][1], item[1][0])):
        layers[y].append(at)

    def overhang(at: int) -> tuple[float, float]:
        if at not in real:
            return _LANE / 2 - _GAP / 2, _LANE / 2 - _GAP / 2
        half = width_of(real[at]) / 2
        return half, max(half, 6 + len(real[at].value) * SMALL_CHARACTER)

    # The library takes all vertices to be of one width. Pushing columns apart keeps its alignments.
    neighbours = defaultdict(list)
    for layer in layers.values():
        for before, after in pairwise(layer):
            neighbours[positions[after][0]].append(
                (positions[before][0], overhang(before)[1] + _GAP + overhang(after)[0])
            )
    columns: dict[float, float] = {}
    previous = None
    for x in sorted({x for x, _ in positions.values()}):
        least = 0.0 if previous is None else columns[previous] + (x - previous) / 4
        columns[x] = max([least, *(columns.get(other, least) + gap for other, gap in neighbours[x])])
        previous = x
    shift = left - min(columns[x] - overhang(at)[0] for at, (x, _) in positions.items())
    spots, top = {}, 0.0
    for layer in layers.values():
        tallest = max((height_of(real[at]) for at in layer if at in real), default=0)
        for at in layer:
            depth = height_of(real[at]) if at in real else tallest + STUB
            spots[at] = Spot(columns[positions[at][0]] + shift, top, top + depth)
        top += tallest + STUB + _BEND
    return spots, _GAP + max(spot.x + overhang(at)[1] for at, spot in spots.items())
