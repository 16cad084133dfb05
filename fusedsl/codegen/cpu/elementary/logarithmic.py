"""log and the functions built on it. Each writes x as 2**e * (1 + f), with f near zero."""

import math
from fractions import Fraction

from fusedsl.codegen.cpu.elementary.exponential import LN2, LOG2_E
from fusedsl.codegen.cpu.elementary.vectors import SINGLE, Real, fma, libm_where, polynomial, rarely, where

_LN10 = Fraction("2.30258509299404568401799145468436420760110148862877")


def decompose_normal(x: Real) -> list[Real]:
    """e and f, with 1 + f between sqrt(1/2) and sqrt(2), for positive normal x."""
    form = x.format
    lowest = form.bits(math.sqrt(0.5))
    carried = x.bits() + (form.bits(1) - lowest)
    mantissa = ((carried & ((1 << form.fraction_bits) - 1)) + lowest).as_real()
    # AVX2 cannot convert 64-bit integers, so the exponent becomes the low bits of a float.
    shifted = ((carried >> form.fraction_bits) | form.bits(form.shifter)).as_real()
    return [shifted - (form.shifter + form.bias), mantissa - 1]


def decompose(x: Real) -> list[Real]:
    """For any x. Where the logarithm is infinite or NaN, e is that value, and f is finite."""
    form = x.format
    least, infinity = form.bits(form.smallest_normal), form.bits(math.inf)

    def unusual() -> list[Real]:
        e, f = decompose_normal(x * 2.0**form.fraction_bits)
        e = where(x > 0, e - form.fraction_bits, x.like(math.nan))
        return [where(x.equals(0), -math.inf, where(x > 1, math.inf, e)), f]

    return rarely((x.bits() + -least).is_at_least(infinity - least), decompose_normal(x), unusual)


def _log_near_one(f: Real) -> Real:
    return fma(polynomial("log", f), f * f, f)


def log(x: Real) -> Real:
    e, f = decompose(x)
    return fma(e, float(LN2), _log_near_one(f))


def log2(x: Real) -> Real:
    e, f = decompose(x)
    return fma(_log_near_one(f), LOG2_E, e)


def log10(x: Real) -> Real:
    """The exact product goes in last, so that powers of ten give integers."""
    e, f = decompose(x)
    high, low = x.format.split(LN2 / _LN10, 15 if x.format is SINGLE else 42)
    return fma(e, high, fma(_log_near_one(f), float(1 / _LN10), e * low))


def log1p(x: Real) -> Real:
    rounded = x + 1
    e, f = decompose(rounded)
    lost = (x - (rounded - 1)) / rounded
    small = fma(polynomial("log", f), f * f, where(lost.is_nan(), 0, lost)) + f
    return fma(e, float(LN2), small).with_sign_of(x)


def _largest_to_square(x: Real) -> float:
    return 2.0 ** (x.format.bias // 2)


def arcsinh(x: Real) -> Real:
    size = abs(x)
    square = size * size
    usual = log1p(size + square / ((square + 1).sqrt() + 1)).with_sign_of(x)
    return libm_where(size > _largest_to_square(x), usual, "arcsinh", x)


def arccosh(x: Real) -> Real:
    excess = where(x < 1, math.nan, x - 1)
    usual = log1p(excess + fma(excess, excess, excess + excess).sqrt())
    return libm_where(x > _largest_to_square(x), usual, "arccosh", x)


def arctanh(x: Real) -> Real:
    size = abs(x)
    return (log1p((size + size) / (1 - size)) * 0.5).with_sign_of(x)
