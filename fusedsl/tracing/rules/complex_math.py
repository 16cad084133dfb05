"""NumPy's ufuncs on complex numbers, written on their real and imaginary parts."""

from __future__ import annotations

import math

from fusedsl.tracing.rules.real_math import Formula
from fusedsl.tracing.terms import Term


def _multiply(a: Term, b: Term) -> Term:
    return (a.real * b.real - a.imag * b.imag).plus_imaginary(a.real * b.imag + a.imag * b.real)


def _divide(a: Term, b: Term) -> Term:
    """Smith's method, which divides by the larger part so that nothing overflows on the way."""
    mostly_real = abs(b.real) >= abs(b.imag)
    large, small = mostly_real.where(b.real, b.imag), mostly_real.where(b.imag, b.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = mostly_real.where(a.real + a.imag * ratio, a.real * ratio + a.imag) * scale
    imag = mostly_real.where(a.imag - a.real * ratio, a.imag * ratio - a.real) * scale
    by_zero = (a.real / abs(b.real)).plus_imaginary(a.imag / abs(b.real))
    return (b.real.equals(0) & b.imag.equals(0)).where(by_zero, real.plus_imaginary(imag))


def _absolute(z: Term) -> Term:
    return z.real.apply("hypot", z.imag)


def _exp(z: Term) -> Term:
    x, y = z.real, z.imag
    # Where exp(x) alone would overflow, a small sine or cosine may still bring it back.
    large = x > (80 if x.dtype.itemsize == 4 else 700)
    size = large.where(x * 0.5, x).apply("exp")
    again = large.where(size, 1)
    real, imag = size * y.apply("cos") * again, y.equals(0).where(y, size * y.apply("sin") * again)
    no_angle = x.is_infinite() & ~(abs(y) < math.inf)
    return no_angle.where(size, real).plus_imaginary((no_angle & (x < 0)).where(0, imag))


def _log(z: Term) -> Term:
    large, small = abs(z.real).apply("maximum", abs(z.imag)), abs(z.real).apply("minimum", abs(z.imag))
    size = _absolute(z)
    near_one = ((large - 1) * (large + 1) + small * small).apply("log1p") * 0.5
    overflowed = (large * 0.5).apply("hypot", small * 0.5).apply("log") + math.log(2)
    real = ((size > 0.71) & (size < 1.73)).where(
        near_one, (large > 1e30).where(overflowed, size.apply("log"))
    )
    return real.plus_imaginary(z.imag.apply("arctan2", z.real))


def _sqrt(z: Term) -> Term:
    x, y = z.real, z.imag
    extent = abs(x).apply("maximum", abs(y))
    scale = (extent > 1e30).where(0.25, (extent < 1e-30).where(2.0**48, x.like(1)))
    large = ((abs(x * scale) + (x * scale).apply("hypot", y * scale)) * 0.5).apply("sqrt") / scale.apply(
        "sqrt"
    )
    small = (y.equals(0) & x.equals(0)).where(0, abs(y) / (large * 2))
    real, imag = (x < 0).where(small, large), (x < 0).where(large, small)
    steep = y.is_infinite()
    return steep.where(math.inf, real).plus_imaginary(steep.where(y, imag.apply("copysign", y)))


def _equal(a: Term, b: Term) -> Term:
    return a.real.equals(b.real) & a.imag.equals(b.imag)


def integer_power(z: Term, exponent: int) -> Term:
    result = z if exponent else z.like(1)
    for _ in range(abs(exponent) - 1):
        result = _multiply(result, z)
    return _divide(z.like(1), result) if exponent < 0 else result


COMPLEX: dict[str, Formula] = {
    "add": lambda a, b: (a.real + b.real).plus_imaginary(a.imag + b.imag),
    "subtract": lambda a, b: (a.real - b.real).plus_imaginary(a.imag - b.imag),
    "multiply": _multiply,
    "divide": _divide,
    "square": lambda z: _multiply(z, z),
    "negative": lambda z: (-z.real).plus_imaginary(-z.imag),
    "positive": lambda z: z,
    "conjugate": lambda z: z.real.plus_imaginary(-z.imag),
    "rint": lambda z: z.real.apply("rint").plus_imaginary(z.imag.apply("rint")),
    "absolute": _absolute,
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "isnan": lambda z: z.real.is_nan() | z.imag.is_nan(),
    "isinf": lambda z: z.real.is_infinite() | z.imag.is_infinite(),
    "isfinite": lambda z: (abs(z.real) < math.inf) & (abs(z.imag) < math.inf),
}
