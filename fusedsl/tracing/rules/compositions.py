"""Elementwise NumPy functions that are no ufuncs."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import BOOL
from fusedsl.tracing.arrays import as_array, common_order, fresh, read, term_of
from fusedsl.tracing.numbers import compute, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.creation import positions
from fusedsl.tracing.rules.table import RULES, deliver, fusable, integer, rule, sample, steered_rule
from fusedsl.tracing.rules.ufuncs import as_operand
from fusedsl.tracing.session import NotFusable

MAX_CHOICES = 32  # each element tests them all


def _common_type(*operands: Any) -> Any:
    return fusable(np.result_type(*map(sample, operands)))


@rule(np.where)
def where(condition: Any, x: Any, y: Any) -> Any:
    test, choices = as_array(condition), [as_operand(x), as_operand(y)]
    # NumPy's own answer, since its versions differ on whether a Python integer may wrap here.
    dtype = fusable(np.where(True, *map(sample, choices)).dtype)
    wraps = dtype.kind in "iu"
    terms = [term_of(as_array(each) if wraps else each, dtype) for each in choices]
    result = read(test).cast(BOOL).where(*terms)
    return fresh(result, common_order([test, *choices], len(result.node.shape)))


@rule(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    array = as_array(a)
    bounds: Any = (min if a_min is None else a_min, max if a_max is None else a_max)
    bounds = [x if x is None else as_operand(x) for x in bounds]
    low, high = bounds
    with np.errstate(all="ignore"):
        dtype = fusable(np.clip(sample(array), sample(low), sample(high)).dtype)
    if array.dtype.kind == "c" or dtype.kind == "c":
        raise NotFusable("it is given complex numbers")
    if array.dtype.kind in "iu":  # a Python integer past the type's range clips nothing
        limits = np.iinfo(array.dtype)
        low = None if type(peek(low)) is int and low <= limits.min else low
        high = None if type(peek(high)) is int and high >= limits.max else high
    result = array.astype(dtype)
    # Between scalar bounds, NumPy keeps the sign of a zero that equals one of them.
    keeps_ties = low is not None and high is not None and not np.ndim(low) and not np.ndim(high)
    for bound, limit in ((low, np.maximum), (high, np.minimum)):
        if bound is not None:
            result = limit(bound, result, dtype=dtype) if keeps_ties else limit(result, bound, dtype=dtype)
    if out is not None and is_proxy(out) and np.can_cast(dtype, out.dtype, "same_kind"):
        result = result.astype(out.dtype)
    return deliver(result if result.ndim else result[()], out)


@rule(np.round, np.around)
def round_(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    array, digits = as_array(a), integer(decimals)
    if array.dtype.kind == "c":
        parts = read(round_(array.real, digits)).plus_imaginary(read(round_(array.imag, digits)))
        return deliver(fresh(parts, array._order, scalar=True), out)
    dtype = np.round(sample(array), peek(digits)).dtype
    if array.dtype.kind in "iu" and digits >= 0:
        if np.round(model := sample(array), peek(digits)) is model and out is None:
            return array  # before NumPy 2.4
        result = array.astype(dtype)
        is_scalar = not array.ndim and np.isscalar(np.round(np.ones((), dtype), peek(digits)))
        return deliver(result[()] if is_scalar else result, out)
    if digits == 0:
        return deliver(np.rint(array), out)
    scale = compute(_power_of_ten, abs(digits))
    rounded = np.rint(array * scale) / scale if digits > 0 else np.rint(array / scale) * scale
    return deliver(rounded.astype(dtype), out)


def _power_of_ten(exponent: int) -> float:
    """By repeated multiplication, as NumPy has it."""
    return math.prod([10.0] * min(exponent, 400))


RULES[np.fix] = lambda x: np.trunc(x)
RULES[np.isposinf] = lambda x: np.isinf(x) & ~np.signbit(x)
RULES[np.isneginf] = lambda x: np.isinf(x) & np.signbit(x)
RULES[np.isreal] = lambda x: np.imag(x) == 0
RULES[np.iscomplex] = lambda x: np.imag(x) != 0


@rule(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    z = as_array(z)
    radians = np.arctan2(z.imag, z.real) if z.dtype.kind == "c" else np.arctan2(0, z)
    return radians * (180 / math.pi) if deg else radians


@rule(np.sinc)
def sinc(x: Any) -> Any:
    turned = math.pi * x
    safe = np.where(turned == 0, np.finfo(turned.dtype).eps, turned)
    return np.sin(safe) / safe


@rule(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, choices = (
        [as_array(each) for each in condlist],
        [as_operand(x) for x in (*choicelist, default)],
    )
    if (
        not conditions
        or len(conditions) != len(choices) - 1
        or any(each.dtype != BOOL for each in conditions)
    ):
        raise NotFusable("its lists do not match")
    dtype = _common_type(*choices)
    result = term_of(choices[-1], dtype)
    for condition, choice in reversed(list(zip(conditions, choices, strict=False))):
        result = read(condition).where(term_of(choice, dtype), result)
    return fresh(result)


@rule(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    x, y = as_operand(a), as_operand(b)
    y = (
        y
        if type(peek(y)) in (float, complex)
        else y * 1.0
        if is_number(y)
        else y.astype(_common_type(y, 1.0))
    )
    close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


@rule(np.nan_to_num)
def nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    array = as_array(x)
    if array.dtype.kind not in "fc":
        return array.astype(array.dtype, copy=copy) if array.ndim else array[()]
    limits = np.finfo(array.dtype)
    values = fresh(read(array), array._order)
    for part in (values.real, values.imag) if array.dtype.kind == "c" else (values,):
        masks = np.isnan(part), part == math.inf, part == -math.inf
        fills = nan, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
        for mask, fill in zip(masks, fills, strict=True):
            np.copyto(part, fill, where=mask)
    return deliver(values, None if copy or array._is_scalar else array) if array.ndim else values[()]


@rule(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    coefficients, points = as_array(p), as_array(x)
    return functools.reduce(
        lambda total, c: total * points + c, _elements(coefficients), np.zeros_like(points)
    )


def _elements(array: Any) -> list[Any]:
    """Of a constant vector as plain scalars, which cost a kernel no loads."""
    known = array._storage.known
    return list(known if known is not None and array.ndim == 1 and not array._steps else array)


@rule(np.vander)
def vander(x: Any, N: Any = None, increasing: Any = False) -> Any:
    points = as_array(x)
    if points.ndim != 1 or (count := points.shape[0] if N is None else integer(N)) < 1:
        raise NotFusable("it is given no vector, or no columns")
    column = points.astype(np.promote_types(points.dtype, int))[:, None]
    powers = np.cumprod(np.where(positions(count) == 0, column.dtype.type(1), column), 1)
    return powers if increasing else powers[:, ::-1].copy()


@rule(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    index = as_array(a)
    if not np.can_cast(index.dtype, np.intp) or mode not in ("raise", "wrap", "clip"):
        raise NotFusable("these indices or this mode are not covered")
    if not 0 < len(choices) <= MAX_CHOICES:
        raise NotFusable(f"it has no choices, or more than {MAX_CHOICES}")
    options, index = [as_operand(each) for each in choices], index.astype(np.intp)
    dtype = fusable(np.choose(0, [sample(each) for each in options]).dtype)
    if mode == "raise":
        outside = read((index < 0) | (index >= len(options)))
        picks = read(index).checked(outside, ValueError, "invalid entry in choice array")
    else:
        picks = read(index % len(options) if mode == "wrap" else np.clip(index, 0, len(options) - 1))
    terms = [term_of(as_array(each) if dtype.kind in "iu" else each, dtype) for each in options]
    result = terms[0]
    for at, term in enumerate(terms):
        result = picks.equals(at).where(term, result)
    return deliver(fresh(result, scalar=True), out)


@rule(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any) -> Any:
    """A function in `funclist` sees only its own elements, so NumPy has to select them."""
    if type(condlist) not in (list, tuple) or not all(map(is_number, funclist)):
        raise NotFusable("it is given functions")
    result, spare = np.zeros_like(as_array(x)), len(funclist) - len(condlist)
    if spare not in (0, 1) or not condlist or any(np.shape(each) != result.shape for each in condlist):
        raise NotFusable("its lists do not match")
    term = term_of(funclist[-1] if spare else 0, result.dtype)
    for condition, value in zip(condlist, funclist, strict=False):
        term = read(as_array(condition)).cast(BOOL).where(term_of(value, result.dtype), term)
    return deliver(fresh(term), result)


@rule(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False) -> Any:
    array, wanted = as_array(element), as_array(test_elements)
    if not 0 < wanted.size <= MAX_CHOICES:
        raise NotFusable(f"it looks for no values, or for more than {MAX_CHOICES}")
    choices = _elements(wanted if wanted.ndim == 1 else np.ravel(wanted))
    found = functools.reduce(np.logical_or, [array == choice for choice in choices])
    return fresh(read(~found if invert else found))


@steered_rule(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> bool:
    return bool(np.all(np.isclose(a, b, rtol, atol, equal_nan)))


@steered_rule(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> bool:
    if not all(is_proxy(each) or is_number(each) for each in (a1, a2)):
        raise NotFusable("it is given more than arrays and numbers")
    a, b = as_array(a1), as_array(a2)
    if a.shape != b.shape:
        return False
    return bool(np.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b))
