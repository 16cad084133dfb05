"""Writing through index arrays, by assignment or by `ufunc.at`, where several indices may meet."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from fusedsl.graph.dtypes import INT32, INT64, DType, is_float, widened
from fusedsl.graph.terms import Term
from fusedsl.tracing.arrays import (
    as_array,
    current,
    fresh,
    is_in_memory,
    may_leave_to_numpy,
    read,
    require_writeable,
    write,
)
from fusedsl.tracing.numbers import as_size, is_number
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules import indexing, library
from fusedsl.tracing.rules.creation import positions
from fusedsl.tracing.rules.table import fusable
from fusedsl.tracing.session import NotFusable

# A kernel passes over its whole target. NumPy is quicker where it writes under a sixteenth of a large one,
# and under a third if the kernel is a scatter, which takes more passes, into an array that exists already.
SPARSE_SHARE, SPARSE_SHARE_IN_MEMORY, MIN_SPARSE_SIZE = 16, 3, 1 << 16
ROW_AT_WEIGHT = 4  # NumPy's `ufunc.at` is so many times as slow on rows
AT_UFUNCS = (np.add, np.subtract, np.maximum, np.minimum, np.logical_or, np.logical_and)


def scattered(op: str, bins: Any, values: Any, count: Any) -> Any:
    """The primitive `op` on arrays."""
    return fresh(read(values).scattered(op, read(bins), as_size(count)))


def refuse_if_sparse(view: Any, written: Any, places: Any, *, is_scatter: bool = True) -> None:
    """For a write to so many of its places. Without a scatter, it is free where `view` is computed anyway."""
    if not may_leave_to_numpy(view):
        return
    is_large = (is_scatter or is_in_memory(view)) and view.size >= MIN_SPARSE_SIZE
    share = SPARSE_SHARE_IN_MEMORY if is_scatter and is_in_memory(view) else SPARSE_SHARE
    if is_large and written * share < places:
        raise NotFusable("it writes so few places that NumPy, which needs no pass over the array, is quicker")


def flat_index(indices: list[Any], extents: list[Any]) -> Any:
    flat = indices[0]
    for index, extent in zip(indices[1:], extents[1:], strict=True):
        flat = flat * extent + index
    return flat


class Places(NamedTuple):
    """What a key with index arrays selects."""

    view: Any  # of the target, with the indexed axes first
    rank: int  # of those axes
    flat: Any  # for each index, its position among them
    axis: int  # where NumPy puts the axes of `flat` among the others

    @classmethod
    def of(cls, array: Any, key: Any, *, folds: bool = False) -> Places | None:
        """None for a key that is left to a library."""
        entries = indexing.key_entries(array, key)
        arrays, axes = [entry for entry in entries if is_proxy(entry)], indexing.array_axes(entries)
        view = indexing.basic_view(array, entries)
        if not arrays or any(map(indexing.is_mask, arrays)) or view.size == 0 or current().executor.deferrer:
            return None
        try:
            shape = np.broadcast_arrays(*arrays)[0].shape
        except ValueError as error:
            raise IndexError(f"shape mismatch: indexing arrays: {error}") from None
        extents = [view.shape[axis] for axis in axes]
        weight = ROW_AT_WEIGHT if folds and view.ndim > len(axes) else 1
        refuse_if_sparse(view, math.prod(shape) * weight, math.prod(extents))
        if math.prod(shape) == 0:
            return None
        indices = [fresh(indexing.in_bounds(*pair)) for pair in zip(arrays, extents, strict=True)]
        front = np.moveaxis(view, axes, range(len(axes)))
        return cls(front, len(axes), flat_index(indices, extents), axes[0] * indexing.stays_in_place(key))

    @property
    def rest(self) -> tuple[Any, ...]:
        return tuple(self.view.shape[self.rank :])

    def arranged(self, values: Any) -> Any:
        """Values for these places, with the axes of `flat` first."""
        shape = (*self.rest[: self.axis], *self.flat.shape, *self.rest[self.axis :])
        own = range(self.flat.ndim)
        spread = fresh(read(values).stretched(tuple(map(as_size, shape))))
        return np.moveaxis(spread, [self.axis + axis for axis in own], own)

    def assign(self, values: Any) -> None:
        """Each place finds the last index that names it, and fetches that one's value."""
        count, extents = self.flat.size, self.view.shape[: self.rank]
        turns = positions(count).astype(INT32 if count < 2**31 else INT64).reshape(self.flat.shape)
        last = scattered("scatter_max", self.flat, turns, math.prod(extents)).reshape(extents)
        rows = self.arranged(values).reshape(count, *self.rest)
        new = indexing.gather(rows, [read(np.maximum(last, 0)).cast(INT64)])
        is_named = (last >= 0)[(..., *[None] * len(self.rest))]
        write(self.view, read(is_named).where(read(new), read(self.view)))

    def folded(self, op: str, values: Term) -> Term:
        """For each element of the view, the fold of the values that go to it."""
        if values.dtype.kind == "c":
            return self.folded(op, values.real).plus_imaginary(self.folded(op, values.imag))
        bins, width = self.flat, math.prod(self.rest)
        if self.rest:
            bins = bins[(..., *[None] * len(self.rest))] * width + positions(width).reshape(self.rest)
        return read(
            scattered(op, bins, self.arranged(fresh(values)), self.view.size).reshape(self.view.shape)
        )


