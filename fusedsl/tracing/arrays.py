"""Makes, views, reads and writes proxies: the few things that every rule is built from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from fusedsl.graph.dtypes import BOOL, DType
from fusedsl.graph.node import Node
from fusedsl.graph.symbolic import Expr, Shape, call, given, item, pack
from fusedsl.graph.terms import Term
from fusedsl.graph.updates import before_other_updates, patch_at
from fusedsl.graph.views import (
    IndexMap,
    Order,
    along,
    as_order,
    compose,
    dense_strides,
    mapped_strides,
    order_of,
    reshaped_strides,
)
from fusedsl.runtime.arrays import is_traceable, is_writeable
from fusedsl.support.keys import exact_key
from fusedsl.tracing.numbers import force, is_number, peek, symbolic
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.session import NotFusable, Session, active
from fusedsl.tracing.storage import Storage, ViewStep


def current() -> Session:
    session = active.get()
    assert session is not None
    return session


def fresh(term: Term, order: Order = None, *, scalar: bool = False) -> Any:
    """A new array. With `scalar`, a 0-d one is a NumPy scalar, as the results of ufuncs are."""
    session = cast(Session, term.builder)
    storage = session.track(Storage(term.dtype, order, term.node))
    return Proxy(session, storage, is_scalar=scalar and not term.node.shape)


def user_number(number: Any, dtype: DType) -> Term:
    """A literal becomes a parameter once its place in the code has seen two values."""
    session, expr = current(), symbolic(number)
    if type(expr) is not Expr and (_varies(session, expr) or _is_negative_nan(expr)):
        expr = session.new_input(expr)
    return Term.number(session, expr, dtype)


def _is_negative_nan(literal: Any) -> bool:
    """A constant's text would lose the sign, which `copysign` can see."""
    return bool(literal != literal and math.copysign(1, literal.real) < 0)


def _varies(session: Session, literal: Any) -> bool:
    if session.site is None:
        return False
    session.literal_count += 1
    return session.recorder.varies((session.site, session.literal_count), exact_key(literal))


def constant_array(values: np.ndarray[Any, Any]) -> Any:
    """A new array with contents that depend on no argument."""
    session = current()
    snapshot = session.mirror(values.copy(order="K"), movable=True, name="constant")
    result = fresh(Term(session, session.contents(snapshot)), snapshot.order)
    result._storage.known = snapshot.real
    return result


def as_array(value: Any) -> Any:
    """What `np.asarray` would make of an operand, as a proxy."""
    if is_proxy(value):
        return value
    if is_number(value):
        is_large = type(peek(value)) is int and not -(2**63) <= value < 2**63
        dtype = np.asarray(force(value) if is_large else peek(value)).dtype
        if dtype.hasobject:
            raise NotFusable("an integer is too large for any dtype")
        return fresh(user_number(value, dtype))
    if type(value) in (list, tuple) and _holds_stand_ins(value):
        return np.stack([as_array(each) for each in value])
    values = np.asarray(value) if type(value) in (list, tuple, range, np.ndarray) else None
    if values is None or not is_traceable(values):
        raise NotFusable(f"it was given a {type(value).__name__} that cannot be traced")
    return constant_array(values)


def _holds_stand_ins(sequence: Sequence[Any]) -> bool:
    return any(
        _holds_stand_ins(each) if type(each) in (list, tuple) else is_proxy(each) or peek(each) is not each
        for each in sequence
    )


def read(array: Proxy) -> Term:
    session, steps = array._session, array._steps
    node = session.contents(array._storage)
    if steps and steps[0].op == "view":
        patch = patch_at(node, steps[0].attr, steps[0].shape)
        node, steps = (patch, steps[1:]) if patch else (before_other_updates(node, steps[0].attr), steps)
    return Term(session, _viewed(session, node, steps)[-1])


def term_of(value: Any, dtype: DType) -> Term:
    """An operand, converted to `dtype`."""
    if is_number(value) and (not isinstance(peek(value), np.generic) or np.can_cast(value.dtype, dtype)):
        return user_number(value, dtype)
    return read(as_array(value)).cast(dtype)


def _viewed(session: Session, node: Node, steps: Sequence[ViewStep]) -> list[Node]:
    nodes = [node]
    for step in steps:
        source = Term(session, nodes[-1])
        if step.op == "part":
            nodes.append((source.imag if step.attr else source.real).node)
        elif step.op == "bits":
            nodes.append(source.reinterpreted(step.dtype).node)
        else:
            nodes.append(source.moved(step.op, step.shape, step.attr).node)
    return nodes


def can_write(array: Proxy) -> bool:
    session, storage = array._session, array._storage
    if not array._writeable or storage.real is None:
        return array._writeable
    session.note_change(storage)
    session.described(storage)
    assert storage.slot is not None
    return session.facts.holds(is_writeable, given(storage.slot))


def require_writeable(array: Proxy) -> None:
    if array._is_scalar:
        raise TypeError(f"'numpy.{array.dtype.name}' object does not support item assignment")
    if not can_write(array):
        raise ValueError("assignment destination is read-only")


