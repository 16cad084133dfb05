"""Finds what a function has to do with Dask, from its code, before it runs."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusedsl.chunked import is_dask_array
from fusedsl.tracing import purity
from fusedsl.tracing.effects import cell_contents

_TOO_COMMON = {"A", "name", "store"}  # on other objects, to say anything


def meets_dask_arrays(function: Callable[..., Any], leaves: Sequence[Any]) -> bool:
    """Among its arguments, globals and cells, or those of its helpers."""
    if "dask.array" not in sys.modules:
        return False
    return any(map(is_dask_array, leaves)) or any(map(is_dask_array, _reached(function)))


def use_of_dask(function: Callable[..., Any]) -> str | None:
    """Code that was written for Dask needs the arrays themselves."""
    dasks_own = set(dir(sys.modules["dask.array"].Array)) - set(dir(np.ndarray)) - _TOO_COMMON
    for value in _reached(function):
        module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if isinstance(module, str) and module.partition(".")[0] == "dask" and not is_dask_array(value):
            return f"it uses {module} itself"
        if _is_users_function(value):
            names = dasks_own.intersection(_names(value.__code__))
            if names := names - purity.scan(value.__code__).loaded_globals:
                return f"it uses .{min(names)}, which only Dask arrays have"
    return None


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and purity.runs_users_code(value)


def _reached(function: Callable[..., Any]) -> Iterator[Any]:
    pending: list[Any] = [function]
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if type(value) is functools.partial:
            pending += [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismethod(value):
            pending.append(value.__func__)
        elif isinstance(value, purity.Inlined):
            pending.append(value.__wrapped__)
        elif _is_users_function(value):
            pending += map(value.__globals__.get, sorted(purity.scan(value.__code__).loaded_globals))
            pending += [each for cell in value.__closure__ or () for each in cell_contents(cell)]
            pending += value.__defaults__ or ()


def _names(code: CodeType) -> Iterator[str]:
    """Of attributes, globals and imported packages."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
