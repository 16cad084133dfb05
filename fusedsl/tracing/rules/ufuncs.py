"""Calls of ufuncs: NumPy picks the types, and a formula for those types gives the nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import BOOL, DType, is_float, widened
from fusedsl.graph.terms import Term
from fusedsl.graph.views import Order
from fusedsl.tracing.arrays import (
    as_array,
    common_order,
    current,
    fresh,
    read,
    require_writeable,
    term_of,
    write,
)
from fusedsl.tracing.numbers import PYTHON_NUMBERS, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules import complex_math, library, real_math, special
from fusedsl.tracing.rules.table import fusable, is_contiguous
from fusedsl.tracing.session import NotFusable

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_BY_KIND = {"b": real_math.BOOLEAN, "i": real_math.INTEGER, "u": real_math.INTEGER, "c": complex_math.COMPLEX}
NAMES = frozenset(real_math.LOGICAL).union(real_math.FLOAT, *_BY_KIND.values()).difference(special.UFUNCS)
COMPLEX_NAMES = frozenset(real_math.LOGICAL).union(complex_math.COMPLEX)


def has_rule(ufunc: np.ufunc) -> bool:
    name = ufunc.__name__
    return (name in NAMES and getattr(np, name, None) is ufunc) or special.name_in_scipy(ufunc) is not None


def operand_type(value: Any) -> Any:
    """A dtype, or the type of a Python number, which adapts to the other operands."""
    kind = type(peek(value))
    if kind in PYTHON_NUMBERS:
        return kind
    return value.dtype if is_proxy(value) else np.asarray(peek(value)).dtype


def as_operand(value: Any) -> Any:
    return value if is_number(value) else as_array(value)


def call_ufunc(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: str = "K",
    subok: bool = True,
) -> Any:
    session = current()
    operands = [as_operand(value) for value in inputs]
    outs = out if isinstance(out, tuple) else (out,) * ufunc.nout
    if not all(each is None or (is_proxy(each) and not each._is_scalar) for each in outs):
        raise NotFusable("its `out` is no array that we trace")
    mask = None if where is True else _mask(where)
    types = _loop_types(ufunc, operands, outs, dtype, casting)
    arrays: list[Any] = [each for each in (*operands, *outs, mask) if is_proxy(each)]
    shape = session.broadcast_shapes(*(each._shape for each in arrays)) if arrays else ()
    for each in outs:
        if each is not None:
            require_writeable(each)
            if not session.facts.same_shape(each._shape, shape):
                own, full = session.facts.peek_all(each._shape), session.facts.peek_all(shape)
                raise ValueError(
                    f"non-broadcastable output operand with shape {own} doesn't match the broadcast "
                    f"shape {full}"
                )
    if ufunc is np.power and types[1].kind == "i" and (mask is not None or session.facts.is_empty(shape)):
        # Only the exponents that are used may raise for being negative.
        used = (Term.number(session, True, BOOL) if mask is None else read(mask)).stretched(shape)
        operands[1] = fresh(used.where(term_of(operands[1], types[1]), 0))
    terms = _evaluate(ufunc, operands, types[: ufunc.nin])
    if session.tape:
        terms = session.tape.with_meanings(ufunc, operands, types, terms)
    terms = [term.cast(kind) for term, kind in zip(terms, types[ufunc.nin :], strict=True)]
    if session.executor.keeps_calls and out is not None and mask is None and dtype is None:
        own = session.broadcast_shapes((), *(each._shape for each in operands if is_proxy(each)))
        terms = [term.stretched(own) for term in terms]  # `out` may be larger
        library.allow_fallback(ufunc, operands, terms)
    terms = [term.stretched(shape) for term in terms]
    chosen = None if mask is None else read(mask)
    results = []
    for term, target in zip(terms, outs, strict=True):
        if target is None:
            target = fresh(term, layout(order, operands, len(shape)), scalar=True)
        else:
            term = term.cast(target.dtype)
            write(target, term if chosen is None else chosen.where(term, read(target)))
        results.append(target)
    return results[0] if ufunc.nout == 1 else tuple(results)


def layout(order: Any, operands: Sequence[Any], rank: int) -> Order:
    """The axis order that an `order=` argument asks for."""
    if order not in (None, "K", "A", "C", "F"):
        raise NotFusable(f"order={order!r} is not covered")
    if order in ("K", None):
        return common_order(operands, rank)
    if order == "A":
        arrays = [operand for operand in operands if is_proxy(operand)]
        is_fortran = all(is_contiguous(a, "F") for a in arrays) and not all(map(is_contiguous, arrays))
        order = "F" if is_fortran else "C"
    return tuple(reversed(range(rank))) if order == "F" and rank > 1 else None


def _mask(where: Any) -> Any:
    mask = as_array(where)
    if mask.dtype != BOOL:
        raise NotFusable("its `where` is not boolean")
    return mask


def _loop_types(
    ufunc: np.ufunc, operands: Sequence[Any], outs: Sequence[Any], dtype: Any, casting: Any
) -> list[DType]:
    given = [operand_type(operand) for operand in operands]
    if ufunc in _COMPARISONS and any(kind is int for kind in given):
        integers = [kind for kind in given if isinstance(kind, np.dtype) and kind.kind in "iu"]
        given = integers * 2 or given
    has_boolean = any(kind is BOOL for kind in given)
    if ufunc.__name__ in real_math.LOGICAL or (has_boolean and ufunc in _COMPARISONS):
        for operand in operands:
            if type(peek(operand)) is int and not -(2**63) <= operand < 2**63:
                raise NotFusable("an integer is too large for int64")
    options: dict[str, Any] = {"casting": casting}
    if dtype is not None:
        options["signature"] = (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout
    types = ufunc.resolve_dtypes(
        (*given, *(None if each is None else each.dtype for each in outs)), **options
    )
    return [fusable(kind) for kind in types]


def _evaluate(ufunc: np.ufunc, operands: Sequence[Any], types: Sequence[DType]) -> Sequence[Term]:
    name, first = ufunc.__name__, types[0]
    if ufunc in _COMPARISONS and first.kind in "iu" and (answer := _mixed_comparison(ufunc, operands, types)):
        return [answer]
    if name in ("power", "float_power") and (power := _literal_power(name, operands, first)):
        return [power]
    table = real_math.FLOAT if is_float(first) else _BY_KIND[first.kind]
    formula = real_math.LOGICAL.get(name) or table.get(name)
    if name in special.UFUNCS and is_float(first):
        formula = special.UFUNCS[name]
    if name in real_math.FLOAT16 and first.itemsize == 2:
        formula = real_math.FLOAT16[name] if first == np.float16 else None
    if name == "sign" and first.kind == "V":
        formula = real_math.sign_keeping_zeros
    if formula is None:
        raise NotFusable(f"it has no rule for {first}")
    result = formula(*(term_of(x, kind).cast(widened(kind)) for x, kind in zip(operands, types, strict=True)))
    return result if isinstance(result, tuple) else [result]


def _literal_power(name: str, operands: Sequence[Any], dtype: DType) -> Term | None:
    base, exponent = operands
    if not is_number(exponent) or np.iscomplexobj(peek(exponent)):
        return None
    is_integer, is_symbolic = dtype.kind in "iu", peek(exponent) is not exponent
    if is_integer and exponent < 0:
        dtype.type(peek(exponent))  # for an unsigned type, this error comes first
        raise ValueError(real_math.NEGATIVE_POWER)
    term = term_of(base, dtype).cast(widened(dtype))
    if is_symbolic:
        return term.apply("integer_power", term_of(exponent, dtype)) if is_integer else None
    value = float(dtype.type(exponent).real)
    if not math.isfinite(value):
        return None
    if dtype.kind == "c":
        return complex_math.constant_power(term, value)
    if value == 0.5 and name == "power" and dtype.kind == "f":
        return term.apply("sqrt")  # NumPy's own short cut, which differs at -0.0 and -inf
    power = real_math.constant_power(term, value, fastmath=current().executor.fastmath)
    return term.apply("integer_power", exponent) if power is None and is_integer else power


def _mixed_comparison(ufunc: np.ufunc, operands: Sequence[Any], types: Sequence[DType]) -> Term | None:
    """Integers compare by value, even where no one type holds both."""
    for at, (operand, kind) in enumerate(zip(operands, types, strict=True)):
        if type(peek(operand)) is int and not np.iinfo(kind).min <= operand <= np.iinfo(kind).max:
            sign = 1 if operand > 0 else -1
            return Term.number(current(), ufunc(0, sign) if at else ufunc(sign, 0), BOOL)
    if types[0] == types[1]:
        return None
    terms = [term_of(operand, kind) for operand, kind in zip(operands, types, strict=True)]
    signed = int(types[1].kind == "i")
    as_unsigned = real_math.INTEGER[ufunc.__name__](*(term.cast(types[1 - signed]) for term in terms))
    return (terms[signed] < 0).where(bool(ufunc(0, -1) if signed else ufunc(-1, 0)), as_unsigned)


def ufunc_outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = as_array(a), as_array(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **options)
