"""The reductions and scans that are primitives, with mean, variance and standard deviation."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import BOOL, FLOAT64, INT64, DType, is_float, part_of, widened
from fusedsl.graph.primitives import FOLDS, IDENTITIES
from fusedsl.graph.terms import Term
from fusedsl.graph.views import along, as_order
from fusedsl.tracing.arrays import (
    as_array,
    fresh,
    is_in_memory,
    may_leave_to_numpy,
    read,
    term_of,
    user_number,
)
from fusedsl.tracing.numbers import compute, is_number, named
from fusedsl.tracing.rules.library import library_result
from fusedsl.tracing.rules.table import RULES, axes_of, axis_of, deliver, fusable, rule
from fusedsl.tracing.session import NotFusable

MIN_SEARCHED, MIN_SEARCHED_ROW = 1 << 16, 64  # elements of a mask whose `argmax` NumPy finds sooner
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_FOLD_OF = {ufunc: op for op, ufunc in _UFUNCS.items()}
_FOLD_OF_BOOLEANS: dict[Any, str] = {np.bitwise_or: "any", np.bitwise_and: "all"}
_SKIPPING_NANS: dict[Any, Any] = {np.fmax: np.nanmax, np.fmin: np.nanmin}
REDUCING_UFUNCS = (*_FOLD_OF, *_FOLD_OF_BOOLEANS, *_SKIPPING_NANS)
ACCUMULATING_UFUNCS = tuple(_FOLD_OF)
_ABSENT: Any = object()  # `initial=None` has a meaning of its own
_ON_BOOLEANS = {"sum": "any", "max": "any", "prod": "all", "min": "all"}


class Reducing:
    """One array and the axes that it is reduced over."""

    def __init__(self, array: Any, axis: Any, keepdims: Any, where: Any = True) -> None:
        self.array, self.keepdims = as_array(array), bool(keepdims)
        rank = self.array.ndim
        if isinstance(axis, list | range | bool):
            raise TypeError(f"{type(axis).__name__!r} object cannot be interpreted as an axis")
        self.axes = () if not rank and axis in (0, -1) else tuple(sorted(axes_of(axis, rank)))
        self.kept = [axis for axis in range(rank) if axis not in self.axes]
        self.length = math.prod(self.array.shape[axis] for axis in self.axes)
        self.mask = None
        if where is not True:
            if as_array(where).dtype != BOOL or np.ndim(where) > rank:
                raise NotFusable("its `where` is not boolean, or has too many axes")
            self.mask = read(as_array(where)).stretched(self.array._shape)

    def fold(self, op: str, term: Term, filler: Any = 0) -> Term:
        """`filler` stands in for the elements that `where=` leaves out."""
        if term.dtype.kind == "c":
            if op != "sum":
                raise NotFusable("of the reductions, only sums take complex numbers")
            return self.fold(op, term.real).plus_imaginary(self.fold(op, term.imag))
        return (term if self.mask is None else self.mask.where(term, filler)).reduced(op, self.axes)

    def count(self, dtype: DType, ddof: Any = 0) -> Term:
        """The number of elements in each result, less `ddof` but not below zero."""
        if self.mask is None and is_number(ddof):
            count = (
                self.length if type(ddof) is int and not ddof else compute(_at_least_zero, self.length - ddof)
            )
            return user_number(named(count, "count"), dtype)
        total = (
            self.count(dtype) if self.mask is None else self.fold("sum", self.mask.cast(INT64)).cast(dtype)
        )
        return (total - term_of(ddof, dtype)).apply("maximum", 0)

    def restored(self, term: Term) -> Term:
        """With the reduced axes back, each of length 1."""
        shape = tuple(n if axis in self.kept else 1 for axis, n in enumerate(self.array._shape))
        return term.moved("view", shape, tuple(map(along, self.kept)))

    def result(self, term: Term, out: Any) -> Any:
        order = self.array._order
        if self.keepdims:
            return deliver(fresh(self.restored(term), order, scalar=True), out)
        order = order and as_order([self.kept.index(axis) for axis in order if axis in self.kept])
        return deliver(fresh(term, order, scalar=True), out)

    def require_elements(self, message: str) -> None:
        if self.length == 0:
            raise ValueError(message)


def _at_least_zero(count: Any) -> float:
    return max(float(count), 0.0)


@functools.cache
def _result_type(function: Any, dtype: DType, requested: DType | None) -> DType:
    return fusable(function(np.ones(1, dtype), dtype=requested).dtype)


def _requested(dtype: Any) -> DType | None:
    return None if dtype is None else fusable(dtype)


def _fold(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _ABSENT,
    where: Any = True,
) -> Any:
    ufunc, over = _UFUNCS[op], Reducing(a, axis, keepdims, where)
    result_type = _result_type(ufunc.reduce, over.array.dtype, _requested(dtype))
    if initial is None and op not in ("min", "max"):
        raise NotFusable("initial=None is not covered")
    initial = None if initial is _ABSENT else initial
    if op == "sum" and is_number(initial) and initial == 0 and compute(_is_negative, initial):
        raise NotFusable("initial=-0.0 is not covered")  # a kernel's sum starts from +0.0
    if np.ndim(initial):
        raise NotFusable("its `initial` is no scalar")
    if op in ("min", "max") and initial is None:
        over.require_elements(
            f"zero-size array to reduction operation {ufunc.__name__} which has no identity"
        )
        if over.mask is not None:
            raise ValueError(
                f"reduction operation '{ufunc.__name__}' does not have an identity, so to use a where "
                "mask one has to specify 'initial'"
            )
    start = None if initial is None else term_of(initial, result_type).cast(widened(result_type))
    filler = IDENTITIES.get(op, start)
    if result_type == BOOL:
        op = _ON_BOOLEANS.get(op, op)
    if start is not None and over.length == 0:
        total = start.stretched(tuple(over.array._shape[axis] for axis in over.kept))
    else:
        total = over.fold(op, read(over.array).cast(result_type).cast(widened(result_type)), filler)
        if start is not None:
            total = (
                read(fresh(total) + fresh(start))
                if total.dtype.kind == "c"
                else total.apply(FOLDS[op], start)
            )
    return over.result(total.cast(result_type), out)


def _without_dtype(op: str, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _fold(op, a, axis, None, *args, **kwargs)


def _is_long_stored_mask(over: Reducing) -> bool:
    """NumPy stops at the first true or false value of each of its rows, and a kernel reads them all."""
    mask = over.array
    if mask.dtype != BOOL or not (may_leave_to_numpy(mask) and is_in_memory(mask)) or mask._order:
        return False
    length = math.prod(mask.shape[axis] for axis in over.axes)
    return bool(mask.ndim - 1 in over.axes and mask.size >= MIN_SEARCHED and length >= MIN_SEARCHED_ROW)


def _position(op: str, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    if isinstance(axis, tuple):
        raise TypeError("'tuple' object cannot be interpreted as an integer")
    over = Reducing(a, axis, keepdims)
    over.require_elements(f"attempt to get {op} of an empty sequence")
    if out is None and not over.keepdims and _is_long_stored_mask(over):
        shape = [extent for at, extent in enumerate(over.array.shape) if at not in over.axes]
        return library_result(getattr(np, op), (over.array, None if axis is None else -1), {}, shape, INT64)
    term = read(over.array)
    best = over.fold(op, term.cast(np.dtype(np.uint8) if term.dtype == BOOL else widened(term.dtype)))
    return deliver(fresh(over.restored(best) if over.keepdims else best, scalar=True), out)


for _op in _UFUNCS:
    RULES[getattr(np, _op)] = functools.partial(_fold if _op in ("sum", "prod") else _without_dtype, _op)
RULES[np.amin], RULES[np.amax] = RULES[np.min], RULES[np.max]
RULES[np.argmin], RULES[np.argmax] = (functools.partial(_position, op) for op in ("argmin", "argmax"))


def ufunc_reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _ABSENT,
    where: Any = True,
) -> Any:
    array, op = as_array(array), _FOLD_OF.get(ufunc)
    if array.dtype == BOOL and dtype is None:
        op = op or _FOLD_OF_BOOLEANS.get(ufunc)
    if op:
        return _fold(op, array, axis, dtype, out and out[0], keepdims, initial, where)
    if ufunc not in _SKIPPING_NANS or dtype is not None or initial is not _ABSENT or where is not True:
        raise NotFusable
    return _SKIPPING_NANS[ufunc](array, Reducing(array, axis, keepdims).axes, out and out[0], keepdims)


def _mean(over: Reducing, term: Term) -> Term:
    total, count = over.fold("sum", term), over.count(part_of(term.dtype))
    if term.dtype.kind != "c":
        return total / count
    # NumPy divides by `count + 0j`, so a part that is not finite makes the other NaN.
    return ((total.real + total.imag * 0) / count).plus_imaginary((total.imag - total.real * 0) / count)


def _averaging(a: Any, axis: Any, keepdims: Any, where: Any) -> Reducing:
    over = Reducing(a, axis, keepdims, where)
    axes_of(axis, over.array.ndim)  # unlike a sum, a mean of a 0-d array takes no axis
    return over


def _inexact_type(function: Any, array: Any, dtype: Any) -> DType:
    result_type = _result_type(function, array.dtype, _requested(dtype))
    if not is_float(part_of(result_type)):
        raise NotFusable("its dtype is an integer type")
    return result_type


@rule(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Any:
    over = _averaging(a, axis, keepdims, where)
    result_type = _inexact_type(np.mean, over.array, dtype)
    return over.result(_mean(over, read(over.array).cast(widened(result_type))).cast(result_type), out)


def _spread(
    function: Any,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    over = _averaging(a, axis, keepdims, where)
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    if (dtype is not None or mean is not None) and over.array.dtype.kind == "c":
        raise NotFusable("it takes no dtype or mean with complex numbers")
    model = over.array if mean is None else over.array - mean
    if mean is not None and (not is_float(model.dtype) or model.shape != over.array.shape):
        raise NotFusable("its `mean` is not of floats that fit the array")
    result_type = _inexact_type(np.var, model, dtype)
    if result_type.kind == "c":
        raise NotFusable("its dtype is complex")
    values = read(over.array)
    wide = FLOAT64 if part_of(model.dtype) == FLOAT64 else widened(result_type)
    squares = []
    for part in (values.real, values.imag) if values.dtype.kind == "c" else (values,):
        part = part.cast(wide)
        if over.mask is None and mean is None:
            squares.append(over.fold("squared_deviations", part))
        else:
            gaps = part - (over.restored(_mean(over, part)) if mean is None else term_of(mean, wide))
            squares.append(over.fold("sum", gaps * gaps))
    variance = functools.reduce(Term.__add__, squares) / over.count(
        wide, ddof if correction is None else correction
    )
    return over.result((variance.apply("sqrt") if function is np.std else variance).cast(result_type), out)


RULES[np.var], RULES[np.std] = functools.partial(_spread, np.var), functools.partial(_spread, np.std)


def _scan(op: str, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    array = as_array(a)
    if axis is None or not array.ndim:
        array, axis = np.ravel(array), axis or 0
    axis = axis_of(axis, array.ndim)
    result_type = _result_type(_UFUNCS[op].accumulate, array.dtype, _requested(dtype))
    term = read(array).cast(result_type).cast(widened(result_type))
    if result_type == BOOL:
        op, term = "max" if _ON_BOOLEANS.get(op, op) == "any" else "min", term.cast(np.dtype(np.uint8))
    if result_type.kind != "c":
        term = term.apply("cum" + op, attr=(axis,))
    elif op == "sum":
        term = term.real.apply("cumsum", attr=(axis,)).plus_imaginary(term.imag.apply("cumsum", attr=(axis,)))
    else:
        raise NotFusable("of the scans, only sums take complex numbers")
    return deliver(fresh(term.cast(result_type), array._order), out)


RULES[np.cumsum], RULES[np.cumprod] = functools.partial(_scan, "sum"), functools.partial(_scan, "prod")


def ufunc_accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    axes = axes_of(axis, np.ndim(array))
    if ufunc not in _FOLD_OF or len(axes) != 1:
        raise NotFusable
    return _scan(_FOLD_OF[ufunc], array, axes[0], dtype, out and out[0])


def _cumulative(
    op: str, x: Any, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: Any = False
) -> Any:
    array = np.atleast_1d(as_array(x))
    if axis is None and array.ndim > 1:
        raise ValueError("an array with more than one dimension needs an `axis`")
    axis = axis_of(axis or 0, array.ndim)
    result = _scan(op, array, axis, dtype)
    if include_initial:
        widths = [(int(at == axis), 0) for at in range(array.ndim)]
        result = np.pad(result, widths, constant_values=IDENTITIES[op])
    return deliver(result, out)


for _op in ("sum", "prod"):
    if hasattr(np, "cumulative_" + _op):  # from NumPy 2.1
        RULES[getattr(np, "cumulative_" + _op)] = functools.partial(_cumulative, _op)


def _is_negative(zero: Any) -> bool:
    return bool(np.signbit(np.real(zero)))
