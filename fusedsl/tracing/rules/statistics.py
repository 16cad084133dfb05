"""Reductions that are composed from the primitive ones."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import part_of, widened
from fusedsl.tracing.arrays import as_array, fresh, read
from fusedsl.tracing.numbers import force
from fusedsl.tracing.rules.joining import cut
from fusedsl.tracing.rules.table import RULES, along_axis, axes_of, axis_of, deliver, rule, sample
from fusedsl.tracing.session import NotFusable


def _can_be_nan(array: Any) -> bool:
    """NumPy does not count bfloat16 as inexact, and its functions then treat it in odd ways."""
    if array.dtype.kind == "V":
        raise NotFusable(f"it has no rule for {array.dtype}")
    return array.dtype.kind in "fc"


def _without_nans(a: Any, filler: Any) -> Any:
    array = as_array(a)
    return np.where(np.isnan(array), array.dtype.type(filler), array) if _can_be_nan(array) else array


def _filling(function: Any, filler: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(_without_nans(a, filler), *args, **kwargs)


def _masking(function: Any, a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Any:
    array = as_array(a)
    if _can_be_nan(array):
        if not array.ndim:
            raise NotFusable("unlike a mean, it takes an axis of a 0-d array")
        where = ~np.isnan(array) if where is True else ~np.isnan(array) & where
    result = function(array, *args, where=where, **kwargs)
    ddof = kwargs.get("correction", kwargs.get("ddof", args[3] if len(args) > 3 else 0))
    if function is np.mean or not _can_be_nan(array) or (type(ddof) is int and not ddof):
        return result
    if kwargs.get("out") is not None or len(args) > 2:
        raise NotFusable("it takes ddof only by keyword, and with no `out`")
    count = np.sum(where, args[0] if args else kwargs.get("axis"), keepdims=kwargs.get("keepdims", False))
    return np.where(count > ddof, result, math.nan)[()]


def _extreme(
    function: Any, filler: float, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False
) -> Any:
    array = as_array(a)
    best = function(_without_nans(array, filler), axis, keepdims=keepdims)
    if _can_be_nan(array):
        best = np.where(np.isnan(array).all(axis, keepdims=keepdims), math.nan, best)[()]
    return deliver(best, out)


def _position(function: Any, filler: float, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    array = as_array(a)
    best = function(_without_nans(array, filler), axis, keepdims=keepdims)
    if not _can_be_nan(array):
        return best
    all_nan = read(np.isnan(array).all(axis, keepdims=keepdims))
    return fresh(read(best).checked(all_nan, ValueError, "All-NaN slice encountered"), scalar=True)


for _name, _filler in (("sum", 0), ("prod", 1), ("cumsum", 0), ("cumprod", 1)):
    RULES[getattr(np, "nan" + _name)] = functools.partial(_filling, getattr(np, _name), _filler)
for _name in ("mean", "var", "std"):
    RULES[getattr(np, "nan" + _name)] = functools.partial(_masking, getattr(np, _name))
for _name, _worst in (("min", math.inf), ("max", -math.inf)):
    RULES[getattr(np, "nan" + _name)] = functools.partial(_extreme, getattr(np, _name), _worst)
    RULES[getattr(np, "nanarg" + _name)] = functools.partial(_position, getattr(np, "arg" + _name), _worst)


@rule(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return deliver(np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims), out)


@rule(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if axis is None and not keepdims and not hasattr(np.count_nonzero(sample(a)), "dtype"):
        raise NotFusable("this version of NumPy gives a Python integer")
    return np.sum(as_array(a).astype(bool), axis, np.intp, keepdims=keepdims)


@rule(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False
) -> Any:
    array = as_array(a)
    if array.size == 0:
        raise NotFusable("it is given no elements")
    if weights is None:
        result = np.mean(array, axis, keepdims=keepdims)
        count = math.prod(array.shape[at] for at in axes_of(axis, array.ndim))
        return (result, np.full_like(result, count)[()]) if returned else result
    scale = as_array(weights)
    if scale.shape != array.shape:
        if (
            axis is None
            or scale.ndim != 1
            or not isinstance(axis, int)
            or scale.shape[0] != array.shape[axis]
        ):
            raise NotFusable("its weights do not lie along one axis")
        scale = np.broadcast_to(along_axis(scale, axis_of(axis, array.ndim), array.ndim), array.shape)
    dtype = np.result_type(array.dtype, scale.dtype, *([] if _can_be_nan(array) else [float]))
    total = np.sum(scale, axis, dtype, keepdims=keepdims)
    total = fresh(
        read(total).checked(read(total == 0), ZeroDivisionError, "Weights sum to zero, can't be normalized"),
        scalar=True,
    )
    result = np.sum(np.multiply(array, scale, dtype=dtype), axis, keepdims=keepdims) / total
    return (result, total) if returned else result


@rule(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    array, order = as_array(x), force(ord)
    array = array if _can_be_nan(array) else array.astype(float)
    dtype = part_of(array.dtype)
    over = {"axis": axis, "keepdims": keepdims}
    if order == 2:
        parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
        squares = functools.reduce(np.add, [np.square(part, dtype=widened(dtype)) for part in parts])
        return np.sqrt(np.sum(squares, **over)).astype(dtype)
    if not isinstance(order, int | float) or array.size == 0:
        raise NotFusable("this order, or an empty array, is not covered")
    if math.isinf(order):
        return (np.max if order > 0 else np.min)(abs(array), **over)
    if order in (0, 1):
        return np.sum(abs(array) if order else (array != 0).astype(dtype), **over)
    return np.sum(abs(array) ** order, **over) ** (1 / order)


@rule(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    array, order = as_array(x), force(ord)
    axes = axes_of(axis, array.ndim)
    if (order is None and (axis is None or len(axes) in (1, 2))) or (len(axes) == 2 and order == "fro"):
        return vector_norm(array, axis=axis, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(array, axis=axis, keepdims=keepdims, ord=order)
    if len(axes) != 2 or order not in (1, -1, math.inf, -math.inf) or array.size == 0:
        raise NotFusable("this matrix norm is not covered")
    sums = vector_norm(array, axis=axes[math.isinf(order)], keepdims=True, ord=1)
    return (np.max if order > 0 else np.min)(sums, axes, keepdims=keepdims)


@rule(np.trace)
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@rule(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    values = as_array(y)
    along = axis_of(axis, values.ndim)
    if x is not None:
        points = as_array(x)
        is_vector = points.ndim == 1
        dx = along_axis(np.diff(points), along, values.ndim) if is_vector else np.diff(points, axis=axis)
    return np.sum(dx * (cut(values, along, 1) + cut(values, along, 0, -1)) / 2.0, along)
