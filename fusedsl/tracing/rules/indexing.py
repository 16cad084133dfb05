"""Reading by index: slices as views, and integer arrays as gathers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import BOOL, INT64
from fusedsl.graph.ranges import is_always_below
from fusedsl.graph.terms import Term
from fusedsl.graph.views import Coordinate, along
from fusedsl.tracing.arrays import as_array, current, fresh, read, user_number, viewed
from fusedsl.tracing.numbers import as_size, force, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.creation import positions
from fusedsl.tracing.rules.table import along_axis, axis_of, deliver, integer, is_known, known_values, rule
from fusedsl.tracing.session import NotFusable

_ALL = slice(None)
_BAD_INDEX = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean "
    "arrays are valid indices"
)


def _entry(item: Any) -> Any:
    if item is None or item is ... or type(item) is slice:
        return item
    if is_number(item) and not isinstance(peek(item), bool | np.bool_):
        if not isinstance(peek(item), int | np.integer):
            raise IndexError(_BAD_INDEX)
        return integer(item)
    array = as_array(np.zeros(0, int) if type(item) is list and not item else item)
    if array.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if array.dtype == BOOL and not array.ndim:
        raise NotFusable("it has a 0-d boolean index")
    return array


def key_entries(array: Any, key: Any) -> list[Any]:
    """The key's items, with exactly one ellipsis, which stands for no axis."""
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(entry.ndim if is_mask(entry) else entry is not None and entry is not ... for entry in entries)
    if used > array.ndim:
        raise IndexError(
            f"too many indices for array: array is {array.ndim}-dimensional, but {used} were indexed"
        )
    at = ellipses[0] if ellipses else len(entries)
    return [*entries[:at], ..., *[_ALL] * (array.ndim - used), *entries[at + 1 :]]


def is_mask(entry: Any) -> bool:
    return is_proxy(entry) and entry.dtype == BOOL


def _slice(piece: slice, extent: Any) -> tuple[Any, int, Any]:
    """Start, step and length."""
    step = 1 if piece.step is None else force(integer(piece.step))
    if not step:
        raise ValueError("slice step cannot be zero")
    if piece.start is None and piece.stop is None and abs(step) == 1:
        return 0 if step > 0 else extent - 1, step, extent
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        bound = integer(bound)
        return max(bound + extent, low) if bound < 0 else min(bound, high)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clamped(piece.start, first), clamped(piece.stop, last)
    span = stop - start if step > 0 else start - stop
    if piece.start is not None or piece.stop is not None:
        span = max(span, 0)
    return start, step, span if abs(step) == 1 else (span + abs(step) - 1) // abs(step)


def basic_view(array: Any, entries: Sequence[Any]) -> Any:
    """The view that slices and integers give. An axis indexed by an array stays whole."""
    coordinates: list[Coordinate] = []
    shape: list[Any] = []
    extents = array.shape
    for entry in entries:
        if entry is None:
            shape.append(1)
        elif is_proxy(entry) or type(entry) is slice:
            for _ in range(entry.ndim if is_mask(entry) else 1):
                start, step, length = _slice(_ALL if is_proxy(entry) else entry, extents[len(coordinates)])
                coordinates.append(along(len(shape), as_size(start), step))
                shape.append(as_size(length))
        elif entry is not ...:
            extent = extents[len(coordinates)]
            if not -extent <= entry < extent:
                raise IndexError(
                    f"index {peek(entry)} is out of bounds for axis {len(coordinates)} "
                    f"with size {peek(extent)}"
                )
            coordinates.append(Coordinate(as_size(entry + extent if entry < 0 else entry)))
    return viewed(array, tuple(coordinates), tuple(shape))


def array_axes(entries: Sequence[Any]) -> list[int]:
    """For each array in a key, its first axis in the view that `basic_view` gives."""
    axes, axis = [], 0
    for entry in entries:
        if is_proxy(entry):
            axes.append(axis)
        axis += entry.ndim if is_mask(entry) else is_proxy(entry) or entry is None or type(entry) is slice
    return axes


def in_bounds(indices: Any, extent: Any) -> Term:
    """Indices from 0 up. A bad one makes the call raise, and reads element 0 meanwhile."""
    index = read(indices).cast(INT64)
    if is_always_below(current(), index.node, as_size(extent)):
        return index  # on a GPU, a check would make the host wait
    size = user_number(extent, INT64)
    wrapped = (index < 0).where(index + size, index)
    outside = (wrapped < 0) | (wrapped >= size)
    return outside.where(0, wrapped).checked(outside, IndexError, "an index in an array is out of bounds")


