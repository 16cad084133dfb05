"""Powers, roots and the remainder. A result that the type holds exactly comes out exact."""

import math
from fractions import Fraction

from fusedsl.codegen.cpu.elementary.exponential import (
    LOG2_E,
    exp2,
    ln2_parts,
    nearest_integer,
    power_of_two,
    scale,
)
from fusedsl.codegen.cpu.elementary.logarithmic import decompose, decompose_normal, log2
from fusedsl.codegen.cpu.elementary.vectors import (
    DOUBLE,
    SINGLE,
    Real,
    fma,
    from_libm,
    libm_where,
    polynomial,
    rarely,
    where,
)


def power(x: Real, y: Real) -> Real:
    if x.format is SINGLE:
        magnitude = _power_by_doubles(abs(x).widened(), y.widened()).narrowed()
    elif x.context.fma:
        magnitude = _power_by_pairs(abs(x), y)
    else:
        return from_libm("power", x, y)
    is_plain = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return rarely(~is_plain, [magnitude], lambda: [_special_power(x, y, magnitude)])[0]


def _power_by_doubles(x: Real, y: Real) -> Real:
    """Good to float32's precision, for positive finite float32 values."""
    e, f = decompose_normal(x)
    exponent = fma(fma(polynomial("power32_log", f), f * f, f), LOG2_E, e) * y
    exponent = exponent.at_least(-200).at_most(200)
    n, shifted = nearest_integer(exponent, 1)
    r = exponent - n
    return fma(polynomial("power32_exp2", r), r, 1) * power_of_two(shifted)


def _exact_sum(larger: Real, smaller: Real) -> tuple[Real, Real]:
    total = larger + smaller
    return total, (larger - total) + smaller


def _exact_product(a: Real, b: Real | float) -> tuple[Real, Real]:
    product = a * b
    return product, fma(a, b, -product)


def _log_as_pair(x: Real) -> tuple[Real, Real]:
    """log x to about 64 bits, as e ln 2 + 2 arctanh(s) with s = f / (2 + f)."""
    e, f = decompose(x)
    divisor, divisor_low = _exact_sum(f.like(2), f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    s_low = fma(-s, divisor_low, fma(-s, divisor, f)) * reciprocal

    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    third, third_low = DOUBLE.split(Fraction(1, 3), 53)
    cubic, cubic_low = _exact_product(cube, third)
    cubic_low = fma(fma(square_low, s, cube_low), third, fma(cube, third_low, cubic_low))
    series, series_low = _exact_sum(s, cubic)
    # The series' slope is 1 / (1 - s**2), and s_low moves it by that much.
    shift = fma(s_low, fma(square, square, square), s_low)
    rest = fma(polynomial("power64_log", square), square * cube, (series_low + cubic_low) + shift)

    ln2, ln2_low = ln2_parts(x)
    total, total_low = _exact_sum(e * ln2, series + series)
    return _exact_sum(total, fma(rest, 2, fma(e, ln2_low, total_low)))


def _power_by_pairs(x: Real, y: Real) -> Real:
    """For positive finite x and finite y."""
    log, log_low = _log_as_pair(x)
    exponent, exponent_low = _exact_product(log, y)
    n, shifted = nearest_integer(exponent, LOG2_E)
    ln2, ln2_low = ln2_parts(x)
    r, r_low = _exact_sum(fma(n, -ln2, exponent), fma(n, -ln2_low, fma(log_low, y, exponent_low)))
    linear, linear_low = _exact_sum(r.like(1), r)
    rest = fma(polynomial("power64_expm1", r), r * r, fma(r_low, linear, linear_low))
    return scale(linear + rest, n, shifted)


def _special_power(x: Real, y: Real, magnitude: Real) -> Real:
    """C's rules for negative, zero and non-finite operands, given |x|**y for the ordinary ones."""
    size = abs(x)
    is_limit = size.equals(0) | size.equals(math.inf) | abs(y).equals(math.inf)
    result = where(is_limit, where((size > 1) ^ (y > 0), 0, x.like(math.inf)), magnitude)
    result = where(size.equals(1), 1, result)
    is_whole, half = y.trunc().equals(y), y * 0.5
    result = where(is_whole & ~half.trunc().equals(half), result.with_sign_of(x), result)
    is_undefined = x.is_nan() | y.is_nan() | ((x < 0) & (x > -math.inf) & ~is_whole)
    return where(x.equals(1) | y.equals(0), 1, where(is_undefined, math.nan, result))


def cbrt(x: Real) -> Real:
    size = abs(x)
    estimate = exp2(log2(size) * (1 / 3))
    square, square_low = _exact_product(estimate, estimate)
    # One Newton step. The residual is scaled by 1 / estimate**2, so that it cannot overflow.
    quotient = size / square
    residual = fma(-quotient, square_low / square, quotient - estimate)
    root = fma(residual, 1 / 3, estimate).with_sign_of(x)
    return where(size.equals(0) | size.equals(math.inf), x, root)


def hypot(x: Real, y: Real) -> Real:
    form = x.format
    square = fma(x, x, y * y)
    keeps_bits = (square > math.ldexp(form.smallest_normal, form.fraction_bits)) & (square < math.inf)
    return libm_where(~(keeps_bits | (x.equals(0) & y.equals(0))), square.sqrt(), "hypot", x, y)


def fmod(x: Real, y: Real) -> Real:
    """Exact: the rounded quotient is the true one's integer part, or one more."""
    if not x.context.fma:
        return from_libm("fmod", x, y)
    size, modulus = abs(x), abs(y)
    quotient = (size / modulus).trunc()
    remainder = fma(-quotient, modulus, size)
    remainder = where(remainder < 0, remainder + modulus, remainder).with_sign_of(x)
    is_plain = (quotient < 2.0**x.format.fraction_bits) & (modulus < math.inf)
    return libm_where(~is_plain, remainder, "fmod", x, y)
