"""The draws of `fusedsl.random`. Each is NumPy code on random words, so it serves as its own fallback."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusedsl.graph.dtypes import FLOAT32, FLOAT64, DType
from fusedsl.graph.philox import halves, stream_word
from fusedsl.tracing.arrays import fresh, read, user_number
from fusedsl.tracing.numbers import compute, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.creation import positions
from fusedsl.tracing.rules.special import polynomial
from fusedsl.tracing.rules.table import RULES, shape_of, unless
from fusedsl.tracing.session import active

UINT64 = np.dtype(np.uint64)
WORDS_PER_DRAW = 2  # a draw may take this many for each element


class Words(NamedTuple):
    """The random words of one draw."""

    position: Any  # of each element
    key: Any
    count: Any  # of the draws before

    def take(self, width: int, number: int = 0) -> Any:
        stream, dtype = (self.count * WORDS_PER_DRAW + number, self.key), np.dtype(f"uint{width}")
        if not is_proxy(self.position):
            return stream_word(self.position, *stream, width).astype(dtype)
        terms = (user_number(each, UINT64) for each in stream)
        return fresh(read(self.position).apply(f"philox{width}", *terms, dtype=dtype))

    def unit(self, dtype: DType) -> Any:
        """In [0, 1), and a multiple of 2**-24 or 2**-52."""
        if dtype == FLOAT32:
            return (self.take(32) >> 8).astype(np.int32).astype(dtype) * 2.0**-24
        # Few processors convert vectors of 64-bit integers.
        return (self.take(64) >> 12 | 0x3FF << 52).view(dtype) - 1

    def normal(self, dtype: DType) -> Any:
        """By the inverse of the distribution, at the middle of one of 2**32 or 2**52 equal steps."""
        if dtype == FLOAT32:
            word = self.take(32).astype(np.int32)
            tail, is_negative = ((word & 2**31 - 1).astype(dtype) + 0.5) * 2.0**-31, word < 0
        else:
            centred = self.unit(dtype) * 2 - (1 - 2.0**-52)
            tail, is_negative = 1 - abs(centred), centred < 0
        root = np.sqrt(6 - np.log(tail * (2 - tail)))
        size = (1 - tail) * math.sqrt(2) * root * polynomial("erfinv", 1 / root)
        return np.where(is_negative, -size, size)


def _draw(formula: Callable[..., Any]) -> Callable[..., Any]:
    """A function of (key, count, size, dtype, *parameters), which a trace records as one op."""

    def evaluate(count_up: Any, key: Any, count: Any, size: Any, dtype: DType, *parameters: Any) -> Any:
        if size is None:
            arrays = [each for each in parameters if not is_number(each)]
            size = np.broadcast_arrays(*arrays)[0].shape if arrays else ()
        extents = tuple(size) if isinstance(peek(size), tuple | list) else (size,)
        shape_of(extents)  # for its errors
        # With an axis, so that NumPy's scalars, which warn where they wrap, never come up.
        position = count_up(math.prod(extents)).astype(UINT64).reshape(extents or (1,))
        spread = (each if is_number(each) else np.broadcast_to(each, extents) for each in parameters)
        result = formula(Words(position, key, count), dtype, *spread)
        return result if extents else result[0]

    @functools.wraps(formula)
    def draw(*args: Any) -> Any:
        session = active.get()
        return session.dispatch(draw, args, {}) if session and session.is_open else evaluate(np.arange, *args)

    RULES[draw] = functools.partial(evaluate, positions)
    return draw


def _real(parameter: Any) -> Any:
    return parameter * 1.0 if is_number(parameter) else parameter.astype(FLOAT64, casting="same_kind")


@_draw
def random(words: Words, dtype: DType) -> Any:
    return words.unit(dtype)


@_draw
def uniform(words: Words, dtype: DType, low: Any, high: Any) -> Any:
    span = _real(high) - _real(low)
    result = _real(low) + span * words.unit(dtype)
    result = unless(
        (abs(span) == math.inf) | (span != span), "high - low is not finite", result, OverflowError
    )
    return unless(span < 0, "high - low < 0", result)


@_draw
def standard_normal(words: Words, dtype: DType) -> Any:
    return words.normal(dtype)


@_draw
def normal(words: Words, dtype: DType, loc: Any, scale: Any) -> Any:
    return unless(scale < 0, "scale < 0", _real(loc) + _real(scale) * words.normal(dtype))


@_draw
def exponential(words: Words, dtype: DType, scale: Any) -> Any:
    return unless(scale < 0, "scale < 0", _real(scale) * (0 - np.log(1 - words.unit(dtype))))


def _high_half(a: Any, b: Any) -> Any:
    """Of the 128-bit product."""
    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    middle = halves(a_high * b_low + (a_low * b_low >> 32))
    return a_high * b_high + middle[1] + (a_low * b_high + middle[0] >> 32)


@_draw
def integers(words: Words, dtype: DType, low: Any, high: Any, endpoint: Any) -> Any:
    """A 128-bit fraction of the range, so no value is likelier than another by more than 1 in 2**64."""
    low, high = (compute(int, x) if is_number(x) else x for x in (low, high))
    first, end = (x % 2**64 if is_number(x) else x.astype(UINT64) for x in (low, high))
    span = end - first + int(endpoint)
    span = span % 2**64 if is_number(span) else span
    upper, lower = words.take(64), words.take(64, 1)
    rest = upper * span
    offset = np.where(span == 0, upper, _high_half(upper, span) + (rest + _high_half(lower, span) < rest))
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    result = unless(low < least, f"low is out of bounds for {dtype}", (offset + first).astype(dtype))
    result = unless(high > most + (not endpoint), f"high is out of bounds for {dtype}", result)
    return (
        unless(high < low, "low > high", result) if endpoint else unless(high <= low, "low >= high", result)
    )
