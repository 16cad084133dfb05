"""Schedules for nests with no reduced axis: plain ones, and transposes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from fusedsl.schedule.cuda.device import LINE_BYTES, WARP, DeviceProperties
from fusedsl.schedule.cuda.facts import Traffic, facts_of
from fusedsl.schedule.cuda.schedules import PointwiseSchedule, RowSchedule, TransposeSchedule
from fusedsl.schedule.cuda.survey import (
    Axes,
    best_vector,
    bulk_traffic,
    row_axes,
    skew_refusal,
    skewed_vector,
    vector_refusal,
)
from fusedsl.schedule.loops.nest import Nest
from fusedsl.support.rounding import ceil_div, clamp, next_power_of_two, round_up

THREADS = 128
BYTES_IN_FLIGHT = 32  # per thread: twice what hides an H100's latency at full occupancy
MAX_BYTES_IN_FLIGHT = 160  # more would cost occupancy
MAX_STEPS = 4
MAX_UNROLLED_COST = 512  # instructions in a thread's tile; beyond this, arithmetic hides the loads
MIN_ROW_FILL = 0.75  # the share of a team's tiles that rows must fill, or the nest is walked flat
SCATTER_THREADS = 512
MAX_SCATTERED = 4  # elements in a thread's tile
MAX_TRANSPOSED_VECTOR = 8  # at which a block's threads take one vector each
MIN_TRANSPOSED_EXTENT = 16  # a shorter axis would leave most of each tile empty


def pointwise_axes(nest: Nest, flat: bool) -> tuple[Axes, Axes]:
    """The axes across and along rows. The one that the main result is densest in goes last."""
    axes = row_axes(nest.geometry)[0]
    if len(axes) > 1:
        main = next((store for store in nest.body.stores if store.level == "point"), None)
        if main is not None:
            strides = nest.geometry.accesses[main.access].strides
            last = min(reversed(axes), key=lambda axis: abs(strides[axis]) or nest.geometry.reach + 1)
            axes = (*(axis for axis in axes if axis != last), last)
    return ((), axes) if flat else (axes[:-1], axes[-1:])


def as_rows(schedule: PointwiseSchedule) -> RowSchedule:
    """A pointwise kernel is a row kernel whose rows are split into single tiles."""
    sizes = schedule.threads, schedule.team, schedule.vector, schedule.steps
    return RowSchedule(*sizes, storage="registers", split=True, skew=schedule.skew)


def choose_pointwise(nest: Nest, device: DeviceProperties) -> PointwiseSchedule:
    geometry, bulk = nest.geometry, bulk_traffic(nest)
    across, along = pointwise_axes(nest, flat=False)
    vector = best_vector(nest, bulk, along, tail_allowed=True)
    skewed = skewed_vector(nest, along, vector)
    vector, skew = skewed or vector, bool(skewed)
    loaded = vector * (sum(item.itemsize for item in bulk if not item.stored) or bulk[0].itemsize)
    steps = clamp(next_power_of_two(ceil_div(BYTES_IN_FLIGHT, loaded)), 1, MAX_STEPS)
    if vector == 1:  # steps share the address arithmetic that lanes otherwise would
        steps = MAX_STEPS
    while steps > 1 and steps * vector * facts_of(nest.body).cost > MAX_UNROLLED_COST:
        steps //= 2
    if not across:
        return PointwiseSchedule(THREADS, THREADS, vector, steps, flat=True, skew=skew)
    vectors = ceil_div(geometry.extents[along[0]], vector)
    # A scalar stencil spends most of its instructions on addresses, which a longer tile shares.
    longer = vector == 1 and steps == MAX_STEPS and 2 * steps * loaded <= MAX_BYTES_IN_FLIGHT
    for team, taken in [(THREADS, 2 * steps)] * longer + [(THREADS, steps), (WARP, steps)]:
        if vectors >= MIN_ROW_FILL * round_up(vectors, team * taken):
            return PointwiseSchedule(THREADS, team, vector, taken, flat=False, skew=skew)
    vector = best_vector(nest, bulk, across + along, tail_allowed=False)
    return PointwiseSchedule(THREADS, THREADS, vector, steps, flat=True)


def choose_scatter(nest: Nest) -> PointwiseSchedule:
    """Large blocks, for each may have a copy of the bins to clear and to merge."""
    vector = best_vector(nest, bulk_traffic(nest), pointwise_axes(nest, flat=True)[1], tail_allowed=True)
    vector = min(vector, MAX_SCATTERED)
    return PointwiseSchedule(SCATTER_THREADS, SCATTER_THREADS, vector, MAX_SCATTERED // vector, flat=True)


def pointwise_alternatives(chosen: PointwiseSchedule) -> Iterator[PointwiseSchedule]:
    yield replace(chosen, steps=1)
    yield replace(chosen, steps=1, vector=1, skew=False)
    yield replace(chosen, steps=2 * chosen.steps)
    yield replace(chosen, threads=256, team=256 if chosen.flat else chosen.team)
    yield replace(chosen, flat=not chosen.flat, team=chosen.threads)


def pointwise_refusal(nest: Nest, schedule: PointwiseSchedule) -> str | None:
    along = pointwise_axes(nest, schedule.flat)[1]
    if schedule.skew:
        return skew_refusal(nest, along, schedule.vector)
    return vector_refusal(nest.geometry, along, schedule.vector, True)


def transposed_axes(nest: Nest) -> tuple[Axes, list[Traffic]] | None:
    """The axes, ending with the two of a tile, and the loads that run along the first of those two."""
    *others, last = pointwise_axes(nest, flat=True)[1] or (0,)
    accesses = nest.geometry.accesses
    for axis in reversed(others):
        crossing = [
            item
            for item in facts_of(nest.body).traffic
            if accesses[item.access].strides[axis] == 1 and abs(accesses[item.access].strides[last]) > 1
            if not item.masked and item.buffer not in nest.body.written
        ]
        if crossing:
            return (*(other for other in others if other != axis), axis, last), crossing
    return None


def choose_transpose(nest: Nest, device: DeviceProperties) -> TransposeSchedule | None:
    found = transposed_axes(nest)
    if found is None:
        return None
    (*_, down, last), crossing = found
    geometry, bulk = nest.geometry, bulk_traffic(nest)
    if min(geometry.extents[down], geometry.extents[last]) < MIN_TRANSPOSED_EXTENT:
        return None
    direct = [item for item in bulk if item not in crossing]
    sides = best_vector(nest, crossing, (down,), False), best_vector(nest, direct, (last,), False)
    vector = min(*sides, MAX_TRANSPOSED_VECTOR)
    # Vectors of 8-byte elements reach all banks only from a tile that is one line wide.
    doubles = vector > 1 and any(item.itemsize == 8 for item in crossing)
    schedule = TransposeSchedule(THREADS if vector > 1 else 256, LINE_BYTES // (8 if doubles else 4), vector)
    return None if transpose_refusal(nest, schedule, device) else schedule


def transpose_refusal(nest: Nest, schedule: TransposeSchedule, device: DeviceProperties) -> str | None:
    found = transposed_axes(nest)
    if found is None:
        return "no input runs across the result"
    axes, crossing = found
    if schedule.edge**2 < schedule.threads * schedule.vector or schedule.edge > schedule.threads:
        return "the block must cover whole lines of a tile, and no more than the tile"
    if schedule.vector > schedule.edge:
        return "a vector must fit in a line of a tile"
    if transpose_shared_bytes(schedule, crossing) > device.shared_bytes_per_block:
        return "the tiles do not fit in shared memory"
    if prod(ceil_div(nest.geometry.extents[axis], schedule.edge) for axis in axes[-2:]) >= 1 << 31:
        return "there are more tiles than a grid has blocks"
    down, last = (vector_refusal(nest.geometry, (axis,), schedule.vector, False) for axis in axes[-2:])
    return down or last


def transpose_shared_bytes(schedule: TransposeSchedule, crossing: list[Traffic]) -> int:
    """Each line has one spare slot, and each slot fills a bank, so no two lanes meet in one."""
    return schedule.edge * (schedule.edge + 1) * sum(max(item.itemsize, 4) for item in crossing)
