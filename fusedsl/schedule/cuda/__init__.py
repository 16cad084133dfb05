"""Chooses how a GPU runs a nest."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields, replace

from fusedsl.schedule.cuda.device import MAX_THREADS, WARP, DeviceProperties
from fusedsl.schedule.cuda.pointwise import (
    choose_pointwise,
    choose_transpose,
    pointwise_alternatives,
    pointwise_refusal,
    transpose_refusal,
)
from fusedsl.schedule.cuda.rows import RowScheduler, row_refusal
from fusedsl.schedule.cuda.schedules import CudaSchedule, PointwiseSchedule, RowSchedule, TransposeSchedule
from fusedsl.schedule.loops.nest import Nest

__all__ = ["candidates", "choose", "refusal"]

MAX_VECTOR = 16
MAX_STEPS = 32


def choose(nest: Nest, device: DeviceProperties) -> CudaSchedule:
    if any(nest.geometry.reduced):
        return RowScheduler(nest, device).choose()
    return choose_transpose(nest, device) or choose_pointwise(nest, device)


def candidates(nest: Nest, device: DeviceProperties) -> list[CudaSchedule]:
    """Legal schedules: the chosen one, then those that need fewer registers, then the rest."""
    chosen = choose(nest, device)
    others: Iterable[CudaSchedule | None]
    if isinstance(chosen, RowSchedule):
        others = RowScheduler(nest, device).alternatives(chosen)
    elif isinstance(chosen, TransposeSchedule):
        others = (replace(chosen, threads=2 * chosen.threads), choose_pointwise(nest, device))
    else:
        others = pointwise_alternatives(chosen)
    legal = (other for other in others if other is not None and refusal(nest, other, device) is None)
    return list(dict.fromkeys((chosen, *legal)))


def refusal(nest: Nest, schedule: object, device: DeviceProperties) -> str | None:
    """Why `schedule` cannot run `nest`, or None if it can."""
    if not isinstance(schedule, CudaSchedule):
        return f"a {type(schedule).__name__} is not a CUDA schedule"
    if isinstance(schedule, RowSchedule) != any(nest.geometry.reduced):
        return f"a {type(schedule).__name__} cannot run a {nest.body.kind} segment"
    if reason := _field_refusal(schedule):
        return reason
    if isinstance(schedule, RowSchedule):
        return row_refusal(nest, schedule, device)
    if isinstance(schedule, PointwiseSchedule):
        return pointwise_refusal(nest, schedule)
    return transpose_refusal(nest, schedule, device)


def _field_refusal(schedule: CudaSchedule) -> str | None:
    limits = {
        "threads": (WARP, MAX_THREADS),
        "team": (1, schedule.threads),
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
            if field.name != "steps" and value & (value - 1):
                return f"{field.name} must be a power of two, not {value}"
        elif field.type == "bool" and type(value) is not bool:
            return f"{field.name} must be True or False, not {value!r}"
    return None
