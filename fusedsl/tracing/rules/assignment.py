"""Writing by index: slices as updates, masks and single places as `where`, and the rest as scatters."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import BOOL, FLOAT64, DType, is_float
from fusedsl.graph.terms import Term
from fusedsl.tracing import methods
from fusedsl.tracing.arrays import (
    as_array,
    can_write,
    current,
    fresh,
    read,
    require_writeable,
    term_of,
    write,
)
from fusedsl.tracing.numbers import compute, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules import creation, library, scatters
from fusedsl.tracing.rules.creation import positions
from fusedsl.tracing.rules.indexing import (
    array_axes,
    basic_view,
    gather,
    in_bounds,
    is_mask,
    key_entries,
    require_fit,
    with_positions,
)
from fusedsl.tracing.rules.table import along_axis, axis_of, is_known, known_values, rule, sample, unless
from fusedsl.tracing.session import NotFusable


def _stored(value: Any, dtype: DType) -> Term:
    """A value that is assigned through a mask or an index array."""
    if type(value) not in (list, tuple):
        return term_of(value, dtype)
    try:
        return read(creation.array(value, dtype))
    except OverflowError:
        raise NotFusable("NumPy stores the items before the one that does not fit") from None


def _stored_by_slice(value: Any, dtype: DType) -> Term:
    """Here NumPy checks that a NumPy scalar fits a signed type, as it does a Python number."""
    is_scalar = value._is_scalar if is_proxy(value) else isinstance(peek(value), np.generic)
    if not is_scalar or dtype.kind != "i" or np.can_cast(value.dtype, dtype):
        return _stored(value, dtype)
    if value.dtype.kind == "c":
        raise NotFusable("it stores a complex number as an integer")
    if not is_proxy(value):
        return term_of(compute(int, value), dtype)
    limits, term = np.iinfo(dtype), read(value)
    if is_float(term.dtype):
        term = term.cast(FLOAT64).apply("trunc")
        term = term.checked(term.is_nan(), ValueError, "cannot convert float NaN to integer")
        outside = (term < float(limits.min)) | (term >= -float(limits.min))
    else:
        outside = read((value < limits.min) | (value > limits.max))
    return term.checked(outside, OverflowError, f"a value is out of bounds for {dtype}").cast(dtype)


def _write_where(view: Any, chosen: Any, term: Term) -> None:
    write(view, read(chosen).stretched(view._shape).where(term.stretched(view._shape), read(view)))


def _hits(view: Any, axis: int, index: Any) -> Any:
    """True where the position along `axis` is `index`, which broadcasts against `view`."""
    extent = view.shape[axis]
    return fresh(in_bounds(index, extent)) == along_axis(positions(extent), axis, view.ndim)


@rule(operator.setitem)
def setitem(array: Any, key: Any, value: Any) -> None:
    require_writeable(array)
    entries = key_entries(array, key)
    view = basic_view(array, entries)
    arrays, axes = [entry for entry in entries if is_proxy(entry)], array_axes(entries)
    value_rank = (
        len(_stored(value, view.dtype).node.shape) if type(value) in (list, tuple) else np.ndim(value)
    )
    if not any(each.ndim for each in arrays):  # slices and single places
        if value_rank > view.ndim - len(arrays) and (arrays or not view.ndim or not is_proxy(value)):
            raise NotFusable("its value has more axes than its target")
        term = _stored_by_slice(value, view.dtype)
        if not arrays:
            return write(view, term)
        scatters.refuse_if_sparse(view, 1, math.prod(view.shape[axis] for axis in axes), is_scatter=False)
        rest = [extent for axis, extent in enumerate(view.shape) if axis not in axes]
        spread: Any = np.expand_dims(np.broadcast_to(fresh(term), rest), axes)
        hits = [_hits(view, axis, index) for index, axis in zip(arrays, axes, strict=True)]
        return _write_where(view, functools.reduce(operator.and_, hits), read(spread))
    if len(arrays) == 1 and is_mask(arrays[0]):
        require_fit(arrays[0], view.shape[axes[0] :])
        trailing = view.ndim - axes[0] - arrays[0].ndim
        stays_in_place = not any(is_number(entry) for entry in entries)
        if value_rank <= (trailing if stays_in_place else 0):
            return _write_where(view, arrays[0][(..., *[None] * trailing)], _stored(value, view.dtype))
        if value_rank == trailing + 1 and stays_in_place and not axes[0] and view.size != 0:
            return _fill_in_turn(view, arrays[0], fresh(_stored(value, view.dtype)))
        if is_known(arrays[0]):
            return setitem(array, with_positions(key, known_values(arrays[0])), value)
    elif _is_one_per_row(view, entries) and value_rank <= 1:
        scatters.refuse_if_sparse(view, 1, view.shape[1], is_scatter=False)
        column = fresh(_stored(value, view.dtype).stretched(view._shape[:1]))[:, None]
        return _write_where(view, _hits(view, 1, arrays[1][:, None]), read(column))
    return scatters.assign(array, key, value, _stored(value, view.dtype))


def _fill_in_turn(view: Any, mask: Any, values: Any) -> None:
    """The chosen places, in C order, take one row of `values` each."""
    count, trailing = values.shape[0], view.ndim - mask.ndim
    if count == 0 or current().executor.deferrer:
        return library.mutate(operator.setitem, view, mask, values)
    if count != 1:
        turns: Any = np.cumsum(mask)
        mismatch = "shape mismatch: the mask does not choose as many places as there are values"
        turns = unless(turns[-1] != count, mismatch, turns)
        values = gather(values, [read(np.clip(turns - 1, 0, count - 1).reshape(mask.shape))])
    return _write_where(view, mask[(..., *[None] * trailing)], read(values))


def _is_one_per_row(view: Any, entries: Sequence[Any]) -> bool:
    """`a[np.arange(n), columns]`, in which no two indices can meet."""
    if len(entries) != 3 or entries[2] is not ... or not all(map(is_proxy, entries[:2])):
        return False
    rows, columns = entries[:2]
    if read(rows).node.op != "iota" or is_mask(columns) or view.size == 0:
        return False
    return bool(rows.shape == columns.shape == view.shape[:1])


@rule(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if not is_proxy(arr) or not is_proxy(indices) or axis is None or indices.dtype.kind not in "iu":
        raise NotFusable("these arguments are not covered")
    axis = axis_of(axis, arr.ndim)
    one_per_line = (*arr.shape[:axis], 1, *arr.shape[axis + 1 :])
    if indices.shape != one_per_line or arr.size == 0:
        if indices.ndim != arr.ndim:
            raise ValueError("`indices` and `arr` must have the same number of dimensions")
        lines = (along_axis(positions(extent), at, arr.ndim) for at, extent in enumerate(arr.shape))
        return setitem(arr, tuple(indices if at == axis else line for at, line in enumerate(lines)), values)
    scatters.refuse_if_sparse(arr, 1, arr.shape[axis], is_scatter=False)
    term = _stored(values, arr.dtype).stretched(indices._shape)
    return _write_where(arr, _hits(arr, axis, indices), term)


@rule(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    if not is_proxy(a) or a.ndim != 2 or np.shape(val) not in ((), a.shape[:1]):
        raise NotFusable("it is given no matrix, or repeats its values")
    if is_proxy(val) and val._storage is a._storage:
        raise NotFusable("its values may lie on the diagonal that it writes")
    scatters.refuse_if_sparse(a, 1, a.shape[1], is_scatter=False)
    rows, values = positions(a.shape[0])[:, None], fresh(_stored(val, a.dtype))
    _write_where(a, rows == positions(a.shape[1]), read(values[:, None] if values.ndim else values))


@rule(methods.fill)
def fill(array: Any, value: Any) -> None:
    if np.ndim(value) or array._is_scalar:
        raise NotFusable("it is given a sequence, or fills a scalar")
    setitem(array, ..., value)


@rule(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    source = src if is_number(src) else as_array(src)
    if not is_proxy(dst) or dst._is_scalar or as_array(where).dtype != BOOL:
        raise NotFusable("these arguments are not covered")
    if src is dst or not can_write(dst):
        raise NotFusable("NumPy checks nothing if it copies an array to itself")
    np.copyto(np.empty((1,) * np.ndim(source), dst.dtype), sample(source), casting)
    term = creation.cast_filler(source, dst.dtype).stretched(dst._shape)
    write(dst, term if where is True else read(as_array(where)).stretched(dst._shape).where(term, read(dst)))


def _fill_chosen(a: Any, mask: Any, values: Any) -> None:
    if not is_proxy(a) or a._is_scalar or np.shape(mask) != a.shape:
        raise NotFusable("its mask has another shape than its array")
    _write_where(a, as_array(mask).astype(bool), term_of(values, a.dtype))


@rule(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    if not is_number(vals):
        raise NotFusable("it takes its values in turn")
    _fill_chosen(arr, mask, vals)


@rule(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    fits = is_proxy(values) and values.shape in ((), np.shape(a)) and np.can_cast(values.dtype, a.dtype)
    if not is_number(values) and not fits:
        raise NotFusable("it repeats or narrows its values")
    _fill_chosen(a, mask, values)
