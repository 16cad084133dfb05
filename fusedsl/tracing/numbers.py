"""Stands in for a size, or for a number that varies, so that one trace serves all its values.

A string or a range that is made from such a number has the same kind of stand-in.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fusedsl.graph.symbolic import Expr, Size, call
from fusedsl.support.trees import map_leaves
from fusedsl.support.words import BINARY_OPERATORS, COMPARISONS
from fusedsl.tracing.session import Session, active
from fusedsl.tracing.sites import current_site

PYTHON_NUMBERS = (int, float, complex)
_EXACT_ON_SIZES = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)
_SURE = (operator.add, operator.sub, operator.mul, operator.neg)  # on floats: they give one, and never raise


def is_number(value: Any) -> bool:
    """A Python or NumPy scalar, or a stand-in for one."""
    kind = type(value._value if type(value) is SymbolicNumber else value)
    if issubclass(kind, np.generic):
        return kind is not np.timedelta64 and issubclass(kind, (np.number, np.bool_, _other_scalars()))
    return issubclass(kind, PYTHON_NUMBERS)


def _other_scalars() -> type:
    return np.sctypeDict.get("bfloat16", np.number)


class SymbolicNumber:
    """It is no subclass of int or float, whose values C code would read unseen."""

    __slots__ = ("_expr", "_session", "_slots", "_value")

    def __init__(self, session: Session, expr: Expr, value: Any) -> None:
        self._session, self._slots, self._expr, self._value = session, session.slots, expr, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} object has no attribute {name!r}")
        return getattr(self._value if name in ("dtype", "shape", "ndim", "size") else force(self), name)

    def __bool__(self) -> bool:
        return bool(compute(operator.truth, self))

    def __getitem__(self, key: Any) -> Any:
        return force(self)[key]

    __iter__ = None  # or Python would iterate by `__getitem__`

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(force(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        if function is ufunc and not kwargs and all(map(is_number, inputs)):
            return compute(ufunc, *inputs)
        return self._dispatch(function, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not kwargs and all(map(is_number, args)) and is_number(function(*map(peek, args))):
            return compute(function, *args)
        return self._dispatch(function, args, kwargs)

    def _dispatch(self, function: Any, args: Any, kwargs: Any) -> Any:
        if active.get() is self._session and self._session.is_open:
            return self._session.dispatch(function, args, kwargs)
        args, kwargs = map_leaves(force, (tuple(args), kwargs))
        return function(*args, **kwargs)

    def __reduce__(self) -> Any:
        return type(self._value), (force(self),)

    if TYPE_CHECKING:  # the operators are set below

        def __index__(self) -> int: ...


def peek(value: Any) -> Any:
    """This call's value, with no guard."""
    return value._value if type(value) is SymbolicNumber else value


def symbolic(value: Any) -> Any:
    """The expression behind a stand-in, in terms of the program that is being recorded."""
    if type(value) is not SymbolicNumber:
        return value
    session = value._session
    if not session.is_open:
        return value._value
    if value._slots is not session.slots:
        value._expr, value._slots = session.imported(operand_of(value)), session.slots
    return value._expr


def operand_of(value: Any) -> Any:
    """The same in terms of the recorder's registers."""
    return value._slots.exported(value._expr) if type(value) is SymbolicNumber else value


def force(value: Any) -> Any:
    """The value, which later calls must repeat to reuse the trace."""
    if type(value) is not SymbolicNumber:
        return value
    value._session.facts.force(symbolic(value))
    return value._value


def varies(value: Any) -> bool:
    """Whether it may differ between calls whose arrays have the same sizes."""
    return type(value) is SymbolicNumber and value._session.slots.varies(
        symbolic(value), value._session.arrays
    )


def stand_in(session: Session, number: Any) -> Any:
    return SymbolicNumber(session, number, session.facts.peek(number)) if type(number) is Expr else number


def named(number: Any, name: str) -> Any:
    """`number`. A kernel that takes it as a parameter calls it this, unless it has a name already."""
    if name and type(expr := symbolic(number)) is Expr:
        number._session.graph.names.setdefault(expr, name)
    return number


def as_size(value: Any) -> Size:
    if type(value) is not SymbolicNumber:
        return operator.index(value)
    operator.index(value._value)
    size: Size = symbolic(value) if type(value._value) is int else call(operator.index, symbolic(value))
    return size


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a pure function. A number stays symbolic, and any other answer becomes a guard."""
    session = active.get()
    if session is None or not session.is_open:
        return function(*map(force, operands))
    with session.lock:
        return _computed(session, function, operands)


def _computed(session: Session, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    exprs, guarded = [symbolic(operand) for operand in operands], session.outside.under_errstate(function)
    if not any(type(expr) is Expr for expr in exprs):
        return guarded(*map(peek, operands))
    try:
        value = guarded(*map(peek, operands))
    except Exception:  # a handler may catch it, in a trace that is then for these values alone
        for operand in operands:
            force(operand)
        raise
    if function in _EXACT_ON_SIZES and all(type(peek(operand)) is int for operand in operands):
        if function in (operator.floordiv, operator.mod):
            session.facts.equal(exprs[1], 0)
        return stand_in(session, function(*exprs))
    is_tuple = type(value) is tuple and all(map(is_number, value))
    if not (is_number(value) or is_tuple or type(value) in (str, range)):
        return function(*map(force, operands))
    expr = call(guarded, *exprs)
    session.facts.assume(expr, value)
    if isinstance(value, bool | np.bool_):
        session.facts.force(call(bool, expr))
        return value
    # 2 ** n is a float for n < 0. And so each call works it out in time to meet its errors.
    if function not in _SURE or not all(type(peek(operand)) is float for operand in operands):
        session.facts.force(call(type, expr))
    if is_tuple:
        return tuple(stand_in(session, call(operator.getitem, expr, at)) for at in range(len(value)))
    return named(SymbolicNumber(session, expr, value), "" if session.site else current_site().variable)


def _binary(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: SymbolicNumber, other: Any) -> Any:
        if type(other) in (list, tuple):  # repetition, or a comparison that is simply false
            return function(other, force(self)) if reflected else function(force(self), other)
        if not is_number(other) and type(peek(other)) not in (str, range):
            return NotImplemented
        return compute(function, other, self) if reflected else compute(function, self, other)

    return method


def _define_operators() -> None:
    methods: dict[str, Callable[..., Any]] = {}
    for name in ("divmod", *BINARY_OPERATORS):
        function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
        methods[name], methods["r" + name] = _binary(function, False), _binary(function, True)
    for name in COMPARISONS:
        methods[name] = _binary(getattr(operator, name), False)
    unary: tuple[Any, ...] = (operator.neg, operator.pos, abs, operator.invert)
    unary += (round, math.floor, math.ceil, math.trunc)
    methods |= {f.__name__: lambda self, *rest, f=f: compute(f, self, *rest) for f in unary}
    forcing: tuple[Any, ...] = (operator.index, int, float, complex, hash, repr, str, format)
    methods |= {f.__name__: lambda self, *rest, f=f: f(force(self), *rest) for f in forcing}
    for name, method in methods.items():
        setattr(SymbolicNumber, f"__{name}__", method)


_define_operators()
