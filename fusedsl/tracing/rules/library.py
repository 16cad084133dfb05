"""Functions that a library runs, but whose results' shapes are known, so the graph need not break."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import FLOAT64, DType
from fusedsl.graph.node import LibraryCall, Node
from fusedsl.graph.terms import Term
from fusedsl.graph.views import Order
from fusedsl.support.trees import flatten
from fusedsl.tracing.arrays import (
    as_array,
    current,
    fresh,
    may_leave_to_numpy,
    read,
    require_writeable,
    write,
)
from fusedsl.tracing.numbers import as_size, is_number, peek, symbolic
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.table import Rule, axes_of, axis_of, fusable, integer, library_rule, listed, sample
from fusedsl.tracing.session import NotFusable

MIN_UNCOPIED = 1 << 16  # elements. To copy fewer, and copy them back, costs about what a graph break does


def recorded_call(function: Callable[..., Any], args: Any, kwargs: Any) -> LibraryCall | None:
    """None if an argument is something that a plan cannot keep."""
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    recorded = tuple(read(leaf).node if is_proxy(leaf) else symbolic(leaf) for leaf in leaves)
    return (
        LibraryCall(function, structure, recorded) if all(isinstance(x, Hashable) for x in recorded) else None
    )


def allow_fallback(
    function: Callable[..., Any], args: Sequence[Any], results: Sequence[Term], if_alone: str = ""
) -> None:
    """Lets the planner send the pure part of a call to NumPy: by an option, or for the reason `if_alone`."""
    session = current()
    operation = session.graph.recording
    if operation and operation.name == function.__name__ and not operation.call:
        operation.call, operation.if_alone = recorded_call(function, tuple(args), {}), if_alone
        operation.results = tuple(
            t.node if session.graph.origins[t.node.id] is operation else None for t in results
        )


def library_result(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    shape: Sequence[Any],
    dtype: DType,
    order: Order = None,
) -> Any:
    session = current()
    operation, call = session.graph.recording, recorded_call(function, args, kwargs)
    if call is None or operation is None or operation.call:
        raise NotFusable
    operands = [leaf for leaf in call.leaves if type(leaf) is Node]
    node = session.node("library", operands, tuple(map(as_size, shape)), fusable(dtype), call)
    operation.call, operation.results = call, (node,)
    return fresh(Term(session, node), order, scalar=True)


def sorted_by_library(function: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if not np.ndim(a):
        raise NotFusable
    axis = None if axis is None else axis_of(axis, a.ndim)
    options = {name: value for name, value in {"kind": kind, "stable": stable}.items() if value is not None}
    dtype = function(sample(a), axis, **options).dtype
    if axis is None:
        return library_result(function, (a, axis), options, (a.size,), dtype)
    return library_result(
        function, (a, axis), options, a.shape, dtype, a._order if function is np.sort else None
    )


def register(implementation: Rule, *functions: Any) -> None:
    for function in functions:
        library_rule(function)(functools.partial(implementation, function))


register(sorted_by_library, np.argsort)


def _reduced_shape(array: Any, axis: Any, keepdims: Any) -> list[Any]:
    if array.size == 0 or not array.ndim:
        raise NotFusable("it is given no elements, or no axes")
    axes = axes_of(axis, array.ndim)
    return [1 if at in axes else n for at, n in enumerate(array.shape) if keepdims or at not in axes]


def median_by_library(function: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    array = as_array(a)
    shape, options = _reduced_shape(array, axis, keepdims), {"axis": axis, "keepdims": bool(keepdims)}
    return library_result(function, (array,), options, shape, function(sample(array)).dtype)


def _quantile(
    function: Any, a: Any, q: Any, axis: Any = None, *, method: Any = "linear", keepdims: Any = False
) -> Any:
    array, levels = as_array(a), q if is_number(q) else as_array(q)
    skips_nans = function in (np.nanquantile, np.nanpercentile)
    # NumPy's result type follows the levels' values if they are integers, and NaNs in the data.
    if np.ndim(levels) > 1 or (array.dtype != FLOAT64 and (skips_nans or not _is_float_scalar(levels))):
        raise NotFusable("the type of its result is not known")
    shape = [*np.shape(levels), *_reduced_shape(array, axis, keepdims)]
    dtype = function(sample(array), sample(levels) * 0, method=method).dtype
    options = {"axis": axis, "method": method, "keepdims": bool(keepdims)}
    return library_result(function, (array, levels), options, shape, dtype)


def _is_float_scalar(value: Any) -> bool:
    return isinstance(peek(value), float)


register(median_by_library, np.nanmedian)
register(_quantile, np.quantile, np.percentile, np.nanquantile, np.nanpercentile)


def _transformed(function: Any, array: Any, sizes: Any, axes: Sequence[int], options: Any) -> Any:
    """The real transforms keep or restore half of their last axis."""
    if not axes or len(set(axes)) < len(axes) or (sizes is not None and len(sizes) != len(axes)):
        raise NotFusable("these axes are not covered")
    shape, name = list(array.shape), function.__name__
    if sizes is None and name.startswith("ir"):
        shape[axes[-1]] = 2 * (shape[axes[-1]] - 1)
    for axis, size in zip(axes, sizes or (), strict=False):
        if not is_number(size):
            raise NotFusable("a size is no number")
        shape[axis] = integer(size)
    if any(shape[axis] < 1 or array.shape[axis] < 1 for axis in axes):
        raise NotFusable("it is given no points")
    if name.startswith("r"):
        shape[axes[-1]] = shape[axes[-1]] // 2 + 1
    dtype = function(np.ones((2, 2), array.dtype)).dtype
    return library_result(function, (array,), options, shape, dtype, array._order)


def _fft(function: Any, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    array = as_array(a)
    if not is_number(axis) or not -array.ndim <= axis < array.ndim:
        raise NotFusable("its axis is out of range")
    options = {"n": n, "axis": axis, "norm": norm}
    return _transformed(function, array, None if n is None else [n], [axis_of(axis, array.ndim)], options)


def _fftn(function: Any, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    array = as_array(a)
    axes = (-2, -1) if axes is None and function.__name__.endswith("2") else axes
    chosen = list(range(array.ndim)) if axes is None else listed(axes)
    if (axes is None and s is not None) or not all(-array.ndim <= each < array.ndim for each in chosen):
        raise NotFusable("these axes are not covered")
    chosen, sizes = [axis_of(each, array.ndim) for each in chosen], None if s is None else listed(s)
    return _transformed(function, array, sizes, chosen, {"s": sizes, "axes": chosen, "norm": norm})


for _name in ("fft", "ifft", "rfft", "irfft"):
    register(_fft, getattr(np.fft, _name))
    register(_fftn, getattr(np.fft, _name + "2"), getattr(np.fft, _name + "n"))


def _on_square_matrices(function: Any, a: Any) -> Any:
    if np.ndim(a) < 2 or a.shape[-1] != a.shape[-2]:
        raise NotFusable
    result = function(sample(a))
    return library_result(function, (a,), {}, a.shape[: result.ndim], result.dtype)


register(_on_square_matrices, np.linalg.inv, np.linalg.cholesky, np.linalg.det)


@library_rule(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or not a.shape[0] == a.shape[1] == b.shape[0]:
        raise NotFusable
    return library_result(np.linalg.solve, (a, b), {}, b.shape, np.linalg.solve(sample(a), sample(b)).dtype)


def mutate(function: Callable[..., Any], target: Any, *args: Any) -> None:
    """A library call that changes `target`, as one that returns a changed copy."""
    if not is_proxy(target) or target.size == 0:  # an empty result is never computed, so could not raise
        raise NotFusable
    if may_leave_to_numpy(target) and target._storage.real is not None and target.size >= MIN_UNCOPIED:
        raise NotFusable("NumPy changes a large array in place, and so needs no copy of it")
    require_writeable(target)
    write(target, read(library_result(on_a_copy(function), (target, *args), {}, target.shape, target.dtype)))


@functools.lru_cache(maxsize=256)
def on_a_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    def changed(target: Any, *args: Any) -> Any:
        result = target.copy()
        function(result, *args)
        return result

    return changed
