"""Chooses how a GPU runs a nest."""

from __future__ import annotations

from dataclasses import fields, replace

from fusedsl.schedule.cuda.device import MAX_THREADS, WARP, DeviceProperties
from fusedsl.schedule.cuda.pointwise import (
    choose_pointwise,
    choose_scatter,
    choose_transpose,
    pointwise_alternatives,
    pointwise_refusal,
    transpose_refusal,
)
from fusedsl.schedule.cuda.rows import RowScheduler, row_refusal
from fusedsl.schedule.cuda.schedules import (
    CudaSchedule,
    PointwiseSchedule,
    RowSchedule,
    ShortRowSchedule,
    StencilSchedule,
    TransposeSchedule,
)
from fusedsl.schedule.cuda.short_rows import choose_short_rows, short_row_refusal
from fusedsl.schedule.cuda.stencils import choose_stencil, stencil_alternatives, stencil_refusal
from fusedsl.schedule.loops.nest import Nest

__all__ = ["candidates", "choose", "refusal"]

MAX_VECTOR = 16
MAX_STEPS = 32
MAX_TEAM = 16 * MAX_THREADS


def choose(nest: Nest, device: DeviceProperties) -> CudaSchedule:
    if any(nest.geometry.reduced):
        return choose_short_rows(nest, device) or RowScheduler(nest, device).choose()
    if nest.body.scatters:
        return choose_scatter(nest)
    special = (
        choose_transpose(nest, device) or choose_short_rows(nest, device) or choose_stencil(nest, device)
    )
    return special or choose_pointwise(nest, device)


def candidates(nest: Nest, device: DeviceProperties) -> list[CudaSchedule]:
    """Legal schedules: the chosen one, then those that need fewer registers, then the rest."""
    chosen = choose(nest, device)
    others: list[CudaSchedule | None] = []
    if isinstance(chosen, TransposeSchedule):
        others.append(replace(chosen, threads=2 * chosen.threads))
    elif isinstance(chosen, StencilSchedule):
        others += stencil_alternatives(chosen)
    elif isinstance(chosen, ShortRowSchedule):
        others += (replace(chosen, rows=rows) for rows in (1, 2 * chosen.rows))
    if any(nest.geometry.reduced):
        scheduler = RowScheduler(nest, device)
        others += (general := scheduler.choose(), *scheduler.alternatives(general))
    else:
        plain = choose_scatter(nest) if nest.body.scatters else choose_pointwise(nest, device)
        others += pointwise_alternatives(plain) if plain == chosen else [plain]
    others += (ShortRowSchedule(128, 1), StencilSchedule(128, 128, 1, 4))
    legal = (other for other in others if other is not None and refusal(nest, other, device) is None)
    return list(dict.fromkeys((chosen, *legal)))


def refusal(nest: Nest, schedule: object, device: DeviceProperties) -> str | None:
    """Why `schedule` cannot run `nest`, or None if it can."""
    if not isinstance(schedule, CudaSchedule):
        return f"a {type(schedule).__name__} is not a CUDA schedule"
    fits = isinstance(schedule, RowSchedule) == any(nest.geometry.reduced)
    if not fits and not isinstance(schedule, ShortRowSchedule):
        return f"a {type(schedule).__name__} cannot run a {nest.body.kind} segment"
    if reason := _field_refusal(schedule):
        return reason
    if nest.body.scatters and not (
        isinstance(schedule, PointwiseSchedule) and schedule.flat and schedule.team == schedule.threads
    ):
        return "a scatter takes a flat PointwiseSchedule whose team is its block"
    match schedule:
        case RowSchedule():
            return row_refusal(nest, schedule, device)
        case ShortRowSchedule():
            return short_row_refusal(nest, schedule, device)
        case StencilSchedule():
            return stencil_refusal(nest, schedule)
        case PointwiseSchedule():
            return pointwise_refusal(nest, schedule)
        case TransposeSchedule():
            return transpose_refusal(nest, schedule, device)


def _field_refusal(schedule: CudaSchedule) -> str | None:
    limits = {
        "threads": (WARP, MAX_THREADS),
        "team": (1, MAX_TEAM if isinstance(schedule, RowSchedule) else schedule.threads),
        "rows": (1, MAX_STEPS),
        "vector": (1, MAX_VECTOR),
        "steps": (1, MAX_STEPS),
        "edge": (8, 64),
    }
    for field in fields(schedule):
        value = getattr(schedule, field.name)
        if field.name in limits:
            low, high = limits[field.name]
            if type(value) is not int or not low <= value <= high:
                return f"{field.name} must be an int from {low} to {high}, not {value!r}"
            if field.name not in ("steps", "rows") and value & (value - 1):
                return f"{field.name} must be a power of two, not {value}"
        elif field.type == "bool" and type(value) is not bool:
            return f"{field.name} must be True or False, not {value!r}"
    return None
