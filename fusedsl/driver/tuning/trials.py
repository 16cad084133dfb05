"""Runs one kernel step under several schedules, checks what each gives, and times it."""

from __future__ import annotations

import functools
import math
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedsl.backends.interface import Schedule
from fusedsl.driver.copies import with_private_copies
from fusedsl.driver.runner import Runner
from fusedsl.driver.templates import Scheduled, SizedPlan
from fusedsl.runtime.cuda.driver import gpu_named
from fusedsl.runtime.cuda.timing import seconds_of_launches
from fusedsl.runtime.launching import CompileCounts, Launch
from fusedsl.schedule.loops.nest import Body

# Schedules add in different orders. These bound the difference, as a share of the largest result.
TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-4, "float64": 1e-11}
SAMPLE_SECONDS = 2e-3  # a shorter sample would mostly measure the clock, or the start of a graph
MAX_LAUNCHES_IN_A_SAMPLE = 200
MIN_ROUNDS, MAX_ROUNDS = 2, 9
BUDGET_SECONDS = 1.0
_COMPARED_AT_ONCE = 1 << 20

Array = np.ndarray[Any, Any]


class Trial(NamedTuple):
    schedule: Schedule
    seconds: float  # for one launch, in the quickest sample
    agrees: bool  # with the results of the first schedule tried


def run_trials(
    scheduled: Scheduled, schedules: Iterable[Schedule], arguments: Sequence[Any], counts: CompileCounts
) -> list[Trial]:
    """`arguments` are those of the step's launch. They are left as they were."""
    backend, body = scheduled.backend, scheduled.nest.body
    written = [at for at in range(len(body.buffers) - len(scheduled.results)) if at in body.written]
    expendable = functools.partial(with_private_copies, arguments, written)
    tried: list[tuple[Schedule, Launch, bool]] = []
    reference: list[Array] = []
    for schedule in schedules:
        launch, given = scheduled.prepare(schedule, counts), expendable()
        outputs = [backend.download(array) for array in (*launch(*given), *(given[at] for at in written))]
        reference = reference or outputs
        agrees = all(_agree(*pair, _tolerance(body)) for pair in zip(outputs, reference, strict=True))
        tried.append((schedule, launch, agrees))
    seconds = time_launches([launch for _, launch, _ in tried], expendable, backend.device)
    return [Trial(schedule, best, agrees) for (schedule, _, agrees), best in zip(tried, seconds, strict=True)]


def time_launches(
    launches: Sequence[Callable[..., Any]], arguments: Callable[[], Sequence[Any]], device: str
) -> list[float]:
    """The launches take turns, so that a busy spell of the machine cannot decide between them."""
    best = [_sample(launch, arguments(), 1, device) for launch in launches]
    deadline = time.perf_counter() + BUDGET_SECONDS
    for done in range(MAX_ROUNDS):
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for at, launch in enumerate(launches):
            count = min(MAX_LAUNCHES_IN_A_SAMPLE, math.ceil(SAMPLE_SECONDS / best[at]))
            best[at] = min(best[at], _sample(launch, arguments(), count, device))
    return best


def _sample(launch: Callable[..., Any], arguments: Sequence[Any], count: int, device: str) -> float:
    def work() -> None:
        for _ in range(count):
            launch(*arguments)

    if device == "cpu":
        seconds = timeit.timeit(work, number=1)
    else:
        seconds = seconds_of_launches(gpu_named(device), work)
    return max(seconds, 1e-9) / count


def _tolerance(body: Body) -> float:
    if body.kind == "pointwise" and not body.column_sums and not body.fastmath:
        return 0.0
    types = {each.dtype for each in body.values} | {each.dtype for each in body.buffers}
    return max(TOLERANCES.get(dtype, 0.0) for dtype in types)


def _agree(got: Array, want: Array, tolerance: float) -> bool:
    if got is want or want.dtype.kind in "biu":
        return got is want or bool(np.array_equal(got, want))
    wide = complex if want.dtype.kind == "c" else float
    ours, theirs = got.reshape(-1), want.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, want.size, _COMPARED_AT_ONCE):
            a, b = (each[start : start + _COMPARED_AT_ONCE].astype(wide) for each in (ours, theirs))
            scale = np.abs(b[np.isfinite(b)]).max(initial=0)
            if not np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True):
                return False
    return True


def intercepted(
    plan: SizedPlan, counts: CompileCounts, decide: Callable[[Scheduled, Sequence[Any]], Schedule]
) -> Runner:
    """A runner that shows `decide` each kernel step with its arguments, and then runs its answer."""

    def launch(step: Scheduled, *arguments: Any) -> tuple[Any, ...]:
        return step.prepare(decide(step, arguments), counts)(*arguments)

    return plan.runner([functools.partial(launch, step) for step in plan.steps], counts)
