"""Calls of NumPy: an op for the graph, a number, a constant, or an effect."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusedsl.support.trees import map_leaves
from fusedsl.support.words import words
from fusedsl.tracing import methods
from fusedsl.tracing.capture.gate import SEQUENCES, UNKNOWN, Gate, handles
from fusedsl.tracing.capture.operands import CONVERTERS
from fusedsl.tracing.capture.pure import is_data
from fusedsl.tracing.capture.recipes import Remade
from fusedsl.tracing.capture.values import C_METHODS, is_builtin, is_fixed, is_impure, is_stand_in, is_traced
from fusedsl.tracing.numbers import compute, force, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules import rule_for
from fusedsl.tracing.rules.special import name_in_scipy
from fusedsl.tracing.session import untraced

# With no array among their arguments, these still make theirs in a kernel.
_CREATORS = {
    id(getattr(np, name))
    for name in CONVERTERS + words("zeros ones empty full arange linspace eye identity tri indices")
}
# Given a list of arrays, these stack it.
_STACKERS = words("""
    sum prod mean min max amin amax var std any all argmin argmax ptp average median cumsum transpose nansum
    nanmean nanmin nanmax nanstd norm reduce
""")


def prepare(gate: Gate, callee: Any, module: str, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    is_special = type(callee) is FunctionType and module.startswith("scipy") and name_in_scipy(callee)
    if not is_special and not (module.partition(".")[0] in ("numpy", "ml_dtypes") and is_traced(module)):
        return None
    if type(callee) in C_METHODS:
        is_known = args and is_proxy(args[0]) and callee.__name__ in methods.METHODS
        return partial(getattr(args[0], callee.__name__), *args[1:], **kwargs) if is_known else None
    if not is_fixed(callee) and not (type(callee) is FunctionType and _is_exported(callee)):
        return None
    if is_impure(callee):
        return partial(gate.call_externally, callee, args, kwargs)
    operands = gate.leaves((args, kwargs))
    if callee is as_strided and args and is_proxy(args[0]) and args[0].device != "cpu":
        return partial(gate.session.dispatch, callee, args, kwargs)  # its own code needs a host address
    if type(callee) is FunctionType and not all(map(is_fixed, operands)) and not rule_for(callee):
        return None  # it is traced as any Python is
    return partial(_call, gate, callee, args, kwargs)


def _is_exported(function: FunctionType) -> bool:
    """Unlike a method or a closure, it has no state."""
    return function.__qualname__ == function.__name__ and function.__name__ != "__init__"


def _call(gate: Gate, function: Any, args: Any, kwargs: Any) -> Any:
    is_creator = id(function) in _CREATORS
    if (
        args
        and not kwargs
        and not is_creator
        and all(map(is_number, args))
        and any(map(is_stand_in, args))
        and is_data(gate, args)
    ):
        with np.errstate(all="ignore"):
            gives_number = isinstance(function, np.ufunc) or is_number(function(*map(peek, args)))
        if gives_number:
            return compute(function, *args)
    if type(mode := kwargs.get("copy")) is np._CopyMode:
        kwargs = kwargs | {"copy": None if mode is np._CopyMode.IF_NEEDED else bool(mode.value)}
    if is_creator and type(kwargs.get("order")) is str:
        kwargs = kwargs | {"order": kwargs["order"].upper()}
    args, kwargs = gate.as_operands(function, args, kwargs)
    operands = gate.leaves((args, kwargs))
    has_arrays = any(map(is_proxy, operands))
    is_constant = isinstance(function, type) or not any(map(is_stand_in, operands))
    if is_constant and not has_arrays and not is_creator and gate.is_pure(function, operands):
        return _folded(gate, function, args, kwargs)
    if isinstance(function, type):
        if len(args) == 1 and not kwargs and issubclass(function, np.number | np.bool_) and has_arrays:
            converted = gate.call(np.asarray, args[0]).astype(function, copy=False)
            return converted if converted.ndim else converted[()]
        return gate.call_externally(function, args, kwargs)
    is_ufunc = isinstance(getattr(function, "__self__", function), np.ufunc)
    if has_arrays and args and type(args[0]) in SEQUENCES and (is_ufunc or function.__name__ in _STACKERS):
        args = gate.session.dispatch(np.array, args[:1], {}), *args[1:]
    if (
        is_ufunc
        and any(map(is_proxy, args[:2]))
        and all(map(gate.is_operand, operands))
        and kwargs.get("out") is not ...
    ):
        return function(*args, **kwargs)  # NumPy checks the arguments, and puts them in one form
    return gate.session.dispatch(function, args, kwargs)


def _folded(gate: Gate, function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves(force, (args, kwargs))
    result = untraced(gate.under_errstate(function), *args, **kwargs)
    if all(
        is_fixed(each) or (type(each) is np.ndarray and not each.dtype.hasobject)
        for each in gate.leaves(result)
    ):
        return gate.adopted(result)
    return gate.call_externally(function, args, kwargs, is_isolated=True)


@handles(np.ndarray)
def _new_array(gate: Gate, /, *args: Any, **kwargs: Any) -> Any:
    has_no_buffer = len(args) <= 2 and kwargs.keys() <= {"shape", "dtype", "order"}
    return gate.call(np.empty, *args, **kwargs) if has_no_buffer else UNKNOWN


def takes_slices(owner: Any) -> bool:
    return is_fixed(owner) and not is_builtin(type(owner)) and type(owner).__module__.startswith("numpy.lib")


def subscripted(gate: Gate, owner: Any, key: Any) -> Any:
    """`np.r_[key]` and its like."""
    if type(owner) is type(np.s_):
        return owner[key]
    pieces = key if type(key) is tuple else (key,)
    if not any(map(is_proxy, gate.leaves(key))):
        return _folded(gate, owner.__getitem__, (key,), {}) if is_data(gate, key) else UNKNOWN
    if not (owner is np.r_ or owner is np.c_) or not all(
        is_proxy(piece) or is_number(piece) for piece in pieces
    ):
        return UNKNOWN
    dtype = np.result_type(*(piece.dtype if is_proxy(piece) else peek(piece) for piece in pieces))
    typed = [gate.call(np.array, piece, dtype, ndmin=1) for piece in pieces]
    if owner is np.r_:
        return np.concatenate(typed)
    return np.concatenate([piece if piece.ndim > 1 else piece[:, None] for piece in typed], -1)


class ErrorState(Remade):
    """`np.errstate`. Kernels report no floating-point errors, so NumPy is told of it only around a call."""

    def __init__(self, gate: Gate, settings: dict[str, Any]) -> None:
        self._gate, self._real, self._is_told = gate, np.errstate(**settings), False
        with np.errstate(**settings):
            self.settings: dict[str, Any] = {
                kind: action for kind, action in np.geterr().items() if {kind, "all"} & settings.keys()
            }

    def __enter__(self) -> None:
        self._gate.errstates.append(self)
        if not self._gate.session.is_open:
            self.tell_numpy()

    def __exit__(self, *error: Any) -> None:
        self._gate.errstates.remove(self)
        if self._is_told:
            self._real.__exit__(None, None, None)

    def __call__(self, function: Any) -> Any:
        return self._gate.call_externally(self, (function,), {})

    def tell_numpy(self) -> None:
        self._is_told = True
        self._real.__enter__()

    def recipe(self) -> tuple[Any, ...]:
        return (partial(np.errstate, **self.settings),)


@handles(np.errstate)
def _errstate(gate: Gate, /, **settings: Any) -> Any:
    return UNKNOWN if "call" in settings else ErrorState(gate, {k: force(v) for k, v in settings.items()})
