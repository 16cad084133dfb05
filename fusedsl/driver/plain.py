"""Runs a function as it is, for arguments that cannot be traced, or when fusion is turned off."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.driver.calls import Call
from fusedsl.errors import FusionError
from fusedsl.graph.dtypes import is_fusable
from fusedsl.runtime.arrays import ARRAY_TYPES, can_be_input, is_traceable
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array
from fusedsl.runtime.kinds import as_result, kind_of, note_writes, result_kinds
from fusedsl.support.trees import map_leaves
from fusedsl.tracing.arguments import flatten_call
from fusedsl.tracing.numbers import SymbolicNumber, is_number
from fusedsl.tracing.proxy import is_proxy

_log = logging.getLogger("fusedsl")

Overwrite = Callable[[Any, np.ndarray[Any, Any]], None]  # stores host values in a device array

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


def run(function: Callable[..., Any], call: Call, reason: str, overwrite: Overwrite, *, strict: bool) -> Any:
    args, kwargs, leaves = call.args, call.kwargs, _each_once(call.args, call.kwargs)
    if any(map(_is_traced, leaves)):
        return function(*args, **kwargs)
    if strict:
        code = getattr(function, "__code__", None)
        where = f" for the function at {code.co_filename}:{code.co_firstlineno}" if code else ""
        raise FusionError(f"strict=True{where}, but {reason}")
    _log.info("%s runs unfused: %s", getattr(function, "__name__", function), reason)
    on_host = functools.partial(_by_way_of_host, function, overwrite)
    tensors = [(x, kind) for x in leaves if (kind := kind_of(x)) and not kind.acts_as_ndarray]
    if not tensors or inspect.isgeneratorfunction(function) or obstacle(Call(args, kwargs).inputs):
        return on_host(*args, **kwargs)
    return _on_views(on_host, args, kwargs, [(x, kind.view(x)) for x, kind in tensors])


def _on_views(function: Callable[..., Any], args: Any, kwargs: Any, swaps: list[tuple[Any, Any]]) -> Any:
    """The body is written for NumPy, so it gets no tensors, whether it is fused or not."""
    of_results = result_kinds(swaps)

    def returned(leaf: Any) -> Any:
        is_array = type(leaf) in ARRAY_TYPES or isinstance(leaf, np.generic)
        return as_result(of_results, leaf) if is_array and is_fusable(leaf.dtype) else leaf

    return _swapping(function, (args, kwargs), swaps, lambda tensor, _: note_writes([tensor]), returned)


def _by_way_of_host(function: Callable[..., Any], overwrite: Overwrite, /, *args: Any, **kwargs: Any) -> Any:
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
