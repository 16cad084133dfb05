"""Takes a call through the driver to see its segments, and changes none of its arguments."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fusedsl.driver.caches import Caches
from fusedsl.driver.copies import staged
from fusedsl.driver.loops import why_plain
from fusedsl.driver.options import Options
from fusedsl.driver.pipeline import Driver, KernelExecutor
from fusedsl.driver.segments import (
    Segment,
    segment_of_break,
    segment_of_plain_call,
    segment_of_plain_loop,
    segments_of,
)
from fusedsl.driver.templates import SizedPlan
from fusedsl.errors import DeviceMismatchError, FusionError
from fusedsl.graph.program import Program
from fusedsl.runtime.arrays import Spec
from fusedsl.tracing.bytecode.outlining import Loop
from fusedsl.tracing.capture.body import RunPlain, run_body
from fusedsl.tracing.effort import Effort
from fusedsl.tracing.replay.tree import Stop, Stretch
from fusedsl.tracing.session import Break

# Sees the plan of each program with its inputs, which the segments do not keep alive.
Observer = Callable[[SizedPlan, Sequence[Any]], None]


_OF_WRONG_VALUES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    RuntimeError,
    TypeError,
    ValueError,
)


class NoValues(BaseException):
    """Stops a dry run where it would need data. The body's own handlers must not catch it."""


class RolledLoop(NamedTuple):
    location: str
    segments: range  # of one turn
    turns: int | None  # None where only running it can tell
    why_plain: str | None  # if the original code runs it


class Branch(NamedTuple):
    location: str
    taken: bool


class DryRun(KernelExecutor):
    """It runs only what the rest of the body needs, and that on copies."""

    keeps_effects = False

    def __init__(
        self, options: Options, caches: Caches, driver: Driver | None = None, observe: Observer | None = None
    ) -> None:
        super().__init__(options, caches, driver)
        self.observe, self._has_specs = observe, False
        self.segments: list[Segment] = []
        self.loops: list[RolledLoop] = []
        self.branches: list[Branch] = []
        self.host_draws: list[str] = []
        self.is_complete = True
        self.reruns_body: str | None = None

    def describe(self, args: Any, kwargs: Any) -> DryRun:
        """The dry run that has the answers: this one, or its successor."""
        assert self.driver
        tree = self.driver.tree_for(args, kwargs)
        stop = Stop(Stretch(None, 0), (*args, *kwargs.values()), "")
        obstacle = self.driver.obstacle() or (tree.why_plain if tree.is_paused_for(stop.registers) else None)
        try:
            outcome = RunPlain(obstacle) if obstacle else run_body(tree.body, stop, dict(tree.history), self)
        except NoValues:
            outcome, self.is_complete = None, False
        except _OF_WRONG_VALUES as error:
            if not self.effort.is_guessed or isinstance(error, FusionError | DeviceMismatchError):
                raise
            outcome, self.is_complete = None, False
        if isinstance(outcome, DryRun):
            return outcome.describe(args, kwargs)
        self.reruns_body = outcome.reason if type(outcome) is RunPlain else self.effort.obstacle
        if type(outcome) is RunPlain:
            self.segments[:], self.loops = [segment_of_plain_call(self.driver.function, outcome.reason)], []
        elif self.is_complete:
            self.options.require_segments(len(self.segments))
        return self

    def successor(self, array: Any) -> KernelExecutor | None:
        if type(array) is Spec:
            self._has_specs, self.arch = True, self.arch or array.arch
            return None
        return super().successor(array)

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        place, given = len(self.segments), staged(program, inputs)
        plan = self.plan(self.caches.templates_for(program), given, place)
        if self.observe:
            self.observe(plan, given)
        self.segments += segments_of(plan, given)
        self.segment_count = place
        if not (last or self._has_specs):
            return super().run(program, inputs)
        self.effort.count_program(len(plan.template.segments), plan.template.handovers)
        return plan.template.result_specs(given, self.arch)

    def note_break(self, event: Break) -> None:
        self.segments.append(segment_of_break(event))
        if self._has_specs:
            raise NoValues

    def note_host_draw(self, location: str) -> None:
        self.host_draws.append(location)

    def note_branch(self, location: str, taken: bool) -> None:
        self.branches.append(Branch(location, taken))

    def stop_short(self, reason: str) -> None:
        super().stop_short(reason)
        raise NoValues

    @contextlib.contextmanager
    def listing_loop(self, loop: Loop, turns: int | None, effort: Callable[[], Effort]) -> Iterator[None]:
        first, before = len(self.segments), dataclasses.replace(effort())
        yield
        turn, self.effort.is_guessed = effort().since(before), True
        learnt = (runner.why_plain for runner in self.caches.loops.values() if runner.loop is loop)
        if reason := next(filter(None, learnt), None) or why_plain(turn):
            self.segments[first:] = [segment_of_plain_loop(loop.location, reason)]
            self.loops = [each for each in self.loops if each.segments.start < first]
        self.effort.loops_gain += max(turn.gain, 0) * ((turns or 2) - 1)
        self.loops.append(RolledLoop(loop.location, range(first, len(self.segments)), turns, reason))
