"""Runs a function as it is, for arguments that cannot be traced, or when fusion is turned off."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.graph.trees import leaves_of, map_leaves
from fusedsl.plan import Plan, Segment
from fusedsl.runtime.arrays import ARRAY_TYPES, is_traceable
from fusedsl.runtime.backend import backend_for
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array
from fusedsl.tracing.numbers import SymbolicNumber, is_number
from fusedsl.tracing.proxy import is_proxy

_ARRAY_PROTOCOLS = ("__array__", "__array_ufunc__", "__array_function__")


def _is_traced(leaf: Any) -> bool:
    return is_proxy(leaf) or type(leaf) is SymbolicNumber


def obstacle(leaves: Sequence[Any]) -> str | None:
    """Why a call with these converted leaves cannot start a trace."""
    for leaf in leaves:
        if type(leaf) in ARRAY_TYPES:
            if not is_traceable(leaf):
                return f"an array of type {leaf.dtype} with strides {leaf.strides} is not traced"
        elif _is_traced(leaf):
            return "it is called from another fused function, whose trace it joins"
        elif not is_number(leaf) and any(hasattr(type(leaf), protocol) for protocol in _ARRAY_PROTOCOLS):
            return f"a {type(leaf).__name__} is not traced"
    return None


def plan(name: str, reason: str) -> Plan:
    return Plan(name, [Segment("fallback", (), (), "cpu", reason, "")], reruns_body=reason)


def run(function: Callable[..., Any], args: Any, kwargs: Any, strict: bool) -> Any:
    leaves = leaves_of((args, kwargs))
    if any(map(_is_traced, leaves)):
        return function(*args, **kwargs)
    if strict:
        code = getattr(function, "__code__", None)
        where = f" for the function at {code.co_filename}:{code.co_firstlineno}" if code else ""
        raise FusionError(f"strict=True{where}, but {obstacle(leaves) or 'it is a generator'}")
    # Device arrays that have no operators go by way of the host.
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
                _overwrite(views[key], copy)
    owners = {id(copy): bare[key] for key, copy in copies.items()}
    backend = backend_for(next(iter(views.values())).device)

    def returned(leaf: Any) -> Any:
        if id(leaf) in owners:
            return owners[id(leaf)]
        is_numeric = isinstance(leaf, np.ndarray | np.generic) and is_traceable(np.asarray(leaf))
        return backend.upload(np.asarray(leaf)) if is_numeric else leaf

    return map_leaves(returned, result)


def _overwrite(target: Any, values: Any) -> None:
    from fusedsl.function import FusedFunction

    assign = FusedFunction(np.copyto, {})
    assign._is_disabled = False
    assign(target, backend_for(target.device).upload(values))
