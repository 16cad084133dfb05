"""Decides what becomes of each of the user's array calls: nodes in the graph, or a graph break."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fusedsl.errors import DeviceMismatchError
from fusedsl.graph.node import Operation
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tracing import breaks, lazy, lists, methods, purity, selections
from fusedsl.tracing.arrays import current, read
from fusedsl.tracing.numbers import SymbolicNumber
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.rules import MUTATORS, name_of, rule_for
from fusedsl.tracing.rules.library import recorded_call
from fusedsl.tracing.rules.table import STEERED_RULES, Rule
from fusedsl.tracing.session import NotFusable, Session, active
from fusedsl.tracing.sites import Site, current_site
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
        if function is methods.hand_over:
            return breaks.handed_over(*args)
        return _user_call(session, function, args, kwargs)
    finally:
        active.reset(token)


def _user_call(session: Session, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    real_arrays: dict[int, Any] = {}  # by the id of the proxy that each gets for this call

    def traced(leaf: Any) -> Any:
        if is_proxy(leaf):
            leaf._owner.require_usable()
            return leaf
        if type(leaf) is lists.LongList:  # a keyword, or an item of a list
            return leaf.copy()
        if (proxy := breaks.entered(session, leaf)) is not leaf:
            real_arrays[id(proxy)] = leaf
        return proxy

    if any(isinstance(arg, list) for arg in args):
        args = lists.as_operands(function, args, kwargs)
    args, kwargs = map_leaves(traced, (tuple(args), kwargs))
    if (steered := STEERED_RULES.get(function)) and _accepts(steered, len(args), tuple(kwargs)):
        with contextlib.suppress(NotFusable):
            return steered(*args, **kwargs)
    operands, writes = leaves_of((args, kwargs)), session.write_count
    site = current_site()
    operation = Operation(session.op_count, name_of(function), site.location, site.variable)
    lazy_rule = selections.lazy_rule(function, args, kwargs)
    if lazy_rule is None:
        if session.executor.deferrer and function not in MUTATORS and "out" not in kwargs:
            args, kwargs = selections.handed_on((args, kwargs))
            operands = leaves_of((args, kwargs))
        selections.resolve(operands)
    try:
        with _recording(session, operation, site):
            result = lazy_rule() if lazy_rule else _described_result(operation, function, args, kwargs)
    except NotFusable as refusal:
        cause = f"{operation.name}: {refusal}" if refusal.args else f"{operation.name} has no fusion rule"
    else:
        cause = ""
    if cause:  # outside the handler, so that NumPy's own errors have no context of ours
        selections.resolve(operands)
        result = breaks.run_by_numpy(operation, cause, function, args, kwargs)
    elif not lazy_rule:
        result = _with_known_values(function, args, kwargs, operands, result)
    makes_array = any(is_proxy(each) and not any(each is x for x in operands) for each in leaves_of(result))
    session.op_count += bool(cause) or makes_array or function in MUTATORS or kwargs.get("out") is not None
    if session.write_count > writes:
        session.settle_writes()
    if session.tape:
        session.tape.checkpoint(site)
    if session.op_count - session.first_op > MAX_OPS_IN_A_GRAPH:
        session.flush()
    return map_leaves(lambda leaf: real_arrays.get(id(leaf), leaf), result) if real_arrays else result


@contextlib.contextmanager
def _recording(session: Session, operation: Operation, site: Site) -> Iterator[None]:
    session.site, session.literal_count, session.graph.recording = site, 0, operation
    checks = len(session.checks)
    try:
        yield
    except NotFusable:
        del session.checks[checks:]
        raise
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        del session.checks[checks:]
        session.failure = error
        if type(error) is ValueError and "broadcast" in str(error):
            error.args = (f"{operation.name}: {error} at {operation.location}",)
        elif not isinstance(error, DeviceMismatchError):
            error.add_note(f"in {operation.name} at {operation.location}")
        raise
    finally:
        session.site = session.graph.recording = None


def _by_rule(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    rule = rule_for(function)
    if rule is None:
        raise NotFusable
    if {"raise", "call"} & set(np.geterr().values()):
        raise NotFusable("np.errstate asks for floating-point errors, which kernels do not report")
    kwargs = {name: value for name, value in kwargs.items() if value is not purity.NO_VALUE}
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


def _described_result(operation: Operation, function: Any, args: Any, kwargs: Any) -> Any:
    """Apply the rule, and note which nodes it made and how NumPy could make them instead."""
    session = current()
    operands = leaves_of((args, kwargs))
    if session.executor.deferrer and any(lazy.is_lazy_array(session, each) for each in operands):
        raise NotFusable("it is given a Dask array whose size or type cannot be traced")
    # Before the rule runs, so that the call's operands are older nodes than its results.
    can_fall_back = session.executor.keeps_calls and function not in MUTATORS and any(map(is_proxy, operands))
    call = recorded_call(function, args, kwargs) if can_fall_back else None
    first_node = len(session.graph.nodes)
    result = _by_rule(function, args, kwargs)
    if operation.call:  # a library call, whose rule has done so
        return result
    results = leaves_of(result)
    nodes = [read(each).node if is_proxy(each) else None for each in results]
    operation.results = tuple(n if n and n.id >= first_node and n.op != "input" else None for n in nodes)
    if not any(each is operand for each in results for operand in operands):  # as with `out=`
        operation.call = call
    return result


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
