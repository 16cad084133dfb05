"""Reductions in two levels: a quick state for one block, and a more exact total of the blocks."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from llvmlite import ir

from fusedsl.codegen.combiners import combiner_for
from fusedsl.codegen.cpu.arithmetic import Arithmetic
from fusedsl.codegen.cpu.vectors import Vector
from fusedsl.graph.primitives import FLOATS, FOLDS
from fusedsl.schedule.cpu.program import total_dtypes
from fusedsl.schedule.loops.nest import Body

State = tuple[Vector, ...]


class Accumulator:
    """An exact fold, whose block state and total are the same thing."""

    needs_blocks = False

    def __init__(self, emit: Arithmetic, body: Body, at: int) -> None:
        self.emit, self.dtype = emit, body.values[at].dtype
        self.combiner, self.total_dtypes = combiner_for(emit, body, at), total_dtypes(body, at)

    def open(self) -> State:
        """The state of an empty block."""
        return self.combiner.start()

    def update(self, state: State, total: State, operands: Sequence[Vector]) -> State:
        return self.combiner.update(state, *operands)

    def fold(self, left: State, right: State) -> State:
        """Two states of one block as one."""
        return self.combiner.merge(left, right)

    def close(self, state: State, total: State, count: Vector) -> State:
        """The total of just this block of `count` elements, which was updated beside `total`."""
        return state

    def start(self) -> State:
        """The total of no blocks."""
        return self.open()

    def merge(self, left: State, right: State) -> State:
        return self.fold(left, right)

    def finish(self, total: State) -> Vector:
        return self.combiner.finish(total)


class OrderedExtremum(Accumulator):
    """argmin or argmax where positions count up from 0, so that a lane keeps the first of a tie."""

    def open(self) -> State:
        # If nothing beats the worst value, then all tie with it, and the answer is 0.
        return self.combiner.start()[0], self.emit.constant(0, self.dtype)

    def update(self, state: State, total: State, operands: Sequence[Vector]) -> State:
        do, old, new = self.emit.do, state[0], operands[0]
        holds = do("less_equal", old, new) if self.combiner.op == "argmin" else do("less_equal", new, old)
        if old.dtype in FLOATS:
            holds = do("bitwise_or", holds, do("not_equal", old, old))
        return tuple(do("where", holds, held, taken) for held, taken in zip(state, operands, strict=True))


class Truth(Accumulator):
    """`any` or `all`. Its state is in bytes, for LLVM takes a long vector of bits round a loop one by one."""

    def open(self) -> State:
        return (self.emit.cast(self.combiner.start()[0], "uint8"),)

    def update(self, state: State, total: State, operands: Sequence[Vector]) -> State:
        return self.fold(state, (self.emit.cast(operands[0], "uint8"),))

    def fold(self, left: State, right: State) -> State:
        return (self.emit.do(FOLDS[self.combiner.op], left[0], right[0]),)

    def finish(self, total: State) -> Vector:
        return self.emit.cast(total[0], "bool")

    def is_decided(self, state: State) -> ir.Value:
        """Whether no later element can change the answer."""
        return self.emit.any_lane(self.emit.do("not_equal", state[0], self.open()[0]))


class Blocked(Accumulator):
    """A fold of floats, whose total has fields of its own, all float64."""

    needs_blocks = True

    def start(self) -> State:
        return tuple(self.emit.constant(0, dtype) for dtype in self.total_dtypes)


class SingleSum(Blocked):
    """A float32 sum, whose total is a float64."""

    def close(self, state: State, total: State, count: Vector) -> State:
        return (self.emit.cast(state[0], "float64"),)

    def merge(self, left: State, right: State) -> State:
        return (self.emit.do("add", left[0], right[0]),)

    def finish(self, total: State) -> Vector:
        return self.emit.cast(total[0], "float32")


class DoubleSum(Blocked):
    """A float64 sum, whose total carries its rounding error."""

    def close(self, state: State, total: State, count: Vector) -> State:
        return state[0], self.emit.constant(0, "float64")

    def merge(self, left: State, right: State) -> State:
        return _add_compensated(self.emit, left, right)

    def finish(self, total: State) -> Vector:
        return _round_compensated(self.emit, total)


class Variance(Blocked):
    """A block sums the deviations from a pivot, and their squares; Chan's formula merges the totals.

    The pivot is the mean of all earlier blocks, or for the first block its own mean, from a pass of
    its own. What the correction then cancels is no larger than the variance gathered so far.
    This is the float32 form, whose total is (count, mean, squared deviations) in float64.
    """

    def open(self) -> State:
        return (self.emit.constant(0, self.dtype),) * 2

    def centred_on(self, mean: Vector) -> State:
        """The total of no blocks, with the pivot for the first."""
        count, _, *rest = self.start()
        return count, self.emit.cast(mean, "float64"), *rest

    def pivot(self, total: State) -> Vector:
        return self.emit.cast(total[1], "float32")

    def update(self, state: State, total: State, operands: Sequence[Vector]) -> State:
        do = self.emit.do
        deviation = do("subtract", operands[0], self.pivot(total))
        return do("add", state[0], deviation), do("fma", deviation, deviation, state[1])

    def fold(self, left: State, right: State) -> State:
        return tuple(self.emit.do("add", *pair) for pair in zip(left, right, strict=True))

    def close(self, state: State, total: State, count: Vector) -> State:
        shift, squares = self._recentre(state, count)
        return count, self.emit.do("add", self.emit.cast(self.pivot(total), "float64"), shift), squares

    def merge(self, left: State, right: State) -> State:
        do = self.emit.do
        count, pull, squares = self._chan(left, right, do("subtract", right[1], left[1]), right[2])
        return count, do("subtract", right[1], pull), do("add", left[2], squares)

    def finish(self, total: State) -> Vector:
        return self.emit.cast(total[2], "float32")

    def _recentre(self, state: State, count: Vector) -> tuple[Vector, Vector]:
        """A block's mean less its pivot, and its squared deviations from that mean."""
        do, cast, (deviations, squares) = self.emit.do, self.emit.cast, state
        share = do("divide", 1, count)
        # The squares were rounded to their own type, so a wider one would add nothing here but latency.
        excess = do("multiply", deviations, do("multiply", deviations, cast(share, self.dtype)))
        # Squares that overflow stay infinite. An infinite element gives NaN.
        excess = do("where", do("equal", squares, inf), do("subtract", deviations, deviations), excess)
        corrected = do("subtract", squares, excess)
        corrected = do("where", do("less", corrected, 0), 0, corrected)
        return do("multiply", cast(deviations, "float64"), share), cast(corrected, "float64")

    def _chan(self, left: State, right: State, gap: Vector, squares: Vector) -> tuple[Vector, Vector, Vector]:
        """The joint count, how far the joint mean is short of the right one, and the right side's squares.

        The right side is not empty.
        """
        do = self.emit.do
        # All rows have the same counts, so one division serves every lane.
        left_count, right_count = self.emit.pick(left[0], [0]), self.emit.pick(right[0], [0])
        count = do("add", left_count, right_count)
        pull = do("multiply", gap, do("divide", left_count, count))
        return count, pull, do("fma", do("multiply", pull, right_count), gap, squares)