def gather(array: Any, indices: Sequence[Term]) -> Any:
    """Index the leading axes of `array` with terms that are in bounds."""
    session = current()
    try:
        shape = session.broadcast_shapes(*(index.node.shape for index in indices))
    except ValueError as error:
        raise IndexError(f"shape mismatch: indexing arrays: {error}") from None
    if not session.facts.is_empty(shape) and session.facts.is_empty(array._shape[: len(indices)]):
        raise IndexError("an index is out of bounds for an axis with size 0")
    nodes = [read(array).node, *(index.stretched(shape).node for index in indices)]
    node = session.node("gather", nodes, shape + array._shape[len(indices) :], array.dtype)
    return fresh(Term(session, node), scalar=True)


def gather_along(array: Any, index: Term, axis: int) -> Any:
    """`np.take`, with indices that are in bounds."""
    rank = len(index.node.shape)
    result = gather(np.moveaxis(array, axis, 0), [index])
    moved: Any = np.moveaxis(result, range(rank), range(axis, axis + rank))
    return fresh(read(moved), scalar=True)


def require_fit(mask: Any, extents: Sequence[Any]) -> None:
    for axis, (own, extent) in enumerate(zip(mask.shape, extents, strict=False)):
        if own != extent:
            if own == 0:
                raise NotFusable("its mask is empty, which NumPy accepts at any length")
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis}; size of axis is "
                f"{peek(extent)} but size of corresponding boolean axis is {peek(own)}"
            )


def with_positions(key: Any, mask: Any) -> tuple[Any, ...]:
    """The key with integer arrays in place of its one mask."""
    items = key if isinstance(key, tuple) else (key,)
    at = next(at for at, item in enumerate(items) if is_mask(_entry(item)))
    return (*items[:at], *mask.nonzero(), *items[at + 1 :])


def stays_in_place(key: Any) -> bool:
    """Whether nothing comes between a key's arrays and integers. If not, NumPy puts their axes first."""
    items = enumerate(key if isinstance(key, tuple) else (key,))
    advanced = [at for at, item in items if item is not None and item is not ... and type(item) is not slice]
    return not advanced or advanced[-1] - advanced[0] < len(advanced)


@rule(operator.getitem)
def getitem(array: Any, key: Any) -> Any:
    entries = key_entries(array, key)
    view = basic_view(array, entries)
    arrays, axes = [entry for entry in entries if is_proxy(entry)], array_axes(entries)
    items = key if isinstance(key, tuple) else (key,)
    has_ellipsis = any(item is ... for item in items)
    if not arrays:
        return view if view.ndim or has_ellipsis else fresh(read(view), scalar=True)
    for entry, axis in zip(arrays, axes, strict=True):
        if is_mask(entry):
            require_fit(entry, view.shape[axis:])
            if len(arrays) == 1 and is_known(entry):
                return getitem(array, with_positions(key, known_values(entry)))
            raise NotFusable("the length of a boolean selection depends on the data")
    if (
        any(entry._is_scalar for entry in arrays)
        and not any(entry.ndim for entry in arrays)
        and view.ndim > len(arrays)
    ):
        raise NotFusable("it is a view at a place that depends on the data")
    if any(extent == 0 for axis, extent in enumerate(view.shape) if axis not in axes):
        raise NotFusable("versions of NumPy differ on checking the indices of an empty result")
    indices = [in_bounds(entry, view.shape[axis]) for entry, axis in zip(arrays, axes, strict=True)]
    result = gather(np.moveaxis(view, axes, range(len(axes))), indices)
    rank = result.ndim - (view.ndim - len(arrays))
    if not stays_in_place(key) or not axes[0]:
        return result
    return fresh(read(np.moveaxis(result, range(rank), range(axes[0], axes[0] + rank))))


@rule(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    array, index = np.atleast_1d(as_array(a)), as_array(indices)
    if index.dtype.kind not in "biu" or mode not in ("raise", "wrap", "clip"):
        raise NotFusable("these indices or this mode are not covered")
    array, axis = (np.ravel(array), 0) if axis is None else (array, axis_of(axis, array.ndim))
    if array.size == 0:
        raise NotFusable("whether NumPy checks the indices into an empty array depends on its other axes")
    extent, index = array.shape[axis], index.astype(np.int64)
    if mode == "raise":
        safe = in_bounds(index, extent)
    else:
        safe = read(index % extent if mode == "wrap" else np.clip(index, 0, extent - 1))
    return deliver(gather_along(array, safe, axis), out)


@rule(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    array, index = as_array(arr), as_array(indices)
    array, axis = (np.ravel(array), 0) if axis is None else (array, axis_of(axis, array.ndim))
    if index.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if index.ndim != array.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    terms = [
        in_bounds(index, extent) if at == axis else read(along_axis(positions(extent), at, array.ndim))
        for at, extent in enumerate(array.shape)
    ]
    return gather(array, terms)
