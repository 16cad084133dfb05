"""How each reduction starts, takes in an element, merges and finishes, for both targets.

A state is a tuple of a target's own values. Merging is associative up to rounding, so a back end
may split a row over lanes, threads and blocks as it likes.
"""

from __future__ import annotations

from math import inf
from typing import Generic, Protocol, TypeVar

from fusedsl.graph.primitives import FLOATS, FOLDS, IDENTITIES, ITEMSIZE, SCANS, SIGNED
from fusedsl.schedule.loops.nest import Body

V = TypeVar("V")


class Arithmetic(Protocol[V]):
    """Emits primitives for one target."""

    def constant(self, number: bool | int | float, dtype: str) -> V: ...

    def apply(self, op: str, dtype: str, *operands: V) -> V:
        """An elementwise primitive, or "fma", whose result has type `dtype`."""


def type_bounds(dtype: str) -> tuple[int | float, int | float]:
    if dtype in FLOATS:
        return -inf, inf
    bits = 8 * ITEMSIZE[dtype]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if dtype in SIGNED else (0, (1 << bits) - 1)


def scatter_identity(op: str, dtype: str) -> int | float:
    return type_bounds(dtype)[0] if op == "scatter_max" else -0.0 if dtype in FLOATS else 0


class Combiner(Generic[V]):
    """A plain fold: sum, prod, min, max, any or all."""

    def __init__(self, emit: Arithmetic[V], op: str, dtypes: tuple[str, ...]) -> None:
        self.emit, self.op = emit, op
        self.dtypes = dtypes  # of the state's fields

    def start(self) -> tuple[V, ...]:
        """The state of no elements: merging it in changes nothing."""
        dtype = self.dtypes[0]
        if self.op in ("min", "max"):
            return (self.emit.constant(type_bounds(dtype)[self.op == "min"], dtype),)
        return (self.emit.constant(IDENTITIES[self.op], dtype),)

    def update(self, state: tuple[V, ...], *operands: V) -> tuple[V, ...]:
        return self.merge(state, operands)

    def merge(self, left: tuple[V, ...], right: tuple[V, ...]) -> tuple[V, ...]:
        return (self.emit.apply(FOLDS[self.op], self.dtypes[0], left[0], right[0]),)

    def finish(self, state: tuple[V, ...]) -> V:
        return state[-1]


class RunningSum(Combiner[V]):
    """A cumsum of floats."""

    def start(self) -> tuple[V, ...]:
        # The first element must come out as it is, and -0.0 + 0.0 is 0.0.
        return (self.emit.constant(-0.0, self.dtypes[0]),)


class Extremum(Combiner[V]):
    """argmin and argmax. The state is (best value, its position)."""

    def start(self) -> tuple[V, ...]:
        value, position = self.dtypes
        worst = type_bounds(value)[self.op == "argmin"]
        return self.emit.constant(worst, value), self.emit.constant(type_bounds(position)[1], position)

    def merge(self, left: tuple[V, ...], right: tuple[V, ...]) -> tuple[V, ...]:
        def test(op: str, *operands: V) -> V:
            return self.emit.apply(op, "bool", *operands)

        old, new = left[0], right[0]
        better = test("less", new, old) if self.op == "argmin" else test("less", old, new)
        tied = test("equal", old, new)
        if self.dtypes[0] in FLOATS:
            new_is_nan = test("not_equal", new, new)
            better = test("bitwise_or", better, test("bitwise_and", new_is_nan, test("equal", old, old)))
            tied = test("bitwise_or", tied, new_is_nan)
        wins = test("bitwise_or", better, test("bitwise_and", tied, test("less", right[1], left[1])))
        fields = zip(self.dtypes, left, right, strict=True)
        return tuple(self.emit.apply("where", dtype, wins, taken, held) for dtype, held, taken in fields)


class Welford(Combiner[V]):
    """squared_deviations, by Chan's merge. The state is (count, mean, squared deviations).

    Counts are floats: they serve only as weights, so rounding past 2**24 does no harm. There is no
    `update` by one element, which would cost a division: each target takes them in a block at a time.
    """

    def start(self) -> tuple[V, ...]:
        return tuple(self.emit.constant(0, dtype) for dtype in self.dtypes)

    def merge(self, left: tuple[V, ...], right: tuple[V, ...]) -> tuple[V, ...]:
        dtype = self.dtypes[0]

        def do(op: str, *operands: V) -> V:
            return self.emit.apply(op, dtype, *operands)

        count = do("add", left[0], right[0])
        share = do("divide", right[0], do("maximum", count, self.emit.constant(1, dtype)))
        gap = do("subtract", right[1], left[1])
        # The weight goes in first: beside an empty side it is 0, where gap * gap might overflow.
        weighted_gap = do("multiply", gap, do("multiply", left[0], share))
        deviations = do("fma", weighted_gap, gap, do("add", left[2], right[2]))
        return count, do("fma", gap, share, left[1]), deviations


def combiner_for(emit: Arithmetic[V], body: Body, at: int) -> Combiner[V]:
    """The combiner of the reduction, scan or column sum at position `at`."""
    value = body.values[at]
    op = "sum" if value.op == "column_sum" else SCANS.get(value.op, value.op)
    if op == "squared_deviations":
        return Welford(emit, op, (value.dtype,) * 3)
    if op in ("argmin", "argmax"):
        return Extremum(emit, op, tuple(body.values[arg].dtype for arg in value.args))
    if value.op == "cumsum" and value.dtype in FLOATS:
        return RunningSum(emit, op, (value.dtype,))
    return Combiner(emit, op, (value.dtype,))
