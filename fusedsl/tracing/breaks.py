"""Graph breaks: runs what was recorded, then hands real arrays to code that needs them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.backends.library import call_on
from fusedsl.graph.node import Operation
from fusedsl.runtime.arrays import can_be_input, is_traceable, may_overlap
from fusedsl.runtime.deferred import Deferred
from fusedsl.runtime.kinds import kind_of
from fusedsl.runtime.kinds.kind import Kind
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tracing import lazy
from fusedsl.tracing.arrays import as_array, constant_array, current, read, write
from fusedsl.tracing.numbers import force
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.rules import MUTATORS
from fusedsl.tracing.session import Break, Session, active
from fusedsl.tracing.sites import current_site
from fusedsl.tracing.storage import evaluated_view

_EFFECTS = (np.save, np.savez, np.savez_compressed, np.savetxt, np.array2string, np.array_repr, np.array_str)


def are_known(operands: Iterable[Any]) -> bool:
    return all(type(each) is Proxy and each._storage.known is not None for each in operands if is_proxy(each))


def _through_steps(proxy: Proxy, base: Any, value_of: Callable[[Any], Any]) -> Any:
    array = evaluated_view(base, proxy._steps, value_of, writeable=proxy._writeable)
    return array[()] if proxy._is_scalar and type(array) is np.ndarray else array


def _known(leaf: Any) -> Any:
    return (
        _through_steps(leaf, leaf._storage.known, leaf._session.facts.force)
        if is_proxy(leaf)
        else force(leaf)
    )


def _real(leaf: Any) -> Any:
    return _through_steps(leaf, leaf._storage.real, int) if is_proxy(leaf) else force(leaf)


def untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call with no session active, so that the NumPy functions that we replace act as themselves."""
    token = active.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        active.reset(token)


