"""A rough model, in cycles, of each way to lay vectors over a nest."""

from __future__ import annotations

from functools import lru_cache
from itertools import takewhile
from math import prod
from typing import NamedTuple

from fusedsl.graph.primitives import ELEMENTWISE, FLOATS, ITEMSIZE
from fusedsl.schedule.cpu.layout import EdgeTest, Layout, axis_set, dependencies, edge_tests, varying_axes
from fusedsl.schedule.cpu.passes import plan_passes
from fusedsl.schedule.cpu.schedules import Axes, arrange_axes
from fusedsl.schedule.cpu.target import CpuTarget
from fusedsl.schedule.loops.nest import BODIES_REMEMBERED, LOADS, Body
from fusedsl.support.rounding import ceil_div

CACHE_LINE = 64
GATHER_PER_LANE = 1.3
SCATTER_PER_LANE = 2.0
SCAN_PER_LANE = 3.0
MISS_PER_LINE = 8.0
TURN_PER_VECTOR = 6.0
TURN_PER_EDGE_ELEMENT = 3.0
ROW_TURN_PER_VECTOR, ROW_TURN_PER_LANE = 8.0, 1.25  # the lesser counts
MAX_SQUARE = 16  # the side of the largest square of elements that is turned in registers
MIN_NEIGHBOURS = 4
TURNED_STEPS = 4  # of a short row are read or written as one
LINE_OVERHEAD = 8.0
OUT_OF_ORDER_STEP = 6.0  # a pointwise sweep across rows does not write memory in order
MASKED_STEP = 24.0  # to store a part of a vector, where there are no mask registers
COPIED_STEP = 70.0  # and where no instruction does it
EDGE_TEST_STEP = 1.5  # that a vector saves for each test, if its line is cut at the edges
VECTORS_PER_EDGE_TEST = 5  # that a line needs for that
FOLD_OVERHEAD = 20.0  # to fold one vector to a scalar
LAST_FOLD_OVERHEAD = 4.0  # if no later pass waits for it, it overlaps the next row
LONE_FOLD_OVERHEAD = 6.0  # and so does most of a row that waits only once
POSITION_FOLD_OVERHEAD = 45.0
WORDS_PER_COUNTER = {"philox32": 4, "philox64": 2}  # lanes at consecutive positions share one
# A tiled sweep takes this many steps on one vector before it moves to the next.
TILE_STEPS = 16
# More streams than this slow each other down, if they come from beyond a core's caches or lie pages apart.
FAR_TILE_STEPS = 8


class Profile(NamedTuple):
    """What choosing needs to know of a body."""

    itemsize: int  # of the type that decides the lane count
    instructions: int  # for one vector of points
    blocked: bool  # it has a float sum or a variance, which are taken a block at a time
    has_variance: bool
    chain: int  # instructions in the longest run of which each waits for the one before


class Way(NamedTuple):
    """Cycles for one vector at one step of the sweep, and for what is hoisted out of the sweep."""

    axes: Axes
    across: bool
    tile_axis: int | None  # what is dense along it is turned; across rows, it is the swept axis
    step: float
    hoisted: float
    hoisted_vectors: int  # loaded once and held in registers through the sweep
    by_lane: bool  # some access is made a lane at a time, which takes a lot of code
    stores_points: bool  # straight to memory, so a line's last vector may need a masked store
    shares_loads: bool  # neighbouring rows read the same vectors, as in pairwise distances
    edge_tests: tuple[EdgeTest, ...]  # at which its lines could be cut


@lru_cache(BODIES_REMEMBERED)
def profile(body: Body) -> Profile:
    floats = [
        ITEMSIZE[value.dtype] for value in body.values if value.dtype in FLOATS and value.op != "scalar"
    ]
    others = [ITEMSIZE[value.dtype] for value in body.values if value.op not in ("constant", "scalar")]
    instructions = sum(instruction_count(value.op) for value in body.values) + len(body.stores)
    folds = [body.values[at] for at in body.reductions]
    blocked = any(fold.op in ("sum", "squared_deviations") and fold.dtype in FLOATS for fold in folds)
    has_variance = any(fold.op == "squared_deviations" for fold in folds)
    waits: list[int] = []
    for value in body.values:
        waits.append(instruction_count(value.op) + max((waits[arg] for arg in value.args), default=0))
    return Profile(max(floats or others or [4]), instructions, blocked, has_variance, max(waits, default=0))


def instruction_count(op: str) -> int:
    if op in ELEMENTWISE:
        return ELEMENTWISE[op].cost
    return {"constant": 0, "scalar": 0, "squared_deviations": 3, "argmin": 4, "argmax": 4}.get(op, 1)


def register_lanes(body: Body, target: CpuTarget) -> int:
    return target.vector_bytes // profile(body).itemsize


