"""The schedule for pointwise nests in which neighbouring points load the same elements, or adjoining ones.

A thread makes a *patch* of results: `steps` down by `vector` along. The loads that it shares form
*windows*. The *interior* is the box of whole patches in which every edge test has its usual answer;
other blocks of the same launch make the rest, a point to a thread.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple

from fusedsl.graph.primitives import ITEMSIZE
from fusedsl.schedule.cuda.device import WARP, DeviceProperties
from fusedsl.schedule.cuda.facts import facts_of
from fusedsl.schedule.cuda.masks import NESTS_REMEMBERED, edge_tests
from fusedsl.schedule.cuda.passes import words_of
from fusedsl.schedule.cuda.pointwise import pointwise_axes
from fusedsl.schedule.cuda.rewrites import with_answers
from fusedsl.schedule.cuda.schedules import StencilSchedule
from fusedsl.schedule.cuda.survey import VECTOR_BYTES, WORD_BYTES, Axes, bulk_traffic, vector_limit
from fusedsl.schedule.loops.nest import Nest
from fusedsl.support.rounding import round_up

MAX_REACH_DOWN, MAX_REACH_ALONG = 8, 32  # between two loads of one window
MAX_SPACING = 4  # of a window's points along a row, as in complex numbers or RGBA
MIN_INTERIOR_SHARE = 0.9  # of an axis, or its edge tests stay as masks
MIN_UNTESTED_ROW = 512  # the ends of shorter rows would be too many part-filled sectors
THREADS, BLOCK_OF_SHEETS = 128, 256
MAX_STEPS = 8
MIN_COALESCED_SHARE = 0.75
MAX_WINDOW_WORDS = 64
MAX_UNROLLED_COST = 1024
BUSY_THREADS = 512  # per multiprocessor


class Window(NamedTuple):
    """Accesses to one buffer, a fixed way from the first. A patch's point (0, 0) is at its cell (0, 0)."""

    members: tuple[tuple[int, int, int], ...]  # each access, with its cell: lines down, and elements along
    spacing: int  # elements from one point to the next along a row
    alignment: int  # in elements, of all that moves the window but its offset and the points along a row
    phase: int  # of its offset, within that alignment

    def cells(self, schedule: StencilSchedule) -> dict[int, tuple[int, ...]]:
        """The columns that a patch uses of each line."""
        lines: dict[int, set[int]] = {}
        for _, down, along in self.members:
            columns = range(along, along + schedule.vector * self.spacing, self.spacing)
            for line in range(down, down + schedule.steps):
                lines.setdefault(line, set()).update(columns)
        return {line: tuple(sorted(lines[line])) for line in sorted(lines)}

    def pieces(self, columns: tuple[int, ...], vector: int) -> Iterator[tuple[int, int]]:
        """The widest aligned vectors that cover `columns` and nothing else, as first column and count."""
        left = list(columns)
        while left:
            count = gcd(self.alignment, vector * self.spacing, self.phase + left[0])
            while left[count - 1 : count] != [left[0] + count - 1]:
                count //= 2
            yield left[0], count
            del left[:count]


class Stencil(NamedTuple):
    axes: Axes  # ending with the one along a row
    down: int | None  # the place in `axes` of the one that a patch goes down; None if there is only one
    bounds: tuple[tuple[int, int], ...]  # for each of `axes`, where the answers hold
    answers: tuple[tuple[int, bool], ...]  # of the edge tests, by position
    loads: tuple[Window, ...]
    stores: tuple[Window, ...]  # those that interleave to fill whole vectors

    @property
    def shares_lines(self) -> bool:
        return any(down for window in self.loads for _, down, _ in window.members)