def call_on_known(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves(_known, (args, kwargs))
    with np.errstate(all="ignore"):
        return untraced(function, *args, **kwargs)


def real_values(proxy: Proxy, *, exposing: bool) -> Any:
    """The values on the host. Memory that is exposed may be kept and changed by whoever gets it."""
    session, storage = proxy._session, proxy._storage
    if storage.known is not None and not exposing:
        return _known(proxy).copy()
    if exposing:
        session.tape.release(proxy)
    cause = "an array goes to code that cannot be traced" if exposing else "Python needs a computed value"
    session.flush(Break("", session.op_count, current_site().location, cause, proxy.device, not exposing))
    values = _real(proxy)
    if type(values) is Deferred or storage.real.device != "cpu":
        values = _on_host(values)
        values.flags.writeable = False  # a write to this copy would be lost
        return values[()] if proxy._is_scalar else values
    if exposing and not proxy._is_scalar:
        _expose(session, storage.real)
    return values


def handed_over(proxy: Proxy, kind: Kind, cuts_gradient: bool = False) -> Any:
    """The real array as `kind`, whose library may keep it and change it."""
    session, storage = proxy._session, proxy._storage
    if not cuts_gradient:
        session.tape.release(proxy)
    cause = "an array goes to code that cannot be traced"
    session.flush(Break("", session.op_count, current_site().location, cause, proxy.device))
    values = _real(proxy)
    if type(values) is Deferred:
        return kind.wrap(_on_host(values))
    if isinstance(values, np.generic):
        return kind.wrap(values)
    _expose(session, storage.real)
    is_own = kind_of(storage.original) is kind
    return kind.wrap_view(values, storage.original) if is_own else kind.wrap(values)


def entered(session: Session, leaf: Any) -> Any:
    """A proxy for a real array that turns up in the middle of a trace; any other leaf as it is."""
    if lazy.is_lazy_array(session, leaf):  # the body holds it, and would not see a write until the call ends
        return lazy.proxy_for(session, leaf, writeable=False)
    kind = kind_of(leaf)
    if kind is None and type(leaf) is not np.ndarray:
        return leaf
    array = kind.view(leaf) if kind else leaf
    if not can_be_input(array):
        return leaf
    session.catch_up(array)
    original = leaf if kind else None
    return Proxy(
        session, session.mirror(array, exposed=True, movable=array.device == "cpu", original=original)
    )


def _expose(session: Session, array: Any) -> None:
    if type(array) is Deferred:  # others get its values or its graph, and can change neither
        return
    for storage in list(session.storages):
        if storage.real is not None and may_overlap(storage.real, array):
            session.expose(storage)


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
    operands = leaves_of((args, kwargs))
    proxies = [each for each in operands if is_proxy(each)]
    needs_host = mutates or any(callable(each) and not isinstance(each, type) for each in operands)
    has_lazy = any(lazy.is_lazy_array(session, each) for each in operands)
    if not has_lazy and not needs_host and are_known(operands) and _has_no_effects(function):
        result = call_on_known(function, args, kwargs)
        bases = [proxy._storage.known for proxy in proxies]
        if not any(may_overlap(each, base) for each in leaves_of(result) for base in bases):
            return map_leaves(lambda each: constant_array(each) if is_traceable(each) else each, result)
    device = _device_for(session, operation, proxies)
    session.flush(Break(operation.name, operation.index, operation.location, cause, device))
    if mutates:
        named = [args[0]] if function in MUTATORS and args else leaves_of(kwargs.get("out"))
        for proxy in [each for each in named if is_proxy(each)] or proxies:
            session.note_change(proxy._storage)
    real = {id(proxy): _real(proxy) for proxy in proxies}
    for proxy in proxies:
        proxy._storage.known = None
    is_deferred = not needs_host and (has_lazy or Deferred in map(type, real.values()))
    is_on_host = not is_deferred and (needs_host or device == "cpu")
    given = {key: _on_host(array) for key, array in real.items()} if is_on_host else real
    args, kwargs = map_leaves(lambda leaf: given.get(id(leaf), force(leaf)), (args, kwargs))
    if is_deferred:
        assert session.executor.deferrer
        result = untraced(session.executor.deferrer.call, function, args, kwargs)
    elif is_on_host:
        try:
            session.lock.release()  # a callback may wait for another thread of the body's
            result = untraced(function, *args, **kwargs)
        finally:
            session.lock.acquire()
    else:
        result = untraced(
            call_on, device, function, args, kwargs, operation.name, session.executor.warned_about
        )
    if mutates:
        _write_back([proxy for proxy in proxies if given[id(proxy)] is not real[id(proxy)]], given, real)
    return _adopted(session, result, {id(given[id(proxy)]): proxy for proxy in proxies}, device)


def _has_no_effects(function: Callable[..., Any]) -> bool:
    module = getattr(function, "__module__", None) or "numpy"
    return module.startswith(("numpy", "_operator", "fusedsl")) and function not in _EFFECTS


def _device_for(session: Session, operation: Operation, proxies: list[Proxy]) -> str:
    session.graph.recording = operation  # for the message, if they are on two
    try:
        device = session.common_device([session.contents(proxy._storage) for proxy in proxies])
    finally:
        session.graph.recording = None
    return device or session.default_device


def _adopted(session: Session, result: Any, operands: dict[int, Proxy], device: str) -> Any:
    """`result` with proxies for its arrays. `operands` are by the id of what the call was given."""
    storages = [proxy._storage for proxy in operands.values()]
    if any(_may_hold_memory(each) for each in leaves_of(result)):
        for storage in storages:
            _expose(session, storage.real)

    def adopt(leaf: Any) -> Any:
        if id(leaf) in operands:
            return operands[id(leaf)]
        if lazy.is_lazy_array(session, leaf):
            return lazy.proxy_for(session, leaf.copy())
        if not is_traceable(leaf):
            return leaf
        if leaf.device != device:
            leaf = backend_for(device).upload(leaf)
        exposed = any(storage.exposed and may_overlap(storage.real, leaf) for storage in storages)
        return Proxy(session, session.mirror(leaf, exposed=exposed, name="result"))

    return map_leaves(adopt, result)


def _on_host(array: Any) -> Any:
    if type(array) is Deferred:
        return untraced(array.owner.computed, array)
    return array if isinstance(array, np.ndarray | np.generic) else backend_for(array.device).download(array)


def _may_hold_memory(result: Any) -> bool:
    """Such as a view of a type that we do not trace, or an iterator."""
    return not (is_traceable(result) or result is None or isinstance(result, np.generic | int | float | str))


def _write_back(proxies: list[Proxy], on_host: dict[int, Any], real: dict[int, Any]) -> None:
    changed = [p for p in proxies if on_host[id(p)].tobytes() != _on_host(real[id(p)]).tobytes()]
    for proxy in changed:
        write(proxy, read(as_array(on_host[id(proxy)])))
        proxy._session.settle_writes()


def _has_out(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    if kwargs.get("out") is not None or kwargs.get("overwrite_input") or kwargs.get("copy") is False:
        return True
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # a C function
        return False
    return "out" in names[: len(args)] and args[names.index("out")] is not None
