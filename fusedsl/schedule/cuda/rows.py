"""Schedules for reductions, normalisations and scans."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from fusedsl.schedule.cuda.device import LINE_BYTES, WARP, DeviceProperties
from fusedsl.schedule.cuda.facts import facts_of
from fusedsl.schedule.cuda.passes import plan_passes, words_of
from fusedsl.schedule.cuda.rewrites import with_algorithms
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.cuda.shared_memory import cached_loads, shared_bytes
from fusedsl.schedule.cuda.survey import (
    best_vector,
    bulk_traffic,
    row_axes,
    skew_refusal,
    skewed_vector,
    varying_accesses,
    vector_refusal,
)
from fusedsl.schedule.loops.nest import Nest
from fusedsl.support.rounding import ceil_div, clamp, next_power_of_two, round_up

SMALL_BLOCK, BLOCK, LARGE_BLOCK = 128, 256, 512
BUSY_THREADS = 512  # per multiprocessor: with 64 bytes in flight each, enough to hide latency
MIN_BUSY_SHARE = 0.95  # of the multiprocessors, below which splitting beats holding rows on chip
SPLIT_THREADS = 1024  # per multiprocessor, that splitting rows aims for

HELD_STEPS = (1, 2, 3, 4, 6, 8, 12, 16)  # few, so that rows of similar length share a kernel
EASY_WORDS = 48  # registers of row data in a thread that leave occupancy high
MAX_WORDS = 64  # and that still fit beside the rest, in a block of 512 threads
COLUMN_WORDS = 96  # the same in a block of 256, for rows beside their column sums
STREAM_WORDS = 32  # registers for the loads in flight of a streaming thread
MAX_UNROLLED_COST = 1024  # instructions in a streaming thread's tile
MAX_PEELED_COST = 100  # instructions per point, past which bounds tests matter less than compile time
MIN_TILES_PER_PART = 4  # so that a part's closing merge is a small share of its work
MIN_SPLIT_ELEMENTS = 16384  # in a block's rows; meeting other blocks takes longer than fewer would
MAX_PARTS = 1024
SERIAL_ROW = 32  # up to this length, one thread takes an outer row alone
MIN_ROWS_PER_COLUMN_PART = 8  # so that partial column sums add little traffic
COLUMN_WAVES = 2
CLUSTER_WORDS = 32  # in a thread of a cluster, where the row allows: more blocks hide its barriers
EASY_CLUSTER = 8  # blocks; in a larger one, merging takes too great a share of each thread's work
SCAN_WORDS = 32  # in a thread of a split scan


def part_span(rows: int, row_length: int, schedule: RowSchedule, device: DeviceProperties) -> int:
    """The elements of a split reduction's row that go to one block: whole tiles."""
    row_blocks = ceil_div(rows, schedule.rows_per_block)
    tiles = ceil_div(row_length + schedule.padding, schedule.tile_length)
    most = clamp(device.multiprocessors * SPLIT_THREADS // schedule.threads // row_blocks, 1, MAX_PARTS)
    # Short parts are wasteful, but less so than idle multiprocessors.
    fewest = ceil_div(ceil(MIN_BUSY_SHARE * device.multiprocessors), row_blocks)
    shortest = clamp(tiles // fewest, 1, MIN_TILES_PER_PART)
    return max(ceil_div(tiles, most), shortest) * schedule.tile_length


def column_blocks(rows: int, schedule: RowSchedule, device: DeviceProperties) -> int:
    """The grid of a kernel whose blocks each take many rows, and keep partial column sums."""
    needed = ceil_div(rows, schedule.rows_per_block)
    resident = device.multiprocessors * max(COLUMN_WAVES * LARGE_BLOCK // schedule.threads, 1)
    waves = clamp(needed // MIN_ROWS_PER_COLUMN_PART, 1, resident)
    return min(needed, round_up(waves, device.multiprocessors))


def sure_steps(row_length: int, schedule: RowSchedule) -> int:
    """How many steps of a held row's tile lie within it. It takes few values, for each is a kernel."""
    if schedule.storage != "registers":
        return 0
    fewer = max((steps for steps in HELD_STEPS if steps < schedule.steps), default=0)
    return fewer if not schedule.split and row_length * schedule.steps >= fewer * schedule.tile_length else 0


def merge_schedule(rows: int) -> RowSchedule:
    """For the launch that adds up partial column sums: little data, so it goes for many threads."""
    width = 1 if rows < 8 else 8 if rows < 2048 else WARP
    return RowSchedule(BLOCK, BLOCK // width, 1, 4, outer=width > 1)


class RowScheduler:
    """Builds the schedules of one nest. `outer` and the vector follow from its strides."""

    def __init__(self, nest: Nest, device: DeviceProperties) -> None:
        self.nest, self.device = nest, device
        geometry = nest.geometry
        self.rows, self.length = geometry.rows, geometry.row_length
        self.facts = facts_of(nest.body)
        across, along = row_axes(geometry)
        self.varying = varying_accesses(nest, along)
        bulk = bulk_traffic(nest)
        self.busy = device.multiprocessors * BUSY_THREADS

        def spacing(axes: tuple[int, ...]) -> float:
            """Bytes fetched per point, if neighbouring threads are neighbours on the last of `axes`."""
            if not axes:
                return float("inf")
            strides = (abs(geometry.accesses[item.access].strides[axes[-1]]) for item in bulk)
            return sum(min((s or 32) * item.itemsize, 32) for s, item in zip(strides, bulk, strict=True))

        self.outer = spacing(across) < spacing(along)
        if self.length <= SERIAL_ROW and self.rows >= self.busy // 4:
            # Rows that read nothing of their own along the way gain nothing from a team.
            own = varying_accesses(nest, across) & self.varying
            self.outer |= not any(item.access in own for item in self.facts.traffic)
        if nest.body.scans and self.rows < WARP:  # one thread to a row would leave warps empty
            self.outer = False
        self.vector = best_vector(nest, bulk, across if self.outer else along, tail_allowed=not self.outer)
        self.may_span_blocks = not (self.outer or nest.body.scans or self.facts.has_columns)
        skewed = skewed_vector(nest, along, self.vector) if self.may_span_blocks else None
        self.vector, self.skew = skewed or self.vector, bool(skewed)
        self.length += self.vector - 1 if self.skew else 0
        itemsize = max(item.itemsize for item in bulk)
        self.line = min(LINE_BYTES // (itemsize * self.vector), WARP)  # threads that cover one

    def choose(self) -> RowSchedule:
        if self.nest.body.scans:
            return self.scanned()
        revisits = self.facts.passes > 1 or self.facts.has_columns
        on_chip = self.held(EASY_WORDS, BLOCK if revisits else SMALL_BLOCK)
        if on_chip is None and self.facts.has_columns:  # two such blocks still fit a multiprocessor
            on_chip = self.held(COLUMN_WORDS, BLOCK)
        if on_chip is None and revisits:
            on_chip = self.held(MAX_WORDS, BLOCK) or self.clustered()
            on_chip = on_chip or self.held(MAX_WORDS, LARGE_BLOCK) or self.cached()
        # One launch of a cluster beats the several of a split row, even on an idle chip.
        if on_chip is not None and (
            self.facts.has_columns or on_chip.cluster > 1 or self._fills_chip(on_chip)
        ):
            return on_chip
        # A few blocks cannot draw the whole bandwidth, however seldom they read.
        streamed = self.streamed()
        if on_chip is None or not streamed.split:
            return on_chip or streamed
        return (self.clustered() if revisits else None) or streamed

    def _fills_chip(self, schedule: RowSchedule) -> bool:
        return ceil_div(self.rows, schedule.rows_per_block) >= MIN_BUSY_SHARE * self.device.multiprocessors

    def _fitting(self, schedule: RowSchedule) -> RowSchedule | None:
        return schedule if shared_bytes(self.nest, schedule) <= self.device.shared_bytes_per_block else None

    def held(self, words: int, max_threads: int) -> RowSchedule | None:
        """The row in registers, with at most `words` of it in a thread."""
        per_step = plan_passes(with_algorithms(self.nest, True), self.varying).words * self.vector
        most = min(
            words // per_step,
            HELD_STEPS[-1] if self.vector == 1 or words > EASY_WORDS else 32 // max(self.vector, 4),
        )
        if most == 0:
            return None
        most = max(steps for steps in HELD_STEPS if steps <= most)
        units = self.length if self.outer else ceil_div(self.length, self.vector)
        team = next_power_of_two(ceil_div(units, most))
        if self.outer:
            max_team = max_threads // min(self.line, next_power_of_two(ceil_div(self.rows, self.vector)))
            teams = ceil_div(self.rows, self.vector)
        else:
            max_team, teams = max_threads, self.rows
            team = max(team, min(next_power_of_two(units), self.line))
        if team > max_team:
            return None
        while teams * team < self.busy and units > 2 * team and team < max_team:
            team *= 2
        steps = next(steps for steps in HELD_STEPS if steps * team >= units)
        threads = max(SMALL_BLOCK, team * (max_threads // max_team))
        return self._fitting(
            RowSchedule(threads, team, self.vector, steps, self.outer, "registers", skew=self.skew)
        )

    def clustered(self) -> RowSchedule | None:
        """The row in the registers of several blocks."""
        if not self.may_span_blocks or self.device.max_cluster == 1:
            return None
        most = self.device.max_cluster
        for words, threads, blocks in (
            (CLUSTER_WORDS, BLOCK, min(most, EASY_CLUSTER)),
            (MAX_WORDS, BLOCK, min(most, EASY_CLUSTER)),
            (MAX_WORDS, BLOCK, most),
            (MAX_WORDS, LARGE_BLOCK, most),
        ):
            schedule = self.held(words, threads * blocks)
            if schedule and schedule.team > threads:
                return self._fitting(replace(schedule, threads=threads))
        return None

    def cached(self) -> RowSchedule | None:
        """The row in shared memory."""
        if not cached_loads(Nest(with_algorithms(self.nest, False), self.nest.geometry)):
            return None
        team = LARGE_BLOCK // self.line if self.outer else LARGE_BLOCK
        schedule = RowSchedule(
            LARGE_BLOCK, team, self.vector, self._steps(), self.outer, "shared", skew=self.skew
        )
        return self._fitting(replace(schedule, peel=self._peels(schedule)))

    def _peels(self, schedule: RowSchedule) -> bool:
        cheap = self.facts.cost <= MAX_PEELED_COST and not self.nest.body.scans
        return cheap and self.length >= schedule.tile_length

    def _steps(self) -> int:
        plan = plan_passes(with_algorithms(self.nest, False), self.varying)
        words = self.vector * max(1, *(len(each.loads) for each in plan.passes))
        words *= 2 if any(item.itemsize == 8 for item in self.facts.traffic) else 1
        steps = 8 if self.outer or self.vector == 1 else 4
        while steps > 1 and (
            steps * words > STREAM_WORDS or steps * self.vector * self.facts.cost > MAX_UNROLLED_COST
        ):
            steps //= 2
        return steps

    def streamed(self) -> RowSchedule:
        steps = self._steps()
        schedule = self._streamed_outer(steps) if self.outer else self._streamed_inner(steps)
        while schedule.team > 1 and self._fitting(schedule) is None:  # only with dozens of reductions
            schedule = replace(schedule, team=schedule.team // 2)
        schedule = replace(schedule, peel=self._peels(schedule))
        splits = self._gains_by_splitting(schedule)
        return replace(
            schedule, split=splits and part_span(self.rows, self.length, schedule, self.device) < self.length
        )

    def _gains_by_splitting(self, schedule: RowSchedule) -> bool:
        idle = ceil_div(self.rows, schedule.rows_per_block) * schedule.threads < self.busy
        return idle and self.length * min(self.rows, schedule.rows_per_block) >= MIN_SPLIT_ELEMENTS

    def scanned(self) -> RowSchedule:
        steps, teams = self._steps(), ceil_div(self.rows, self.vector)
        if self.outer:  # One thread to a row adds in NumPy's order.
            alone = RowSchedule(
                clamp(next_power_of_two(teams), WARP, SMALL_BLOCK), 1, self.vector, steps, True
            )
            if not self._gains_by_splitting(alone) or self.length < steps * BLOCK // self.line:
                return alone
        schedule = self._streamed_outer(steps) if self.outer else self._streamed_inner(steps)
        if not self._gains_by_splitting(schedule):
            return schedule
        # Each block then takes one tile, so a large one spreads the cost of looking back.
        words = self.vector * sum(words_of(self.nest.body.values[at].dtype) for at in self.nest.body.scans)
        while (
            not self.outer and 2 * schedule.steps * words <= SCAN_WORDS and self.facts.cost <= MAX_PEELED_COST
        ):
            larger = replace(schedule, steps=2 * schedule.steps)
            if self.rows * self.length < 2 * self.device.multiprocessors * larger.tile_length:
                break
            schedule = larger
        return replace(schedule, split=schedule.tile_length < self.length)

    def _streamed_inner(self, steps: int) -> RowSchedule:
        units = ceil_div(self.length, self.vector)
        team = clamp(
            next_power_of_two(ceil_div(units, steps)), min(next_power_of_two(units), self.line), BLOCK
        )
        # With rows to spare, a smaller team spends less of its time merging.
        while team > WARP and self.rows * team >= 2 * self.busy and units < team * steps * MIN_TILES_PER_PART:
            team //= 2
        steps = min(steps, next_power_of_two(ceil_div(units, team)))
        return RowSchedule(max(team, SMALL_BLOCK), team, self.vector, steps, skew=self.skew)

    def _streamed_outer(self, steps: int) -> RowSchedule:
        teams = ceil_div(self.rows, self.vector)
        team = next_power_of_two(ceil_div(self.busy, teams))
        team = min(team, next_power_of_two(ceil_div(self.length, steps * MIN_TILES_PER_PART)))
        team = clamp(
            team,
            BLOCK // min(next_power_of_two(teams), BLOCK),
            BLOCK // min(self.line, next_power_of_two(teams)),
        )
        return RowSchedule(BLOCK, team, self.vector, steps, outer=True)

    def alternatives(self, chosen: RowSchedule) -> Iterator[RowSchedule | None]:
        """Those that need fewer registers come first."""
        streamed = self.scanned() if self.nest.body.scans else self.streamed()
        if chosen.storage == "registers" and chosen.steps > 1 and chosen.threads < LARGE_BLOCK:
            steps = next(steps for steps in HELD_STEPS if 2 * steps >= chosen.steps)
            team = 2 * chosen.team
            threads = max(team // chosen.cluster, chosen.threads * (1 + chosen.outer))
            yield replace(chosen, threads=threads, team=team, steps=steps)
        if self.facts.passes > 1 and chosen.storage == "registers":
            yield self.cached()
        yield streamed
        yield replace(streamed, steps=1, peel=False)
        yield replace(streamed, steps=1, vector=1, peel=False, skew=False)
        yield replace(streamed, split=not streamed.split)
        if not self.nest.body.scans:
            yield self.held(MAX_WORDS, LARGE_BLOCK)
            yield self.clustered()
            yield self.cached()
        if not self.outer and self.length <= HELD_STEPS[-1]:
            yield RowSchedule(SMALL_BLOCK, 1, 1, self.length, storage="registers")
        team = WARP if self.outer else 1
        yield RowSchedule(SMALL_BLOCK, team, 1, streamed.steps, outer=not self.outer)


def row_refusal(nest: Nest, schedule: RowSchedule, device: DeviceProperties) -> str | None:
    geometry = nest.geometry
    if schedule.storage not in ("registers", "shared", "stream"):
        return f"there is no storage called {schedule.storage!r}"
    if schedule.split and schedule.storage != "stream":
        return "a row that is split over blocks must be streamed"
    if schedule.peel and (schedule.storage == "registers" or nest.body.scans):
        return "only the loop of a reduction over several tiles can be peeled"
    if nest.body.scans and schedule.storage != "stream":
        return "a scan must be streamed"
    plain = not (schedule.outer or nest.body.scans or facts_of(nest.body).has_columns)
    if (schedule.skew or schedule.cluster > 1) and not plain:
        return "only inner rows with no scan and no column sum can be skewed, or held by a cluster"
    if schedule.cluster > 1 and schedule.storage != "registers":
        return "a team that is larger than a block must hold its row in registers"
    if schedule.cluster > device.max_cluster:
        return (
            f"it needs a cluster of {schedule.cluster} blocks, and {device.arch} allows {device.max_cluster}"
        )
    if schedule.storage == "registers" and geometry.row_length + schedule.padding > schedule.tile_length:
        return f"a row of {geometry.row_length} does not fit a tile of {schedule.tile_length}"
    if (needed := shared_bytes(nest, schedule)) > device.shared_bytes_per_block:
        return f"it needs {needed} bytes of shared memory, and a block has {device.shared_bytes_per_block}"
    across, along = row_axes(geometry)
    if schedule.skew:
        return skew_refusal(nest, along, schedule.vector)
    return vector_refusal(geometry, across if schedule.outer else along, schedule.vector, not schedule.outer)
