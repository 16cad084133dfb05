"""Runs a function as it is, for arguments that cannot be traced, or when fusion is turned off."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.errors import FusionError
from fusedsl.graph.dtypes import is_fusable
from fusedsl.plan import Plan, Segment
from fusedsl.runtime.arrays import ARRAY_TYPES, can_be_input, is_traceable
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array
from fusedsl.runtime.kinds import as_result, kind_of, note_writes, result_kinds
from fusedsl.runtime.kinds.kind import Kind
from fusedsl.support.trees import map_leaves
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
    leaves = _each_once(args, kwargs)
    if any(map(_is_traced, leaves)):
        return function(*args, **kwargs)
    reason = obstacle([converted(leaf)[0] for leaf in leaves])
    reason = reason or ("it is a generator" if inspect.isgeneratorfunction(function) else None)
    if strict:
        code = getattr(function, "__code__", None)
        where = f" for the function at {code.co_filename}:{code.co_firstlineno}" if code else ""
        raise FusionError(f"strict=True{where}, but {reason}")
    _log.info("%s runs unfused: %s", getattr(function, "__name__", function), reason or "fusion is off")
    tensors = {id(leaf): kind for leaf in leaves if (kind := kind_of(leaf)) and not kind.acts_as_ndarray}
    if tensors and reason is None:
        return _on_views(function, args, kwargs, tensors)
    return _by_way_of_host(function, args, kwargs)


def _on_views(function: Callable[..., Any], args: Any, kwargs: Any, kinds: dict[int, Kind]) -> Any:
    """The body is written for NumPy, so it gets no tensors, whether it is fused or not."""
    swaps = [(x, kinds[id(x)].view(x)) for x in _each_once(args, kwargs) if id(x) in kinds]
    of_results = result_kinds(swaps)

    def returned(leaf: Any) -> Any:
        is_array = type(leaf) in ARRAY_TYPES or isinstance(leaf, np.generic)
        return as_result(of_results, leaf) if is_array and is_fusable(leaf.dtype) else leaf

    return _swapping(
        lambda *args, **kwargs: _by_way_of_host(function, args, kwargs),
        (args, kwargs),
        swaps,
        lambda tensor, _: note_writes([tensor]),
        returned,
    )


def _by_way_of_host(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Device arrays are copied there and back, but for those of a library with operators of its own."""
    bare = [
        x
        for x in _each_once(args, kwargs)
        if type(x) is DeviceArray or (is_device_array(x) and not hasattr(x, "__add__"))
    ]
    if not bare:
        return function(*args, **kwargs)
    backend = backend_for(as_device_array(bare[0]).device)

    def returned(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, np.ndarray | np.generic) and is_traceable(np.asarray(leaf))
        return backend.upload(np.asarray(leaf)) if is_numeric else leaf

    return _swapping(
        function,
        (args, kwargs),
        [(x, as_device_array(x).copy_to_host()) for x in bare],
        lambda array, copy: overwrite(as_device_array(array), copy),
        returned,
    )


def _each_once(args: Any, kwargs: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten_call(args, kwargs, leaves)
    return list({id(leaf): leaf for leaf in leaves}.values())


def _swapping(
    function: Callable[..., Any],
    call: tuple[Any, Any],
    swaps: list[tuple[Any, Any]],
    on_change: Callable[[Any, Any], None],
    returned: Callable[[Any], Any],
) -> Any:
    """Call with the second array of each swap in place of the first, which comes back for it."""
    there, back = {id(own): other for own, other in swaps}, {id(other): own for own, other in swaps}
    before = [np.asarray(other).tobytes() for _, other in swaps]
    args, kwargs = map_leaves(lambda leaf: there.get(id(leaf), leaf), call)
    try:
        result = function(*args, **kwargs)
    finally:
        for (own, other), contents in zip(swaps, before, strict=True):
            if np.asarray(other).tobytes() != contents:
                on_change(own, other)
    return map_leaves(lambda leaf: back[id(leaf)] if id(leaf) in back else returned(leaf), result)


def overwrite(target: Any, values: Any) -> None:
    from fusedsl.function import FusedFunction

    assign = FusedFunction(np.copyto, {})
    assign._is_disabled = False
    assign(target, backend_for(target.device).upload(values))
