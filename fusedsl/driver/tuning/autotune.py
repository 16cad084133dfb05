"""`autotune=True`: a plan's first run times each segment as it reaches it, and later runs use the winners."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any

from fusedsl.backends.interface import Schedule
from fusedsl.driver.runner import Runner
from fusedsl.driver.templates import Scheduled, SizedPlan
from fusedsl.driver.tuning import winners
from fusedsl.driver.tuning.trials import Trial, intercepted, run_trials
from fusedsl.errors import FusionWarning
from fusedsl.runtime.launching import CompileCounts

MIN_GAIN = 0.03  # a smaller one is likely to be noise


def fastest(trials: Sequence[Trial]) -> Trial:
    """The first, unless one that agrees with it is clearly faster."""
    best = min((trial for trial in trials if trial.agrees), key=lambda trial: trial.seconds)
    return best if best.seconds < (1 - MIN_GAIN) * trials[0].seconds else trials[0]


def with_winners(plan: SizedPlan, overridden: Container[int]) -> SizedPlan:
    """Each step has the schedule that is known to win, or is marked as untuned."""

    def recalled(step: Scheduled) -> Scheduled:
        winner = winners.recall(step)
        return step._replace(schedule=winner or step.schedule, is_untuned=winner is None)

    return plan._replace(steps=[s if s.segment in overridden else recalled(s) for s in plan.steps])


def tuning_runner(plan: SizedPlan, counts: CompileCounts, install: Callable[[Runner], None]) -> Runner:
    """It runs the program once, tuning on the way, and gives `install` the runner for later calls."""
    tuned = {step.segment: step for step in plan.steps}

    def decide(step: Scheduled, arguments: Sequence[Any]) -> Schedule:
        if step.is_untuned:
            winner = winners.recall(step) or _tune(step, arguments, counts)
            tuned[step.segment] = step._replace(schedule=winner)
        return tuned[step.segment].schedule

    def run(inputs: Sequence[Any]) -> tuple[Any, ...]:
        results = intercepted(plan, counts, decide)(inputs)
        install(plan._replace(steps=list(tuned.values())).compile(counts))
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