def turned_loads(body: Body, layout: Layout, vector_axis: int, tile_axis: int) -> tuple[int, ...]:
    """The loads that a transposing kernel takes through its tile."""
    return tuple(
        at
        for at, value in enumerate(body.values)
        if value.op == "load"
        and layout.strides(value.attr)[vector_axis] is None
        and layout.strides(value.attr)[tile_axis] == 1
    )


def turned_stores(body: Body, layout: Layout, vector_axis: int, swept_axis: int) -> tuple[int, ...]:
    """The accesses that a kernel with turned rows stores through its tile."""
    strides = {store.access: layout.strides(store.access) for store in body.stores if store.level == "point"}
    return tuple(at for at, each in strides.items() if each[vector_axis] is None and each[swept_axis] == 1)


def can_turn_rows(body: Body, layout: Layout, axes: Axes) -> bool:
    finders = turned_loads, turned_stores
    return len(axes.swept) == 1 and any(find(body, layout, axes.vector, axes.swept[0]) for find in finders)


@lru_cache(BODIES_REMEMBERED)
def crosses_lines(body: Body, layout: Layout, axes: Axes) -> bool:
    """Whether a reduction along lines has an input that is dense from one line to the next."""
    return any(turned_loads(body, layout, axes.vector, axis) for axis in axes.swept)


def neighbouring_loads(
    body: Body, layout: Layout, vector_axis: int, lanes: int
) -> dict[int, tuple[int, ...]]:
    """For a strided load, the run of loads of neighbouring elements that is read together with it."""
    strided = {
        layout.places[value.attr]: at
        for at, value in enumerate(body.values)
        if value.op == "load" and value.dtype != "bool" and layout.strides(value.attr)[vector_axis] is None
    }
    runs: dict[int, tuple[int, ...]] = {}
    for place, at in sorted(strided.items()):
        following = (
            place._replace(displacement=place.displacement + step) for step in range(min(lanes, MAX_SQUARE))
        )
        run = tuple(strided[neighbour] for neighbour in takewhile(strided.__contains__, following))
        run = run[: 1 << len(run).bit_length() - 1]
        if at not in runs and len(run) >= MIN_NEIGHBOURS:
            runs.update(dict.fromkeys(run, run))
    return runs


@lru_cache(BODIES_REMEMBERED)
def ways(body: Body, layout: Layout, lanes: int) -> tuple[Way, ...]:
    rank, pointwise = len(layout.reduced), body.kind == "pointwise"
    found = []
    for axis in reversed(range(rank)):
        along = pointwise or layout.reduced[axis]
        across = rank > 1 if pointwise else not layout.reduced[axis] and not body.column_sums
        for is_across in [False] * along + [True] * across:
            axes = arrange_axes(body, layout.reduced, axis, is_across)
            found.append(_weigh(body, layout, lanes, axes, is_across, None))
            if is_across and can_turn_rows(body, layout, axes):
                found.append(_weigh(body, layout, lanes, axes, True, axes.swept[0]))
        for tile_axis in range(rank if pointwise else 0):
            if turned_loads(body, layout, axis, tile_axis):
                axes = arrange_axes(body, layout.reduced, axis, False)
                found.append(_weigh(body, layout, lanes, axes, False, tile_axis))
    return tuple(found)


