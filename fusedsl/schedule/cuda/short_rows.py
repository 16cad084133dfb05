"""The schedule for rows of a few elements, which one thread takes whole."""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from fusedsl.schedule.cuda.device import DeviceProperties
from fusedsl.schedule.cuda.facts import Traffic, facts_of
from fusedsl.schedule.cuda.pointwise import pointwise_axes
from fusedsl.schedule.cuda.schedules import RowSchedule, ShortRowSchedule
from fusedsl.schedule.cuda.survey import VECTOR_BYTES, Axes, bulk_traffic, row_axes
from fusedsl.schedule.loops.nest import Nest
from fusedsl.support.rounding import clamp, next_power_of_two

THREADS = 128
MAX_LENGTH = 64
MAX_CHOSEN_LENGTH = 32
SECTOR_BYTES = 32  # rows of whole sectors need no staging: a team's vectors cover them with no waste
BYTES_IN_FLIGHT = 48  # per thread
MAX_ROWS = 8  # for each thread
MAX_STAGED_BYTES = 384  # per thread; more would leave a multiprocessor under 600 threads
MAX_UNROLLED_COST = 1024  # instructions for all the rows of a thread
MIN_BLOCKS = 2  # per multiprocessor; with fewer rows, a team to each is quicker


class ShortRows(NamedTuple):
    across: Axes
    along: int
    length: int
    staged: list[Traffic]  # the accesses whose rows lie end to end, and pass through shared memory

    @property
    def row_bytes(self) -> int:
        return self.length * sum(item.itemsize for item in self.staged)

    @property
    def one_thread(self) -> RowSchedule:
        """How a thread walks its row. The widest piece that divides the row meets the fewest banks."""
        vector = gcd(self.length, VECTOR_BYTES // max(item.itemsize for item in self.staged))
        return RowSchedule(1, 1, vector, self.length // vector, storage="registers")


def short_rows(nest: Nest) -> ShortRows | str:
    """The nest's rows, or why they are not short ones."""
    geometry = nest.geometry
    across, along = row_axes(geometry) if any(geometry.reduced) else pointwise_axes(nest, flat=False)
    if not across or len(along) != 1 or geometry.extents[along[0]] > MAX_LENGTH:
        return f"it needs several rows along one axis, of at most {MAX_LENGTH} elements"
    if facts_of(nest.body).has_columns:
        return "it cannot sum columns"
    axes = (*across, *along)
    dense = [prod(geometry.extents[later] for later in axes[at + 1 :]) for at in range(len(axes))]
    staged = [
        item
        for item in facts_of(nest.body).traffic
        if not item.masked and [geometry.accesses[item.access].strides[axis] for axis in axes] == dense
    ]
    return ShortRows(across, along[0], dense[-2], staged) if staged else "no array has its rows end to end"


def choose_short_rows(nest: Nest, device: DeviceProperties) -> ShortRowSchedule | None:
    if min(nest.geometry.extents[-2:]) > MAX_CHOSEN_LENGTH or isinstance(found := short_rows(nest), str):
        return None
    cost, bulk = max(facts_of(nest.body).cost, 1) * found.length, bulk_traffic(nest)
    unit = SECTOR_BYTES if any(nest.geometry.reduced) else VECTOR_BYTES
    if (
        found.length > MAX_CHOSEN_LENGTH
        or found.length * max(item.itemsize for item in found.staged) % unit == 0
        or found.length * max(item.itemsize for item in found.staged) == VECTOR_BYTES
        or found.row_bytes > MAX_STAGED_BYTES
        or cost > 2 * MAX_UNROLLED_COST
        or not any(item in found.staged for item in bulk)
    ):
        return None
    loaded = found.length * (sum(item.itemsize for item in bulk if not item.stored) or 1)
    rows = clamp(next_power_of_two(BYTES_IN_FLIGHT // loaded), 1, MAX_ROWS)
    most = prod(nest.geometry.extents) // (found.length * THREADS * MIN_BLOCKS * device.multiprocessors)
    while rows > 1 and (
        rows > most or rows * cost > MAX_UNROLLED_COST or rows * found.row_bytes > MAX_STAGED_BYTES
    ):
        rows //= 2
    schedule = ShortRowSchedule(THREADS, rows)
    return schedule if most and not short_row_refusal(nest, schedule, device) else None


def short_row_refusal(nest: Nest, schedule: ShortRowSchedule, device: DeviceProperties) -> str | None:
    found = short_rows(nest)
    if isinstance(found, str):
        return found
    if (needed := found.row_bytes * schedule.rows_per_block) > device.shared_bytes_per_block:
        return f"it needs {needed} bytes of shared memory, and a block has {device.shared_bytes_per_block}"
    return None
