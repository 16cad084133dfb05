"""Functions that a library runs, but whose results' shapes are known, so the graph need not break."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import DType
from fusedsl.graph.node import LibraryCall, Node
from fusedsl.graph.trees import flatten
from fusedsl.tracing.arrays import as_array, current, fresh, read, require_writeable, write
from fusedsl.tracing.numbers import as_size, peek, stand_in, symbolic
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.table import RULES, axis_of, deliver, fusable, rule, sample
from fusedsl.tracing.session import NotFusable
from fusedsl.tracing.terms import Term, broadcast_shapes


def recorded_call(function: Callable[..., Any], args: Any, kwargs: Any) -> LibraryCall | None:
    """None if an argument is something that a plan cannot keep."""
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    recorded = tuple(read(leaf).node if is_proxy(leaf) else symbolic(leaf) for leaf in leaves)
    return (
        LibraryCall(function, structure, recorded) if all(isinstance(x, Hashable) for x in recorded) else None
    )


def allow_fallback(function: Callable[..., Any], args: Sequence[Any], results: Sequence[Term]) -> None:
    """Let options send the pure part of a call with `out=` to NumPy."""
    session = current()
    operation = session.graph.recording
    if operation and operation.name == function.__name__ and not operation.call:
        operation.call = recorded_call(function, tuple(args), {})
        operation.results = tuple(
            t.node if session.graph.origins[t.node.id] is operation else None for t in results
        )


def _result(function: Callable[..., Any], args: Any, kwargs: Any, shape: Sequence[Any], dtype: DType) -> Any:
    session = current()
    operation, call = session.graph.recording, recorded_call(function, args, kwargs)
    if call is None or operation is None or operation.call:
        raise NotFusable
    operands = [leaf for leaf in call.leaves if type(leaf) is Node]
    node = session.node("library", operands, tuple(map(as_size, shape)), fusable(dtype), call)
    operation.call, operation.results = call, (node,)
    return fresh(Term(session, node), scalar=True)


def _broadcast(*shapes: Sequence[Any]) -> list[Any]:
    session = current()
    sizes = broadcast_shapes(session, *(tuple(map(as_size, shape)) for shape in shapes))
    return [stand_in(session, size) for size in sizes]


def _require_inner_match(name: str, a: Any, b: Any) -> None:
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        shapes = [tuple(map(peek, each.shape)) for each in (a, b)]
        raise ValueError(f"{name}: shapes {shapes[0]} and {shapes[1]} are not aligned")


@rule(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, out: Any = None) -> Any:
    a, b = as_array(x1), as_array(x2)
    if not a.ndim or not b.ndim:
        raise ValueError("matmul: Input operand does not have enough dimensions")
    _require_inner_match("matmul", a, b)
    shape = [*_broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())]
    return deliver(
        _result(np.matmul, (a, b), {}, shape, np.matmul(sample(a), sample(b)).dtype), out and out[0]
    )


@rule(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        return deliver(a * b, out)
    _require_inner_match("dot", a, b)
    shape = [*a.shape[:-1], *b.shape[:-2], *(b.shape[-1:] if b.ndim > 1 else ())]
    return deliver(_result(np.dot, (a, b), {}, shape, np.dot(sample(a), sample(b)).dtype), out)


@rule(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    factors = [as_array(each) for each in arrays]
    if (
        len(factors) < 2
        or any(each.ndim != 2 for each in factors[1:-1])
        or {factors[0].ndim, factors[-1].ndim} - {1, 2}
    ):
        raise NotFusable
    for a, b in zip(factors, factors[1:], strict=False):  # noqa: RUF007
        _require_inner_match("multi_dot", a, b)
    dtype = np.linalg.multi_dot([sample(each) for each in factors]).dtype
    return _result(
        np.linalg.multi_dot, (factors,), {}, [*factors[0].shape[:-1], *factors[-1].shape[1:]], dtype
    )


def _sorted(function: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    axis = None if axis is None else axis_of(axis, a.ndim)
    options = {name: value for name, value in {"kind": kind, "stable": stable}.items() if value is not None}
    dtype = function(sample(a), axis, **options).dtype
    return _result(function, (a, axis), options, (a.size,) if axis is None else a.shape, dtype)


RULES[np.sort], RULES[np.argsort] = (
    functools.partial(_sorted, np.sort),
    functools.partial(_sorted, np.argsort),
)


def _on_square_matrices(function: Any, a: Any) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise NotFusable
    result = function(sample(a))
    return _result(function, (a,), {}, a.shape[: result.ndim], result.dtype)


for _function in (np.linalg.inv, np.linalg.cholesky, np.linalg.det):
    RULES[_function] = functools.partial(_on_square_matrices, _function)


@rule(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or not a.shape[0] == a.shape[1] == b.shape[0]:
        raise NotFusable
    return _result(np.linalg.solve, (a, b), {}, b.shape, np.linalg.solve(sample(a), sample(b)).dtype)


def mutate(function: Callable[..., Any], target: Any, *args: Any) -> None:
    """A library call that changes `target`, as one that returns a changed copy."""
    if not is_proxy(target):
        raise NotFusable
    require_writeable(target)
    write(target, read(_result(_on_a_copy(function), (target, *args), {}, target.shape, target.dtype)))


@functools.lru_cache(maxsize=256)
def _on_a_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    def changed(target: Any, *args: Any) -> Any:
        result = target.copy()
        function(result, *args)
        return result

    return changed


def ufunc_at(ufunc: np.ufunc, a: Any, indices: Any, *values: Any) -> None:
    mutate(ufunc.at, a, indices, *values)
