"""The one form of `@`, `dot`, `tensordot` and `einsum`: operands with a label on each axis.

A thin contraction is a sum of products, which fuses with its neighbours. A large one is a `matmul`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedsl.graph.dtypes import FLOAT32, FLOAT64, DType, widened
from fusedsl.graph.node import REUSED
from fusedsl.graph.views import Coordinate, along
from fusedsl.tracing.arrays import current, fresh, read, viewed
from fusedsl.tracing.numbers import as_size, force
from fusedsl.tracing.rules.library import library_result
from fusedsl.tracing.rules.table import fusable

# BLAS wins where it can use each element many times. benchmarks/contractions.py measures these limits.
MAX_THIN_MATRIX = 16  # elements of the smaller side of the product, counting its summed axis
MAX_WRITTEN_OUT = 4  # terms of a sum that needs no loop, so that each operand is loaded once
MAX_SMALL_PRODUCT = 128  # multiplications for one matrix of a batch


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
        depth, session = self.size(self.summed), current()
        if self.dtype.kind == "c" or self.size(list(self.extents)) == 0:
            return bool(rows * columns == 1)
        device = session.common_device([read(each).node for each in self.arrays]) or session.default_device
        if device == "cpu" and self.dtype not in (FLOAT32, FLOAT64) and not session.executor.deferrer:
            return True  # NumPy has no BLAS for these
        if rows == 1 or columns == 1 or rows * columns * depth <= MAX_SMALL_PRODUCT:
            return True
        return bool(rows * depth <= MAX_THIN_MATRIX or columns * depth <= MAX_THIN_MATRIX)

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
        return (np.sum(product, axes, wide) if axes else product[()]).astype(self.dtype)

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
