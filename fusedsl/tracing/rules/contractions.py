"""The one form of `@`, `dot`, `tensordot` and `einsum`: operands with a label on each axis.

A thin contraction is a sum of products, which fuses with its neighbours. A large one is a `matmul`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedsl.graph.dtypes import BOOL, FLOAT32, FLOAT64, DType, widened
from fusedsl.graph.node import REUSED
from fusedsl.graph.views import Coordinate, along
from fusedsl.tracing.arrays import current, fresh, may_leave_to_numpy, read, strides_of, viewed
from fusedsl.tracing.numbers import as_size, force
from fusedsl.tracing.rules.library import library_result
from fusedsl.tracing.rules.table import fusable

# BLAS wins where it can use each element many times. benchmarks/contractions.py measures these limits.
MAX_THIN_MATRIX = 18  # elements of the smaller side of the product, counting its summed axis
MAX_THIN_OVER_PLANES = 96  # the same, where vectors can run along the long side
MIN_PLANE = 64  # elements in a line along that side
MAX_WRITTEN_OUT = 4  # terms of a sum that needs no loop, so that each operand is loaded once
MAX_FEW_COLUMNS, MIN_LONG_COLUMN = 4, 1 << 14
MAX_BOOLEAN_DEPTH = 64
MAX_SMALL_PRODUCT = 128  # multiplications for one matrix of a batch
# A product with a vector runs at the speed of memory in BLAS too, unless its lines are short.
MIN_BLAS_ELEMENTS, MIN_BLAS_SUMMED_LINE, MIN_BLAS_KEPT_LINE = 1 << 18, 16, 256


class Contraction(NamedTuple):
    arrays: Sequence[Any]
    inputs: Sequence[Sequence[Any]]  # the labels of each array's axes
    output: Sequence[Any]
    extents: dict[Any, Any]  # by label; an array may have 1 instead
    dtype: DType

    @property
    def summed(self) -> list[Any]:
        return [label for label in self.extents if label not in self.output]

    @property
    def reads_once(self) -> bool:
        """Whether an operand or the result has every axis, so that there is nothing for BLAS to save."""
        return any(set(labels) == set(self.extents) for labels in (*self.inputs, self.output))

    def size(self, labels: Sequence[Any]) -> Any:
        return math.prod(self.extents[label] for label in labels)

    def groups(self) -> tuple[list[Any], list[Any], list[Any]]:
        """Of the result's labels: those of both operands, of the first alone, and of the second alone."""
        left, right = self.inputs
        return (
            [label for label in self.output if label in left and label in right],
            [label for label in self.output if label not in right],
            [label for label in self.output if label not in left],
        )

    @property
    def is_thin(self) -> bool:
        if len(self.arrays) != 2:
            return self.reads_once or self._repeats() <= MAX_THIN_MATRIX
        _, rows, columns = map(self.size, self.groups())
        depth = self.size(self.summed)
        if self.dtype.kind == "c" or self.size(list(self.extents)) == 0:
            return bool(rows * columns == 1)
        if self.dtype not in (FLOAT32, FLOAT64) and self._is_on_cpu():
            # NumPy has no BLAS for these. But it ends a sum of booleans at the first that is true.
            return not (self.dtype == BOOL and current().executor.may_run_plain and depth > MAX_BOOLEAN_DEPTH)
        if rows == 1 or columns == 1 or rows * columns * depth <= MAX_SMALL_PRODUCT:
            return True
        return any(self._has_small_side(*sides) for sides in ((0, 1), (1, 0)))

    @property
    def gains_only_by_fusing(self) -> bool:
        """Of a thin product of two arrays: whether BLAS is as quick, where it has no neighbours."""
        _, *sides = self.groups()
        is_for_blas = self.dtype in (FLOAT32, FLOAT64) and max(map(len, (*sides, self.summed))) == 1
        if not is_for_blas or not all(
            each.dtype == self.dtype and may_leave_to_numpy(each) for each in self.arrays
        ):
            return False
        rows, columns = map(self.size, sides)
        if rows * columns * self.size(self.summed) < MIN_BLAS_ELEMENTS or 1 not in (rows, columns):
            return False
        matrix = self.arrays[large := int(rows == 1)]
        if any(step.op != "view" for step in matrix._steps):  # a library would be handed a copy
            return False
        line = self._innermost(large)
        least = MIN_BLAS_SUMMED_LINE if line in self.summed else MIN_BLAS_KEPT_LINE
        stride = strides_of(matrix)[list(self.inputs[large]).index(line)]
        return bool(self.extents[line] >= least and current().facts.equal(stride, self.dtype.itemsize))

    def _has_small_side(self, small: int, large: int) -> bool:
        own, innermost = self.groups()[1:], self._innermost(large)
        is_planar = innermost in own[large] and self.output[-1] == innermost
        limit = (
            MAX_THIN_OVER_PLANES if is_planar and self.extents[innermost] >= MIN_PLANE else MAX_THIN_MATRIX
        )
        return bool(self.size([*own[small], *self.summed]) <= limit)

    def _repeats(self) -> Any:
        """How many products there are for each element of the largest array."""
        largest = max(self.size(list(set(labels))) for labels in (*self.inputs, self.output))
        return self.size(list(self.extents)) // max(largest, 1)

    def spread(self, array: Any, labels: Sequence[Any], space: Sequence[Any]) -> Any:
        """A view with an axis for each label in `space`."""
        index_map = tuple(
            along(space.index(label)) if extent == self.extents[label] else Coordinate(0)
            for label, extent in zip(labels, array.shape, strict=True)
        )
        return viewed(array, index_map, tuple(as_size(self.extents[label]) for label in space))

    def fused(self) -> Any:
        space, wide = [*self.output, *self.summed], widened(fusable(self.dtype))
        factors = []
        for array, labels in zip(self.arrays, self.inputs, strict=True):
            factor = array.astype(wide)
            if set(labels) != set(space):
                factor = fresh(read(factor).apply("copy", attr=REUSED), factor._order)
            factors.append(self.spread(factor, labels, space))
        product, axes = functools.reduce(np.multiply, factors), tuple(range(len(self.output), len(space)))
        if len(axes) == 1 and self.output and wide.kind == "f" and 1 < product.shape[-1] <= MAX_WRITTEN_OUT:
            terms = (product[..., at] for at in range(force(product.shape[-1])))
            return (functools.reduce(np.add, terms) + 0.0).astype(self.dtype)
        if self._has_few_long_columns():
            shape = tuple(map(force, product.shape[: len(self.output)]))
            sums = [np.sum(product[at], dtype=wide) for at in np.ndindex(shape)]
            return np.stack(sums).reshape(shape).astype(self.dtype)
        if axes == (1,) and self.output and self._has_lines_along(self.output[0]):
            product, axes = product.T, (0,)  # in the order of memory, as `a @ x` is, so they can share a pass
        return (np.sum(product, axes, wide) if axes else product[()]).astype(self.dtype)

    def _has_few_long_columns(self) -> bool:
        """As in `weights @ points`. On the CPU, a vector across the columns would be mostly empty."""
        columns = [label for label in self.output if self.extents[label] != 1]
        if len(columns) != 1 or not self.summed or not self._is_on_cpu():
            return False
        if not self._has_lines_along(columns[0]):
            return False
        return bool(1 < self.size(columns) <= MAX_FEW_COLUMNS and self.size(self.summed) >= MIN_LONG_COLUMN)

    def _has_lines_along(self, label: Any) -> bool:
        return any(self._innermost(at) == label for at, each in enumerate(self.inputs) if len(each) > 1)

    def _innermost(self, operand: int) -> Any:
        """The label of its axis with the least stride."""
        order = self.arrays[operand]._order
        return self.inputs[operand][order[-1] if order else -1]

    def _is_on_cpu(self) -> bool:
        """Dask's chunks may be anywhere."""
        session = current()
        device = session.common_device([read(each).node for each in self.arrays]) or session.default_device
        return device == "cpu" and not session.executor.deferrer

    @property
    def is_matmul(self) -> bool:
        """Whether there are two operands, and each summed label is on both."""
        return len(self.inputs) == 2 and all(set(self.summed) <= set(labels) for labels in self.inputs)

    def by_matmul(self) -> Any:
        (batch, rows, columns), summed = self.groups(), self.summed
        leading = [self.extents[label] for label in batch]
        matrices = [
            self.spread(array, labels, [*batch, *down, *across]).reshape(
                *leading, self.size(down), self.size(across)
            )
            for array, labels, down, across in zip(
                self.arrays, self.inputs, (rows, summed), (summed, columns), strict=True
            )
        ]
        shape, labels = [*leading, self.size(rows), self.size(columns)], [*batch, *rows, *columns]
        product = library_result(np.matmul, tuple(matrices), {}, shape, self.dtype)
        product = product.reshape([self.extents[label] for label in labels])
        product = product.transpose([labels.index(label) for label in self.output])
        return fresh(read(product), product._order, scalar=True)
