"""One body's tree of traces, with a ledger that stops it from tracing where that does not pay."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from fusedsl.driver.plain import host_size
from fusedsl.support.rounding import clamp
from fusedsl.tracing.capture.body import Body
from fusedsl.tracing.effort import PLAN_COST, RAISED, Effort
from fusedsl.tracing.replay.steps import Registers
from fusedsl.tracing.replay.tree import Stretch

FREE_TRACES = 4
MAX_UNKEPT = 3  # traces in a row that no later call can use. After those, no allowance is left
MAX_REPLANNED = 4  # the same for runs in a row that need a new plan, though their arguments are alike
MAX_REPLANNED_IF_PURE = 24  # there, only a number can be the cause, and its values may come round again
MAX_STRETCHES = 1024  # in a tree. Past that, it starts afresh
# A function that is too small to gain is replayed all the same, until it has lost this much.
GRACE_LOSS, MIN_GRACE = 2_000_000, 2
MAX_GRACE_WITH_EFFECTS = 64  # runs
# One with many segments loses the most, so its grace is a few runs.
MANY_SEGMENTS, SHORT_GRACE_LOSS, MAX_SHORT_GRACE = 6, 150_000, 16
MAX_SMALL_POINTS = 16_384  # in the kernels of one plan
MAX_LOOP_LOSS = 200_000
TOO_SMALL_TURNS = "its turns work on too few elements for kernels to pay"
_UNKEPT_WEIGHT = 10  # a trace that no later call can use
_MAX_OVERHEAD = 8  # between two attempts, plain runs cost this many times what an attempt does


def _grace(effort: Effort) -> int:
    if effort.segments < MANY_SEGMENTS:
        runs = max(GRACE_LOSS // -effort.gain, MIN_GRACE)
        return runs if effort.is_self_contained and not effort.breaks else min(runs, MAX_GRACE_WITH_EFFECTS)
    if effort.obstacle:
        return MIN_GRACE
    return clamp(SHORT_GRACE_LOSS // -effort.gain, MIN_GRACE, MAX_SHORT_GRACE)


class Tree:
    """Costs are in the unit of `Effort`. Each miss draws on the balance, and each run adds its gain."""

    def __init__(self, body: Body, allowance: int) -> None:
        self.body, self.root = body, Stretch(None, 0)
        self.history: dict[Hashable, Any] = {}
        self.runs = 0  # replays and traces
        self.gain = 0  # of all those, if they are the turns of a loop
        self.pause: float = 0  # how many of the next runs are to be plain
        self.why_plain = ""
        self.first_plain_run: float = 0
        self.size: float = 0  # `size_for` at the latest miss. A pause is not for much larger arrays
        self.effort = Effort()  # of the latest trace
        self.is_self_contained = self._may_pause = True
        self._allowance = self._balance = allowance
        self._planned: tuple[int, Hashable] = 0, None  # the latest run that needed a plan, and its shapes
        self._traces = self._unkept = self._replanned = self._counted_runs = self._last_pause = 0

    def size_for(self, arguments: Registers) -> float:
        """Of the largest array that a call is given or reads, or without one, its largest integer."""
        traces = self.root.children
        read = traces[0].largest_array(arguments) if traces and self.first_plain_run else None
        size = host_size(arguments) if read is None else read
        return size or max((each for each in arguments if type(each) is int), default=0)

    def is_paused_for(self, arguments: Registers) -> bool:
        is_due = self.pause and self.runs >= self.first_plain_run
        return self.size_for(arguments) <= 4 * self.size if is_due else False

    def note_trace(self, effort: Effort, why: str, *, is_whole: bool) -> None:
        """After a fast-forward, the effort is not that of a whole run."""
        self._traces += 1
        self.effort = effort if is_whole or not self.effort.ops else self.effort
        if is_whole and not effort.obstacle and (trace := self.root.latest) is not self.root:
            trace.gain = effort.gain
        self._may_pause &= effort.may_run_plain
        self.is_self_contained &= effort.is_self_contained
        self._unkept = self._unkept + 1 if effort.obstacle not in (None, RAISED) else 0
        if self._unkept >= MAX_UNKEPT:
            self._balance = 0
        if self._traces > FREE_TRACES or self._unkept >= MAX_UNKEPT:
            self.charge(effort.tracing, effort.obstacle or why, _UNKEPT_WEIGHT if effort.obstacle else 1)
        effort = self.effort
        is_backing_off = 0 < self.pause < math.inf
        if effort.is_better_plain and self._may_pause and not is_backing_off and not self.body.surroundings:
            self.pause = math.inf
            self.first_plain_run = min(self.first_plain_run or math.inf, self.runs + _grace(effort))
            self.why_plain = "its segments work on too few elements for kernels to pay"
        elif self.first_plain_run:
            self.pause = self.first_plain_run = 0
        if self.root.size() > MAX_STRETCHES:
            self.root.children = ()

    def note_turns(self, count: int) -> None:
        """Of a loop, by the trace that served last. Its first turn need not be like the rest."""
        self.runs += count
        self.gain += count * self.root.latest.gain
        if self.gain < -MAX_LOOP_LOSS and self._may_pause:
            self.pause, self.why_plain = math.inf, TOO_SMALL_TURNS

    def note_plan(self, segments: int, points: int, size: float, argument_shapes: Hashable) -> None:
        """A trace was fitted to new shapes. Those of arguments tend to come again, and those of state not."""
        if self.runs != self._planned[0]:
            is_next = self._planned == (self.runs - 1, argument_shapes)
            self._planned, self._replanned = (self.runs, argument_shapes), self._replanned * is_next + 1
        most = MAX_REPLANNED_IF_PURE if self.is_self_contained else MAX_REPLANNED
        if self._replanned >= most and not self.body.surroundings:
            self._balance = 0
        if 0 < self.runs <= self.first_plain_run and points > max(self.effort.elements, MAX_SMALL_POINTS):
            self.pause = self.first_plain_run = 0  # the call that was traced was only a small sample
        elif not self.first_plain_run and size < math.inf:
            self.size = max(self.size, size)
        self.charge(PLAN_COST * max(segments, 1), "its shapes keep changing")

    def charge(self, cost: int, why: str, weight: int = 1) -> None:
        gain, self._counted_runs = (self.runs - self._counted_runs) * max(self.effort.gain, 0), self.runs
        if gain >= cost:
            self._balance, self._last_pause = min(self._allowance, self._balance + gain - cost), 0
            return
        self._balance -= (cost - gain) * weight
        if self._balance < 0 and self._may_pause:
            least = _MAX_OVERHEAD * cost // max(self.effort.plain, 1000)
            self.pause = self._last_pause = max(2 * self._last_pause, least, 1)
            self._balance, self.first_plain_run = cost, 0
            self.why_plain = (
                f"it keeps missing the cache ({why}), and its arrays are too small to pay for that"
            )
