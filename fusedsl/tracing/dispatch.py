"""Decides what becomes of each of the user's array calls: nodes in the graph, or a graph break."""

from __future__ import annotations

import contextlib
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fusedsl.errors import DeviceMismatchError
from fusedsl.graph.node import Operation
from fusedsl.support.trees import leaves_of
from fusedsl.tracing import breaks, methods, selections, windows
from fusedsl.tracing.arrays import current, fresh, read
from fusedsl.tracing.numbers import SymbolicNumber
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.rehearsal import rehearse
from fusedsl.tracing.rules import MUTATORS, name_of, rule_for
from fusedsl.tracing.rules.library import recorded_call
from fusedsl.tracing.rules.table import STEERED_RULES, Rule
from fusedsl.tracing.session import NotFusable, Session, active
from fusedsl.tracing.sites import Site, current_site

MAX_KNOWN_SIZE = 4096
MAX_OPS_IN_A_GRAPH = 2_000  # past this, what was recorded runs, and the function goes on in pieces
_NO_VALUE = np._NoValue
_NEVER_FAIL = ("sort", "argsort", "matmul", "dot", "einsum", "median", "nanmedian")  # of the library's ops


class _TooEarly(Exception):
    """An op may fail, and the effects before it have yet to be put in order."""


def dispatch(
    session: Session, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if not session.is_open or (function is methods.unseen and session.site is None):
        return session.outside.forwarded(function, args, kwargs)
    if session.site is not None:  # a rule is composing its function from others
        return _by_rule(function, args, kwargs)
    token = active.set(session)
    try:
        session.begin_call()
        if function is methods.demand:
            return breaks.demanded(*args)
        args, kwargs = session.outside.as_operands(function, args, kwargs)
        return _user_call(session, function, args, kwargs)
    finally:
        active.reset(token)


def _user_call(session: Session, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outside = session.outside
    may_stay_lazy = session.executor.deferrer and function not in MUTATORS and "out" not in kwargs
    if may_stay_lazy and selections.lazy_rule(function, args, kwargs) is None:
        args, kwargs = selections.handed_on((args, kwargs), outside.is_shut)
    operands = outside.leaves((args, kwargs))
    foreign = next((each for each in operands if not outside.is_operand(each)), None)
    if foreign is None:
        if (steered := STEERED_RULES.get(function)) and _accepts(steered, len(args), tuple(kwargs)):
            with contextlib.suppress(NotFusable):
                return steered(*args, **kwargs)
        if function in (operator.getitem, operator.setitem) and windows.applies(function, *args[:2]):
            return windows.indexed(function, *args)
    site = current_site()
    session.assignment_count += function is operator.setitem
    operation = Operation(session.op_count, name_of(function), site.location, site.variable)
    cause = (
        ""
        if foreign is None
        else f"{operation.name}: it was given a {type(foreign).__name__} that cannot be traced"
    )
    if not cause:
        try:
            result = _recorded(session, operation, site, function, args, kwargs, operands)
        except NotFusable as refusal:
            cause = f"{operation.name}: {refusal}" if refusal.args else f"{operation.name} has no fusion rule"
    if cause:  # outside the handler, so that NumPy's own errors have no context of ours
        selections.resolve(operands)
        result = breaks.run_by_numpy(operation, cause, function, args, kwargs)
    is_op = cause or function in MUTATORS or kwargs.get("out") is not None or _is_new(result, operands)
    session.op_count += bool(is_op)
    if session.is_open and (elements := _elements_touched(session, function, result, operands)) > 1:
        session.executor.effort.count_array_op(
            operation.name, elements, is_fused=not (cause or operation.library_results)
        )
    if session.tape:
        session.tape.checkpoint(site)
    elif not session.is_resolving and (reason := outside.why_plain_from_here()):
        outside.detach(reason, [result])
        return outside.settled(result)
    elif session.op_count - session.first_op > MAX_OPS_IN_A_GRAPH and not session.executor.deferrer:
        session.flush()
    return result


def _is_new(result: Any, operands: list[Any]) -> bool:
    """Whether it holds an array that is none of these."""
    return any(is_proxy(each) and id(each) not in map(id, operands) for each in leaves_of(result))


def _elements_touched(session: Session, function: Any, result: Any, operands: list[Any]) -> int:
    is_view = type(result) is Proxy and result._steps
    if is_view and result._storage in (vars(each).get("_storage") for each in operands if is_proxy(each)):
        return 0
    used = (
        []
        if function is operator.getitem
        else operands[-1:]
        if function is operator.setitem
        else operands[:2]
    )
    shapes = {array._shape for array in (result, *used) if type(array) is Proxy}
    return max(map(math.prod, map(session.facts.peek_all, shapes)), default=0)


def _recorded(
    session: Session,
    operation: Operation,
    site: Site,
    function: Any,
    args: Any,
    kwargs: Any,
    operands: list[Any],
) -> Any:
    """An op that fails for some data comes after all effects before it, and runs at once inside a `try`."""
    outside, writes = session.outside, session.write_count
    likeness = rehearse(function, args, kwargs) if rule_for(function) else None
    may_wait = True  # whether the op could yet be recorded anew, after the effects so far

    def is_library() -> bool:
        return bool(operation.library_results) and operation.name not in _NEVER_FAIL

    def may_fail() -> bool:
        return is_library() or len(session.checks) > checks

    def require_order() -> None:
        """Before each write, and at the op's end. A write to an operand cannot be taken back."""
        nonlocal may_wait
        if may_wait and may_fail() and outside.must_wait():
            raise _TooEarly
        may_wait &= function not in MUTATORS and "out" not in kwargs

    while True:
        if (
            lazy_rule := selections.lazy_rule(function, args, kwargs)
        ) is None:  # a store may end its laziness
            selections.resolve(operands)
        if session.has_pending_effects:
            session.catch_up(
                each._storage
                for each in operands
                if type(each) is Proxy or "_storage" in getattr(each, "__dict__", ())
            )
        checks = len(session.checks)
        try:
            with _recording(session, operation, site, require_order):
                result = (
                    lazy_rule()
                    if lazy_rule
                    else _described_result(operation, function, args, kwargs, operands)
                )
                require_order()
            break
        except _TooEarly:
            result = None
        operation, may_wait = Operation(operation.index, operation.name, site.location, site.variable), False
        outside.before_failure()
    if may_fail():
        session.may_fail = operation.may_fail = True
        made = args[:1] if function in MUTATORS else leaves_of(result)
        session.kept += [each._storage for each in made if is_library() and is_proxy(each)]
    session.library_count += len(operation.library_results)
    if may_fail() and outside.is_handled():
        session.flush(at_once=True)
    else:
        session.limit_footprint(operation)
    if session.tape and session.write_count > writes and any(map(session.aliases, session.written)):
        session.flush()
    is_0d = type(result) is Proxy and not result.ndim and isinstance(likeness, np.ndarray | np.generic)
    if is_0d and result._is_scalar != isinstance(likeness, np.generic):
        result = fresh(read(result), scalar=not result._is_scalar)
    return result if lazy_rule else _with_known_values(function, args, kwargs, operands, result)


@contextlib.contextmanager
def _recording(
    session: Session, operation: Operation, site: Site, before_write: Callable[[], None]
) -> Iterator[None]:
    session.site, session.literal_count, session.graph.recording = site, 0, operation
    session.before_write = before_write
    checks = len(session.checks)
    try:
        yield
    except (NotFusable, _TooEarly):
        del session.checks[checks:]
        raise
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        del session.checks[checks:]
        if type(error) is ValueError and "broadcast" in str(error):
            error.args = (f"{operation.name}: {error} at {operation.location}",)
        elif not isinstance(error, DeviceMismatchError):
            error.add_note(f"in {operation.name} at {operation.location}")
        raise
    finally:
        session.site = session.graph.recording = session.before_write = None


def _by_rule(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    rule = rule_for(function)
    if rule is None:
        raise NotFusable
    if current().outside.reports_float_errors():
        raise NotFusable("np.errstate asks for floating-point errors, which kernels do not report")
    kwargs = {name: value for name, value in kwargs.items() if value is not _NO_VALUE}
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


def _described_result(
    operation: Operation, function: Any, args: Any, kwargs: Any, operands: list[Any]
) -> Any:
    """Apply the rule, and note which nodes it made and how NumPy could make them instead."""
    session = current()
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
    if call and not any(each is operand for each in results for operand in operands):  # as with `out=`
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
