"""Products of arrays. Those that read each element once fuse, and a library runs the others."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import DType, widened
from fusedsl.graph.views import Coordinate, along
from fusedsl.tracing.arrays import as_array, current, viewed
from fusedsl.tracing.numbers import as_size, force, is_number, peek, stand_in
from fusedsl.tracing.rules.library import library_result, register
from fusedsl.tracing.rules.table import RULES, axes_of, axis_of, deliver, fusable, library_rule, rule, sample
from fusedsl.tracing.session import NotFusable


def _sum_of_products(factors: Sequence[Any], axes: Any, dtype: DType) -> Any:
    wide = widened(fusable(dtype))
    product = functools.reduce(np.multiply, [factor.astype(wide) for factor in factors])
    return (product if axes == () else np.sum(product, axes, wide)).astype(dtype)


def _require_match(name: str, a: Any, b: Any, axis_of_b: int) -> None:
    if a.shape[-1] != b.shape[axis_of_b]:
        shapes = [tuple(map(peek, each.shape)) for each in (a, b)]
        raise ValueError(f"{name}: shapes {shapes[0]} and {shapes[1]} are not aligned")


def _contracted(function: Any, a: Any, b: Any, shape: Sequence[Any]) -> Any:
    dtype = function(sample(a), sample(b)).dtype
    if a.ndim == b.ndim == 1:
        return _sum_of_products([a, b], 0, dtype)
    return library_result(function, (a, b), {}, shape, dtype)


@library_rule(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, out: Any = None) -> Any:
    a, b = as_array(x1), as_array(x2)
    if not a.ndim or not b.ndim:
        raise ValueError("matmul: Input operand does not have enough dimensions")
    _require_match("matmul", a, b, -min(b.ndim, 2))
    batch = [stand_in(current(), n) for n in current().broadcast_shapes(a._shape[:-2], b._shape[:-2])]
    shape = [*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())]
    return deliver(_contracted(np.matmul, a, b, shape), out and out[0])


def _dot(function: Any, a: Any, b: Any) -> Any:
    """`np.dot` and `np.inner` differ only in the axis of `b` that they sum over."""
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        return a * b
    axis = max(b.ndim - (2 if function is np.dot else 1), 0)
    _require_match(function.__name__, a, b, axis)
    return _contracted(function, a, b, [*a.shape[:-1], *b.shape[:axis], *b.shape[axis + 1 :]])


register(_dot, np.dot, np.inner)


@rule(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    left, right = np.ravel(as_array(a)), np.ravel(as_array(b))
    _require_match("vdot", left, right, 0)
    return _sum_of_products([left.conj(), right], 0, np.vdot(sample(left), sample(right)).dtype)


@rule(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: Any = -1) -> Any:
    if not np.ndim(x1) or not np.ndim(x2):
        raise NotFusable("it is given a scalar")
    a, b = (np.moveaxis(as_array(x), axis, -1) for x in (x1, x2))
    _require_match("vecdot", a, b, -1)
    return _sum_of_products([a.conj(), b], -1, np.vecdot(sample(a), sample(b)).dtype)


@library_rule(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    factors = [as_array(each) for each in arrays]
    ranks = [factor.ndim for factor in factors]
    if len(ranks) < 2 or set(ranks[1:-1]) - {2} or {ranks[0], ranks[-1]} - {1, 2}:
        raise NotFusable("these ranks are not covered")
    for a, b in itertools.pairwise(factors):
        _require_match("multi_dot", a, b, 0)
    dtype = np.linalg.multi_dot([sample(each) for each in factors]).dtype
    shape = [*factors[0].shape[:-1], *factors[-1].shape[1:]]
    return library_result(np.linalg.multi_dot, (factors,), {}, shape, dtype)


@library_rule(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    if is_number(axes):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            raise NotFusable("it sums over more axes than there are")
        axes = range(-force(axes), 0), range(force(axes))
    of_a, of_b = (axes_of(each, array.ndim) for each, array in zip(axes, (a, b), strict=True))
    if [a.shape[at] for at in of_a] != [b.shape[at] for at in of_b]:
        raise ValueError("shape-mismatch for sum")
    shape = [n for x, summed in ((a, of_a), (b, of_b)) for at, n in enumerate(x.shape) if at not in summed]
    dtype = np.tensordot(sample(a), sample(b), (of_a, of_b)).dtype
    return library_result(np.tensordot, (a, b, (of_a, of_b)), {}, shape, dtype)[...]


def _labels(term: str, rank: int) -> list[Any]:
    """An operand's letters. The axes of an ellipsis are numbered from the right: ..., -2, -1."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _parsed(subscripts: str, arrays: Sequence[Any]) -> tuple[list[list[Any]], list[Any]]:
    """The labels of each operand and of the result. NumPy has checked the syntax and the ranks."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    inputs = [_labels(term, array.ndim) for term, array in zip(left.split(","), arrays, strict=True)]
    numbered = sorted({label for labels in inputs for label in labels if type(label) is int})
    if not arrow:
        right = "..." + "".join(sorted(c for c in re.findall("[a-zA-Z]", left) if left.count(c) == 1))
    before, _, after = right.partition("...")
    return inputs, [*before, *numbered, *after]


def _extents(inputs: Sequence[list[Any]], arrays: Sequence[Any]) -> dict[Any, Any]:
    extents: dict[Any, Any] = {}
    for labels, array in zip(inputs, arrays, strict=True):
        own: dict[Any, Any] = {}
        for label, extent in zip(labels, array.shape, strict=True):
            if own.setdefault(label, extent) != extent:
                raise ValueError(f"einsum: an operand's axes {label!r} differ in length")
            known = extents.setdefault(label, extent)
            if known != extent and extent != 1:
                if known != 1:
                    raise ValueError(f"the operands' axes {label!r} could not be broadcast together")
                extents[label] = extent
    return extents


@rule(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str) or not isinstance(optimize, bool | str):
        raise NotFusable("it is given lists of axes, or a path")
    arrays = [as_array(operand) for operand in operands]
    dtype = np.einsum(subscripts, *map(sample, arrays)).dtype
    inputs, output = _parsed(subscripts, arrays)
    extents = _extents(inputs, arrays)
    if not any(set(labels) == set(extents) for labels in (*inputs, output)):  # a matrix product
        shape = [extents[label] for label in output]
        return library_result(np.einsum, (subscripts, *arrays), {"optimize": optimize}, shape, dtype)
    space = [*output, *(label for label in extents if label not in output)]

    def spread(array: Any, labels: list[Any]) -> Any:
        index_map = tuple(
            along(space.index(label)) if extent == extents[label] else Coordinate(0)
            for label, extent in zip(labels, array.shape, strict=True)
        )
        return viewed(array, index_map, tuple(as_size(extents[label]) for label in space))

    factors = [spread(array, labels) for array, labels in zip(arrays, inputs, strict=True)]
    if len(factors) == 1 and len(space) == len(output):
        return factors[0] if space else factors[0][()]
    return _sum_of_products(factors, tuple(range(len(output), len(space))), dtype)


@rule(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    return np.multiply(np.ravel(as_array(a))[:, None], np.ravel(as_array(b)), out=out)


@rule(np.kron)
def kron(a: Any, b: Any) -> Any:
    left, right = as_array(a), as_array(b)
    if not left.ndim or not right.ndim:
        return np.multiply(left, right)
    rank = max(left.ndim, right.ndim)
    left, right = (each[(None,) * (rank - each.ndim)] for each in (left, right))
    blocks = left[(slice(None), None) * rank] * right[(None, slice(None)) * rank]
    return blocks.reshape([m * n for m, n in zip(left.shape, right.shape, strict=True)])


@rule(np.cross)
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    if not np.ndim(a) or not np.ndim(b):
        raise NotFusable("it is given a scalar")
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = (np.moveaxis(x, axis_of(at, x.ndim), 0) for x, at in ((as_array(a), axisa), (as_array(b), axisb)))
    if u.shape[0] != 3 or v.shape[0] != 3:
        raise NotFusable("its vectors do not have three components")
    components = [u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.moveaxis(np.stack(components, -1), -1, axisc)


RULES[np.linalg.cross] = lambda x1, x2, *, axis=-1: cross(x1, x2, axis=axis)
