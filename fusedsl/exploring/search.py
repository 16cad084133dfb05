"""`explore`: tries every candidate schedule of every segment."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusedsl.api.function import fuse
from fusedsl.backends.interface import Schedule
from fusedsl.driver.copies import with_private_copies
from fusedsl.driver.templates import Scheduled, SizedPlan
from fusedsl.driver.tuning.trials import intercepted, run_trials
from fusedsl.runtime.arrays import Spec
from fusedsl.runtime.launching import CompileCounts
from fusedsl.runtime.strides import offset_bounds
from fusedsl.support.trees import leaves_of, map_leaves

if TYPE_CHECKING:
    from fusedsl.exploring.results import Exploration


def explore(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Exploration:
    """Compile the candidate schedules of each segment, check their results and time them.

    The arguments are those of a call, and none is changed. CPU specs stand for random arrays. With
    CUDA specs nothing runs, and a model ranks the candidates. A terminal or notebook shows progress.
    """
    # Imported here, so that `import fusedsl` loads neither the CUDA schedulers nor the drawing code.
    from fusedsl.exploring.progress import progress
    from fusedsl.exploring.results import Exploration
    from fusedsl.exploring.rows import Row, modelled_row, timed_row

    fused: Any = function if hasattr(function, "with_options") else fuse(function)
    is_model = any(type(leaf) is Spec and leaf.device != "cpu" for leaf in leaves_of((args, kwargs)))
    if not is_model:
        args, kwargs = map_leaves(_with_data, (args, kwargs))
    fused = fused.with_options(autotune=False)
    rows: list[Row] = []
    counts = CompileCounts()

    def candidates(step: Scheduled) -> Iterator[Schedule]:
        """Taking them one by one moves the progress bar."""
        for schedule in _candidates(step):
            advance(f"segment {step.segment}")
            yield schedule

    def model(plan: SizedPlan, inputs: Sequence[Any]) -> None:
        on_gpu = (step for step in plan.steps if step.backend.device != "cpu")
        rows.extend(modelled_row(step, schedule) for step in on_gpu for schedule in candidates(step))

    def measure(plan: SizedPlan, inputs: Sequence[Any]) -> None:
        """Runs the program on copies of what it writes, so that each step is tried on its real operands."""
        intercepted(plan, counts, try_all)(with_private_copies(inputs, plan.template.program.written))

    def try_all(step: Scheduled, arguments: Sequence[Any]) -> Schedule:
        rows.extend(timed_row(step, each) for each in run_trials(step, candidates(step), arguments, counts))
        return step.schedule

    steps: list[Scheduled] = []
    fused._plan(args, kwargs, lambda plan, _: steps.extend(plan.steps))
    with progress(sum(len(_candidates(step)) for step in steps)) as advance:
        plan = fused._plan(args, kwargs, model if is_model else measure)
    return Exploration(plan, rows, is_model)


def _candidates(step: Scheduled) -> list[Schedule]:
    """The plan's own schedule comes first."""
    return list(dict.fromkeys([step.schedule, *step.backend.candidates(step.nest)]))


def _with_data(leaf: Any) -> Any:
    """Floats near 1 suit any function, and an integer 0 is always a valid index."""
    if type(leaf) is not Spec:
        return leaf
    low, high = offset_bounds(leaf.shape, leaf.strides)
    count = (high - low) // leaf.dtype.itemsize + 2
    if leaf.dtype.kind in "iu":
        memory = np.zeros(count, leaf.dtype)
    else:
        values = np.random.default_rng(0).random(count, np.float32) + np.float32(0.5)
        memory = values < 1 if leaf.dtype.kind == "b" else values.astype(leaf.dtype)
    return np.ndarray(leaf.shape, leaf.dtype, memory.view(np.uint8), -low, leaf.strides)
