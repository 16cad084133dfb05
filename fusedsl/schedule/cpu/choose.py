"""Picks a schedule for a nest, lists its rivals, and says why a given one cannot run."""

from __future__ import annotations

from dataclasses import astuple, fields, replace
from functools import lru_cache
from math import prod

from fusedsl.graph.primitives import FLOATS, ITEMSIZE
from fusedsl.schedule.cpu.costs import (
    TURNED_STEPS,
    Way,
    can_turn_rows,
    estimate,
    profile,
    register_lanes,
    turned_loads,
    ways,
)
from fusedsl.schedule.cpu.layout import Layout, classify
from fusedsl.schedule.cpu.passes import plan_passes
from fusedsl.schedule.cpu.schedules import Axes, CpuSchedule, LoopSchedule, TransposeSchedule, arrange_axes
from fusedsl.schedule.cpu.target import CpuTarget
from fusedsl.schedule.cpu.work import PAGE_BYTES, tile_rows
from fusedsl.schedule.loops.nest import BODIES_REMEMBERED, Body, Nest

UNROLLS = (1, 2, 4, 8)
ROW_TILES = (1, 2, 4, 8)
# (most instructions, registers per value): longer bodies have enough independent work, and compile slowly.
UNROLL_BY_SIZE = ((70, 4), (220, 2))
# A long chain fills the processor's queues by itself, so only unrolling runs another beside it. That repays
# its compile time where there is much work.
UNROLL_LONG_CHAINS = ((600, 4), (1500, 2))
LONG_CHAIN, MUCH_WORK = 40, 1 << 26
MAX_LANES = 128
ROW_TILE = 4
ROW_TILE_INSTRUCTIONS = 40

# Fewer rows than this cannot keep the threads evenly busy, so long ones are split.
FEW_ROWS = 16
SPLIT_POINTS = 1 << 15
# A split scan reads its row twice.
FEW_SCANNED_ROWS = 4
SPLIT_SCAN_POINTS = 1 << 17
MAX_TURNED_ROW = 256  # a vector of longer rows would leave the first-level cache
# Past both, vectors along the row are full enough, and a transpose has its tiles.
MAX_TURNED_POINTWISE, MAX_TURNED_POINTWISE_BYTES = 32, 96
# Saved values must stay in the second-level cache.
MAX_SAVED_BYTES = 512 << 10
# Up to this many strided steps, the hardware follows every stream without tiling.
UNTILED_STEPS = 16
# Above these sizes the data cannot be in a core's own cache, or stay in the shared one.
PREFETCH_BYTES = 2 << 20
STREAM_BYTES = 16 << 20
STREAM_LINE_BYTES = 1 << 10
# A way that is modelled as this many times slower than the best is no candidate.
RIVAL_SLOWDOWN = 12


def choose(nest: Nest, target: CpuTarget) -> CpuSchedule:
    return _complete(nest, target, _ranked_ways(nest, target)[0][1])


def candidates(nest: Nest, target: CpuTarget) -> list[CpuSchedule]:
    ranked = _ranked_ways(nest, target)
    rivals = [_complete(nest, target, way) for cost, way in ranked if cost <= RIVAL_SLOWDOWN * ranked[0][0]]
    chosen = rivals[0]
    rivals += [replace(chosen, unroll=unroll) for unroll in UNROLLS[:3]]
    rivals.append(replace(chosen, prefetch=not chosen.prefetch))
    if any(store.level == "point" for store in nest.body.stores):
        rivals.append(replace(chosen, stream=not chosen.stream))
    if isinstance(chosen, LoopSchedule):
        rivals.append(replace(chosen, split=not chosen.split, save=False, row_tile=1))
        rivals.append(replace(chosen, tiled=not chosen.tiled))
        rivals.append(replace(chosen, row_tile=ROW_TILE if chosen.row_tile == 1 else 1))
        if chosen.save:
            rivals.append(replace(chosen, save=False))
    return [schedule for schedule in dict.fromkeys(rivals) if refusal(nest, schedule) is None]


