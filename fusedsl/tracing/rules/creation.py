"""Arrays made from nothing. Kernels generate them, so they take no memory unless they are returned."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import FLOAT64, INT64, DType, widened
from fusedsl.graph.symbolic import Shape
from fusedsl.graph.terms import Term
from fusedsl.graph.views import Order
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tracing.arrays import as_array, constant_array, current, fresh, read, term_of
from fusedsl.tracing.numbers import as_size, compute, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.table import (
    RULES,
    along_axis,
    fusable,
    integer,
    is_contiguous,
    rule,
    sample,
    shape_of,
)
from fusedsl.tracing.session import NotFusable


def positions(count: Any) -> Any:
    """0, 1, 2... as int64."""
    session = current()
    return fresh(Term(session, session.node("iota", (), (as_size(count),), INT64)))


@functools.cache
def _wraps_integers() -> bool:
    """NumPy 2.0 fills with a Python integer that is out of range, and later versions raise."""
    try:
        np.full(1, 256, np.uint8)
    except OverflowError:
        return False
    return True


def cast_filler(value: Any, dtype: DType) -> Term:
    """As `np.copyto` converts: of the numbers, only a Python integer has its range checked."""
    if is_number(value) and dtype.kind != "c":
        is_checked = type(peek(value)) is int and not _wraps_integers()
        if isinstance(peek(value), complex) or (dtype.kind in "iu" and not is_checked):
            value = as_array(value)
    return term_of(value, dtype)


def _filled(shape: Shape, value: Any, dtype: Any, order: Order, device: str | None) -> Any:
    kind = fusable(np.asarray(sample(as_array(value))).dtype if dtype is None else dtype)
    term = cast_filler(value, kind).stretched(shape)
    return fresh(term.placed(device) if device and not term.node.device else term, order)


def _device(device: Any) -> str | None:
    if device is not None and not (isinstance(device, str) and device.startswith(("cpu", "cuda:"))):
        raise NotFusable(f"device={device!r} is not covered")
    return device


@rule(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
    extents = shape_of(shape)
    if order not in ("C", "F"):
        raise NotFusable(f"order={order!r} is not covered")
    axes = tuple(reversed(range(len(extents)))) if order == "F" and len(extents) > 1 else None
    return _filled(extents, fill_value, dtype, axes, _device(device))


@rule(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    model = as_array(a)
    extents = model._shape if shape is None else shape_of(shape)
    kind, home = model.dtype if dtype is None else dtype, _device(device) or read(model).node.device
    if order == "A":
        order = "F" if is_contiguous(model, "F") and not is_contiguous(model) else "C"
    if order != "K":
        return full(model.shape if shape is None else shape, fill_value, kind, order, device=home)
    return _filled(extents, fill_value, kind, model._order if len(extents) == model.ndim else None, home)


def _uniform(value: int, shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
    return full(shape, value, float if dtype is None else dtype, order, device=device)


def _uniform_like(value: int, a: Any, *args: Any, **kwargs: Any) -> Any:
    return full_like(a, value, *args, **kwargs)


for _name, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    RULES[getattr(np, _name)] = functools.partial(_uniform, _value)
    RULES[getattr(np, _name + "_like")] = functools.partial(_uniform_like, _value)


def _range_length(start: Any, stop: Any, step: Any) -> int:
    return max(0, math.ceil((stop - start) / step))


def _first_and_step(kind: Any, start: Any, step: Any) -> tuple[Any, Any]:
    """NumPy steps by the difference of the first two elements, as its dtype holds them."""
    first, second = np.array([start, start + step]).astype(kind).astype(widened(np.dtype(kind)))
    with np.errstate(over="ignore"):
        return first, second - first


@rule(np.arange)
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Any:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    bounds = start, stop, step = start, stop, 1 if step is None else step
    if not all(is_number(bound) and not np.iscomplexobj(peek(bound)) for bound in bounds):
        raise NotFusable("its bounds are not real numbers")
    kind = fusable(
        np.result_type(np.intp, *(np.asarray(peek(bound)) for bound in bounds)) if dtype is None else dtype
    )
    if kind.kind not in "iuf" or step == 0 or not compute(math.isfinite, stop - start + step):
        raise NotFusable("this type or range is not covered")
    if dtype is not None and kind.kind in "iu":
        limits = np.iinfo(kind)
        if not (limits.min <= start <= limits.max and limits.min <= start + step <= limits.max):
            raise NotFusable("it starts outside its type's range")
    if (
        all(type(bound) is int for bound in (start, step))
        and (start, step) == (0, 1)
        and type(peek(stop)) is int
    ):
        return positions(max(stop, 0)).astype(kind, copy=False)
    first, stride = compute(_first_and_step, kind.type, start, step)
    counted = positions(compute(_range_length, start, stop, step)).astype(widened(kind))
    return (first + counted * stride).astype(kind, copy=False)


@rule(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
    axis: Any = 0,
    *,
    device: Any = None,
) -> Any:
    ends = [end if is_number(end) else as_array(end) for end in (start, stop)]
    kind, count = fusable(np.result_type(*map(sample, ends), 1.0)), integer(num)
    gaps = count - 1 if endpoint else count
    if kind.kind != "f" or gaps <= 0:
        raise NotFusable("its ends are not real, or it has no step")
    first, last = (compute(kind.type, end) if is_number(end) else end.astype(kind) for end in ends)
    span = last - first
    step, places = span / gaps, along_axis(positions(count), 0, np.ndim(span) + 1)
    # Where a step underflows, NumPy divides first.
    counted = places.astype(kind)
    if is_proxy(step):
        values = np.where(np.any(step == 0), counted / gaps * span, counted * step) + first
    else:
        values = (counted / gaps * span if step == 0 else counted * step) + first
    if endpoint:
        values = np.where(places == gaps, last, values)
    values = np.moveaxis(values, 0, axis)
    if dtype is not None:
        values = (np.floor(values) if fusable(dtype).kind in "iu" else values).astype(dtype)
    return (values, step) if retstep else values


def _diagonals(rows: Any, columns: Any) -> Any:
    """Each element's column less its row."""
    shape_of((rows, rows if columns is None else columns))
    return positions(rows if columns is None else columns) - positions(rows)[:, None]