def assign(array: Any, key: Any, value: Any, term: Term) -> None:
    """`array[key] = value`, of which `term` is the converted form."""
    places = Places.of(array, key)
    if places is None:
        return library.mutate(operator.setitem, array, key, value)
    values = fresh(term)
    while values.ndim > places.flat.ndim + len(places.rest) and values.shape[0] == 1:
        values = values[0, ...]
    return places.assign(values)


def _computed_type(ufunc: np.ufunc, own: DType, given: DType) -> DType | None:
    """NumPy converts back to the array's type after each step. None where that would change the result."""
    common = fusable(np.result_type(own, given))
    if own.kind == "b" or ufunc in (np.logical_or, np.logical_and):
        return INT32 if own.kind == given.kind == "b" and ufunc is not np.subtract else None
    if ufunc in (np.add, np.subtract) and own.kind in "iu":
        return INT64 if common.kind in "iu" else None
    if own.kind in "iu":
        return INT64 if np.can_cast(common, INT64) else None
    if own.kind == "c":
        return common if ufunc in (np.add, np.subtract) else None
    return widened(common) if is_float(common) else None


def _fits(given: Any, source: DType, target: DType) -> bool:
    if is_number(given) and source.kind in "iu":
        return bool(np.iinfo(target).min <= given <= np.iinfo(target).max)
    return np.can_cast(source, target)


def ufunc_at(ufunc: np.ufunc, a: Any, indices: Any, *operands: Any) -> None:
    dtype = places = None
    if ufunc in AT_UFUNCS and is_proxy(a) and len(operands) == 1 and not a._is_scalar:
        values = as_array(operands[0])
        dtype = _computed_type(ufunc, a.dtype, values.dtype)
        is_minimum = ufunc in (np.minimum, np.logical_and)
        is_sum = ufunc in (np.add, np.subtract) and a.dtype.kind != "b"
        if not is_sum and a.dtype.kind in "iu" and not _fits(operands[0], values.dtype, a.dtype):
            dtype = None
        require_writeable(a)
        places = None if dtype is None else Places.of(a, indices, folds=True)
    if places is None or dtype is None or values.ndim > places.flat.ndim + len(places.rest):
        return library.mutate(ufunc.at, a, indices, *operands)
    old, new = places.view.astype(dtype), values.astype(dtype)
    if is_sum:
        result = old + fresh(places.folded("scatter_sum", read(-new if ufunc is np.subtract else new)))
    else:
        turned = (operator.neg if dtype.kind == "f" else operator.invert) if is_minimum else operator.pos
        result = turned(np.maximum(turned(old), fresh(places.folded("scatter_max", read(turned(new))))))
    return write(places.view, read(result).cast(a.dtype))
