"""What a row kernel keeps in shared memory, and how much room that takes."""

from __future__ import annotations

from functools import lru_cache

from fusedsl.graph.primitives import ITEMSIZE
from fusedsl.schedule.cuda.device import WARP
from fusedsl.schedule.cuda.passes import plan_passes
from fusedsl.schedule.cuda.rewrites import with_algorithms
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.cuda.survey import VECTOR_BYTES, row_axes, varying_accesses
from fusedsl.schedule.loops.nest import BODIES_REMEMBERED, Body, Nest
from fusedsl.support.rounding import ceil_div, round_up


def cached_loads(nest: Nest) -> tuple[int, ...]:
    """The loads to keep in shared memory: those read again, unless all rows share them in cache.

    They are positions in the body as `with_algorithms` has left it, which is the one in `nest`.
    """
    body, (across, along) = nest.body, row_axes(nest.geometry)
    plan, own = plan_passes(body, varying_accesses(nest, along)), varying_accesses(nest, across)
    loads = [at for each in plan.passes for at in each.loads if not own or body.values[at].attr in own]
    return tuple(sorted({at for at in loads if loads.count(at) > 1}))


@lru_cache(BODIES_REMEMBERED)
def exchange_bytes(body: Body, schedule: RowSchedule) -> int:
    """Shared memory through which the warps and blocks of a team merge their states."""
    warps = schedule.threads // WARP
    if not schedule.outer:
        slots = warps if min(schedule.team, schedule.threads) > WARP else 0
    else:
        groups = min(schedule.team, warps)
        slots = groups * schedule.teams * schedule.vector if groups > 1 else 0
    meets = schedule.split and bool(body.reductions or body.scans)  # which takes a word, to tell all threads
    exchanges = [slots] * (1 + (meets and not body.scans)) + [schedule.cluster] * (schedule.cluster > 1)
    dtypes = [dtype for at in body.reductions + body.scans for dtype in state_dtypes(body, at)]
    return sum(array_bytes(dtype, each) for dtype in dtypes for each in exchanges) + VECTOR_BYTES * meets


def array_bytes(dtype: str, slots: int) -> int:
    """Padded, so that the next array is aligned for any vector."""
    return round_up(slots * ITEMSIZE[dtype], VECTOR_BYTES)


def state_dtypes(body: Body, at: int) -> tuple[str, ...]:
    value = body.values[at]
    if value.op in ("argmin", "argmax"):
        return tuple(body.values[arg].dtype for arg in value.args)
    if value.op == "squared_deviations":
        return (value.dtype,) * 4
    return (value.dtype,) * (2 if value.attr == "exp" else 1)


def cache_slots(row_length: int, schedule: RowSchedule) -> int:
    """The elements of each array of a block that holds its rows in shared memory."""
    per_step = schedule.tile_length // schedule.steps
    return ceil_div(row_length + schedule.padding, per_step) * schedule.threads * schedule.vector


def shared_bytes(nest: Nest, schedule: RowSchedule) -> int:
    body = with_algorithms(nest, schedule.storage == "registers")
    total = exchange_bytes(body, schedule)
    if schedule.storage == "shared":
        itemsizes = sum(ITEMSIZE[body.values[at].dtype] for at in cached_loads(Nest(body, nest.geometry)))
        total += itemsizes * cache_slots(nest.geometry.row_length, schedule)
    return total
