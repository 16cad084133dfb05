"""The trigonometric functions and their inverses."""

import math
from fractions import Fraction

from fusedsl.codegen.cpu.elementary.vectors import (
    DOUBLE,
    SINGLE,
    Bits,
    Mask,
    Real,
    fma,
    libm_where,
    polynomial,
    where,
)

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")


def _reduce(x: Real) -> tuple[Real, Bits, Mask]:
    """r = x - n pi/2 with |r| <= pi/4, bits that end in n, and the lanes too large for this method."""
    form = x.format
    shifted = fma(x, 2 / math.pi, form.shifter)
    n = shifted - form.shifter
    # Without FMA the leading parts are short, so that their products with n are exact.
    if form is DOUBLE:
        widths, limit = ((53, 53), 2.0**40) if x.context.fma else ((33, 33, 33), 2.0**20)
        r = _subtract_multiple(x, n, DOUBLE.split(_HALF_PI, *widths))
    elif x.context.fma:
        r, limit = _subtract_multiple(x, n, SINGLE.split(_HALF_PI, 24, 24)), 2.0**17
    else:
        r, limit = (
            _subtract_multiple(x.widened(), n.widened(), DOUBLE.split(_HALF_PI, 36)).narrowed(),
            2.0**16,
        )
    return r, shifted.bits(), abs(x) > limit


def _subtract_multiple(x: Real, n: Real, parts: list[float]) -> Real:
    for part in parts:
        x = fma(n, -part, x)
    return x


def _odd_series(name: str, x: Real, square: Real) -> Real:
    return fma(polynomial(name, square), x * square, x)


def _is_odd(quadrant: Bits, like: Real) -> Mask:
    return (quadrant << (like.format.width - 1)).is_negative()


def _sine_in(quadrant: Bits, r: Real) -> Real:
    """One polynomial over half a turn is a little quicker, but misses cos(0) = 1 and exceeds 1."""
    square = r * r
    # As a product, the sine keeps the sign of a zero.
    sine = fma(polynomial("sin", square), square, 1) * r
    cosine = fma(polynomial("cos", square), square, 1)
    sign = (quadrant >> 1) << (r.format.width - 1)
    return (where(_is_odd(quadrant, r), cosine, sine).bits() ^ sign).as_real()


def sin(x: Real) -> Real:
    r, quadrant, is_huge = _reduce(x)
    return libm_where(is_huge, _sine_in(quadrant, r), "sin", x)


def cos(x: Real) -> Real:
    r, quadrant, is_huge = _reduce(x)
    return libm_where(is_huge, _sine_in(quadrant + 1, r), "cos", x)


def tan(x: Real) -> Real:
    r, quadrant, is_huge = _reduce(x)
    tangent = _odd_series("tan", r, r * r)
    return libm_where(is_huge, where(_is_odd(quadrant, r), -1 / tangent, tangent), "tan", x)


def _small_arcsine(x: Real) -> tuple[Real, Mask]:
    """arcsin |x| up to 1/2. Beyond, in the lanes of the mask, half of arccos |x|."""
    size = abs(x)
    is_steep = size > 0.5
    half_gap = fma(size, -0.5, 0.5)
    sine, square = where(is_steep, half_gap.sqrt(), size), where(is_steep, half_gap, size * size)
    return _odd_series("arcsin", sine, square), is_steep


def arcsin(x: Real) -> Real:
    angle, is_steep = _small_arcsine(x)
    return where(is_steep, fma(angle, -2, math.pi / 2), angle).with_sign_of(x)


def arccos(x: Real) -> Real:
    angle, is_steep = _small_arcsine(x)
    signed = angle.with_sign_of(x)
    return where(is_steep, fma(signed, 2, where(x < 0, math.pi, x.like(0))), math.pi / 2 - signed)


def _first_quadrant_angle(rise: Real, run: Real) -> Real:
    """Within half of the diagonal, the angle is measured from it. One division serves all cases."""
    is_steep = rise > run
    short, long = where(is_steep, run, rise), where(is_steep, rise, run)
    is_diagonal = short + short > long
    slope = where(is_diagonal, short - long, short) / where(is_diagonal, short + long, long)
    angle = _odd_series("arctan", slope, slope * slope)
    angle = where(is_diagonal, angle + math.pi / 4, angle)
    return where(is_steep, math.pi / 2 - angle, angle)


def arctan(x: Real) -> Real:
    return _first_quadrant_angle(abs(x), x.like(1)).with_sign_of(x)


def arctan2(y: Real, x: Real) -> Real:
    rise, run = abs(y), abs(x)
    angle = _first_quadrant_angle(rise, where((rise + run).equals(0), 1, run))
    angle = where(x.bits().is_negative(), math.pi - angle, angle).with_sign_of(y)
    return libm_where((rise + run).equals(math.inf), angle, "arctan2", y, x)