def refusal(nest: Nest, schedule: object) -> str | None:
    if not isinstance(schedule, LoopSchedule | TransposeSchedule):
        return f"a CPU kernel takes a LoopSchedule or a TransposeSchedule, not {type(schedule).__name__}"
    for field, value in zip(fields(schedule), astuple(schedule), strict=True):
        if type(value).__name__ != field.type:
            return f"{field.name} must be of type {field.type}, not {value!r}"
    rank = len(nest.geometry.extents)
    if schedule.vector_axis not in range(rank):
        return f"vector_axis is {schedule.vector_axis}, but the loops have {rank} axes"
    if schedule.unroll not in UNROLLS:
        return f"unroll must be one of {UNROLLS}"
    if isinstance(schedule, LoopSchedule):
        return _loop_refusal(nest, schedule)
    if nest.body.kind != "pointwise":
        return "only pointwise segments are transposed in tiles"
    if schedule.tile_axis not in range(rank) or not turned_loads(
        nest.body, classify(nest)[0], schedule.vector_axis, schedule.tile_axis
    ):
        return f"no input is dense along axis {schedule.tile_axis} and strided along the vectors"
    return None


def _loop_refusal(nest: Nest, schedule: LoopSchedule) -> str | None:
    body, geometry = nest
    pointwise = body.kind == "pointwise"
    if pointwise and schedule.across and len(geometry.extents) == 1:
        return "vectors across rows need two axes"
    if not pointwise and schedule.across == geometry.reduced[schedule.vector_axis]:
        return "vectors run along a reduced axis, or across a kept one"
    if schedule.tiled and not schedule.across:
        return "only vectors across rows are tiled"
    if body.column_sums and (schedule.across or schedule.split):
        return "column sums need vectors along whole rows"
    if body.scans and schedule.split and not _can_split_scans(nest, schedule.across):
        return f"a scan is split only along a row of {SPLIT_SCAN_POINTS} or more, and no product of floats is"
    if schedule.turned and (reason := _turn_refusal(nest, schedule)):
        return reason
    if body.reductions and geometry.row_length == 1 and (schedule.split or schedule.tiled):
        return "a row of one element cannot be split or tiled"
    if schedule.save and schedule.split:
        return "values are saved only within one task, so not with split rows"
    if schedule.row_tile not in ROW_TILES:
        return f"row_tile must be one of {ROW_TILES}"
    if schedule.row_tile > 1:
        if schedule.tiled or schedule.split or not _stores_only_rows(body):
            return "row_tile needs a single pass over whole, untiled rows that stores only their results"
        if schedule.across and geometry.reduced.count(False) == 1:
            return "row_tile needs a kept axis beside that of the vectors"
    return None


def _can_split_scans(nest: Nest, across: bool) -> bool:
    """A part of a product can overflow where no running product does."""
    scans = (nest.body.values[at] for at in nest.body.scans)
    multiplies = any(scan.op == "cumprod" and scan.dtype in FLOATS for scan in scans)
    return not across and not multiplies and nest.geometry.row_length >= SPLIT_SCAN_POINTS


def _turn_refusal(nest: Nest, schedule: LoopSchedule) -> str | None:
    if not schedule.across or schedule.tiled or schedule.split or schedule.row_tile > 1:
        return "turned rows need vectors across whole, untiled rows"
    layout = classify(nest)[0]
    axes = arrange_axes(nest.body, layout.reduced, schedule.vector_axis, True)
    if not can_turn_rows(nest.body, layout, axes):
        return "no array is dense along the rows and strided across them, so there is nothing to turn"
    if not _is_short(nest, axes):
        return f"only rows of {TURNED_STEPS} to {_longest_turned(nest.body)} elements are turned"
    return None


def _is_short(nest: Nest, axes: Axes) -> bool:
    return TURNED_STEPS <= nest.geometry.extents[axes.swept[0]] <= _longest_turned(nest.body)


