"""Replacements for the calls that never reach a proxy by themselves, such as `np.zeros` and `len`."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from fusedsl.graph.trees import leaves_of
from fusedsl.tracing.numbers import SymbolicNumber, is_number, lifted
from fusedsl.tracing.proxy import is_proxy, length
from fusedsl.tracing.session import active

_CREATORS = "zeros ones empty full arange linspace eye identity tri indices"
_CONVERTERS = "array asarray asanyarray ascontiguousarray asfortranarray"


def _traced(function: Callable[..., Any], *, converts: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def substitute(*args: Any, **kwargs: Any) -> Any:
        session = active.get()
        if session is None or not session.is_open or (converts and not _is_plain_data(args[:1])):
            return function(*args, **kwargs)
        return session.dispatch(function, args, kwargs)

    return substitute


def _is_plain_data(tree: Any) -> bool:
    """Other objects, real arrays among them, may share their memory with what is made of them."""
    return bool(tree) and all(is_proxy(leaf) or is_number(leaf) for leaf in leaves_of(tree))


def _len(sized: Any) -> Any:
    return length(sized) if is_proxy(sized) else len(sized)


def _type(*args: Any, **kwargs: Any) -> Any:
    stands_in = len(args) == 1 and (
        is_proxy(args[0]) or type(args[0]) is SymbolicNumber or hasattr(type(args[0]), "_watched")
    )
    return args[0].__class__ if stands_in else type(*args, **kwargs)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): _traced(getattr(np, name), converts=False) for name in _CREATORS.split()},
    **{getattr(np, name): _traced(getattr(np, name), converts=True) for name in _CONVERTERS.split()},
    **{f: lifted(f) for module in (math, cmath) for f in vars(module).values() if type(f) is type(len)},
    **{function: lifted(function) for function in (min, max)},
    len: _len,
}

# These are types too, so they are replaced only where the code calls them.
CALLED_TYPES: dict[Any, Callable[..., Any]] = {type: _type, float: lifted(float), int: lifted(int)}


class _Namespace(ModuleType):
    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        return FUNCTIONS.get(value, value) if callable(value) else value


@functools.cache
def numpy_namespace() -> ModuleType:
    """What a proxy's `__array_namespace__` gives."""
    return _Namespace("numpy")