def write(array: Proxy, term: Term) -> None:
    """`array[...] = term`, which has its dtype."""
    session = array._session
    require_writeable(array)
    node = term.stretched(array._shape).node
    sources = _viewed(session, session.contents(array._storage), array._steps)
    session.common_device([sources[0], node])
    for step, source in zip(reversed(array._steps), reversed(sources[:-1]), strict=True):
        if step.op == "view":
            node = _updated(session, source, step.attr, node)
        elif step.op == "reshape":
            node = session.node("reshape", [node], source.shape, source.dtype)
        elif step.op == "bits":
            if BOOL in (step.dtype, source.dtype):
                raise NotFusable("it writes through a view between booleans and bytes")
            node = Term(session, node).reinterpreted(source.dtype).node
        else:
            parts = [Term(session, source).real, Term(session, source).imag]
            parts[step.attr] = Term(session, node)
            node = parts[0].plus_imaginary(parts[1]).node
    if node.device is None and sources[0].device:
        node = Term(session, node).placed(sources[0].device).node
    if node is not sources[0]:
        session.write(array._storage, node)


def _updated(session: Session, base: Node, index_map: IndexMap, patch: Node) -> Node:
    is_own_view = patch.op == "view" and patch.args[0] is base and patch.attr == index_map
    if is_own_view or patch is patch_at(base, index_map, patch.shape):
        return base  # `x[i] += y` ends by assigning x[i] to itself
    if patch.shape == base.shape and index_map == tuple(map(along, range(len(base.shape)))):
        return patch
    axes = [axis for coordinate in index_map for axis, _ in coordinate.steps]
    repeats = any(axis not in axes and not session.facts.equal(n, 1) for axis, n in enumerate(patch.shape))
    if repeats or len(set(axes)) < len(axes) or any(len(coordinate.steps) > 1 for coordinate in index_map):
        raise NotFusable("it writes through a view whose elements may overlap")
    return session.node("update", [base, patch], base.shape, base.dtype, index_map)


def viewed(array: Proxy, index_map: IndexMap, shape: Shape, *, writeable: bool = True) -> Any:
    ranks = list(array._order or range(len(index_map)))
    depth = {axis: ranks.index(at) for at, coordinate in enumerate(index_map) for axis, _ in coordinate.steps}
    ranked = iter(sorted(depth, key=lambda axis: (depth[axis], axis)))
    order = as_order([next(ranked) if axis in depth else axis for axis in range(len(shape))])
    steps = array._steps
    if steps and steps[-1].op == "view":
        steps, index_map = steps[:-1], compose(steps[-1].attr, index_map)
    return extended(array, steps, ViewStep("view", index_map, shape, array.dtype), order, writeable)


def extended(
    array: Proxy, steps: tuple[ViewStep, ...], step: ViewStep, order: Order, writeable: bool = True
) -> Any:
    storage = fresh(read(array))._storage if array._is_scalar else array._storage
    return Proxy(array._session, storage, (*steps, step), order, writeable=array._writeable and writeable)


def strides_of(array: Proxy) -> Shape:
    """In bytes, as the array would have them under NumPy."""
    storage, session = array._storage, array._session
    if storage.real is None:
        shape = session.contents(storage).shape
        strides = dense_strides(shape, storage.order, storage.dtype.itemsize)
    else:
        _, shape, strides, *_ = session.described(storage)
    for step in array._steps:
        if step.op == "view":
            strides = mapped_strides(step.attr, len(step.shape), strides)[0]
        elif step.op == "reshape":
            after = _strides_after_reshape(shape, strides, step.shape)
            strides = tuple(item(after, axis) for axis in range(len(step.shape)))
        shape = step.shape
    return strides


def _strides_after_reshape(shape: Shape, strides: Shape, new_shape: Shape) -> Any:
    return call(reshaped_strides, call(pack, *shape), call(pack, *strides), call(pack, *new_shape))


def reshaped(array: Proxy, shape: Shape) -> Any:
    """A view where NumPy gives one, and a copy elsewhere."""
    facts = array._session.facts
    strides = _strides_after_reshape(array._shape, strides_of(array), shape)
    if facts.holds(_is_none, strides):
        return reshaped(fresh(read(array)), shape)
    order = None
    if array._order is not None:
        layout = call(order_of, call(pack, *shape), strides)
        facts.force(layout)
        order = facts.peek(layout)
    steps = array._steps[:-1] if array._steps and array._steps[-1].op == "reshape" else array._steps
    return extended(array, steps, ViewStep("reshape", None, shape, array.dtype), order)


def _is_none(value: Any) -> bool:
    return value is None


def common_order(operands: Sequence[Any], rank: int) -> Order:
    """The memory order of an elementwise result: C, unless the operands agree on another."""
    arrays = [operand for operand in operands if is_proxy(operand) and operand.ndim > 1]
    leader: Order = next((array._order for array in arrays if array._order and array.ndim == rank), None)
    if leader is None:
        return None
    for array in arrays:
        skipped, shape = rank - array.ndim, array.shape
        own = [axis + skipped for axis in array._order or range(array.ndim) if shape[axis] != 1]
        if own != [axis for axis in leader if axis in own]:
            return None
    return leader


def may_leave_to_numpy(array: Proxy) -> bool:
    """Whether an op on it that could fuse may go to NumPy instead, where that is quicker."""
    session = current()
    executor = session.executor
    return executor.may_run_plain and not (session.tape or executor.deferrer) and array.device == "cpu"


def is_in_memory(array: Proxy) -> bool:
    """Whether it is stored anyway, so that fusing an op on it saves no pass."""
    storage = array._storage
    return storage.real is not None and current().contents(storage).op in ("input", "update")
