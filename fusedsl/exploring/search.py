"""`explore`: tries every candidate schedule of every segment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusedsl.backends.interface import Schedule
from fusedsl.driver.executor import Measured, Scheduled
from fusedsl.exploring.extra import optional
from fusedsl.function import fuse
from fusedsl.hosts import plan_observer
from fusedsl.runtime.arrays import Spec
from fusedsl.runtime.launching import CompileCounts
from fusedsl.runtime.strides import offset_bounds
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tuning.trials import Trial, intercepted, private_copy, run_trials

if TYPE_CHECKING:
    from fusedsl.exploring.results import Exploration, Row


def explore(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Exploration:
    """Compile the candidate schedules of each segment, check their results and time them.

    The arguments are those of a call, and none is changed. CPU specs stand for random arrays. With
    CUDA specs nothing runs, and a model ranks the candidates. A terminal or notebook shows progress.
    """
    # Imported here, so that `import fusedsl` loads neither the CUDA schedulers nor the drawing code.
    from fusedsl.exploring.results import Exploration, modelled_row, timed_row

    fused: Any = function if hasattr(function, "with_options") else fuse(function)
    is_model = any(type(leaf) is Spec and leaf.device != "cpu" for leaf in leaves_of((args, kwargs)))
    if not is_model:
        args, kwargs = map_leaves(_with_data, (args, kwargs))
    rows: list[Row] = []

    def observe(
        measured: Measured, steps: list[Scheduled], inputs: Sequence[Any], indices: list[int]
    ) -> None:
        if is_model:
            for index, step in zip(indices, steps, strict=True):
                if step.backend.device != "cpu":
                    rows.extend(modelled_row(index, step, each) for each in _candidates(index, step))
        else:
            for number, trials in enumerate(_rehearse(measured, steps, inputs, indices)):
                rows.extend(timed_row(indices[number], steps[number], trial) for trial in trials)

    token = plan_observer.set(observe)
    try:
        plan = fused.with_options(autotune=False).plan(*args, **kwargs)
    finally:
        plan_observer.reset(token)
    return Exploration(plan, rows, is_model)


def _rehearse(
    measured: Measured, steps: list[Scheduled], inputs: Sequence[Any], indices: list[int]
) -> list[list[Trial]]:
    """Run the program on copies of what it writes, so that each step is tried on its real operands."""
    counts, trials = CompileCounts(), []

    def decide(number: int, arguments: Sequence[Any]) -> Schedule:
        step = steps[number]
        trials.append(run_trials(step, _candidates(indices[number], step), arguments, counts))
        return step.schedule

    written = {slot for piece in measured.template.program.pieces for slot, _ in piece.writes}
    expendable = [private_copy(each) if slot in written else each for slot, each in enumerate(inputs)]
    intercepted(measured, steps, counts, decide)(expendable)
    return trials


def _candidates(index: int, step: Scheduled) -> Iterable[Schedule]:
    """The plan's own schedule comes first. Taking them one by one moves the progress bar."""
    schedules = list(dict.fromkeys([step.schedule, *step.backend.candidates(step.nest)]))
    if (bars := optional("rich.progress")) is None:
        return schedules
    console = optional("rich.console").Console(stderr=True)
    if not console.is_terminal and not console.is_jupyter:
        return schedules
    # With no refreshing thread, the bar takes no time from the kernels.
    bar: Iterable[Schedule] = bars.track(
        schedules, f"segment {index}", console=console, transient=True, auto_refresh=False
    )
    return bar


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