class DoubleVariance(Variance):
    """With no wider type, the total is (count, pivot, mean - pivot, squared deviations, their error)."""

    def pivot(self, total: State) -> Vector:
        return self.emit.do("add", total[1], total[2])

    def close(self, state: State, total: State, count: Vector) -> State:
        return count, self.pivot(total), *self._recentre(state, count), self.emit.constant(0, "float64")

    def merge(self, left: State, right: State) -> State:
        do = self.emit.do
        gap = do("add", do("subtract", right[1], left[1]), do("subtract", right[2], left[2]))
        count, pull, squares = self._chan(left, right, gap, right[3])
        summed = _add_compensated(self.emit, left[3:], (squares, right[4]))
        return count, right[1], do("subtract", right[2], pull), *summed

    def finish(self, total: State) -> Vector:
        return _round_compensated(self.emit, total[3:])


def _add_compensated(emit: Arithmetic, left: State, right: State) -> State:
    """Knuth's two-sum on (sum, error) pairs."""
    do = emit.do
    total = do("add", left[0], right[0])
    taken = do("subtract", total, left[0])
    error = do("add", do("subtract", left[0], do("subtract", total, taken)), do("subtract", right[0], taken))
    return total, do("add", do("add", left[1], right[1]), error)


def _round_compensated(emit: Arithmetic, pair: State) -> Vector:
    total, error = pair
    # The error of an infinite sum is NaN.
    return emit.do("where", emit.do("equal", error, error), emit.do("add", total, error), total)


def accumulator_for(emit: Arithmetic, body: Body, at: int, ordered: bool) -> Accumulator:
    """`ordered` says that the positions of an argmin or argmax count up from 0 as the sweep goes."""
    op, dtype = body.values[at].op, body.values[at].dtype
    kind = Accumulator
    if op == "squared_deviations":
        kind = Variance if dtype == "float32" else DoubleVariance
    elif op in ("sum", "column_sum") and dtype in FLOATS:
        kind = SingleSum if dtype == "float32" else DoubleSum
    elif op in ("any", "all"):
        kind = Truth
    elif ordered:
        kind = OrderedExtremum
    return kind(emit, body, at)
