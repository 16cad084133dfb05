"""A thread's running state for one reduction, and how it takes in the elements of a tile."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusedsl.codegen.combiners import Combiner, Welford, combiner_for
from fusedsl.codegen.cuda.kernel import Kernel
from fusedsl.codegen.cuda.printer import Term
from fusedsl.codegen.cuda.spelling import COMPARISON
from fusedsl.graph.primitives import FLOATS
from fusedsl.schedule.cuda.schedules import RowSchedule

State = tuple[Term, ...]


class Extreme(Combiner[Term]):
    """min and max where the order of elements is free, and so is the sign of a zero result."""

    def merge(self, left: State, right: State) -> State:
        return (self.emit.apply("least" if self.op == "min" else "greatest", self.dtypes[0], *left, *right),)


class ShiftedExp(Combiner[Term]):
    """The online softmax. The state is (peak, the sum of exp(x - peak))."""

    def start(self) -> State:
        # With a finite peak, an element of -inf adds 0 and not NaN.
        dtype = self.dtypes[0]
        return self.emit.constant(float(np.finfo(dtype).min), dtype), self.emit.constant(0, dtype)

    def _do(self, op: str, *operands: Term) -> Term:
        return self.emit.apply(op, self.dtypes[0], *operands)

    def update(self, state: State, *operands: Term) -> State:
        (peak, total), (element,), do = state, operands, self._do
        # Either the element or the total is scaled down, so one exp serves both cases.
        scale = do("exp", do("negative", do("absolute", do("subtract", element, peak))))
        rescaled = do("fma", total, scale, self.emit.constant(1, self.dtypes[0]))
        total = do("where", self.emit.apply("less", "bool", peak, element), rescaled, do("add", total, scale))
        return do("greatest", peak, element), total

    def merge(self, left: State, right: State) -> State:
        do = self._do
        peak = do("greatest", left[0], right[0])
        left_scale, right_scale = (do("exp", do("subtract", side[0], peak)) for side in (left, right))
        return peak, do("fma", left[1], left_scale, do("multiply", right[1], right_scale))


class PivotedWelford(Welford[Term]):
    """The state is (count, pivot, mean, squared deviations), with the mean measured from the pivot.

    The pivot is one of the elements. Without it, data far from zero would lose digits in every mean.
    Only `TiledWelford` puts elements in.
    """

    def merge(self, left: State, right: State) -> State:
        apply, dtype = self.emit.apply, self.dtypes[0]
        is_empty = apply("equal", "bool", left[0], self.emit.constant(0, dtype))
        pivot = apply("where", dtype, is_empty, right[1], left[1])
        right_mean = apply("add", dtype, apply("subtract", dtype, right[1], pivot), right[2])
        count, mean, deviations = super().merge((left[0], *left[2:]), (right[0], right_mean, right[3]))
        return count, pivot, mean, deviations


class Variables:
    """The fields of a state: plain variables, or with several rows to a thread, arrays by `lane`."""

    def __init__(self, kernel: Kernel, names: Sequence[str], dtypes: Sequence[str], lanes: int) -> None:
        self.kernel, self.dtypes = kernel, dtypes
        self.places = [
            kernel.fresh(name) if lanes == 1 else f"{kernel.declare(name, dtype, lanes)}[lane]"
            for name, dtype in zip(names, dtypes, strict=True)
        ]

    def get(self) -> State:
        return tuple(map(self.kernel.reference, self.places, self.dtypes))

    def set(self, state: State) -> None:
        self.kernel.assign(self.places, state)


class Accumulator:
    """Folds each element straight into the state. All methods but `__init__` run once per row lane."""

    def __init__(self, kernel: Kernel, at: int, combiner: Combiner[Term], lanes: int) -> None:
        self.kernel, self.at, self.combiner, self.lanes = kernel, at, combiner, lanes
        self.value = kernel.body.values[at]
        self.name = self.value.name or (
            "deviations" if "deviations" in self.value.op else f"row_{self.value.op}"
        )
        extra = {
            "argmin": ["best"],
            "argmax": ["best"],
            "squared_deviations": ["count", "pivot", "mean"],
            "sum": ["peak"],
        }
        others = extra[self.value.op] if len(combiner.dtypes) > 1 else []
        self.fields = [*others, self.name]
        self.state = Variables(kernel, self.fields, combiner.dtypes, lanes)

    @property
    def commutes(self) -> bool:
        """Whether both sides of a shuffle get the same bits from their merges."""
        return len(self.fields) == 1 or self.value.op in ("argmin", "argmax")

    def _do(self, op: str, *operands: Term) -> Term:
        return self.kernel.apply(op, self.value.dtype, *operands)

    def _updated(self, state: State, operands: Sequence[Term]) -> State:
        if self.value.attr == "squares":
            return (self._do("fma", operands[0], operands[0], state[0]),)
        return self.combiner.update(state, *operands)

    def begin_row(self) -> None:
        self.state.set(self.combiner.start())

    def begin_tile(self) -> None:
        """Only a row of several tiles gets this and `end_tile`."""

    def take(self, operands: Sequence[Term], steps: int) -> None:
        self.state.set(self._updated(self.state.get(), operands))

    def end_tile(self) -> None:
        """See `begin_tile`."""

    def end_row(self) -> None:
        """Leaves in `state` all that the thread has seen."""

    def merge(self, other: State) -> None:
        if len(other) > 1:
            for field, term in zip(self.fields, other, strict=True):
                # A plain reference has its text already.
                term.name = "" if term.text else self.kernel.named((self.at, field), f"other_{field}")
        self.state.set(self.combiner.merge(self.state.get(), other))


class TiledSum(Accumulator):
    """Sums each tile apart, so that a long row does not add small terms to a large total."""

    def __init__(self, kernel: Kernel, at: int, combiner: Combiner[Term], lanes: int) -> None:
        super().__init__(kernel, at, combiner, lanes)
        self.tile = Variables(
            kernel, [f"tile_{field.removeprefix('row_')}" for field in self.fields], combiner.dtypes, lanes
        )

    def begin_tile(self) -> None:
        self.tile.set(self.combiner.start())

    def take(self, operands: Sequence[Term], steps: int) -> None:
        self.tile.set(self._updated(self.tile.get(), operands))

    def end_tile(self) -> None:
        self.merge(self.tile.get())


class CompensatedSum(TiledSum):
    """Kahan's sum of the tiles: each starts from what the last addition lost."""

    def begin_row(self) -> None:
        super().begin_row()
        self.tile.set(self.combiner.start())

    def begin_tile(self) -> None:
        """The tile holds the lost part already."""

    def end_tile(self) -> None:
        (total,), (tile,), do = self.state.get(), self.tile.get(), self._do
        new_total = do("add", total, tile)
        lost = do("subtract", tile, do("subtract", new_total, total))
        # An infinite total must stay infinite, and what it lost would make it NaN.
        finite = self.kernel.apply(
            "less", "bool", do("absolute", lost), self.kernel.constant(np.inf, lost.dtype)
        )
        self.tile.set((do("where", finite, lost, *self.combiner.start()),))
        self.state.set((new_total,))


