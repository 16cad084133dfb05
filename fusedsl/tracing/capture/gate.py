"""The gate that every hook calls. What no handler knows is a call to the outside."""

from __future__ import annotations

import collections
import dataclasses
import math
import operator
import os
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from fusedsl.graph.dtypes import is_fusable
from fusedsl.runtime.arrays import is_traceable
from fusedsl.support.folders import PACKAGE
from fusedsl.support.trees import assemble, children, is_container, leaves_of, map_leaves, same_items
from fusedsl.tracing import methods
from fusedsl.tracing.arrays import constant_array
from fusedsl.tracing.bytecode import operations as ops
from fusedsl.tracing.bytecode.rewriter import Rewriter
from fusedsl.tracing.capture.detaching import Settler, holds_stand_ins
from fusedsl.tracing.capture.objects import Entry
from fusedsl.tracing.capture.outside import Outside
from fusedsl.tracing.capture.values import (
    MAX_ITEMS,
    is_builtin,
    is_fixed,
    is_impure,
    is_plain_tuple,
    is_short_tuple,
    is_stand_in,
)
from fusedsl.tracing.effort import MAX_SCALAR_OPS, MAX_SCALAR_OPS_BEFORE_BREAK, TOO_MANY_SCALAR_OPS, Effort
from fusedsl.tracing.lazy import is_untraced
from fusedsl.tracing.numbers import SymbolicNumber, operand_of, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.session import Session, active, untraced

Handler = Callable[..., Any]  # takes the gate, and then the arguments of the function that it stands for
H = TypeVar("H", bound=Handler)
HANDLERS: dict[int, Handler] = {}  # by the id of that function
MAX_HOOKS = 60_000  # in one trace
UNKNOWN: Any = object()  # a handler's answer, before it has had any effect, for a use that it does not cover
SEQUENCES, SETS = (list, tuple), (set, frozenset)
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)


def handles(*functions: Any) -> Callable[[H], H]:
    def register(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(map(id, functions), handler))
        return handler

    return register


def handles_each(*functions: Any) -> Callable[[H], H]:
    """The handler takes the function too, before the gate."""

    def register(handler: H) -> H:
        HANDLERS.update({id(function): partial(handler, function) for function in functions})
        return handler

    return register


def _perform(operation: Any, operands: Sequence[Any]) -> Any:
    session = active.get()
    if session is None:
        return operation(*operands)
    gate: Gate = session.outside
    if session.unwinding:
        raise session.unwinding
    gate.hook_count += 1
    if gate.hook_count == MAX_HOOKS and session.is_open:
        gate.outgrow("it takes too many steps of Python to trace", operands)
    return gate.prepare(*operands) if operation is ops.call else gate.call(operation, *operands)


REWRITER = Rewriter(_perform)