@lru_cache(NESTS_REMEMBERED)
def stencil_of(nest: Nest) -> Stencil | None:
    """None if no two accesses share a window, and no edge is worth setting apart."""
    facts = facts_of(nest.body)
    if len(facts.traffic) == len(facts.buffers) and not facts.has_masks:
        return None
    axes = pointwise_axes(nest, flat=True)[1]
    if not axes:
        return None
    bounds = {axis: _usual_range(nest, axis, MIN_UNTESTED_ROW * (axis == axes[-1])) for axis in axes}
    answers = tuple(
        (at, test.holds_below == (test.cut >= bounds[test.axis][1]))
        for at, test in edge_tests(nest).items()
        if not bounds[test.axis][0] < test.cut < bounds[test.axis][1]
    )
    interior = Nest(with_answers(nest.body, answers), nest.geometry)
    plain = [item for item in facts_of(interior.body).traffic if not item.masked]
    loaded = [item.access for item in plain if item.buffer not in nest.body.written]
    # The outermost axis that shares lines: neighbours along the others meet in a block's cache.
    options = [(at, _windows(nest, loaded, axis, axes[-1])) for at, axis in enumerate(axes[:-1])]
    sharing = (each for each in options if any(down for window in each[1] for _, down, _ in window.members))
    down, loads = next(sharing, options[-1] if options else (None, _windows(nest, loaded, None, axes[-1])))
    read = {value.attr for value in nest.body.values if value.op == "load"}
    stored = [
        store.access for store in nest.body.stores if store.level == "point" and store.access not in read
    ]
    stores = tuple(
        window
        for window in _windows(nest, stored, None, axes[-1])
        if window.spacing > 1 and sorted(along for *_, along in window.members) == [*range(window.spacing)]
    )
    if not answers and not any(len(window.members) > 1 for window in loads + stores):
        return None
    return Stencil(axes, down, tuple(bounds.values()), answers, loads, stores)


def _usual_range(nest: Nest, axis: int, shortest: int) -> tuple[int, int]:
    extent = nest.geometry.extents[axis]
    cuts = {test.cut for test in edge_tests(nest).values() if test.axis == axis and 0 < test.cut < extent}
    start, stop = max(pairwise([0, *sorted(cuts), extent]), key=lambda pair: pair[1] - pair[0])
    return (start, stop) if stop - start >= max(MIN_INTERIOR_SHARE * extent, shortest) else (0, extent)


