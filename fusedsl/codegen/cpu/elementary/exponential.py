"""exp and the functions built on it. Each writes e**x as 2**n * e**r, with r near zero."""

import math
from fractions import Fraction

from fusedsl.codegen.cpu.elementary.vectors import (
    SINGLE,
    Real,
    fma,
    from_libm,
    libm_where,
    polynomial,
    rarely,
    where,
)

LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
LOG2_E = float(1 / LN2)


def ln2_parts(x: Real) -> list[float]:
    """The first is short enough that its product with any exponent is exact."""
    return x.format.split(LN2, 15 if x.format is SINGLE else 42)


def nearest_integer(x: Real, factor: float) -> tuple[Real, Real]:
    """n, the integer nearest to x * factor, and a float whose low bits are the exponent field of 2**n."""
    shifter = x.format.shifter + x.format.bias
    shifted = x + shifter if factor == 1 else fma(x, factor, shifter)
    return shifted - shifter, shifted


def power_of_two(shifted: Real) -> Real:
    return (shifted.bits() << shifted.format.fraction_bits).as_real()


def scale(mantissa: Real, n: Real, shifted: Real) -> Real:
    """mantissa * 2**n for any n, infinite or NaN included. The mantissa is positive, and at most 2."""
    is_extreme = ~(abs(n) < n.format.bias - 1)
    return rarely(is_extreme, [mantissa * power_of_two(shifted)], lambda: [_scale_far(mantissa, n)])[0]


def _scale_far(mantissa: Real, n: Real) -> Real:
    """Subnormal results are built as integers: some CPUs take 150 cycles to multiply into one."""
    form = n.format
    least = form.bias + form.fraction_bits - 1  # The smallest subnormal number is 2**-least.
    vanishes, overflows, is_small = n < -least - 1, n > form.bias + 1, n < 0
    _, shifted = nearest_integer(n + where(is_small, least, n.like(-1)), 1)
    scaled = where(vanishes, 0, mantissa * power_of_two(shifted))

    unit = 2.0**form.fraction_bits
    subnormal = ((scaled + unit).bits() + -form.bits(unit)).as_real()
    normal = (scaled.bits() + -(least << form.fraction_bits)).as_real()
    large = where(overflows, math.inf, scaled + scaled)
    return where(is_small, where(scaled < unit, subnormal, normal), large)


def _reduce(x: Real) -> tuple[Real, Real, Real]:
    n, shifted = nearest_integer(x, LOG2_E)
    high, low = ln2_parts(x)
    return fma(n, -low, fma(n, -high, x)), n, shifted


def exp(x: Real) -> Real:
    r, n, shifted = _reduce(x)
    return scale(fma(polynomial("exp", r), r, 1), n, shifted)


def exp2(x: Real) -> Real:
    n, shifted = nearest_integer(x, 1)
    r = x - n
    return scale(fma(polynomial("exp2", r), r, 1), n, shifted)


def _expm1_parts(x: Real) -> tuple[Real, Real]:
    """e**r - 1, and n as `power_of_two` takes it."""
    r, _, shifted = _reduce(x)
    return fma(polynomial("expm1", r), r * r, r), shifted


def expm1(x: Real) -> Real:
    form = x.format
    lowest, highest = (-20, 89) if form is SINGLE else (-40, 710)
    small, shifted = _expm1_parts(x.at_least(lowest).at_most(highest))
    # Half the result first, because 2**n alone may overflow where the result does not.
    half_power = power_of_two(shifted - 1)
    half = fma(half_power, small, half_power - 0.5)
    return where(abs(x) < 2.0 ** -(form.fraction_bits + 2), x, half + half)


def _largest_safe(x: Real) -> float:
    """Up to here, 2**n is finite."""
    return 88 if x.format is SINGLE else 709


def sinh(x: Real) -> Real:
    size = abs(x)
    small, shifted = _expm1_parts(size)
    power = power_of_two(shifted)
    growth = fma(power, small, power - 1)
    usual = ((growth + growth / (growth + 1)) * 0.5).with_sign_of(x)
    return libm_where(size > _largest_safe(x), usual, "sinh", x)


def cosh(x: Real) -> Real:
    size = abs(x)
    small, shifted = _expm1_parts(size)
    growth = (small + 1) * power_of_two(shifted)
    return libm_where(size > _largest_safe(x), fma(growth, 0.5, 0.5 / growth), "cosh", x)


def tanh(x: Real) -> Real:
    """h / (h + 1) with h = expm1(2 |x|) / 2, which needs no branch and never exceeds 1."""
    size = abs(x).at_most(10 if x.format is SINGLE else 20)
    n, shifted = nearest_integer(size, 2 * LOG2_E)
    # One part of ln 2 is enough: the error grows with n, but the curve flattens much faster.
    r = fma(n, -float(LN2 / 2), size)
    power = power_of_two(shifted)
    h = fma(power, fma(polynomial("tanh", r), r * r, r), fma(power, 0.5, -0.5))
    return (h / (h + 1)).with_sign_of(x)


def erf(x: Real) -> Real:
    size = abs(x).at_most(4 if x.format is SINGLE else 6)
    near = fma(polynomial("erf", size * size), size, size)
    exponent = polynomial("erf_tail", size - 1)
    n, shifted = nearest_integer(exponent, 1)
    r = exponent - n
    far = fma(-power_of_two(shifted), fma(polynomial("exp2", r), r, 1), 1)
    return where(size > 1, far, near).with_sign_of(x)


def erfc(x: Real) -> Real:
    """exp(-x**2) times a smooth factor. The square's rounding would count x**2 times, so it is kept."""
    if not x.context.fma:
        return from_libm("erfc", x)
    size = abs(x).at_most(10.1 if x.format is SINGLE else 27.3)
    square = size * size
    r, n, shifted = _reduce(-square)
    r = r - fma(size, size, -square)
    factor = polynomial("erfc", (size - 3) / (size + 3))
    growth = fma(polynomial("expm1", r), r * r, r)
    tail = scale((fma(growth, factor, growth) + factor + 1) / fma(size, 2, 1), n, shifted)
    return where(x < 0, 2 - tail, tail)
