"""Graph breaks: runs what was recorded, so that Python can have a value, or NumPy an op that has no rule."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.graph.node import Operation
from fusedsl.runtime.arrays import may_overlap
from fusedsl.runtime.deferred import Deferred
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tracing import lazy, methods
from fusedsl.tracing.arrays import current
from fusedsl.tracing.numbers import force, operand_of
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.rules import MUTATORS
from fusedsl.tracing.session import Break, Session, untraced
from fusedsl.tracing.sites import current_site
from fusedsl.tracing.storage import evaluated_view


def are_known(operands: Iterable[Any]) -> bool:
    return all(type(each) is Proxy and each._storage.known is not None for each in operands if is_proxy(each))


def _through_steps(proxy: Proxy, base: Any) -> Any:
    array = evaluated_view(base, proxy._steps, proxy._session.facts.force, writeable=proxy._writeable)
    return array[()] if proxy._is_scalar and type(array) is np.ndarray else array


def _known(leaf: Any) -> Any:
    return _through_steps(leaf, leaf._storage.known) if is_proxy(leaf) else force(leaf)


def call_on_known(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves(_known, (args, kwargs))
    with np.errstate(all="ignore"):
        return untraced(function, *args, **kwargs)


def on_host(array: Any) -> Any:
    if type(array) is Deferred:
        return untraced(array.owner.computed, array)
    return array if isinstance(array, np.ndarray | np.generic) else backend_for(array.device).download(array)


def _scalar_on_host(array: Any) -> Any:
    return on_host(array)[()]


def demanded(function: Callable[..., Any], proxy: Proxy, *args: Any) -> Any:
    """`function(values, *args)`, where it is pure. A number or a string in its result is symbolic."""
    session, storage = proxy._session, proxy._storage
    if function in (float, complex):
        session.tape.release(proxy, "becomes a Python number")
    if storage.known is not None and function not in (str, repr, format):  # which follow the print options
        return function(_known(proxy), *map(force, args))
    cause, location = "Python needs a computed value", current_site().location
    event = Break("", session.op_count, location, cause, proxy.device, only_reads=True)
    if storage.real is None or session.has_pending_effects or not proxy._is_scalar or proxy.device != "cpu":
        session.flush(event)
    recorder, values = session.recorder, session.outside.recipes.array(proxy)
    if type(storage.real) is not np.ndarray:
        values = recorder.build(_scalar_on_host if proxy._is_scalar else on_host, values)
    is_at_hand = function is methods.element and proxy._is_scalar
    result = (
        values
        if is_at_hand
        else recorder.read(function, values, *map(operand_of, args), is_new=not proxy._is_scalar)
    )
    answer = session.outside.objects.admit(result, f"the value at {location}", is_symbolic=True)
    if function is bool:
        session.outside.note_branch(location, answer)
    return answer


def run_by_numpy(
    operation: Operation, cause: str, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    mutates = function in MUTATORS or _has_out(function, args, kwargs)
    run = functools.partial(_run_by_numpy, operation, cause, function, args, kwargs, mutates)
    return current().tape.run_unfused(run, operation, function, args, kwargs, mutates)


def _run_by_numpy(
    operation: Operation, cause: str, function: Callable[..., Any], args: Any, kwargs: Any, mutates: bool
) -> Any:
    session = current()
    operands = session.outside.leaves((args, kwargs))
    proxies = [each for each in operands if is_proxy(each) and not lazy.is_untraced(each)]
    is_pure = not mutates and session.outside.is_pure(function, operands)
    if is_pure and are_known(operands) and not session.outside.reports_float_errors():
        result = call_on_known(function, args, kwargs)
        bases = [proxy._storage.known for proxy in proxies]
        arrays = [
            each for each in leaves_of(result) if not isinstance(each, np.generic | np.dtype | int | float)
        ]
        are_new = all(
            type(x) is np.ndarray and not any(may_overlap(x, base) for base in bases) for x in arrays
        )
        if are_new and not any(each.dtype.hasobject for each in arrays):
            return session.outside.adopted(result)
    if mutates:
        named = [args[0]] if function in MUTATORS and args else leaves_of(kwargs.get("out"))
        for proxy in [each for each in named if is_proxy(each)] or proxies:
            if proxy._storage.real is not None:
                session.note_change(proxy._storage)
    event = Break(
        operation.name, operation.index, operation.location, cause, _device(session, operation, proxies)
    )
    return session.outside.call_library(function, args, kwargs, event, is_pure=is_pure)


def _device(session: Session, operation: Operation, proxies: list[Proxy]) -> str:
    session.graph.recording = operation  # for the message, if they are on two
    try:
        device = session.common_device([session.contents(proxy._storage) for proxy in proxies])
    finally:
        session.graph.recording = None
    return device or session.default_device


def _has_out(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    if kwargs.get("out") is not None or kwargs.get("overwrite_input") or kwargs.get("copy") is False:
        return True
    if isinstance(function, np.ufunc):  # those of other packages may write to their inputs
        return len(args) > function.nin or not function.nout
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # a C function
        return False
    return "out" in names[: len(args)] and args[names.index("out")] is not None
