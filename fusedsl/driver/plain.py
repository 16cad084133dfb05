"""Runs a function as it is, for arguments that cannot be traced, or when fusion is turned off."""

from __future__ import annotations

import functools
import inspect
import logging
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.graph.dtypes import is_fusable
from fusedsl.runtime.arrays import ARRAY_TYPES, can_be_input
from fusedsl.runtime.kinds import as_result, kind_of, note_writes, result_kinds
from fusedsl.support.trees import is_container, leaves_of
from fusedsl.tracing.capture.external import Overwrite, by_way_of_host, swapping

_log = logging.getLogger("fusedsl")


def host_size(arguments: tuple[Any, ...]) -> float:
    """Of the largest argument, or infinite if one is a device array or a tensor. It must be quick."""
    largest = 0
    for each in arguments:
        kind: Any = type(each)
        if kind is np.ndarray:
            largest = max(largest, each.size)
        elif _is_foreign(kind):
            return math.inf
    return largest


@functools.lru_cache(maxsize=256)
def _is_foreign(kind: type) -> bool:
    return not issubclass(kind, np.ndarray) and (
        hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")
    )


def run(
    function: Callable[..., Any], args: Any, kwargs: Any, reason: str, overwrite: Overwrite, *, strict: bool
) -> Any:
    if strict:
        code = getattr(function, "__code__", None)
        where = f" for the function at {code.co_filename}:{code.co_firstlineno}" if code else ""
        raise FusionError(f"strict=True{where}, but {reason}")
    _log.info("%s runs unfused: %s", getattr(function, "__name__", function), reason)
    if not any(_is_foreign(kind) or is_container(kind) for kind in map(type, (*args, *kwargs.values()))):
        return function(*args, **kwargs)
    leaves = {id(leaf): leaf for leaf in leaves_of((args, kwargs))}.values()
    on_host = functools.partial(by_way_of_host, operator.call, overwrite, function)
    tensors = [(x, kind.view(x)) for x in leaves if (kind := kind_of(x)) and not kind.acts_as_ndarray]
    others = (
        x
        for x in leaves
        if hasattr(type(x), "__array__") and not isinstance(x, np.generic) and not kind_of(x)
    )
    if (
        not tensors
        or inspect.isgeneratorfunction(function)
        or not all(map(can_be_input, (*others, *(view for _, view in tensors))))
    ):
        return on_host(*args, **kwargs)
    return _on_views(on_host, args, kwargs, tensors)


def _on_views(function: Callable[..., Any], args: Any, kwargs: Any, swaps: list[tuple[Any, Any]]) -> Any:
    """The body is written for NumPy, so it gets no tensors, whether it is fused or not."""
    of_results = result_kinds(swaps)

    def returned(leaf: Any) -> Any:
        is_array = type(leaf) in ARRAY_TYPES or isinstance(leaf, np.generic)
        return as_result(of_results, leaf) if is_array and is_fusable(leaf.dtype) else leaf

    return swapping(function, (args, kwargs), swaps, lambda tensor, _: note_writes([tensor]), returned)