@rule(np.eye)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", *, device: Any = None
) -> Any:
    return (_diagonals(N, M) == integer(k)).astype(dtype or FLOAT64, order)


RULES[np.identity] = lambda n, dtype=None: eye(n, dtype=dtype)
RULES[np.tri] = lambda N, M=None, k=0, dtype=float: (_diagonals(N, M) <= k).astype(dtype)


def _triangle(keep: np.ufunc, m: Any, k: Any = 0) -> Any:
    if m.ndim < 2:
        raise NotFusable("it is given a vector")
    kept: Any = keep(_diagonals(*m.shape[-2:]), k)
    return fresh(read(kept).where(read(m), 0))


RULES[np.tril] = functools.partial(_triangle, np.less_equal)
RULES[np.triu] = functools.partial(_triangle, np.greater_equal)


@rule(np.diag)
def diag(v: Any, k: Any = 0) -> Any:
    if np.ndim(v) == 2:
        return np.diagonal(v, k)
    if np.ndim(v) != 1:
        raise ValueError("Input must be 1- or 2-d.")
    offset = integer(k)
    by_column: Any = np.pad(v, (max(offset, 0), max(-offset, 0)))
    return fresh(read(_diagonals(by_column.shape[0], None) == offset).where(read(by_column), 0))


RULES[np.diagflat] = lambda v, k=0: diag(np.ravel(as_array(v)), k)


@rule(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> Any:
    leaves = leaves_of(object)
    if not any(is_proxy(leaf) or peek(leaf) is not leaf for leaf in leaves):
        values = np.array(object, dtype, order=order, ndmin=ndmin)
        fusable(values.dtype)
        return constant_array(values)
    if dtype is not None:  # Python numbers go straight to the type asked for
        kind = fusable(dtype)
        object = map_leaves(lambda leaf: fresh(term_of(leaf, kind)) if is_number(leaf) else leaf, object)
    source = as_array(object)
    if source is not object and order in ("K", "A", None):
        order = "C"
    own = source.dtype if copy else source._stored_dtype
    result = source.astype(own if dtype is None else dtype, order or "K", copy=bool(copy))
    if copy is False and result is not object:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    result = fresh(read(result)) if result._is_scalar else result
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


@rule(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order or "K")


RULES[np.ascontiguousarray] = lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1)
RULES[np.asfortranarray] = lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1)


@rule(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = list(range(len(xi)))
    if indexing == "xy" and len(xi) > 1:
        axes[:2] = 1, 0
    grids: Any = [
        np.reshape(as_array(values), [-1 if at == axis else 1 for at in range(len(xi))])
        for values, axis in zip(xi, axes, strict=True)
    ]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(grid.copy() if copy else grid for grid in grids)


@rule(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    if not len(dimensions):
        raise NotFusable("it is given no axes")
    grids = meshgrid(*(positions(integer(n)).astype(dtype) for n in dimensions), sparse=sparse, indexing="ij")
    return grids if sparse else np.stack(grids)
