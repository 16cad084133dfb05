"""Estimates what a run of a body costs in each way, from counts alone, so that decisions repeat exactly.

The unit is about a nanosecond on a server core. Only the ratios matter.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

SEARCH_COST = 5_000  # to find a plan that is not the latest one
PLAIN_LOOP_COST = 5_000  # to hand a loop to its runner, which then runs it plain
_PLAIN_CALL_COST = 800  # to call a function plain through the decorator
PLAN_COST = 250_000  # to fit each segment of a known program to new shapes
RAISED = "it raised"  # the one obstacle that says nothing of later calls

# Ops on single elements cost NumPy least. A trace of many is given up, and sooner if it breaks the graph.
MAX_SCALAR_OPS, MAX_SCALAR_OPS_BEFORE_BREAK = 1_500, 400
TOO_MANY_SCALAR_OPS = "it takes too many steps on single elements to trace"
MAX_LOSING_PROGRAMS, MAX_UNKEPT_OPS = 40, 200  # in a trace that is not worth going on with
# What a call of one of NumPy's functions costs however small its arrays are. Those named here run Python.
_UFUNC_COST = 450
_CALL_COSTS = {
    name: cost
    for cost, names in {
        1_200: "sum prod min max amin amax any all cumsum cumprod norm where hstack vstack outer einsum",
        3_000: "mean clip stack column_stack diff tile triu tril linspace trapezoid polyval nansum",
        8_000: "var std roll tensordot average nanmean nanvar nanstd cov corrcoef kron",
        16_000: "pad cross gradient isclose allclose median histogram histogram2d",
    }.items()
    for name in names.split()
}


@dataclass
class Effort:
    hooks: int = 0
    ops: int = 0
    array_ops: int = 0  # the others take a view or work on one element, which costs NumPy much less
    call_costs: int = 0  # to NumPy, of the array ops with kernels
    elements: int = 0  # that those touch, each by itself
    library_cost: int = 0  # at the least, of the ops that NumPy runs in either way
    segments: int = 0
    handovers: int = 0  # calls of libraries and of untraced code, and views that are made for those
    steps: int = 0  # reads, guards and effects that a replay has
    breaks: int = 0  # stretches after the first
    loops_gain: int = 0  # of the loops that had runners of their own
    obstacle: str | None = None  # why the run could not be kept
    may_run_plain: bool = False
    is_guessed: bool = False  # a dry run has left out turns or stores, so an error may be its own doing
    is_self_contained: bool = False  # it is one program, which changes and returns nothing that it captured

    def count_array_op(self, name: str, elements: int, *, is_fused: bool) -> None:
        cost = _CALL_COSTS.get(name, _UFUNC_COST)
        self.array_ops += 1
        if is_fused:
            self.call_costs, self.elements = self.call_costs + cost, self.elements + elements
        else:
            self.library_cost += cost + elements // 2

    def count_program(self, segments: int, handovers: int) -> None:
        self.segments, self.handovers = self.segments + segments, self.handovers + handovers

    def since(self, earlier: Effort) -> Effort:
        counts = [name for name, value in vars(self).items() if type(value) is int]
        return replace(self, **{name: getattr(self, name) - getattr(earlier, name) for name in counts})

    @property
    def plain(self) -> int:
        return 15 * self.hooks + 100 * self.ops + self.call_costs + self.elements // 2 + self.library_cost

    @property
    def replay(self) -> int:
        python = 500 + 350 * self.segments + 1400 * self.handovers + 80 * self.steps
        # Each stretch passes on all that the earlier ones have read.
        return python + (600 + 7 * self.steps) * self.breaks + self.elements // 5 + self.library_cost

    @property
    def gain(self) -> int:
        """Of a replay over the undecorated code."""
        return self.plain - self.replay + self.loops_gain

    @property
    def is_better_plain(self) -> bool:
        """By more than the counts' error and the decorator's cost. A loop that gains may yet be longer."""
        return self.loops_gain <= 0 and -self.gain > self.plain // 8 + _PLAIN_CALL_COST

    @property
    def why_futile(self) -> str | None:
        """Why the rest of this run had better be plain. Each new program costs a plan and a compile."""
        if self.obstacle and self.ops > MAX_UNKEPT_OPS and 4 * self.plain < self.tracing:
            return self.obstacle
        is_small = self.elements + self.library_cost < 10_000 * self.ops
        has_many = min(self.breaks, self.segments) > MAX_LOSING_PROGRAMS
        if has_many and is_small and self.replay > 2 * (self.plain + self.loops_gain):
            return "it has many graph breaks, and too little work between them for kernels to pay"
        return None

    @property
    def tracing(self) -> int:
        return 1_000_000 + 3_000 * self.hooks + 150_000 * self.ops + 2_000_000 * self.segments
