"""What a trace does with the programs that it records: run them, or only describe them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from fusedsl.caches import Caches, Entry
from fusedsl.driver.executor import Executable, Measured, Runner, Scheduled
from fusedsl.driver.staging import staged, staging_for
from fusedsl.errors import FusionError
from fusedsl.graph.program import Program
from fusedsl.options import Options
from fusedsl.plan import Segment, segment_of_break, segments_of
from fusedsl.runtime.arrays import Spec, signature_of
from fusedsl.runtime.deferred import Deferrer
from fusedsl.runtime.kinds import with_streams_of
from fusedsl.schedule.fusion.steps import LibraryStep
from fusedsl.tracing.session import Break
from fusedsl.tracing.trace import Trace
from fusedsl.tuning.autotune import tuning_runner, with_winners
from fusedsl.tuning.trials import private_copy

_log = logging.getLogger("fusedsl")

# `explore` sets this to see each program of a plan with its inputs, which a Plan does not keep alive.
# It also gets the index of each kernel step's segment.
PlanObserver = Callable[[Measured, list[Scheduled], Sequence[Any], list[int]], None]
plan_observer: ContextVar[PlanObserver | None] = ContextVar("fusedsl plan observer", default=None)


class Running:
    """Serves one call."""

    deferrer: Deferrer | None = None

    def __init__(self, options: Options, caches: Caches) -> None:
        self.options, self.caches, self.literals = options, caches, caches.literals
        self.fastmath, self.keeps_calls = options.controls.fastmath, options.controls.can_exclude
        self.warned_about = caches.counts.warned_about
        self.segment_count = 0  # so far in this call: `schedule=` counts across graph breaks
        self.arch: str | None = None

    def schedule(
        self, executable: Executable, inputs: Sequence[Any]
    ) -> tuple[Measured, list[Scheduled], set[int]]:
        """The last result numbers the kernel steps that `autotune` has yet to time."""
        inputs = staged(executable.program, inputs)
        measured = executable.measure(inputs)
        template = measured.template
        for step in template.segments if self.options.strict else ():
            if isinstance(step, LibraryStep):
                raise FusionError(f"strict=True, but {step.reason.text}, at {step.operation.location}")
        overrides = {index - self.segment_count: each for index, each in self.options.schedule.items()}
        scheduled = template.schedule(inputs, measured.sizes, overrides, self.arch)
        if not self.options.autotune:
            return measured, scheduled, set()
        free = [
            at for at, index in enumerate(self.kernel_indices(measured)) if index not in self.options.schedule
        ]
        return measured, *with_winners(scheduled, free)

    def kernel_indices(self, measured: Measured) -> list[int]:
        """The index in the plan of each kernel step's segment."""
        steps = enumerate(measured.template.segments, self.segment_count)
        return [index for index, step in steps if not isinstance(step, LibraryStep)]

    def entry(
        self, key: Hashable, executable: Executable, inputs: Sequence[Any], trace: Trace | None
    ) -> Entry:
        measured, scheduled, untuned = self.schedule(executable, inputs)
        template, counts = measured.template, self.caches.counts
        _log.debug("planned %d kernel segment(s): %s", len(scheduled), [each.schedule for each in scheduled])
        for step in template.segments:
            if isinstance(step, LibraryStep):
                _log.info("fallback at %s: %s", step.operation.location, step.reason.text)
        if trace:
            self.require_all_overrides_used(len(template.segments))

        stage, kinds = staging_for(executable.program, inputs), trace.kinds if trace else {}

        def hand_over(runner: Runner) -> None:
            entry.run = with_streams_of(kinds, stage(runner))

        if untuned:
            run = tuning_runner(measured, scheduled, untuned, counts, hand_over)
        else:
            run = template.bind(scheduled, measured.fixed, counts)
        entry = Entry(key, run, {slot: inputs[slot] for slot in template.steering}, trace)
        hand_over(run)
        self.caches.add(entry)
        return entry

    def require_all_overrides_used(self, segments: int) -> None:
        for index in self.options.schedule:
            if index >= segments:
                raise FusionError(f"schedule= names segment {index}, but the plan has only {segments}")

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        executable = self.caches.executable(program)
        place = self.segment_count if self.options.schedule else 0
        key = executable, place, *(signature_of(inputs[slot]) for slot in program.arrays)
        found = (entry for entry in self.caches.entries.get(key, ()) if entry.is_steered_by(inputs))
        entry = next(found, None) or self.entry(key, executable, inputs, None)
        entry.used = self.caches.clock()
        if self.options.schedule:
            self.segment_count += len(executable.measure(staged(program, inputs)).template.segments)
        return entry.run(inputs)

    def note_break(self, event: Break) -> None:
        _log.info("graph break at %s: %s", event.location, event.cause)
        self.segment_count += 1

    def allow_break(self, event: Break) -> None:
        if self.options.strict:
            raise FusionError(f"strict=True, but the graph breaks at {event.location}: {event.cause}")

    def workable(self, array: Any) -> Any:
        return array


class NoValues(BaseException):
    """Stops a plan for specs at a graph break. The body's own handlers must not catch it."""


class Planning(Running):
    """Serves one `plan`. It runs only what the rest of the body needs, and on copies."""

    def __init__(self, options: Options, caches: Caches, leaves: Sequence[Any]) -> None:
        super().__init__(options, caches)
        self.segments: list[Segment] = []
        self.has_values = not any(type(leaf) is Spec for leaf in leaves)
        self.arch = next((leaf.arch for leaf in leaves if type(leaf) is Spec and leaf.arch), None)

    def describe(self, executable: Executable, inputs: Sequence[Any]) -> None:
        self.segment_count = len(self.segments)
        inputs = staged(executable.program, inputs)
        measured, scheduled, _ = self.schedule(executable, inputs)
        if observe := plan_observer.get():
            observe(measured, scheduled, inputs, self.kernel_indices(measured))
        self.segments += segments_of(measured.template, scheduled, inputs)

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        self.describe(self.caches.executable(program), inputs)
        if last:
            return ()
        if not self.has_values:
            raise NoValues
        return super().run(program, inputs)

    def note_break(self, event: Break) -> None:
        self.segments.append(segment_of_break(event))
        if not self.has_values:
            raise NoValues

    def workable(self, array: Any) -> Any:
        return array if type(array) is Spec else private_copy(array)
