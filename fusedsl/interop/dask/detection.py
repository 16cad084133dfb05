"""Finds what a function has to do with Dask, from its code, before it runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fusedsl.tracing import purity
from fusedsl.tracing.effects import cell_contents

MAX_ITEMS = 64  # that are searched in one container, for this may happen in every call
_TOO_COMMON = {"A", "name", "store"}  # on other objects, to say anything


def is_dask_array(leaf: Any) -> bool:
    kind = getattr(sys.modules.get("dask.array"), "Array", None)
    return kind is not None and issubclass(type(leaf), kind)


def meets_dask_arrays(function: Callable[..., Any], leaves: Sequence[Any]) -> bool:
    """Among its arguments, its and its helpers' globals and cells, and their attributes and items."""
    if "dask.array" not in sys.modules:
        return False
    return any(map(is_dask_array, leaves)) or any(map(is_dask_array, _reached(function, leaves)))


def use_of_dask(function: Callable[..., Any], leaves: Sequence[Any]) -> str | None:
    """Code that was written for Dask needs the arrays themselves."""
    dasks_own = set(dir(sys.modules["dask.array"].Array)) - set(dir(np.ndarray)) - _TOO_COMMON
    reached = list(_reached(function, leaves))
    captured = {id(value) for value in reached if is_dask_array(value)} - set(map(id, leaves))
    for value in reached:
        is_hiding = captured and purity.is_users_class(type(value)) and not purity.is_plain_instance(value)
        if is_hiding and not captured.isdisjoint(map(id, _attributes(value).values())):
            return f"a {type(value).__name__}, whose attributes cannot be watched, holds a Dask array"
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


def _reached(function: Callable[..., Any], leaves: Sequence[Any]) -> Iterator[Any]:
    """Of an object's attributes, it follows those that some code on the way names."""
    pending: list[Any] = [function, *leaves]
    seen: dict[int, Any] = {}
    names, home = {"__call__"}, str(getattr(function, "__module__", "")).partition(".")[0]
    namespaces: list[Mapping[str, Any]] = []
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            pending += _parts(value)
            if _is_users_function(value):
                names |= purity.scan(value.__code__).names
            else:
                namespaces += _namespaces(value, home)
        if not pending:
            named = (space[name] for space in namespaces for name in sorted(names) if name in space)
            pending = [each for each in named if id(each) not in seen]


def _parts(value: Any) -> list[Any]:
    kind: type = type(value)
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod, property):
        return purity.functions_of(value)
    if issubclass(kind, purity.Inlined):
        return [value.__wrapped__]
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(value), MAX_ITEMS))
    if issubclass(kind, tuple) or kind is list:
        return list(itertools.islice(value, MAX_ITEMS))
    if not _is_users_function(value):
        return []
    return [
        *map(value.__globals__.get, sorted(purity.scan(value.__code__).loaded_globals)),
        *(each for cell in value.__closure__ or () for each in cell_contents(cell)),
        value.__defaults__,
        value.__kwdefaults__,
    ]


def _namespaces(value: Any, home: str) -> list[Mapping[str, Any]]:
    """Where a module, class or object of the user's keeps its attributes."""
    kind: type = type(value)
    if kind is ModuleType:
        return [vars(value)] if _is_users_module(value.__name__, home) else []
    is_class = issubclass(kind, type)
    classes = (value if is_class else kind).__mro__
    spaces: list[Mapping[str, Any]] = [vars(c) for c in classes if _is_users_module(c.__module__, home)]
    is_instance = kind is SimpleNamespace or (spaces and not is_class)
    return [_attributes(value), *spaces] if is_instance else spaces


def _attributes(instance: Any) -> dict[str, Any]:
    """Those in its dictionary and in its slots."""
    kind: type = type(instance)
    found = dict(object.__getattribute__(instance, "__dict__")) if kind.__dictoffset__ else {}
    for space in (vars(base) for base in kind.__mro__ if "__slots__" in vars(base)):
        for name, member in space.items():
            if type(member) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # an empty slot
                    found[name] = member.__get__(instance)
    return found


@functools.lru_cache(maxsize=1024)
def _is_users_module(name: str, home: str) -> bool:
    """Of installed packages, only the function's own: to search one such as xarray takes a second."""
    if purity.is_library(name):
        return False
    folders = Path(getattr(sys.modules.get(name), "__file__", None) or "").parts
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return not is_installed or str(name).partition(".")[0] == home


def _names(code: CodeType) -> Iterator[str]:
    """Of attributes, globals and imported packages."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
