"""Estimates what a run of a body costs in each way, from counts alone, so that decisions repeat exactly.

The unit is about a nanosecond on a server core. Only the ratios matter.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

SEARCH_COST = 5_000  # to find a plan that is not the latest one
PLAIN_LOOP_COST = 5_000  # to hand a loop to its runner, which then runs it plain
PLAN_COST = 250_000  # to fit each segment of a known program to new shapes
RAISED = "it raised"  # the one obstacle that says nothing of later calls


@dataclass
class Effort:
    hooks: int = 0
    ops: int = 0
    array_ops: int = 0  # the others take a view or work on one element, which costs NumPy much less
    elements: int = 0  # that the ops with kernels touch, each by itself
    segments: int = 0  # and views that are made for libraries
    steps: int = 0  # reads, guards and effects that a replay has
    breaks: int = 0  # stretches after the first
    loops_gain: int = 0  # of the loops that had runners of their own
    obstacle: str | None = None  # why the run could not be kept
    may_run_plain: bool = False
    is_guessed: bool = False  # a dry run has left out turns or stores, so an error may be its own doing
    is_self_contained: bool = False  # it is one program, which changes and returns nothing that it captured

    def since(self, earlier: Effort) -> Effort:
        counts = ("hooks", "ops", "array_ops", "elements", "segments", "steps", "breaks", "loops_gain")
        return replace(self, **{name: getattr(self, name) - getattr(earlier, name) for name in counts})

    @property
    def plain(self) -> int:
        return 15 * self.hooks + 100 * self.ops + 450 * self.array_ops + self.elements // 2

    @property
    def gain(self) -> int:
        """Of a replay over the undecorated code."""
        return (
            self.plain
            + self.loops_gain
            - (500 + 1200 * self.segments + 50 * self.steps + 600 * self.breaks + self.elements // 5)
        )

    @property
    def tracing(self) -> int:
        return 1_000_000 + 3_000 * self.hooks + 150_000 * self.ops
