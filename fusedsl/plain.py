"""Runs a function as it is, for arguments that cannot be traced, or when fusion is turned off."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.graph.dtypes import is_fusable
from fusedsl.graph.trees import leaves_of, map_leaves
from fusedsl.plan import Plan, Segment
from fusedsl.runtime.arrays import ARRAY_TYPES, can_be_input, is_traceable
from fusedsl.runtime.backend import backend_for
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array
from fusedsl.runtime.kinds import as_result, kind_of, result_kinds
from fusedsl.runtime.kinds.kind import Kind
from fusedsl.tracing.arguments import converted, flatten_call
from fusedsl.tracing.numbers import SymbolicNumber, is_number
from fusedsl.tracing.proxy import is_proxy

_log = logging.getLogger("fusedsl")

_ARRAY_PROTOCOLS = ("__array__", "__array_ufunc__", "__array_function__")


def _is_traced(leaf: Any) -> bool:
    return is_proxy(leaf) or type(leaf) is SymbolicNumber


def obstacle(leaves: Sequence[Any]) -> str | None:
    """Why a call with these converted leaves cannot start a trace."""
    for leaf in leaves:
        if type(leaf) in ARRAY_TYPES:
            if not can_be_input(leaf):
                return f"an array of type {leaf.dtype} is not traced"
        elif _is_traced(leaf):
            return "it is called from another fused function, whose trace it joins"
        elif not is_number(leaf) and any(hasattr(type(leaf), protocol) for protocol in _ARRAY_PROTOCOLS):
            return f"a {type(leaf).__name__} is not traced"
    return None


def plan(name: str, reason: str) -> Plan:
    return Plan(name, [Segment("fallback", (), (), "cpu", reason, "")], reruns_body=reason)


def run(function: Callable[..., Any], args: Any, kwargs: Any, strict: bool) -> Any:
    leaves: list[Any] = []
    flatten_call(args, kwargs, leaves)
    if any(map(_is_traced, leaves)):
        return function(*args, **kwargs)
    reason = obstacle([converted(leaf)[0] for leaf in leaves])
    reason = reason or ("it is a generator" if inspect.isgeneratorfunction(function) else None)
    if strict:
        code = getattr(function, "__code__", None)
        where = f" for the function at {code.co_filename}:{code.co_firstlineno}" if code else ""
        raise FusionError(f"strict=True{where}, but {reason}")
    _log.info("%s runs unfused: %s", getattr(function, "__name__", function), reason or "fusion is off")
    kinds = ((leaf, kind_of(leaf)) for leaf in leaves)
    unlike = {id(leaf): (leaf, kind) for leaf, kind in kinds if kind and not kind.acts_as_ndarray}
    if unlike and reason is None:
        return _on_views(function, args, kwargs, list(unlike.values()))
    return _by_way_of_host(function, args, kwargs, leaves)


def _on_views(function: Callable[..., Any], args: Any, kwargs: Any, arrays: list[tuple[Any, Kind]]) -> Any:
    """The body is written for NumPy, so it gets no tensors, whether it is fused or not."""
    views = {id(array): kind.view(array) for array, kind in arrays}
    originals = {id(views[id(array)]): array for array, _ in arrays}
    before = {key: np.asarray(view).tobytes() for key, view in views.items()}
    kinds = result_kinds((array, views[id(array)]) for array, _ in arrays)
    args, kwargs = map_leaves(lambda leaf: views.get(id(leaf), leaf), (args, kwargs))
    try:
        result = _by_way_of_host(function, args, kwargs, leaves_of((args, kwargs)))
    finally:
        for array, kind in arrays:
            if np.asarray(views[id(array)]).tobytes() != before[id(array)]:
                kind.note_write(array)

    def returned(leaf: Any) -> Any:
        if id(leaf) in originals:
            return originals[id(leaf)]
        is_array = type(leaf) in ARRAY_TYPES or isinstance(leaf, np.generic)
        return as_result(kinds, leaf) if is_array and is_fusable(leaf.dtype) else leaf

    return map_leaves(returned, result)


def _by_way_of_host(function: Callable[..., Any], args: Any, kwargs: Any, leaves: Sequence[Any]) -> Any:
    """Device arrays that have no operators are copied there and back."""
    bare = {id(x): x for x in leaves if is_device_array(x) and not hasattr(x, "__add__")}
    if not bare:
        return function(*args, **kwargs)
    views = {key: as_device_array(array) for key, array in bare.items()}
    copies = {key: view.copy_to_host() for key, view in views.items()}
    before = {key: copy.tobytes() for key, copy in copies.items()}
    args, kwargs = map_leaves(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
    try:
        result = function(*args, **kwargs)
    finally:
        for key, copy in copies.items():
            if copy.tobytes() != before[key]:
                overwrite(views[key], copy)
    owners = {id(copy): bare[key] for key, copy in copies.items()}
    backend = backend_for(next(iter(views.values())).device)

    def returned(leaf: Any) -> Any:
        if id(leaf) in owners:
            return owners[id(leaf)]
        is_numeric = isinstance(leaf, np.ndarray | np.generic) and is_traceable(np.asarray(leaf))
        return backend.upload(np.asarray(leaf)) if is_numeric else leaf

    return map_leaves(returned, result)


def overwrite(target: Any, values: Any) -> None:
    from fusedsl.function import FusedFunction

    assign = FusedFunction(np.copyto, {})
    assign._is_disabled = False
    assign(target, backend_for(target.device).upload(values))