def _weigh(body: Body, layout: Layout, lanes: int, axes: Axes, across: bool, tile_axis: int | None) -> Way:
    varying, swept = varying_axes(body, layout), axis_set(axes.swept)
    turned = () if tile_axis is None else turned_loads(body, layout, axes.vector, tile_axis)
    stored = turned_stores(body, layout, axes.vector, tile_axis) if across and tile_axis is not None else ()
    neighbours = neighbouring_loads(body, layout, axes.vector, lanes)

    def memory(access: int, per_lane: float) -> float:
        strides = layout.strides(access)
        stride = strides[axes.vector]
        if stride in (0, 1, -1) or access in stored:
            return 1.0
        # The rest of each cache line is used much later if it belongs to other rows.
        missed = any(strides[axis] == 1 for axis in axes.outer)
        if stride is None:
            return lanes * (per_lane + MISS_PER_LINE * missed)
        return stride * (1.5 * per_lane + MISS_PER_LINE * missed)

    def counts_along_lanes(at: int) -> bool:
        sources = (body.values[each] for each in dependencies(body, [at], ()))
        return any(each.op == "index" and layout.strides(each.attr)[axes.vector] == 1 for each in sources)

    def cycles(at: int) -> float:
        value = body.values[at]
        if at in neighbours:
            return TURN_PER_VECTOR
        if value.op == "gather":
            return lanes * GATHER_PER_LANE
        if value.op in LOADS:
            return memory(value.attr, GATHER_PER_LANE)
        if body.scans and at in body.folds and not across:
            return SCAN_PER_LANE * lanes
        if value.op in WORDS_PER_COUNTER and not counts_along_lanes(value.args[0]):
            return 0.6 * instruction_count(value.op) * WORDS_PER_COUNTER[value.op]
        return 0.6 * instruction_count(value.op)

    passes = plan_passes(body, layout, axes, True, turned)
    per_row_turn = min(ROW_TURN_PER_VECTOR, ROW_TURN_PER_LANE * lanes)
    step = (per_row_turn if across else TURN_PER_VECTOR) * (len(turned) + len(stored))
    for sweep in passes.sweeps:
        computed = [at for at in dependencies(body, sweep.wanted, sweep.restores) if varying[at] & swept]
        step += sum(map(cycles, (*computed, *sweep.folds, *sweep.column_sums)))
        step += sum(memory(store.access, SCATTER_PER_LANE) for store in sweep.stores) + 1
    hoisted = sum(cycles(at) for at, along in enumerate(varying) if along and not along & swept)
    hoisted += len(passes.row_stores) + (
        0 if across else sum(_fold_cycles(body, at) for at in body.reductions)
    )
    held = sum(
        value.op in LOADS and bool(along & 1 << axes.vector) and not along & swept
        for value, along in zip(body.values, varying, strict=True)
    )
    accesses = [value.attr for at, value in enumerate(body.values) if value.op in LOADS and at not in turned]
    accesses += (store.access for store in body.stores if store.access not in stored)
    by_lane = any(layout.strides(access)[axes.vector] is None for access in accesses)
    by_lane |= any(
        value.op == "gather" and varying[value.args[1]] & 1 << axes.vector for value in body.values
    )
    by_lane |= profile(body).itemsize <= 2 and any(
        layout.strides(store.access)[axes.vector] not in (0, 1, -1) for store in body.stores
    )
    shares = axes.neighbour is not None and any(
        value.op == "load" and along & 1 << axes.vector and along & swept and not along & 1 << axes.neighbour
        for value, along in zip(body.values, varying, strict=True)
    )
    hoisted += LINE_OVERHEAD * len(passes.sweeps)
    stores = any(store.level == "point" and store.access not in stored for store in body.stores)
    tests = possible_cuts(body, layout, axes, across)
    return Way(axes, across, tile_axis, step, hoisted, held, by_lane, stores, shares, tests)


def possible_cuts(body: Body, layout: Layout, axes: Axes, across: bool) -> tuple[EdgeTest, ...]:
    return () if across or body.scans else edge_tests(body, layout, axes.vector)


def cuts_that_pay(
    tests: tuple[EdgeTest, ...], extent: int, lanes: int, target: CpuTarget
) -> tuple[EdgeTest, ...]:
    """Mask registers make edge tests cheap, and in a short line the ends of the spans would cost more."""
    is_short = extent < VECTORS_PER_EDGE_TEST * len(tests) * lanes
    return () if target.has_mask_registers or is_short else tests


def _fold_cycles(body: Body, at: int) -> float:
    op = body.values[at].op
    if op in ("argmin", "argmax"):
        return POSITION_FOLD_OVERHEAD
    if op == "squared_deviations":
        return FOLD_OVERHEAD
    if body.kind == "reduction":
        return LAST_FOLD_OVERHEAD
    return LONE_FOLD_OVERHEAD if len(body.reductions) == 1 else FOLD_OVERHEAD


def estimate(way: Way, extents: tuple[int, ...], lanes: int, pointwise: bool, target: CpuTarget) -> float:
    """Cycles for the whole nest."""
    axes, extent = way.axes, extents[way.axes.vector]
    vectors = ceil_div(extent, lanes)
    rows, steps = prod(map(extents.__getitem__, axes.outer)), prod(map(extents.__getitem__, axes.swept))
    is_masked = way.stores_points and extent % lanes and not target.has_mask_registers
    tail = MASKED_STEP if target.masks_memory(target.vector_bytes // lanes) else COPIED_STEP
    masked = rows * steps // extent * tail if is_masked else 0
    if not way.across:
        lines = steps // extent
        step = way.step - EDGE_TEST_STEP * len(cuts_that_pay(way.edge_tests, extent, lanes, target))
        cycles = rows * (way.hoisted + (lines - 1) * LINE_OVERHEAD + lines * vectors * max(step, 1))
        if way.tile_axis is not None:
            side, height = min(lanes, MAX_SQUARE), extents[way.tile_axis]
            in_squares = (1 - height % side / height) * (1 - extent % side / extent)
            cycles += rows * extent * (1 - in_squares) * TURN_PER_EDGE_ELEMENT
        return cycles + masked
    cycles = way.hoisted + steps * way.step
    if pointwise and way.tile_axis is None:
        cycles = ceil_div(steps, TILE_STEPS) * way.hoisted + steps * (way.step + OUT_OF_ORDER_STEP)
    return rows // extent * vectors * cycles + masked
