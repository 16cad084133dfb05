"""Sorts each call: its function is rewritten and traced, or has a handler, or is called from outside."""

from __future__ import annotations

import builtins
import enum
import functools
import inspect
import operator
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fusedsl.support.folders import PACKAGE
from fusedsl.support.words import words
from fusedsl.tracing.bytecode import operations as ops
from fusedsl.tracing.capture import cupy_names, numpy_calls, pure
from fusedsl.tracing.capture.attributes import call_special, load, overrides
from fusedsl.tracing.capture.gate import HANDLERS, REWRITER, UNKNOWN, Gate, handles, handles_each
from fusedsl.tracing.capture.objects import Entry
from fusedsl.tracing.capture.recipes import MUTABLE_BASES, compiled_base
from fusedsl.tracing.capture.values import (
    BOUND_C_METHODS,
    Inlined,
    is_builtin,
    is_constant,
    is_fixed,
    is_ours,
    is_stand_in,
    is_traced,
    is_within,
    module_of,
)
from fusedsl.tracing.numbers import force
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.session import untraced
from fusedsl.tracing.sites import current_site, is_installed

Thunk = Callable[[], Any]
_NO_DRAWS = ("default_rng", "seed", "spawn")
_MEMOISED = type(functools.cache(len))
_SEE_THE_FRAME = tuple(map(id, (locals, globals, eval, exec, breakpoint, sys._getframe)))
# These write to no array that they are not given, so kernels may wait past them.
_ISOLATED = words("""
    _contextvars _py_warnings _random _struct _thread _warnings datetime decimal fractions inspect json
    logging numpy.random os posix random re time warnings
""")


def prepare(gate: Gate, callee: Any, args: Any, kwargs: Any) -> Thunk:
    if type(args) is not tuple or gate.objects.find(args):
        args = tuple(gate.call(ops.as_iterable, args))
    if not gate.session.is_open:
        return gate.plainly(callee, args, kwargs)
    if id(callee) in _SEE_THE_FRAME or (
        callee in (vars, dir) and not args if type(callee) is type(dir) else False
    ):
        gate.detach(f"it calls {callee.__name__}", (args, kwargs))
        return gate.plainly(callee, args, kwargs)
    if id(callee) in HANDLERS:
        return partial(gate.call, callee, *args, **kwargs)
    kind, entry = type(callee), gate.objects.find(callee)
    if callee is super:
        return partial(super, *args)
    if kind is MethodType:
        parts = (
            load(gate, callee, name) if entry else getattr(callee, name) for name in ("__func__", "__self__")
        )
        return prepare(gate, next(parts), (*parts, *args), kwargs)
    if kind is functools.partial:
        first, named = (gate.opened(load(gate, callee, name)) for name in ("args", "keywords"))
        return prepare(gate, load(gate, callee, "func"), (*first, *args), named | kwargs)
    if issubclass(kind, Inlined) or kind is staticmethod:
        return prepare(gate, load(gate, callee, "__wrapped__"), args, kwargs)
    if kind in BOUND_C_METHODS and not is_constant(callee) and (unbound := _unbound(gate, callee)):
        return prepare(gate, unbound[0], (unbound[1], *args), kwargs)
    module = module_of(callee)
    for special in (numpy_calls.prepare, cupy_names.prepare, pure.prepare):
        if thunk := special(gate, callee, module, args, kwargs):
            return thunk
    if is_ours(module) and (kind is FunctionType or issubclass(kind, type)):
        return partial(callee, *args, **kwargs)
    if kind is FunctionType and is_traced(module) and (rewritten := REWRITER.function(callee)):
        return _entered(gate, callee, rewritten, args, kwargs)
    if issubclass(kind, enum.EnumType) and len(args) == 1 and not kwargs and pure.is_data(gate, args):
        return lambda: gate.read(
            gate.objects.constant(callee, callee.__name__), "()", operator.call, gate.operand(args[0])
        )
    if (
        kind is _MEMOISED
        and entry
        and not kwargs
        and all(map(_is_name, args))
        and is_installed(getattr(inspect.getmodule(callee), "__file__", ""))
    ):
        return partial(_remembered, gate, entry, args)
    if overrides(kind, "__call__") and is_traced(module_of(ops.class_attribute(kind, "__call__"))):
        return partial(call_special, gate, callee, "__call__", *args, **kwargs)
    if issubclass(kind, type) and _can_construct(callee):
        return partial(_construct, gate, callee, *args, **kwargs)
    if not callable(callee) or is_stand_in(callee):
        return force(callee)  # type: ignore[no-any-return]  # and Python refuses to call it
    is_draw = module.startswith("numpy.random") and not (
        issubclass(kind, type) or getattr(callee, "__name__", "") in _NO_DRAWS
    )
    is_isolated = _is_isolated(gate, module, args, kwargs)
    if is_draw and gate.session.default_device != "cpu":
        gate.executor.note_host_draw(current_site().location)
        return partial(_host_draw, gate, callee, args, kwargs, is_isolated)
    is_message = module.partition(".")[0] == "logging"  # no value comes back from one
    return partial(
        gate.call_externally, callee, args, kwargs, is_isolated=is_isolated, cuts_gradient=is_message
    )


def _host_draw(gate: Gate, callee: Any, args: Any, kwargs: Any, is_isolated: bool) -> Any:
    drawn = gate.call_externally(callee, args, kwargs, is_isolated=is_isolated)
    if type(drawn) is Proxy and is_isolated and not any(map(is_proxy, gate.leaves((args, kwargs)))):
        drawn._storage.is_draw = True
    return drawn


def _is_name(value: Any) -> bool:
    return type(value) in (str, ModuleType) or issubclass(type(value), type | np.dtype)


