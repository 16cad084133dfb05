"""Products of arrays. Most are contractions, which fuse if they are thin."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import DType
from fusedsl.tracing.arrays import as_array, current, fresh, read
from fusedsl.tracing.numbers import force, is_number, peek
from fusedsl.tracing.rules.contractions import Contraction
from fusedsl.tracing.rules.library import allow_fallback, library_result
from fusedsl.tracing.rules.table import RULES, axes_of, axis_of, deliver, fusable, library_rule, rule, sample
from fusedsl.tracing.session import NotFusable


def _require_match(name: str, a: Any, b: Any, axis_of_b: int) -> None:
    if a.shape[-1] != b.shape[axis_of_b]:
        shapes = [tuple(map(peek, each.shape)) for each in (a, b)]
        raise ValueError(f"{name}: shapes {shapes[0]} and {shapes[1]} are not aligned")


def _contraction(
    arrays: Sequence[Any], inputs: Sequence[Sequence[Any]], output: Any, dtype: DType
) -> Contraction:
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
    return Contraction(arrays, inputs, output, extents, dtype)


def _fused(product: Contraction, function: Any, *options: Any) -> Any:
    """`function` is how NumPy would make it from its operands."""
    result = read(product.fused())
    if product.gains_only_by_fusing:
        reason = "nothing fuses with this product, and BLAS is at least as quick"
        allow_fallback(function, (*product.arrays, *options), [result], if_alone=reason)
    return fresh(result, scalar=True)


@rule(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, out: Any = None) -> Any:
    a, b = as_array(x1), as_array(x2)
    if not a.ndim or not b.ndim:
        raise ValueError("matmul: Input operand does not have enough dimensions")
    _require_match("matmul", a, b, -min(b.ndim, 2))
    batch = range(-len(current().broadcast_shapes(a._shape[:-2], b._shape[:-2])), 0)
    row, column = "i" * (a.ndim > 1), "k" * (b.ndim > 1)
    inputs = [*range(2 - a.ndim, 0), *row, "j"], [*range(2 - b.ndim, 0), "j", *column]
    product = _contraction((a, b), inputs, [*batch, *row, *column], np.matmul(sample(a), sample(b)).dtype)
    if product.is_thin:
        return deliver(_fused(product, np.matmul), out and out[0])
    shape = [product.extents[label] for label in product.output]
    return deliver(library_result(np.matmul, (a, b), {}, shape, product.dtype), out and out[0])


def _over_axes(function: Any, a: Any, b: Any, of_a: Sequence[int], of_b: Sequence[int]) -> Any:
    options = [(of_a, of_b)] if function is np.tensordot else []
    dtype = function(sample(a), sample(b), *options).dtype
    right = [of_a[of_b.index(axis)] if axis in of_b else a.ndim + axis for axis in range(b.ndim)]
    output = [label for label in (*range(a.ndim), *right) if label not in of_a]
    product = _contraction((a, b), (range(a.ndim), right), output, dtype)
    return _fused(product, function, *options) if product.is_thin else product.by_matmul()


def _dot(function: Any, a: Any, b: Any) -> Any:
    """`np.dot` and `np.inner` differ only in the axis of `b` that they sum over."""
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        return a * b
    axis = max(b.ndim - (2 if function is np.dot else 1), 0)
    _require_match(function.__name__, a, b, axis)
    return _over_axes(function, a, b, [a.ndim - 1], [axis])


RULES.update({function: functools.partial(_dot, function) for function in (np.dot, np.inner)})


@rule(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    left, right = np.ravel(as_array(a)), np.ravel(as_array(b))
    _require_match("vdot", left, right, 0)
    return _over_axes(np.vdot, left.conj(), right, [0], [0])


@rule(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: Any = -1) -> Any:
    if not np.ndim(x1) or not np.ndim(x2):
        raise NotFusable("it is given a scalar")
    a, b = (np.moveaxis(as_array(x), axis, -1) for x in (x1, x2))
    _require_match("vecdot", a, b, -1)
    inputs, output = [range(-x.ndim, 0) for x in (a, b)], range(-max(a.ndim, b.ndim), -1)
    return _contraction((a.conj(), b), inputs, output, np.vecdot(sample(a), sample(b)).dtype).fused()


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


@rule(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    if is_number(axes):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            raise NotFusable("it sums over more axes than there are")
        axes = range(-force(axes), 0), range(force(axes))
    of_a, of_b = (axes_of(each, array.ndim) for each, array in zip(axes, (a, b), strict=True))
    if [a.shape[at] for at in of_a] != [b.shape[at] for at in of_b]:
        raise ValueError("shape-mismatch for sum")
    return _over_axes(np.tensordot, a, b, of_a, of_b)[...]


def _labels(term: str, rank: int) -> list[Any]:
    """An operand's letters. The axes of an ellipsis are numbered from the right: ..., -2, -1."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def parsed_subscripts(subscripts: str, arrays: Sequence[Any]) -> tuple[list[list[Any]], list[Any]]:
    """The labels of each operand and of the result. NumPy has checked the syntax and the ranks."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    inputs = [_labels(term, array.ndim) for term, array in zip(left.split(","), arrays, strict=True)]
    numbered = sorted({label for labels in inputs for label in labels if type(label) is int})
    if not arrow:
        right = "..." + "".join(sorted(c for c in re.findall("[a-zA-Z]", left) if left.count(c) == 1))
    before, _, after = right.partition("...")
    return inputs, [*before, *numbered, *after]


@rule(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str) or not isinstance(optimize, bool | str):
        raise NotFusable("it is given lists of axes, or a path")
    arrays = [as_array(operand) for operand in operands]
    dtype = np.einsum(subscripts, *map(sample, arrays)).dtype
    inputs, output = parsed_subscripts(subscripts, arrays)
    product = _contraction(arrays, inputs, output, dtype)
    if len(arrays) == 1 and not product.summed:
        view = product.spread(arrays[0], inputs[0], output)
        return view if output else view[()]
    if product.reads_once or product.is_thin:
        return product.fused()
    if product.is_matmul:
        return product.by_matmul()
    shape = [product.extents[label] for label in output]
    return library_result(np.einsum, (subscripts, *arrays), {"optimize": optimize}, shape, dtype)


@rule(np.cov)
def cov(
    m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None, *, dtype: Any = None
) -> Any:
    parts = [as_array(each) for each in (m, y) if each is not None]
    kind = fusable(np.result_type(*(each.dtype for each in parts), float) if dtype is None else dtype)
    if any(each.ndim not in (1, 2) or each.size == 0 for each in parts) or kind.kind not in "fc":
        raise NotFusable("it is given no vectors or matrices, or a type that is not inexact")
    if not rowvar and any(each.ndim == 2 and each.shape[0] == 1 for each in parts):
        raise NotFusable("versions of NumPy differ on a single observation")
    rows = [np.atleast_2d(each if rowvar else each.T).astype(kind) for each in parts]
    data = np.concatenate(rows) if len(rows) > 1 else rows[0]
    if (ddof is not None and type(peek(ddof)) is not int) or (
        freedom := data.shape[1] - ((0 if bias else 1) if ddof is None else ddof)
    ) <= 0:
        raise NotFusable("it has no degrees of freedom, or they are no integer")
    centred = data - data.mean(1, keepdims=True)
    scaled: Any = np.squeeze(matmul(centred, centred.T.conj()) * (1 / freedom))
    return fresh(read(scaled))


@rule(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if covariance.dtype.kind == "c":
        raise NotFusable("it is given complex numbers")
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / spread[:, None] / spread, -1, 1)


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
