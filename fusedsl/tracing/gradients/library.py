"""The gradients of library calls, written in NumPy.

A rule takes the cotangent g, the result y, the position of an array among the call's arrays, and the
call's own arguments.
"""

from __future__ import annotations

import functools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import widened
from fusedsl.graph.gradients.cotangents import Cotangent, Rule, Step, Zeros
from fusedsl.graph.gradients.stages import Mark
from fusedsl.graph.node import Node, Operation
from fusedsl.support.trees import unflatten
from fusedsl.tracing.arrays import current, fresh, read
from fusedsl.tracing.numbers import is_number, stand_in
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.creation import positions
from fusedsl.tracing.rules.library import on_a_copy
from fusedsl.tracing.rules.products import parsed_subscripts
from fusedsl.tracing.rules.table import along_axis, axes_of
from fusedsl.tracing.session import NotFusable, Session

RULES: dict[Any, Rule] = {}


def new_operation(session: Session, name: str, location: str) -> Operation:
    session.op_count += 1
    return Operation(session.op_count - 1, name, location)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A library call must be an operation by itself."""
    session = current()
    outer = session.graph.recording
    assert outer
    session.graph.recording = new_operation(session, function.__name__, outer.location)
    result = function(*args, **kwargs)
    session.graph.recording = new_operation(session, outer.name, outer.location)
    return result


def _applied(formula: Callable[..., Any], step: Step, position: int) -> Cotangent:
    session, arrays = current(), map(fresh, step.operands)
    leaves = (
        next(arrays) if type(leaf) is Node or leaf is Mark.OPERAND else stand_in(session, leaf)
        for leaf in step.attr.leaves
    )
    args, kwargs = unflatten(step.attr.structure, leaves)
    g = fresh(step.g.term.cast(step.y.dtype))
    if formula is _matmul and step.g.zeros is Zeros.UNSELECTED:
        kwargs = {"is_masked": True}
    result = formula(g, fresh(step.y), position, *args, **kwargs)
    is_sparse = getattr(formula, "func", formula) in (_quantile, _median, _assigned)
    zeros = max(step.g.zeros, Zeros.UNSELECTED if is_sparse else Zeros.NONE)
    return Cotangent(read(result).cast(widened(step.operands[position].dtype)), zeros)


def _rule(*functions: Any, named: bool = False) -> Callable[[Any], Any]:
    """With `named`, the formula takes the function first."""

    def register(formula: Callable[..., Any]) -> Any:
        for function in functions:
            RULES[function] = functools.partial(
                _applied, functools.partial(formula, function) if named else formula
            )
        return formula

    return register


def _adjoint(matrices: Any) -> Any:
    return matrices.conj().mT


def _times(*matrices: Any) -> Any:
    return functools.reduce(functools.partial(_call, np.matmul), matrices)


# Products


@_rule(np.matmul)
def _matmul(g: Any, y: Any, position: int, a: Any, b: Any, is_masked: bool = False) -> Any:
    g, right = (g[..., None], b[:, None]) if b.ndim == 1 else (g, b)
    g, left = (g[..., None, :], a[None]) if a.ndim == 1 else (g, a)
    other = left if position else right
    if is_masked:  # a row or column of which nothing was selected may hold NaNs
        is_selected = np.any(g != 0, -1 if position else -2, keepdims=True)
        other = np.where(is_selected | np.isfinite(other), other, 0)
    if position and b.ndim <= 2 < other.ndim:  # one product, and no sum over the batch
        other, g = other.reshape(-1, other.shape[-1]), g.reshape(-1, g.shape[-1])
    if position:
        product = _times(_adjoint(other), g)
        return product[..., 0] if b.ndim == 1 else product
    product = _times(g, _adjoint(other))
    return product[..., 0, :] if a.ndim == 1 else product


@_rule(np.linalg.multi_dot)
def _multi_dot(g: Any, y: Any, position: int, factors: Sequence[Any]) -> Any:
    first, *middle, last = factors
    matrices = [np.atleast_2d(first), *middle, last[:, None] if last.ndim == 1 else last]
    adjoints = [_adjoint(each) for each in matrices]
    g = g.reshape(matrices[0].shape[0], matrices[-1].shape[1])
    chain = [*reversed(adjoints[:position]), g, *reversed(adjoints[position + 1 :])]
    return _call(np.linalg.multi_dot, chain).reshape(factors[position].shape)


@_rule(np.einsum)
def _einsum(g: Any, y: Any, position: int, subscripts: str, *arrays: Any, optimize: Any = False) -> Any:
    """Each axis of the operand gets a label of its own, which an identity matrix ties to a repeated one."""
    inputs, output = parsed_subscripts(subscripts, arrays)
    own, target = list(inputs[position]), arrays[position]
    terms = [(output, g)]
    terms += [(inputs[at], array.conj()) for at, array in enumerate(arrays) if at != position]
    for axis, (label, extent) in enumerate(zip(inputs[position], target.shape, strict=True)):
        if label in own[:axis]:
            own[axis] = axis, label
            terms.append(
                ([label, own[axis]], (positions(extent)[:, None] == positions(extent)).astype(g.dtype))
            )
    used = dict.fromkeys(label for labels, _ in terms for label in labels)
    letters = dict(zip(used, string.ascii_letters, strict=False))
    spelled = [
        "".join(letters.get(label, "") for label in labels) for labels in (*(t[0] for t in terms), own)
    ]
    formula = ",".join(spelled[:-1]) + "->" + spelled[-1]
    result = _call(np.einsum, formula, *(array for _, array in terms), optimize=optimize)
    return result[tuple(slice(None) if label in used else None for label in own)]


@_rule(np.convolve, np.correlate, named=True)
def _filter(function: Any, g: Any, y: Any, position: int, a: Any, v: Any, mode: str) -> Any:
    is_correlation, shorter = function is np.correlate, min(a.size, v.size)
    missing = a.size + v.size - 1 - g.size
    is_swapped = is_correlation and a.size < v.size
    before = 0 if mode == "full" else shorter - 1 if mode == "valid" else (shorter - 1 + is_swapped) // 2
    full, taps = np.pad(g, (before, missing - before)), v[::-1].conj() if is_correlation else v
    result = _call(np.correlate, full, a if position else taps, "valid")
    return result[::-1].conj() if position and is_correlation else result


# Linear algebra


def _inverse(a: Any) -> Any:
    return _call(np.linalg.inv, a)


@_rule(np.linalg.inv)
def _inv(g: Any, y: Any, position: int, a: Any) -> Any:
    return -_times(_adjoint(y), g, _adjoint(y))


@_rule(np.linalg.solve)
def _solve(g: Any, y: Any, position: int, a: Any, b: Any) -> Any:
    g, y = (g[..., None], y[..., None]) if b.ndim == 1 else (g, y)
    is_single = a.ndim == g.ndim == 2
    back = _call(np.linalg.solve, _adjoint(a), g) if is_single else _times(_adjoint(_inverse(a)), g)
    if position:
        return back[..., 0] if b.ndim == 1 else back
    return -_times(back, _adjoint(y))


@_rule(np.linalg.det)
def _det(g: Any, y: Any, position: int, a: Any) -> Any:
    """The cofactors. A singular matrix has them too, and they hardly change as its last bits do."""
    size, count = np.abs(a).max(-1, keepdims=True), positions(a.shape[-1])
    noise = np.sin((count[:, None] * a.shape[-1] + count + 1.0) ** 2) * 16 * float(np.finfo(a.dtype).eps)
    a = np.where((y == 0)[..., None, None], a + (np.where(size > 0, size, 1) * noise).astype(a.dtype), a)
    return (g * _call(np.linalg.det, a).conj())[..., None, None] * _adjoint(_inverse(a))


@_rule(np.linalg.slogdet)
def _slogdet(g: Any, y: Any, position: int, a: Any) -> Any:
    turn = g if g.dtype.kind != "c" else 1j * (g * y.conj()).imag  # a complex sign has the phase
    return turn[..., None, None] * _adjoint(_inverse(a))


def _lower(matrices: Any) -> Any:
    """The lower triangle, with half of the diagonal."""
    count = positions(matrices.shape[-1])
    return np.where(count[:, None] == count, matrices * 0.5, np.tril(matrices))


@_rule(np.linalg.cholesky)
def _cholesky(g: Any, y: Any, position: int, a: Any) -> Any:
    """NumPy reads only the lower triangle."""
    inverse = _inverse(y)
    whole = _times(_adjoint(inverse), _lower(_times(_adjoint(y), np.tril(g))), inverse)
    return _lower(whole + _adjoint(whole))


# Fourier transforms


def _resized(array: Any, shape: Sequence[Any]) -> Any:
    """Cropped, or padded with zeros."""
    array = array[tuple(slice(min(own, n)) for own, n in zip(array.shape, shape, strict=True))]
    widths = [(0, n - own) for own, n in zip(array.shape, shape, strict=True)]
    return np.pad(array, widths) if any(after for _, after in widths) else array


_FFTS = [getattr(np.fft, kind + rank) for kind in ("fft", "ifft", "rfft", "irfft") for rank in ("", "2", "n")]


@_rule(*_FFTS, named=True)
def _fft(function: Any, g: Any, y: Any, position: int, a: Any, norm: Any, **extent: Any) -> Any:
    """The adjoint goes the other way, with the same scale."""
    kind, sizes = function.__name__.rstrip("2n"), extent["s"] if "s" in extent else [extent["n"]]
    axes = axes_of(extent["axes"] if "axes" in extent else extent["axis"], a.ndim)
    norm = {"ortho": "ortho", "forward": "backward"}.get(norm, "forward")
    last = axes[-1]
    if kind == "rfft":
        length = a.shape[last] if sizes is None or sizes[-1] is None else sizes[-1]
        g = _resized(g, [length if axis == last else n for axis, n in enumerate(g.shape)])
    adjoint = {"ifft": np.fft.fftn, "irfft": np.fft.rfftn}.get(kind, np.fft.ifftn)
    result = _call(adjoint, g, axes=axes, norm=norm)
    if kind == "irfft":  # most frequencies stand for their mirror images too
        frequency = along_axis(positions(result.shape[last]), last, a.ndim)
        result = np.where((frequency > 0) & (frequency * 2 < g.shape[last]), result * 2, result)
    return _resized(result, a.shape)


# Moving elements


@_rule(on_a_copy(operator.setitem))
def _assigned(g: Any, y: Any, position: int, target: Any, key: Any, value: Any) -> Any:
    """The same assignment, of positions, tells which element of the value each place got."""
    if not (is_proxy(value) or is_number(value)):
        raise NotFusable("it assigns a list through such an index")
    size, turns = np.size(value), np.full_like(target, -1, int)
    _call(operator.setitem, turns, key, positions(size).reshape(np.shape(value)))
    if not position:
        return np.where(turns < 0, g, 0)
    totals = np.zeros_like(g, shape=size + 1)
    _call(np.add.at, totals, turns, g)
    return totals[:-1].reshape(value.shape)


def _unsorted(g: Any, a: Any, axis: int) -> Any:
    """From the places that a stable sort gives the elements of `a`, back to their own."""
    result = np.zeros_like(a, g.dtype)
    np.put_along_axis(result, _call(np.argsort, a, axis, stable=True), g, axis)
    return result


@_rule(np.sort)
def _sort(g: Any, y: Any, position: int, a: Any, axis: Any, **_: Any) -> Any:
    return _unsorted(g, a.ravel(), 0).reshape(a.shape) if axis is None else _unsorted(g, a, axis)


def _interpolated(g: Any, a: Any, levels: Any, axis: Any) -> Any:
    """For quantiles that lie on a line between two neighbours in order. NaNs come last, and do not count."""
    axes = axes_of(axis, a.ndim)
    ends = range(a.ndim - len(axes), a.ndim)
    moved = np.moveaxis(a, axes, ends)
    rows = moved.reshape(*moved.shape[: ends[0]], math.prod(moved.shape[ends[0] :]))
    spots = levels.reshape(-1, *[1] * rows.ndim) * (np.sum(rows == rows, -1, keepdims=True) - 1)
    weights = np.maximum(1 - abs(spots - positions(rows.shape[-1])), 0).astype(g.dtype)
    in_order = np.sum(g.reshape(-1, *rows.shape[:-1], 1) * weights, 0)
    return np.moveaxis(_unsorted(in_order, rows, rows.ndim - 1).reshape(moved.shape), ends, axes)


@_rule(np.median, np.nanmedian)
def _median(g: Any, y: Any, position: int, a: Any, axis: Any, keepdims: bool) -> Any:
    return _interpolated(g, a, np.full_like(g, 0.5, float, shape=()), axis)


@_rule(np.quantile, np.nanquantile, np.percentile, np.nanpercentile, named=True)
def _quantile(
    function: Any, g: Any, y: Any, position: int, a: Any, q: Any, axis: Any, method: str, keepdims: bool
) -> Any:
    if position or method != "linear":
        raise NotFusable("quantiles have a gradient only in their data, and with method='linear'")
    levels = np.zeros_like(g, float, shape=()) + q
    return _interpolated(g, a, levels / 100 if "percentile" in function.__name__ else levels, axis)
