"""Replacements for the calls that never reach a proxy by themselves, such as `np.zeros` and `len`."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fusedsl.support.trees import leaves_of
from fusedsl.tracing import purity
from fusedsl.tracing.lists import LongList, is_long_list
from fusedsl.tracing.numbers import SymbolicNumber, is_number, lifted, peek
from fusedsl.tracing.proxy import is_proxy, length
from fusedsl.tracing.rules.special import name_in_scipy
from fusedsl.tracing.session import active

_CREATORS = "zeros ones empty full arange linspace eye identity tri indices"
_CONVERTERS = "array asarray asanyarray ascontiguousarray asfortranarray"
# These dispatch on an array, but not on a list of arrays, which they are often given.
_STACKERS = """
    sum prod mean min max amin amax var std any all argmin argmax ptp average median cumsum transpose
    nansum nanmean nanmin nanmax nanstd
"""


def _traced(function: Callable[..., Any], *, converts: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def substitute(*args: Any, **kwargs: Any) -> Any:
        session = active.get()
        if session is None or not session.is_open or (converts and not _is_plain_data(args[:1])):
            return function(*args, **kwargs)
        return session.dispatch(function, args, kwargs)

    return substitute


def _stacking(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def substitute(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        if _is_long(first) or (type(first) in (list, tuple) and any(map(is_proxy, leaves_of(first)))):
            args = FUNCTIONS[np.array](args[0]), *args[1:]
        return function(*args, **kwargs)

    return substitute


def _scalar_type(kind: type[np.generic]) -> Callable[..., Any]:
    def convert(*args: Any) -> Any:
        if len(args) != 1 or not is_proxy(args[0]):
            return lifted(kind)(*args)
        converted = args[0].astype(kind, copy=False)
        return converted if converted.ndim else converted[()]

    return convert


class _Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        pieces = key if type(key) is tuple else (key,)
        arrays = [piece for piece in pieces if is_proxy(piece)]
        if not arrays or not all(is_proxy(piece) or is_number(piece) for piece in pieces):
            return self._real[key]
        dtype = np.result_type(*(piece.dtype if is_proxy(piece) else peek(piece) for piece in pieces))
        typed = [FUNCTIONS[np.array](piece, dtype, ndmin=1) for piece in pieces]
        if self._real is np.r_:
            return np.concatenate(typed)
        return np.concatenate([piece if piece.ndim > 1 else piece[:, None] for piece in typed], -1)


def _is_plain_data(tree: Any) -> bool:
    """Other objects, real arrays among them, may share their memory with what is made of them."""
    if not tree or _is_long(tree[0]):
        return bool(tree)
    return all(is_proxy(leaf) or is_number(leaf) for leaf in leaves_of(tree))


def _is_long(value: Any) -> bool:
    return type(value) is LongList or is_long_list(value)


def _len(sized: Any) -> Any:
    return length(sized) if is_proxy(sized) else len(sized)


def _type(*args: Any, **kwargs: Any) -> Any:
    stands_in = len(args) == 1 and (
        is_proxy(args[0]) or type(args[0]) in (SymbolicNumber, LongList) or hasattr(type(args[0]), "_watched")
    )
    return args[0].__class__ if stands_in else type(*args, **kwargs)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): _traced(getattr(np, name), converts=False) for name in _CREATORS.split()},
    **{getattr(np, name): _traced(getattr(np, name), converts=True) for name in _CONVERTERS.split()},
    **{f: lifted(f) for module in (math, cmath) for f in vars(module).values() if type(f) is type(len)},
    **{function: lifted(function) for function in (min, max)},
    **{getattr(np, name): _stacking(getattr(np, name)) for name in _STACKERS.split()},
    np.linalg.norm: _stacking(np.linalg.norm),
    len: _len,
}

# These are types too, so they are replaced only where the code calls them.
_CALLED_TYPES: dict[Any, Callable[..., Any]] = {
    type: _type,
    float: lifted(float),
    int: lifted(int),
    **{np.dtype(code).type: _scalar_type(np.dtype(code).type) for code in "?bBhHiIlLqQefdFD"},
}


def for_constant(value: Any) -> Any:
    if value is np.r_ or value is np.c_:
        return _Joiner(value)
    if type(value) is FunctionType and name_in_scipy(value):
        return _traced(value, converts=True)
    return FUNCTIONS.get(value, value) if callable(value) else value


def for_use(value: Any, frame: FrameType) -> Any:
    """What to give the instruction that is loading `value`, which depends on what the code does next."""
    if (
        type(value) is type
        and value in _CALLED_TYPES
        and purity.uses(frame.f_code).get(frame.f_lasti) == "()"
    ):
        return _CALLED_TYPES[value]
    if type(value) is np.ufunc and purity.uses(frame.f_code).get(frame.f_lasti) == "reduce":
        return SimpleNamespace(reduce=_stacking(value.reduce))
    return value


class _Namespace(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return for_constant(getattr(np, name))


@functools.cache
def numpy_namespace() -> ModuleType:
    """What a proxy's `__array_namespace__` gives."""
    return _Namespace("numpy")