class TiledWelford(Accumulator):
    """Welford's update for a whole tile at once: one division per tile, and not per element."""

    def __init__(self, kernel: Kernel, at: int, combiner: Combiner[Term], lanes: int) -> None:
        super().__init__(kernel, at, combiner, lanes)
        dtype = self.value.dtype
        self.tile = Variables(
            kernel, ["tile_count", "tile_gaps", "tile_squares"], ("int32", dtype, dtype), lanes
        )

    def begin_tile(self) -> None:
        self.tile.set(tuple(self.kernel.constant(0, dtype) for dtype in self.tile.dtypes))

    def take(self, operands: Sequence[Term], steps: int) -> None:
        kernel, do = self.kernel, self._do
        (count, pivot, mean, _), (seen, gaps, squares) = self.state.get(), self.tile.get()
        unset = kernel.apply("equal", "bool", count, kernel.constant(0, count.dtype))
        for first in ["step == 0"] * (steps > 1) + [f"{seen.text} == 0"]:  # which the compiler mostly settles
            unset = kernel.apply("bitwise_and", "bool", kernel.reference(first, "bool", COMPARISON), unset)
        kernel.assign([pivot.text], [do("where", unset, operands[0], pivot)])
        gap = do("subtract", do("subtract", operands[0], pivot), mean)
        gap.name = kernel.named((self.at, "gap"), "gap")
        seen = kernel.apply("add", "int32", seen, kernel.reference("1", "int32"))
        self.tile.set((seen, do("add", gaps, gap), do("fma", gap, gap, squares)))

    def end_tile(self) -> None:
        do, dtype = self._do, self.value.dtype
        (count, pivot, mean, deviations), (seen, gaps, squares) = self.state.get(), self.tile.get()
        count = do("add", count, do("cast", seen))
        shift = do("divide", gaps, count)
        shift.name = self.kernel.named((self.at, "shift"), "drift")
        # Squares that overflow must give inf, and not inf - inf.
        excess = do(
            "least", do("multiply", gaps, shift), self.kernel.constant(float(np.finfo(dtype).max), dtype)
        )
        self.state.set(
            (count, pivot, do("add", mean, shift), do("add", deviations, do("subtract", squares, excess)))
        )

    def end_row(self) -> None:
        count, pivot, mean, deviations = self.state.get()
        # An infinite element has made the mean infinite or NaN, and the result must be NaN.
        self.state.set((count, pivot, mean, self._do("add", deviations, self._do("subtract", mean, mean))))


def accumulator_for(kernel: Kernel, at: int, schedule: RowSchedule) -> Accumulator:
    value = kernel.body.values[at]
    combiner: Combiner[Term]
    if value.attr == "exp":
        combiner = ShiftedExp(kernel, value.op, (value.dtype,) * 2)
    elif value.op == "squared_deviations":
        combiner = PivotedWelford(kernel, value.op, (value.dtype,) * 4)
    elif value.op in ("min", "max"):
        combiner = Extreme(kernel, value.op, (value.dtype,))
    else:
        combiner = combiner_for(kernel, kernel.body, at)
    kind = Accumulator
    if schedule.storage != "registers" and value.dtype in FLOATS:
        if value.op == "squared_deviations":
            kind = TiledWelford
        elif value.op == "sum":
            # An outer tile has few elements of each row, too few to pay for compensation.
            kind = TiledSum if schedule.outer or len(combiner.dtypes) > 1 else CompensatedSum
    return kind(kernel, at, combiner, schedule.vector if schedule.outer else 1)
