"""Takes a call through the driver to see its segments, and changes none of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusedsl.driver.caches import Caches, KnownTrace
from fusedsl.driver.calls import Call
from fusedsl.driver.copies import staged
from fusedsl.driver.options import Options
from fusedsl.driver.pipeline import Driver, KernelExecutor
from fusedsl.driver.segments import Segment, segment_of_break, segment_of_plain_call, segments_of
from fusedsl.driver.templates import SizedPlan, Templates
from fusedsl.graph.program import Program
from fusedsl.runtime.arrays import Spec
from fusedsl.tracing.body import Finished
from fusedsl.tracing.session import Break

# Sees the plan of each program with its inputs, which the segments do not keep alive.
Observer = Callable[[SizedPlan, Sequence[Any]], None]


class NoValues(BaseException):
    """Stops a dry run where it would need data. The body's own handlers must not catch it."""


class DryRun(KernelExecutor):
    """It runs only what the rest of the body needs, and that on copies."""

    keeps_effects = False
    why_it_stops = "its graph breaks"

    def __init__(
        self, options: Options, caches: Caches, leaves: Sequence[Any] = (), observe: Observer | None = None
    ) -> None:
        super().__init__(options, caches)
        specs = [leaf for leaf in leaves if type(leaf) is Spec]
        self.arch = next((each.arch for each in specs if each.arch), None)
        self._has_values, self._observe = not specs, observe
        self.segments: list[Segment] = []
        self.is_complete = True
        self.reruns_body: str | None = None

    def describe(self, driver: Driver, call: Call) -> None:
        """Fills in `segments`, `is_complete` and `reruns_body`."""
        if obstacle := driver.obstacle(call, self):
            self.segments.append(segment_of_plain_call(driver.function, obstacle))
            self.reruns_body = obstacle
            return
        try:
            found = self.caches.known_trace(call) or driver.trace(call, self)
            if isinstance(found, Finished):
                self.reruns_body = found.obstacle
            else:
                self.replay(found, call)
        except NoValues:
            self.is_complete, self.reruns_body = False, self.why_it_stops

    def replay(self, known: KnownTrace, call: Call) -> Any:
        self._list(known.templates, call.inputs)
        self.options.require_segments(len(self.segments))

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        self._list(self.caches.templates_for(program), inputs)
        if last:
            return ()
        if not self._has_values:
            raise NoValues
        return super().run(program, inputs)

    def _list(self, templates: Templates, inputs: Sequence[Any]) -> None:
        self.segment_count = len(self.segments)
        inputs = staged(templates.program, inputs)
        plan = self.plan(templates, inputs)
        if self._observe:
            self._observe(plan, inputs)
        self.segments += segments_of(plan, inputs)

    def note_break(self, event: Break) -> None:
        self.segments.append(segment_of_break(event))
        if not self._has_values:
            raise NoValues