def _longest_turned(body: Body) -> int:
    if body.kind != "pointwise":
        return MAX_TURNED_ROW
    return max(MAX_TURNED_POINTWISE, MAX_TURNED_POINTWISE_BYTES // profile(body).itemsize)


def _stores_only_rows(body: Body) -> bool:
    return body.kind == "reduction" and all(store.level == "row" for store in body.stores)


def _ranked_ways(nest: Nest, target: CpuTarget) -> list[tuple[float, Way]]:
    body, geometry = nest
    lanes, pointwise = register_lanes(body, target), body.kind == "pointwise"
    options = [
        way
        for way in ways(body, classify(nest)[0], lanes)
        if not way.across or way.tile_axis is None or _is_short(nest, way.axes)
    ]
    costed = [(estimate(way, geometry.extents, lanes, pointwise, target), way) for way in options]
    return sorted(costed, key=lambda pair: pair[0])


def _complete(nest: Nest, target: CpuTarget, way: Way) -> CpuSchedule:
    """The best schedule that lays its vectors in this way."""
    body, geometry = nest
    layout, axes, extents = classify(nest)[0], way.axes, geometry.extents
    extent, points, itemsize = extents[axes.vector], prod(extents), profile(body).itemsize

    unroll = _unroll(nest, target, way)
    prefetch = min(points, geometry.reach) * itemsize >= (PAGE_BYTES if geometry.is_cold else PREFETCH_BYTES)
    stream = points * _stored_bytes(body) >= STREAM_BYTES and extent * itemsize >= STREAM_LINE_BYTES
    stream = stream and target.streams_quickly and not way.across
    if way.tile_axis is not None and way.across:
        turned = turned_loads(body, layout, axes.vector, way.tile_axis)
        save = len(plan_passes(body, layout, axes, True, turned).saved) > len(turned)
        unroll = 1 if body.kind == "pointwise" else min(unroll, 2)  # a fold waits for its last step
        return LoopSchedule(axes.vector, True, unroll, save=save, prefetch=prefetch, turned=True)
    if way.tile_axis is not None:
        return TransposeSchedule(axes.vector, way.tile_axis, unroll, prefetch, stream)

    steps = prod(extents[axis] for axis in axes.swept)
    shares = axes.neighbour is not None and extents[axes.neighbour] >= ROW_TILE and way.shares_loads
    shares = shares and _stores_only_rows(body) and profile(body).instructions <= ROW_TILE_INSTRUCTIONS
    tiled = way.across and steps > UNTILED_STEPS and _streams_along_sweep(body, layout, axes) and not shares
    width = min(extent, tile_rows(body, tiled)) if way.across else 1
    if body.kind == "pointwise":
        split = tiled or (not way.across and (not axes.outer or steps >= SPLIT_POINTS))
    elif body.scans:
        split = geometry.rows < FEW_SCANNED_ROWS and _can_split_scans(nest, way.across)
    else:
        split = points < FEW_ROWS * steps * width and steps * width >= SPLIT_POINTS and steps > UNTILED_STEPS
        split = split and not body.column_sums

    saved = () if split else plan_passes(body, layout, axes, True).saved
    held = steps * (width if tiled else register_lanes(body, target) * unroll if way.across else 1)
    save = bool(saved) and held * sum(ITEMSIZE[body.values[at].dtype] for at in saved) <= MAX_SAVED_BYTES

    row_tile = ROW_TILE if shares and not split else 1
    # The length of each of the runs of memory that are read side by side.
    run = width if tiled and body.kind == "reduction" else extent if row_tile > 1 and not way.across else 0
    prefetch = prefetch and not (run * itemsize >= PAGE_BYTES and target.follows_many_streams)
    if row_tile > 1 or (tiled and profile(body).has_variance):
        # Each row, or each field of a variance's total, needs registers of its own.
        unroll = min(unroll, 2)
    return LoopSchedule(axes.vector, way.across, unroll, split, tiled, row_tile, save, prefetch, stream)


def _unroll(nest: Nest, target: CpuTarget, way: Way) -> int:
    body, extents = nest.body, nest.geometry.extents
    lanes, instructions = register_lanes(body, target), profile(body).instructions
    waits = profile(body).chain >= LONG_CHAIN and prod(extents) * instructions >= MUCH_WORK
    limits = UNROLL_LONG_CHAINS if waits else UNROLL_BY_SIZE
    unroll = next((unroll for most, unroll in limits if instructions <= most), 1)
    unroll = min(unroll, MAX_LANES // lanes)
    # A line too short for the wide loop would only pay for compiling it. Flat kernels serve all sizes.
    short = extents[way.axes.vector] < lanes * unroll and len(extents) > 1
    spills = way.hoisted_vectors * unroll > target.vector_registers // 2
    by_lane = (way.by_lane or body.scatters or body.scans) and not waits
    return 1 if short or spills or by_lane else unroll


@lru_cache(BODIES_REMEMBERED)
def _stored_bytes(body: Body) -> int:
    return sum(ITEMSIZE[body.values[store.value].dtype] for store in body.stores if store.level == "point")


@lru_cache(BODIES_REMEMBERED)
def _streams_along_sweep(body: Body, layout: Layout, axes: Axes) -> bool:
    """Whether each step of the sweep jumps in some array that is dense along the vectors."""
    return any(
        buffer is not None
        and layout.strides(access)[axes.vector] not in (0, None)
        and any(layout.strides(access)[axis] != 0 for axis in axes.swept)
        for access, buffer in enumerate(body.accesses)
    )