class Gate(Outside):
    def __init__(self, session: Session, prepare: Handler, as_operands: Handler) -> None:
        super().__init__(session, REWRITER.has_made)
        self.prepare = partial(prepare, self)  # as `operations.call`
        self.as_operands = partial(as_operands, self)
        self.hook_count = self._judged_at = 0
        self.loops: dict[Any, Any] = {}  # how each loop that is being unrolled began

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.session.is_open:
            return self.plainly(callee, args, kwargs)()
        if (handler := HANDLERS.get(id(callee))) is None:
            return self.prepare(callee, args, kwargs)()
        result = handler(self, *args, **kwargs)
        return self.call_externally(callee, args, kwargs) if result is UNKNOWN else result

    def plainly(self, callee: Any, args: Any, kwargs: Any) -> Callable[[], Any]:
        """Once tracing has ended. The interpreter's stack may still hold stand-ins."""
        if callee is ops.should_roll:
            return lambda: True
        self.align_cells()
        values = [self.settled(each) for each in (callee, *args, *kwargs.values())]
        split = len(values) - len(kwargs)
        thunk = ops.call(values[0], values[1:split], dict(zip(kwargs, values[split:], strict=True)))
        return partial(untraced, thunk) if callee is ops.roll else thunk

    def settled(self, value: Any) -> Any:
        if self.settler and (is_stand_in(value) or self.objects.find(value)):
            return self.settler(value)
        # A list that a comprehension is filling must stay the same list. A new settler keeps nothing alive.
        return Settler(self.objects, self._real)(value) if self.settler and holds_stand_ins(value) else value

    # Giving up a trace that cannot pay: at a hook, before the first break, or after an op

    def outgrow(self, reason: str, values: Sequence[Any] = ()) -> None:
        """Device arrays have to stay on their device, so their trace goes on, but is not kept."""
        if self.may_run_plain():
            self.detach(reason, values)
        elif not self.session.tape:
            self.recorder.give_up(reason)

    def before_break(self) -> None:
        if not self.recorder.has_effects and self._has_scalar_ops(MAX_SCALAR_OPS_BEFORE_BREAK):
            self.session.unwind(TOO_MANY_SCALAR_OPS)

    def why_plain_from_here(self) -> str | None:
        """After an op. Never in a fast-forward, whose remaining effects would happen again."""
        if self.recorder.is_behind or not self.session.is_open or self.executor.deferrer:
            return None
        if self._has_scalar_ops(MAX_SCALAR_OPS):
            return TOO_MANY_SCALAR_OPS
        has_run, self._judged_at = self._judged_at != self.session.flush_count, self.session.flush_count
        return self.effort().why_futile if has_run and self.may_run_plain() else None

    def _has_scalar_ops(self, most: int) -> bool:
        """Whether it has more, mostly views or on single elements, and could run plain instead."""
        effort, ops = self.executor.effort, self.session.op_count
        is_scalar = ops > most and 4 * effort.array_ops < ops and effort.elements < 100 * ops
        return is_scalar and not self.executor.deferrer and self.may_run_plain()

    def unwatched(self, what: str) -> None:
        """Before the interpreter itself runs the user's code, which has no hooks."""
        if not self.executor.keeps_effects:
            self.executor.stop_short(f"it {what}")
        self.settle([])
        self.recorder.give_up(f"it {what}, which cannot be watched")

    def effort(self) -> Effort:
        """So far."""
        effort, session = self.executor.effort, self.session
        effort.hooks, effort.ops, effort.steps = self.hook_count, session.op_count, self.recorder.step_count()
        effort.breaks = self.recorder.break_count()
        effort.obstacle, effort.may_run_plain = self.recorder.obstacle, self.may_run_plain()
        return effort

    def users_frames(self) -> list[FrameType]:
        """Those of the body, the innermost first."""
        return [
            frame for frame in self.frames() if not frame.f_code.co_filename.startswith(f"{PACKAGE}{os.sep}")
        ]

    # Reading outside objects

    def read(self, entry: Entry, step: str, function: Any, *operands: Any, is_symbolic: bool = False) -> Any:
        """`function(that object, *operands)`, which changes nothing. `step` is how code would write it."""
        register = self.recorder.read(function, entry.operand, *operands)
        return self.objects.admit(
            register, entry.label + step, is_symbolic=is_symbolic, is_argument=entry.is_argument
        )

    def operand(self, value: Any) -> Any:
        """For a number, a fixed value or an outside object."""
        entry = self.objects.find(value)
        return entry.operand if entry else operand_of(value)

    def member(self, kind: type, name: str, after: type | None = None) -> Any:
        """As `operations.class_attribute`."""
        if is_builtin(kind):
            return ops.class_attribute(kind, name, after)
        register = self.recorder.read(ops.class_attribute, kind, name, after)
        return self.objects.admit(register, f"{kind.__name__}.{name}")

    def opened(self, value: Any, *, wholly: bool = False, most: float = math.inf) -> Any:
        """An own copy of an outside container with at `most` so many items, and `wholly` of those in it."""
        kind: Any = type(value)
        is_exact = most == math.inf or kind in (*SEQUENCES, dict)  # of others, a copy may act otherwise
        if self.is_shut(value) and is_exact and not self.is_longer(value, most):
            if kind is dict and not self.call(operator.truth, value):
                value = {}
            elif kind in (*SEQUENCES, *SETS):
                items = self.call(ops.iterator, value)
                value = kind(items if kind in SEQUENCES else (self.call(ops.as_key, item) for item in items))
            elif kind in MAPPINGS:
                value = {
                    self.call(ops.as_key, key): self.call(operator.getitem, value, key)
                    for key in self.call(ops.iterator, value)
                }
            elif wholly and most == math.inf and dataclasses.is_dataclass(kind):
                names: Any = children(value)[0]
                value = assemble(kind, names, [self.call(getattr, value, name) for name in names])
        if not wholly or not is_container(kind) or self.is_shut(value):
            return value
        keys, items = children(value)
        inner = [self.opened(each, wholly=True, most=most) for each in items]
        return value if same_items(items, inner) else assemble(type(value), keys, inner)

    def is_longer(self, value: Any, most: float) -> bool:
        """Of an outside container. This is no guard, so either answer must be right for any length."""
        is_sized = type(value) in (*SEQUENCES, *SETS, *MAPPINGS) and self.is_shut(value)
        is_long = is_sized and self.recorder.choose(lambda: len(self.objects.real(value)) > most)
        if is_long and self.session.tape:  # a gradient can be followed only item by item
            self.commit()
            return not self.session.tape.holders.are_reached_from([value])
        return is_long

    def is_shut(self, value: Any) -> bool:
        """Whether it is an outside object whose contents the body must read through the gate."""
        is_apart = type(value) is slice or is_short_tuple(value) or is_stand_in(value)
        return not is_apart and self.objects.find(value) is not None

    def leaves(self, tree: Any) -> list[Any]:
        """Of own sequences and dicts. An outside container counts as one."""
        return leaves_of(tree, self._is_whole)

    def _is_whole(self, container: Any) -> bool:
        if (kind := type(container)) is tuple and len(container) <= MAX_ITEMS:  # the usual one
            return False
        return not (kind in (list, dict, slice) or is_plain_tuple(kind)) or self.is_shut(container)

    # Arrays and numbers

    def as_number(self, value: Any) -> Any:
        """A scalar's proxy, as a number on the host."""
        if not is_proxy(value):
            return value
        self.session.tape.release(value, "becomes a Python number")
        return methods.on_values(methods.element, value)

    def adopted(self, result: Any) -> Any:
        """With something new for each call in place of the arrays that NumPy made of constants."""

        def adopt(leaf: Any) -> Any:
            if type(leaf) is not np.ndarray:
                return leaf
            return (
                constant_array(leaf)
                if is_traceable(leaf)
                else self.objects.admit(self.recorder.build(np.copy, leaf), "a constant")
            )

        return map_leaves(adopt, result)

    def is_operand(self, value: Any) -> bool:
        """Whether a rule may see it."""
        if is_proxy(value):
            return not is_untraced(value)
        if isinstance(peek(value), np.generic):
            return is_fusable(value.dtype) or value.dtype.kind in "SU"
        is_own_array = type(value) is np.ndarray and is_traceable(value) and not self.objects.find(value)
        return type(value) is SymbolicNumber or is_own_array or is_fixed(value)

    def is_pure(self, function: Any, operands: Sequence[Any]) -> bool:
        """Whether one of NumPy's functions runs no code of the user's, and reads nothing but these."""
        is_python = isinstance(function, np.ufunc) and function.__name__.endswith("(vectorized)")
        return (
            not is_python
            and not is_impure(function)
            and all(is_stand_in(each) or is_fixed(each) for each in operands)
        )
