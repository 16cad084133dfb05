"""Decides what becomes of each of the user's array calls: nodes in the graph, or a graph break."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fusedsl.errors import DeviceMismatchError
from fusedsl.graph.node import Operation
from fusedsl.graph.trees import leaves_of, map_leaves
from fusedsl.runtime.arrays import is_traceable
from fusedsl.tracing import breaks, methods, selections
from fusedsl.tracing.arrays import current, read
from fusedsl.tracing.numbers import SymbolicNumber
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.rules import MUTATORS, name_of, rule_for
from fusedsl.tracing.rules.library import recorded_call
from fusedsl.tracing.rules.table import Rule
from fusedsl.tracing.session import NotFusable, Session, active
from fusedsl.tracing.sites import current_site
from fusedsl.tracing.substitutes import numpy_namespace

MAX_OPS_IN_A_GRAPH = 50_000  # past this, what was recorded runs, and the function goes on in pieces
MAX_KNOWN_SIZE = 4096


def dispatch(
    session: Session, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if function is methods.namespace:
        return numpy_namespace()
    if session.site is not None:  # a rule is composing its function from others
        return _by_rule(function, args, kwargs)
    token = active.set(session)
    try:
        if function in (methods.demand, methods.expose):
            return breaks.real_values(args[0], exposing=function is methods.expose)
        return _user_call(session, function, args, kwargs)
    finally:
        active.reset(token)


def _user_call(session: Session, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def traced(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and is_traceable(leaf):
            return Proxy(session, session.mirror(leaf, original=leaf, exposed=True, movable=True))
        return leaf

    args, kwargs = map_leaves(traced, (tuple(args), kwargs))
    operands = leaves_of((args, kwargs))
    site = current_site()
    operation = Operation(session.op_count, name_of(function), site.location, site.variable)
    lazy_rule = selections.lazy_rule(function, args, kwargs)
    if lazy_rule is None:
        selections.resolve(operands)
    session.site, session.literal_count, session.graph.recording = site, 0, operation
    first_node, checks = len(session.graph.nodes), len(session.checks)
    try:
        result = lazy_rule() if lazy_rule else _by_rule(function, args, kwargs)
        if not lazy_rule:
            _describe(operation, function, args, kwargs, result, first_node)
    except NotFusable as refusal:
        del session.checks[checks:]
        cause = f"{operation.name} has no fusion rule" if not refusal.args else f"{operation.name}: {refusal}"
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        session.failure = error
        if type(error) is ValueError and "broadcast" in str(error):
            error.args = (f"{operation.name}: {error} at {operation.location}",)
        elif not isinstance(error, DeviceMismatchError):
            error.add_note(f"in {operation.name} at {operation.location}")
        raise
    else:
        cause = ""
    finally:
        session.site = session.graph.recording = None
    if cause:
        result = breaks.run_by_numpy(operation, cause, function, args, kwargs)
    elif not lazy_rule:
        result = _with_known_values(function, args, kwargs, operands, result)
    makes_array = any(is_proxy(each) and not any(each is x for x in operands) for each in leaves_of(result))
    session.op_count += bool(cause) or makes_array or _mutates(function, kwargs)
    if session.written and _mutates(function, kwargs, args):
        session.settle_writes()
    if session.op_count - session.first_op > MAX_OPS_IN_A_GRAPH:
        session.flush()
    return map_leaves(breaks.as_given, result)


def _mutates(function: Any, kwargs: Any, args: Sequence[Any] = ()) -> bool:
    """With `args`, it errs toward yes: `out` may come by position."""
    return function in MUTATORS or kwargs.get("out") is not None or (len(args) > 2 or "copy" in kwargs)


def _by_rule(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    rule = rule_for(function)
    if rule is None:
        raise NotFusable
    if {"raise", "call"} & set(np.geterr().values()):
        raise NotFusable("np.errstate asks for floating-point errors, which kernels do not report")
    kwargs = {name: value for name, value in kwargs.items() if value is not np._NoValue}  # type: ignore[attr-defined]
    if not _accepts(rule, len(args), tuple(kwargs)):
        raise NotFusable("its rule does not cover these arguments")
    return rule(*args, **kwargs)


@lru_cache(maxsize=4096)
def _accepts(rule: Rule, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(rule).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _describe(
    operation: Operation, function: Any, args: Any, kwargs: Any, result: Any, first_node: int
) -> None:
    """Note which nodes the call made, and how NumPy could make them instead."""
    if operation.call:  # a library call, whose rule has done so
        return
    results = [read(each).node if is_proxy(each) else None for each in leaves_of(result)]
    operation.results = tuple(n if n and n.id >= first_node and n.op != "input" else None for n in results)
    operands = leaves_of((args, kwargs))
    writes = function in MUTATORS or any(
        each is operand for each in leaves_of(result) for operand in operands
    )
    if current().host.keeps_calls and not writes and any(map(is_proxy, operands)):
        operation.call = recorded_call(function, args, kwargs)


def _with_known_values(function: Any, args: Any, kwargs: Any, operands: list[Any], result: Any) -> Any:
    """Work out small results that depend on no argument, so that Python can use them with no break."""
    if type(result) is not Proxy or result._storage.real is not None or result._storage.known is not None:
        return result
    if result._steps or any(each is result or type(each) is SymbolicNumber for each in operands):
        return result
    if (
        not breaks.are_known(operands)
        or not 0 <= np.prod(current().facts.peek_all(result._shape)) <= MAX_KNOWN_SIZE
    ):
        return result
    values = breaks.call_on_known(np.zeros if function is np.empty else function, args, kwargs)
    if result._is_scalar:
        return values
    result._storage.known = np.array(values, order="C") if result._order is None else None
    return result
