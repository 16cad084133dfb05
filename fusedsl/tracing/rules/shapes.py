"""Views, copies and casts, and the functions that only ask about an array."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusedsl.graph.dtypes import part_of
from fusedsl.graph.views import Coordinate, along
from fusedsl.runtime.arrays import needs_staging
from fusedsl.tracing import methods
from fusedsl.tracing.arrays import as_array, current, extended, fresh, read, reshaped, strides_of, viewed
from fusedsl.tracing.numbers import as_size, force, peek, stand_in
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.table import (
    RULES,
    axes_of,
    axis_of,
    fusable,
    integer,
    is_contiguous,
    listed,
    rule,
    sample,
    shape_of,
)
from fusedsl.tracing.rules.ufuncs import layout
from fusedsl.tracing.session import NotFusable
from fusedsl.tracing.storage import ViewStep

RULES[np.shape] = lambda a: as_array(a).shape
RULES[np.ndim] = lambda a: as_array(a).ndim
RULES[np.size] = lambda a, axis=None: math.prod(
    as_array(a).shape[at] for at in axes_of(axis, as_array(a).ndim)
)
for _question in (np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast, np.common_type):
    RULES[_question] = lambda *args, _ask=_question, **kwargs: _ask(*map(sample, args), **kwargs)


@rule(methods.strides)
def strides(a: Any) -> Any:
    steps = tuple(stand_in(current(), stride) for stride in strides_of(a))
    # A program gets a clean copy of a staged array, and would find other strides.
    return tuple(map(force, steps)) if needs_staging(a._storage.real) else steps


@rule(np.reshape)
def reshape(a: Any, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: Any = None) -> Any:
    array = as_array(a)
    extents = [integer(extent) for extent in listed(newshape if shape is None else shape)]
    if order == "F" and copy is None:
        return reshape(array.T, extents[::-1]).T
    if order not in ("C", None) or copy is False:
        raise NotFusable("this order or copy argument is not covered")
    unknown = [at for at, extent in enumerate(extents) if extent < 0]
    if len(unknown) > 1:
        raise ValueError("can only specify one unknown dimension")
    rest = math.prod(extent for at, extent in enumerate(extents) if at not in unknown)
    if (rest == 0 or array.size % rest != 0) if unknown else array.size != rest:
        asked = tuple(map(peek, extents))
        raise ValueError(f"cannot reshape array of size {peek(array.size)} into shape {asked}")
    for at in unknown:
        extents[at] = array.size // rest
    result = reshaped(fresh(read(array)) if copy else array, tuple(map(as_size, extents)))
    return result[()] if array._is_scalar and not extents else result


def _in_reading_order(array: Any, order: Any) -> Any:
    """A view whose C order is the order in which `ravel` reads `array`."""
    if order == "K" and not is_contiguous(array):
        order = "F" if is_contiguous(array, "F") else "?"
    if order not in (None, "C", "F", "A", "K"):
        raise NotFusable("this order is not covered for this array")
    return array.T if order == "F" or (order == "A" and layout("A", [array], array.ndim)) else array


@rule(np.ravel)
def ravel(a: Any, order: Any = "C") -> Any:
    array = _in_reading_order(as_array(a), order)
    return reshape(array, -1) if is_contiguous(array) else flatten(array)


@rule(methods.flatten)
def flatten(array: Any, order: Any = "C") -> Any:
    return fresh(read(reshape(_in_reading_order(array, order), -1)))


@rule(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    array = as_array(a)
    if axes is not None and len(listed(axes)) != array.ndim:
        raise ValueError("axes don't match array")
    order = axes_of(axes, array.ndim) if axes is not None else tuple(reversed(range(array.ndim)))
    if array._is_scalar:
        return array
    index_map = tuple(along(order.index(axis)) for axis in range(array.ndim))
    return viewed(array, index_map, tuple(array._shape[axis] for axis in order))


@rule(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    order = list(range(np.ndim(a)))
    first, second = axis_of(axis1, len(order)), axis_of(axis2, len(order))
    order[first], order[second] = second, first
    return transpose(a, order)


@rule(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any) -> Any:
    if x.ndim < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {x.ndim}")
    return swapaxes(x, -1, -2)


@rule(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    rank = np.ndim(a)
    sources, destinations = axes_of(source, rank), axes_of(destination, rank)
    if len(sources) != len(destinations):
        raise ValueError("`source` and `destination` arguments must have the same number of elements")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(rank) if axis not in sources)
    return transpose(a, [moved[at] if at in moved else next(others) for at in range(rank)])


@rule(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Any:
    source, before = axis_of(axis, a.ndim), force(start + a.ndim if start < 0 else start)
    if not 0 <= before <= a.ndim:
        raise NotFusable("its start is out of range")
    return moveaxis(a, source, before - (source < before))


@rule(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    rank = np.ndim(a) + len(listed(axis))
    new = axes_of(axis, rank)
    return as_array(a)[(*(None if at in new else slice(None) for at in range(rank)), ...)]


@rule(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    array = as_array(a)
    ones = [at for at in axes_of(axis, array.ndim) if array.shape[at] == 1]
    if axis is not None and len(ones) < len(listed(axis)):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return (
        array
        if array._is_scalar
        else array[(*(0 if at in ones else slice(None) for at in range(array.ndim)), ...)]
    )


def _at_least(keys: dict[int, Any], *arrays: Any) -> Any:
    """`keys` has, for each rank that is too low, the index that adds the missing axes."""
    results = [array[keys[array.ndim]] if array.ndim in keys else array for array in map(as_array, arrays)]
    return results[0] if len(results) == 1 else tuple(results)


RULES[np.atleast_1d] = functools.partial(_at_least, {0: None})
RULES[np.atleast_2d] = functools.partial(_at_least, {0: (None, None), 1: None})
RULES[np.atleast_3d] = functools.partial(_at_least, {0: (None,) * 3, 1: (None, ..., None), 2: (..., None)})


@rule(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    source, extents = as_array(array), shape_of(shape)
    index_map = current().broadcast_map(source._shape, extents) if source.ndim <= len(extents) else None
    if index_map is None:
        own, wanted = current().facts.peek_all(source._shape), current().facts.peek_all(extents)
        raise ValueError(f"operands could not be broadcast together with shapes {own} and requested {wanted}")
    return viewed(source, index_map, extents, writeable=False)


@rule(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    arrays = [as_array(arg) for arg in args]
    shape = [stand_in(current(), n) for n in current().broadcast_shapes(*(array._shape for array in arrays))]
    return tuple(array if list(array.shape) == shape else broadcast_to(array, shape) for array in arrays)


@rule(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    flipped = axes_of(axis, np.ndim(m))
    return as_array(m)[tuple(slice(None, None, -1 if at in flipped else 1) for at in range(np.ndim(m)))]


def _flip_along(axis: int, m: Any) -> Any:
    if m.ndim <= axis:
        raise ValueError(f"Input must be >= {axis + 1}-d.")
    return flip(m, axis)


RULES[np.flipud], RULES[np.fliplr] = functools.partial(_flip_along, 0), functools.partial(_flip_along, 1)


@rule(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes_of(axes, m.ndim)
    result = m[...]
    for _ in range(force(k) % 4):
        result = swapaxes(flip(result, second), first, second)
    return result


@rule(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    if np.ndim(a) < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    offset = integer(offset)
    matrices = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    last = a.ndim - 2
    index_map = (*map(along, range(last + 1)), along(last))
    return viewed(
        matrices, index_map, (*matrices._shape[:last], as_size(min(matrices.shape[last:]))), writeable=False
    )


@rule(sliding_window_view)
def sliding_windows(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    widths = [integer(width) for width in listed(window_shape)]
    axes = range(x.ndim) if axis is None else [axis_of(each, x.ndim) for each in listed(axis)]
    if len(widths) != len(axes) or any(width < 0 for width in widths):
        raise ValueError("window_shape must hold one width, not negative, for each axis")
    shape, coordinates = list(x.shape), [along(at) for at in range(x.ndim)]
    for at, width in zip(axes, widths, strict=True):
        if shape[at] < width:
            raise ValueError("window shape cannot be larger than input array shape")
        coordinates[at] = Coordinate(0, (*coordinates[at].steps, (len(shape), 1)))
        shape[at] = shape[at] - (width - 1)
        shape.append(width)
    return viewed(x, tuple(coordinates), tuple(map(as_size, shape)), writeable=writeable)


@rule(np.copy)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    array = as_array(a)
    return fresh(read(array), layout(order, [array], array.ndim))


@rule(methods.astype)
def astype(
    array: Any, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: Any = True
) -> Any:
    may_stay = not copy and np.dtype(dtype) == array._stored_dtype
    target = array.dtype if may_stay else fusable(dtype)
    if casting not in ("no", "equiv", "safe", "same_kind", "unsafe"):
        raise NotFusable(f"casting={casting!r} depends on the values")
    if not np.can_cast(array.dtype, target, casting):
        raise TypeError(
            f"Cannot cast array data from {array.dtype!r} to {target!r} according to the rule {casting!r}"
        )
    if may_stay:
        fitting = {"A": "CF", "C": "C", "F": "F"}.get(order, "")
        if order in ("K", None) or any(is_contiguous(array, each) for each in fitting):
            return array
    return fresh(read(array).cast(target), layout(order, [array], array.ndim), scalar=array._is_scalar)


RULES[np.astype] = lambda x, dtype, *, copy=True: astype(as_array(x), dtype, copy=copy)


@rule(methods.view)
def view(array: Any, dtype: Any = None) -> Any:
    if dtype is np.ndarray or dtype is None or (not isinstance(dtype, type) and dtype == array._stored_dtype):
        return array if array._is_scalar else array[...]
    if isinstance(dtype, type) and issubclass(dtype, np.ndarray):
        raise NotFusable("it asks for a subclass")
    kind, own = fusable(dtype), array._stored_dtype
    if kind.itemsize != own.itemsize or "c" in (kind.kind, own.kind) or not own.isnative:
        raise NotFusable(
            "it reads memory as a type of another size, as complex numbers or with bytes swapped"
        )
    result = extended(array, array._steps, ViewStep("bits", 0, array._shape, kind), array._order)
    return result[()] if array._is_scalar else result


def _part(array: Any, part: int) -> Any:
    step = ViewStep("part", part, array._shape, part_of(array.dtype))
    result = extended(array, array._steps, step, array._order)
    return result[()] if array._is_scalar else result


@rule(np.real)
def real(val: Any) -> Any:
    return _part(val, 0) if val.dtype.kind == "c" else val


@rule(np.real_if_close)
def real_if_close(a: Any, tol: Any = 100) -> Any:
    if not is_proxy(a) or a._is_scalar or a.dtype.kind == "c":
        raise NotFusable("the type of its result depends on the data")
    return a


@rule(np.imag)
def imag(val: Any) -> Any:
    if val.dtype.kind == "c":
        return _part(val, 1)
    zeros = np.zeros_like(val)
    return (
        zeros[()]
        if val._is_scalar
        else viewed(zeros, tuple(map(along, range(val.ndim))), val._shape, writeable=False)
    )
