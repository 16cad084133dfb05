"""The table of NumPy functions that fuse, and helpers for reading their arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusedsl.graph.dtypes import DType, is_fusable
from fusedsl.graph.symbolic import Shape
from fusedsl.tracing.arrays import fresh, read, write
from fusedsl.tracing.numbers import as_size, compute, force, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.session import NotFusable

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# A rule takes its function's arguments, with proxies for arrays. It may call other NumPy functions
# on them. It raises NotFusable, before it writes to any of them, for a use that it does not cover.
RULES: dict[Any, Rule] = {}
LIBRARY_FUNCTIONS: set[Any] = set()
# These need a computed value, so they run as the user's own code would, each call in them by itself.
STEERED_RULES: dict[Any, Rule] = {}


def rule(*functions: Any) -> Callable[[R], R]:
    def register(implementation: R) -> R:
        RULES.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def library_rule(*functions: Any) -> Callable[[R], R]:
    """A rule that, for most uses, only works out the shape of what a library will compute."""
    LIBRARY_FUNCTIONS.update(functions)
    return rule(*functions)


def steered_rule(function: Any) -> Callable[[Rule], Rule]:
    return lambda implementation: STEERED_RULES.setdefault(function, implementation)


def fusable(dtype: Any) -> DType:
    resolved: DType = np.dtype(dtype)
    if not is_fusable(resolved):
        raise NotFusable(f"the type {resolved} is not traced")
    return resolved


def axis_of(axis: Any, rank: int) -> int:
    return normalize_axis_index(operator.index(_plain(axis)), rank)


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    """None means all axes."""
    if axis is None:
        return tuple(range(rank))
    return normalize_axis_tuple([_plain(each) for each in listed(axis)], rank)


def listed(value: Any) -> list[Any]:
    """One integer, or a sequence of them."""
    if is_proxy(value):
        return listed(known_values(value).tolist())
    return list(value) if isinstance(peek(value), tuple | list | range) else [value]


def known_values(array: Any) -> Any:
    """The contents of an array that steers shapes."""
    if not is_known(array):
        raise NotFusable("a size or axis depends on an array's values")
    return array._storage.real if array._storage.exposed else array._storage.known


def is_known(array: Any) -> bool:
    storage = array._storage
    is_at_hand = storage.exposed and type(storage.real) is np.ndarray
    return not array._steps and (is_at_hand or storage.known is not None)


def _plain(value: Any) -> Any:
    return known_values(value)[()] if is_proxy(value) else force(value)


def integer(value: Any) -> Any:
    """A size that may be symbolic, checked to be an integer."""
    if is_proxy(value):
        return operator.index(known_values(value))
    operator.index(peek(value))
    return value if type(peek(value)) is int else compute(operator.index, value)


def shape_of(shape: Any) -> Shape:
    extents = [integer(extent) for extent in listed(shape)]
    if any(extent < 0 for extent in extents):
        raise ValueError("negative dimensions are not allowed")
    return tuple(map(as_size, extents))


def deliver(result: Any, out: Any) -> Any:
    """Honour `out=`, for a function that is no ufunc."""
    if out is None:
        return result
    if not is_proxy(out) or out.dtype != result.dtype or out.shape != result.shape:
        raise NotFusable("its `out` has another type or shape than its result")
    write(out, read(result))
    return out


def unless(failed: Any, message: str, result: Any, error: type[Exception] = ValueError) -> Any:
    """`result`, in a call that raises if `failed` holds anywhere: now, or when the kernels run."""
    if is_proxy(failed):
        return fresh(read(result).checked(read(failed), error, message))
    if np.any(failed):
        raise error(message)
    return result


def sample(value: Any) -> Any:
    """A one-element likeness of an operand, from which NumPy can tell a result's type."""
    return np.ones((1,) * value.ndim, value.dtype) if is_proxy(value) else peek(value)


def is_contiguous(array: Any, order: str = "C") -> bool:
    array = array.T if order == "F" else array
    expected = array.itemsize
    for extent, stride in zip(reversed(array.shape), reversed(array.strides), strict=True):
        if extent != 1 and stride != expected:
            return bool(array.size == 0)
        expected = expected * extent
    return True


def along_axis(vector: Any, axis: int, rank: int) -> Any:
    """A view of `vector` that broadcasts along `axis` of an array with `rank` axes."""
    return vector[(..., *[None] * (rank - 1 - axis))]
