"""Differences between neighbours, and short convolutions: sums of shifted views."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import widened
from fusedsl.tracing.arrays import as_array
from fusedsl.tracing.numbers import force
from fusedsl.tracing.rules.joining import concatenate, cut, slab
from fusedsl.tracing.rules.library import library_result
from fusedsl.tracing.rules.table import RULES, along_axis, axes_of, axis_of, fusable, rule
from fusedsl.tracing.session import NotFusable

MAX_TAPS = 16  # a longer filter is left to the library


@rule(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    result = as_array(a)
    if n == 0:
        return a
    if n < 0 or not result.ndim:
        raise ValueError("diff takes an order that is not negative, and an array with an axis")
    axis = axis_of(axis, result.ndim)
    pieces = [as_array(each) for each in (prepend, result, append) if each is not None]
    if len(pieces) > 1:
        result = concatenate([each if each.ndim else slab(each, result, axis, 1) for each in pieces], axis)
    difference = np.not_equal if result.dtype == bool else np.subtract
    for _ in range(n):
        result = difference(cut(result, axis, 1), cut(result, axis, 0, -1))
    return result


@rule(np.ediff1d)
def ediff1d(ary: Any) -> Any:
    flat = np.ravel(as_array(ary))
    return flat[1:] - flat[:-1]


def _even_slopes(values: Any, axis: int, step: Any, ends: Any) -> list[Any]:
    head, tail = ends
    middle = (cut(values, axis, 2) - cut(values, axis, 0, -2)) / (2.0 * step)
    if len(head) == 2:
        return [(head[1] - head[0]) / step, middle, (tail[1] - tail[0]) / step]
    first = -1.5 / step * head[0] + 2.0 / step * head[1] + -0.5 / step * head[2]
    return [first, middle, 0.5 / step * tail[0] + -2.0 / step * tail[1] + 1.5 / step * tail[2]]


def _uneven_slopes(values: Any, axis: int, points: Any, ends: Any) -> list[Any]:
    """The slopes of the parabola through each three neighbours."""
    if points.ndim != 1 or points.shape[0] != values.shape[axis]:
        raise ValueError("distances must be scalars, or vectors as long as their axes")
    gaps = np.diff(points.astype(float) if points.dtype.kind in "iu" else points)
    head, tail = ends

    def weighted(weights: Any, samples: Any) -> Any:
        terms = [along_axis(w, axis, values.ndim) * f for w, f in zip(weights, samples, strict=True)]
        return terms[0] + terms[1] + terms[2]

    g, h = gaps[:-1], gaps[1:]
    neighbours = cut(values, axis, 0, -2), cut(values, axis, 1, -1), cut(values, axis, 2)
    middle = weighted([-h / (g * (g + h)), (h - g) / (g * h), g / (h * (g + h))], neighbours)
    # Even gaps have a formula of their own, which a NaN or an infinity at the centre does not reach.
    centred = (neighbours[2] - neighbours[0]) / (2.0 * gaps[0])
    middle = np.where(np.all(gaps == gaps[0]), centred, middle)
    if len(head) == 2:
        return [(head[1] - head[0]) / gaps[0], middle, (tail[1] - tail[0]) / gaps[-1]]
    g, h = gaps[:1], gaps[1:2]
    first = weighted([-(2.0 * g + h) / (g * (g + h)), (g + h) / (g * h), -g / (h * (g + h))], head)
    g, h = gaps[-2:-1], gaps[-1:]
    last = weighted([h / (g * (g + h)), -(h + g) / (g * h), (2.0 * h + g) / (h * (g + h))], tail)
    return [first, middle, last]


@rule(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    array, order = as_array(f), force(edge_order)
    axes = axes_of(axis, array.ndim)
    steps = list(spacings or [1.0])
    if len(steps) == 1 and not np.ndim(steps[0]):
        steps *= len(axes)
    if len(steps) != len(axes) or order not in (1, 2) or array.dtype.kind not in "iufc":
        raise NotFusable("these spacings, this order or this type are not covered")
    values = array.astype(float) if array.dtype.kind in "iu" else array
    results = []
    for along, step in zip(axes, steps, strict=True):
        if values.shape[along] < order + 1:
            raise NotFusable("an axis is too short")
        head = [cut(values, along, at, at + 1) for at in range(order + 1)]
        tail = [cut(values, along, -at - 1, -at or None) for at in reversed(range(order + 1))]
        if np.ndim(step):
            slopes = _uneven_slopes(values, along, as_array(step), (head, tail))
        else:
            slopes = _even_slopes(values, along, step, (head, tail))
        joined = concatenate(slopes, along, dtype=values.dtype, casting="unsafe")
        results.append(np.copy(joined, "F") if array._order and array.ndim == 2 else joined)
    return results[0] if len(results) == 1 else tuple(results)


def _filtered(function: Any, a: Any, v: Any, mode: Any) -> Any:
    signal, taps = as_array(a), as_array(v)
    if signal.ndim != 1 or taps.ndim != 1 or mode not in ("full", "same", "valid"):
        raise NotFusable("it is given no vectors, or another mode")
    (length,), (width,) = signal.shape, taps.shape
    if length == 0 or width == 0:
        raise ValueError("its arguments cannot be empty")
    dtype = fusable(function(np.ones(1, signal.dtype), np.ones(1, taps.dtype)).dtype)
    longer, shorter = max(length, width), min(length, width)
    count = {"full": longer + shorter - 1, "same": longer, "valid": longer - shorter + 1}[mode]
    if width > MAX_TAPS or width > length:
        return library_result(function, (signal, taps, mode), {}, [count], dtype)
    width, wide = force(width), widened(dtype)
    before = {"full": width - 1, "same": width // 2, "valid": 0}[mode]
    weights = (taps[::-1] if function is np.convolve else taps.conj()).astype(wide)
    terms = []
    for at in range(width):
        # Padding follows the product, so that an infinite weight does not meet a zero.
        start = at - before
        products = signal[max(start, 0) : start + count].astype(wide) * weights[at]
        lead = max(-start, 0)
        terms.append(np.pad(products, (lead, count - lead - products.shape[0])))
    return functools.reduce(operator.add, terms).astype(dtype)


RULES[np.convolve] = lambda a, v, mode="full": _filtered(np.convolve, a, v, mode)
RULES[np.correlate] = lambda a, v, mode="valid": _filtered(np.correlate, a, v, mode)
