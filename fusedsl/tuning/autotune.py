"""`autotune=True`: a plan's first run times each segment as it reaches it, and later runs use the winners."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from fusedsl.backends.interface import Schedule
from fusedsl.driver.executor import Measured, Runner, Scheduled
from fusedsl.errors import FusionWarning
from fusedsl.runtime.launching import CompileCounts
from fusedsl.tuning import winners
from fusedsl.tuning.trials import Trial, intercepted, run_trials

MIN_GAIN = 0.03  # a smaller one is likely to be noise


def fastest(trials: Sequence[Trial]) -> Trial:
    """The first, unless one that agrees with it is clearly faster."""
    best = min((trial for trial in trials if trial.agrees), key=lambda trial: trial.seconds)
    return best if best.seconds < (1 - MIN_GAIN) * trials[0].seconds else trials[0]


def with_winners(scheduled: Sequence[Scheduled], free: Collection[int]) -> tuple[list[Scheduled], set[int]]:
    """The steps, with what is known for those numbered in `free`; and which of those are still untuned."""
    known = {number: winners.recall(scheduled[number]) for number in free}
    steps = [step._replace(schedule=known.get(at) or step.schedule) for at, step in enumerate(scheduled)]
    return steps, {number for number, winner in known.items() if winner is None}


def tuning_runner(
    measured: Measured,
    scheduled: Sequence[Scheduled],
    untuned: Collection[int],
    counts: CompileCounts,
    hand_over: Callable[[Runner], None],
) -> Runner:
    """It runs the program once, tuning on the way, and gives `hand_over` the runner for later calls."""
    steps = list(scheduled)

    def decide(number: int, arguments: Sequence[Any]) -> Schedule:
        step = scheduled[number]
        if number in untuned:
            steps[number] = step._replace(schedule=winners.recall(step) or _tune(step, arguments, counts))
        return steps[number].schedule

    first_run = intercepted(measured, scheduled, counts, decide)

    def run(inputs: Sequence[Any]) -> tuple[Any, ...]:
        results = first_run(inputs)
        hand_over(measured.template.bind(steps, measured.fixed, counts))
        return results

    return run


def _tune(step: Scheduled, arguments: Sequence[Any], counts: CompileCounts) -> Schedule:
    trials = run_trials(step, step.backend.candidates(step.nest), arguments, counts)
    if differing := [trial.schedule for trial in trials if not trial.agrees]:
        warnings.warn(
            f"autotune passed over {len(differing)} of {len(trials)} schedules, such as {differing[0]}: "
            "their results differ from the default's, as happens where a sum cancels almost wholly",
            FusionWarning,
            stacklevel=2,
        )
    winner = fastest(trials).schedule
    winners.keep(step, winner, trials)
    return winners.recall(step) or winner  # If two processes tuned at once, both use the first to finish.