def _windows(nest: Nest, accesses: list[int], down: int | None, along: int) -> tuple[Window, ...]:
    body, geometry = nest
    groups: list[list[tuple[int, int, int]]] = []
    for access in accesses:
        offset, strides = geometry.accesses[access]
        if not 1 <= strides[along] <= MAX_SPACING:
            continue
        pitch = 0 if down is None else strides[down]
        for group in groups:
            first = geometry.accesses[group[0][0]]
            lines = round((offset - first.offset) / pitch) if pitch else 0
            columns = offset - first.offset - lines * pitch
            alike = strides == first.strides and body.accesses[access] == body.accesses[group[0][0]]
            if alike and abs(lines) <= MAX_REACH_DOWN and abs(columns) <= MAX_REACH_ALONG:
                group.append((access, lines, columns))
                break
        else:
            groups.append([(access, 0, 0)])

    def window(members: list[tuple[int, int, int]]) -> Window:
        first = members[0][0]
        offset, strides = geometry.accesses[first]
        moves = (s for axis, s in enumerate(strides) if axis != along and geometry.extents[axis] > 1)
        elements = max(geometry.alignments[body.buffer_of(first)] // ITEMSIZE[body.dtype_of(first)], 1)
        alignment = gcd(elements, *moves)
        return Window(tuple(members), strides[along], alignment, offset % alignment)

    return tuple(map(window, groups))


def interior_of(stencil: Stencil, schedule: StencilSchedule) -> list[tuple[int, int]]:
    """For each axis, the start and length of the interior. Along a row it starts at a whole vector."""
    box = []
    for at, (start, stop) in enumerate(stencil.bounds):
        unit = schedule.steps if at == stencil.down else 1
        if at == len(stencil.axes) - 1:
            start = round_up(start, schedule.vector)
            unit = schedule.vector * (schedule.steps * schedule.team if stencil.down is None else 1)
        box.append((start, max(stop - start, 0) // unit * unit))
    return box


def _window_words(nest: Nest, stencil: Stencil, schedule: StencilSchedule) -> int:
    inside = {access for window in stencil.loads for access, *_ in window.members}
    body = with_answers(nest.body, stencil.answers)
    others = [item.access for item in facts_of(body).traffic if not item.stored and item.access not in inside]
    sizes = [(each.members[0][0], sum(map(len, each.cells(schedule).values()))) for each in stencil.loads]
    sizes += [(access, schedule.steps * schedule.vector) for access in others]
    return sum(words_of(body.dtype_of(access)) * size for access, size in sizes)


def _coalesced_share(stencil: Stencil, schedule: StencilSchedule) -> float:
    """Of the memory that a warp's loads span, what they take."""
    taken = spanned = 0
    for window in stencil.loads:
        for columns in window.cells(schedule).values():
            taken += len(columns)
            spanned += schedule.vector * window.spacing * len([*window.pieces(columns, schedule.vector)])
    return taken / spanned if spanned else 1.0


def choose_stencil(nest: Nest, device: DeviceProperties) -> StencilSchedule | None:
    stencil = stencil_of(nest)
    if stencil is None:
        return None
    geometry, along = nest.geometry, stencil.axes[-1]
    interleaved = {access: window for window in stencil.stores for access, *_ in window.members}
    # Loads come through windows, whatever their alignment, so the stores decide.
    vector = min(
        (
            max(interleaved[item.access].alignment // interleaved[item.access].spacing, 1)
            if item.access in interleaved
            else vector_limit(nest, item, along)
            for item in bulk_traffic(nest)
            if item.stored
        ),
        default=1,
    )
    vector = min(vector & -vector, VECTOR_BYTES // max(item.itemsize for item in facts_of(nest.body).traffic))
    cost, points = facts_of(nest.body).cost, prod(geometry.extents)
    threads = BLOCK_OF_SHEETS if len(stencil.axes) > 2 else THREADS
    schedule = StencilSchedule(
        threads, threads, vector, MAX_STEPS if stencil.shares_lines else MAX_STEPS // min(vector, 4)
    )
    itemsize = min(item.itemsize for item in bulk_traffic(nest))
    while (
        schedule.vector * itemsize > WORD_BYTES
        and all(window.spacing == 1 for window in stencil.loads)
        and _coalesced_share(stencil, schedule) < MIN_COALESCED_SHARE
    ):
        schedule = replace(schedule, vector=schedule.vector // 2, steps=min(2 * schedule.steps, MAX_STEPS))
    for smaller in _smaller_patches(schedule):
        size = smaller.vector * smaller.steps
        schedule = replace(
            smaller, team=_team_for(geometry.extents[along] // smaller.vector, stencil, threads)
        )
        if (
            size * cost <= MAX_UNROLLED_COST
            and points // size >= BUSY_THREADS * device.multiprocessors
            and _window_words(nest, stencil, schedule) <= MAX_WINDOW_WORDS
            and prod(length for _, length in interior_of(stencil, schedule)) >= MIN_INTERIOR_SHARE**2 * points
        ):
            return schedule if geometry.extents[along] >= WARP * schedule.vector else None
    return None


def _smaller_patches(schedule: StencilSchedule) -> Iterator[StencilSchedule]:
    while schedule.vector * schedule.steps > 1:
        yield schedule
        if schedule.steps >= schedule.vector:
            schedule = replace(schedule, steps=schedule.steps // 2)
        else:
            schedule = replace(schedule, vector=schedule.vector // 2)


def _team_for(vectors: int, stencil: Stencil, threads: int) -> int:
    """In three dimensions a block takes several rows, which share its cache; else the widest that fills."""
    if stencil.down is None:
        return threads
    teams = [team for team in (128, 64, WARP) if team <= (WARP if len(stencil.axes) > 2 else threads)]
    return next((team for team in teams if vectors >= MIN_INTERIOR_SHARE * round_up(vectors, team)), WARP)


def stencil_alternatives(chosen: StencilSchedule) -> Iterator[StencilSchedule]:
    yield replace(chosen, steps=max(chosen.steps // 2, 1))
    yield replace(chosen, vector=max(chosen.vector // 2, 1))
    yield replace(chosen, steps=2 * chosen.steps)
    yield replace(chosen, threads=2 * chosen.threads)


def stencil_refusal(nest: Nest, schedule: StencilSchedule) -> str | None:
    stencil = stencil_of(nest)
    if stencil is None:
        return "neighbouring points share no load and no edge"
    if stencil.down is None and schedule.team < schedule.threads:
        return "along one axis, the team is the whole block"
    if not all(length for _, length in interior_of(stencil, schedule)):
        return "no whole patch fits between the edges"
    return None