def _remembered(gate: Gate, entry: Entry, args: Any) -> Any:
    """Libraries memoise their questions about types and modules. To ask again is only a lookup."""
    if gate.session.has_pending_effects or gate.journal.stores:
        return gate.call_externally(entry.seen, args, {})
    return untraced(gate.read, entry, "()", operator.call, *args)


def _unbound(gate: Gate, method: Any) -> tuple[Any, Any] | None:
    """A compiled method as its class has it, and its instance."""
    entry, name = gate.objects.find(method), method.__name__
    for base in type(method.__self__).__mro__:
        if (
            is_builtin(base)
            and is_constant(function := vars(base).get(name))
            and not isinstance(function, BOUND_C_METHODS)
        ):
            if entry:
                gate.recorder.guard_value(
                    gate.recorder.read(getattr, entry.operand, "__name__"), f"{entry.label} changed"
                )
            return function, gate.read(entry, ".__self__", getattr, "__self__") if entry else method.__self__
    return None


def _is_isolated(gate: Gate, module: str, args: Any, kwargs: Any) -> bool:
    if not is_within(module, _ISOLATED):
        return False
    operands = gate.leaves((args, kwargs))
    return all(
        is_stand_in(each)
        or is_fixed(each)
        or isinstance(each, type)
        or module_of(type(each)).startswith(module)
        for each in operands
    )


def _entered(gate: Gate, function: FunctionType, rewritten: FunctionType, args: Any, kwargs: Any) -> Thunk:
    objects, recorder, code = gate.objects, gate.recorder, function.__code__
    if (entry := objects.find(function)) is None:
        return partial(rewritten, *args, **kwargs)
    why, is_fixed_function = f"{entry.label} is another function", entry.operand is function
    recorder.guard(recorder.read(getattr, entry.operand, "__code__"), "is", code, why)
    if not is_fixed_function:
        recorder.guard(recorder.read(getattr, entry.operand, "__globals__"), "is", function.__globals__, why)
    for at, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
        if is_fixed_function:
            objects.constant(cell, name)
        else:
            objects.admit(
                recorder.read(operator.getitem, recorder.read(getattr, entry.operand, "__closure__"), at),
                name,
            )
    if len(args) < code.co_argcount:
        rewritten.__defaults__ = gate.opened(load(gate, function, "__defaults__"))
    if code.co_kwonlyargcount:
        rewritten.__kwdefaults__ = gate.opened(load(gate, function, "__kwdefaults__"))
    return partial(rewritten, *args, **kwargs)


# Classes


def _can_construct(kind: type) -> bool:
    base = compiled_base(kind)
    is_known = base in (*MUTABLE_BASES, tuple) or issubclass(base, BaseException)
    is_plain = not is_builtin(kind) and not hasattr(kind, "__del__") and not overrides(type(kind), "__call__")
    return is_known and is_plain and is_traced(str(kind.__module__))


def _construct(gate: Gate, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    instance = gate.call(load(gate, kind, "__new__"), kind, *args, **kwargs)
    if (
        issubclass(type(instance), kind)
        and call_special(gate, instance, "__init__", *args, **kwargs) is not None
    ):
        raise TypeError("__init__() should return None")
    return instance


_EXCEPTIONS = [
    each for each in vars(builtins).values() if isinstance(each, type) and issubclass(each, BaseException)
]


@handles_each(*(base.__new__ for base in (*MUTABLE_BASES, *_EXCEPTIONS)))
def _blank(new: Any, gate: Gate, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return new(kind, *args, **kwargs) if isinstance(kind, type) and not hasattr(kind, "__del__") else UNKNOWN


@handles_each(object.__init__, *(each.__init__ for each in _EXCEPTIONS))
def _initialise(init: Any, gate: Gate, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_outside = init is not object.__init__ and gate.objects.find(instance)
    return UNKNOWN if is_outside else init(instance, *args, **kwargs)


@handles_each(*_EXCEPTIONS, partial, MethodType, staticmethod, classmethod, property, slice)
def _holder(kind: Any, gate: Gate, /, *args: Any, **kwargs: Any) -> Any:
    """It does nothing with its arguments but keep them."""
    return (
        UNKNOWN
        if kind is partial and args and gate.objects.find(args[0]) and type(args[0]) is partial
        else kind(*args, **kwargs)
    )


@handles(operator.call)
def _call(gate: Gate, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    return gate.call(callee, *args, **kwargs)


# Messages


@handles(print)
def _print(gate: Gate, /, *args: Any, **kwargs: Any) -> Any:
    if not gate.executor.keeps_effects:
        return None
    is_plain = all(is_stand_in(each) or is_fixed(each) for each in gate.leaves(args))
    shown = [gate.call(str, each) if is_stand_in(each) else each for each in args]
    return gate.call_externally(print, shown, kwargs, is_isolated=is_plain, cuts_gradient=True)


@handles(warnings.warn)
def _warn(
    gate: Gate, message: Any, category: Any = None, stacklevel: Any = 1, *args: Any, **kwargs: Any
) -> Any:
    """A replay has none of the body's frames, so the one that is meant is found now."""
    frames = gate.users_frames()
    level = max(force(stacklevel), 1)
    if level <= len(frames):
        return gate.call_externally(
            warnings.warn, (message, category), {}, is_isolated=True, frame=frames[level - 1]
        )
    return gate.call_externally(_warn_caller, (message, category, level - len(frames)), {}, is_isolated=True)


def _warn_caller(message: Any, category: Any, level: int) -> None:
    """Level 1 is the caller of the fused function."""
    frame, depth = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_qualname != "FusedFunction.__call__":
        frame, depth = frame.f_back, depth + 1
    while frame.f_back and frame.f_code.co_filename.startswith(f"{PACKAGE}{os.sep}"):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, category, stacklevel=depth + level - 1)
