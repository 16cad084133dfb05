"""What `explore` found of one candidate schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusedsl.backends.interface import Schedule
from fusedsl.driver.templates import Scheduled
from fusedsl.driver.tuning.trials import Trial
from fusedsl.exploring.costs import least_traffic, modelled, operation_count


@dataclass(frozen=True)
class Row:
    segment: int
    schedule: Schedule
    is_current: bool  # whether the plan uses it
    traffic: int  # bytes: the least possible where timed, and this schedule's where modelled
    operations: int
    seconds: float | None = None
    agrees: bool | None = None  # with the current schedule's results
    modelled_cost: float | None = None  # 1 is the least traffic at full bandwidth
    registers: int | None = None  # this and the rest are for a GPU, and of the most demanding launch
    shared_bytes: int | None = None
    spill_bytes: int | None = None
    occupancy: float | None = None

    @property
    def cost(self) -> float:
        return self.seconds or self.modelled_cost or 0.0


def timed_row(step: Scheduled, trial: Trial) -> Row:
    return _row(step, trial.schedule, least_traffic(step.nest), seconds=trial.seconds, agrees=trial.agrees)


def modelled_row(step: Scheduled, schedule: Schedule) -> Row:
    kernels: Sequence[Any] = step.backend.kernels(step.nest, schedule)
    traffic, cost = modelled(step.nest, schedule, kernels, kernels[0].device)
    return _row(step, schedule, traffic, modelled_cost=cost / least_traffic(step.nest))


def _row(step: Scheduled, schedule: Schedule, traffic: int, **fields: Any) -> Row:
    if step.backend.device != "cpu":
        reports = [kernel.resources() for kernel in step.backend.kernels(step.nest, schedule)]
        for name in ("registers", "shared_bytes", "spill_bytes"):
            fields[name] = max(getattr(report, name) for report in reports)
        fields["occupancy"] = min(report.occupancy for report in reports)
    return Row(
        step.segment, schedule, schedule == step.schedule, traffic, operation_count(step.nest), **fields
    )
