"""NumPy's ufuncs on complex numbers, written on their real and imaginary parts."""

from __future__ import annotations

import functools
import math

from fusedsl.graph.dtypes import INT32
from fusedsl.graph.terms import Term
from fusedsl.tracing.rules.real_math import Formula, whole_power


def _multiply(a: Term, b: Term) -> Term:
    return (a.real * b.real - a.imag * b.imag).plus_imaginary(a.real * b.imag + a.imag * b.real)


def _multiply_as_c(a: Term, b: Term) -> Term:
    """In C, and so in NumPy's powers, an infinite factor gives an infinite product even beside a NaN."""

    def direction(z: Term) -> Term:
        def of(x: Term) -> Term:
            size = _is_infinite(z).where(x.is_infinite().cast(x.dtype), x.is_nan().where(0, x))
            return size.apply("copysign", x)

        return of(z.real).plus_imaginary(of(z.imag))

    product = _multiply(a, b)
    is_lost = product.real.is_nan() & product.imag.is_nan() & (_is_infinite(a) | _is_infinite(b))
    return is_lost.where(_scaled(_multiply(direction(a), direction(b)), math.inf), product)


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
    vanished = x.like(0).apply("copysign", y)
    return no_angle.where(size, real).plus_imaginary((no_angle & (x < 0)).where(vanished, imag))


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


def _ordered(strict: bool) -> Formula:
    """Real parts decide, and imaginary parts break a tie. With a NaN anywhere, nothing is less."""

    def less(a: Term, b: Term) -> Term:
        tie = a.real.equals(b.real) & (a.imag < b.imag if strict else a.imag <= b.imag)
        return ((a.real < b.real) & ~a.imag.is_nan() & ~b.imag.is_nan()) | tie

    return less


_less, _less_equal = _ordered(strict=True), _ordered(strict=False)


def _is_nan(z: Term) -> Term:
    return z.real.is_nan() | z.imag.is_nan()


def _is_infinite(z: Term) -> Term:
    return z.real.is_infinite() | z.imag.is_infinite()


def _is_zero(z: Term) -> Term:
    return z.real.equals(0) & z.imag.equals(0)


def _is_finite(x: Term) -> Term:
    return abs(x) < math.inf


def _scaled(z: Term, factor: float) -> Term:
    return (z.real * factor).plus_imaginary(z.imag * factor)


def _reciprocal(z: Term) -> Term:
    mostly_real = abs(z.imag) <= abs(z.real)
    large, small = mostly_real.where(z.real, z.imag), mostly_real.where(z.imag, z.real)
    ratio = small / large
    size = large + small * ratio
    return (mostly_real.where(1, ratio) / size).plus_imaginary(-mostly_real.where(ratio, 1) / size)


def _hyperbolic(z: Term, of_real: str, of_imaginary: str) -> Term:
    """`of_real`(x) cos(y) + i `of_imaginary`(x) sin(y), which is sinh(z) or cosh(z)."""
    x, y = z.real, z.imag
    large = abs(x) > (80 if x.dtype.itemsize == 4 else 700)
    root = large.where(abs(x) * 0.5, 0).apply("exp")  # of exp(|x|), which would overflow

    def part(name: str, factor: Term) -> Term:
        half = (root * 0.5).apply("copysign", x) if name == "sinh" else root * 0.5
        size = large.where(half, x.apply(name))
        # An exact zero on either side beats an infinity or a NaN on the other.
        product = size * factor * root
        zero = x.like(0).apply("copysign", x) * factor if name == "sinh" else factor
        return size.equals(0).where(
            factor.is_nan().where(size, product), factor.equals(0).where(zero, product)
        )

    no_angle = x.is_infinite() & ~_is_finite(y)
    real = no_angle.where(math.inf, part(of_real, y.apply("cos")))
    return real.plus_imaginary(part(of_imaginary, y.apply("sin")))


_sinh = functools.partial(_hyperbolic, of_real="sinh", of_imaginary="cosh")
_cosh = functools.partial(_hyperbolic, of_real="cosh", of_imaginary="sinh")


def _tanh(z: Term) -> Term:
    x, y = z.real, z.imag
    sine, cosine, sinh = y.apply("sin"), y.apply("cos"), x.apply("sinh")
    size = sinh * sinh + cosine * cosine
    flat = abs(x) > (20 if x.dtype.itemsize == 4 else 40)
    decay = (-abs(x)).apply("exp")
    real = flat.where(x.like(1).apply("copysign", x), sinh * x.apply("cosh") / size)
    imag = flat.where(sine * cosine * 4 * decay * decay, sine * cosine / size)
    no_angle = ~_is_finite(y)
    real = x.equals(0).where(x, (no_angle & _is_finite(x)).where(math.nan, real))
    is_real = y.equals(0) | (no_angle & x.is_infinite())
    return real.plus_imaginary(is_real.where(x.like(0).apply("copysign", y), imag))


def _times_i(z: Term) -> Term:
    return (-z.imag).plus_imaginary(z.real)


def _over_i(z: Term) -> Term:
    return z.imag.plus_imaginary(-z.real)


def _expm1(z: Term) -> Term:
    x, y = z.real, z.imag
    half_sine = (y * 0.5).apply("sin")
    real = x.apply("expm1") * y.apply("cos") - half_sine * half_sine * 2
    return real.plus_imaginary(x.apply("exp") * y.apply("sin"))


def _log1p(z: Term) -> Term:
    moved = z.real + 1
    return moved.apply("hypot", z.imag).apply("log").plus_imaginary(z.imag.apply("arctan2", moved))


def _sign(z: Term) -> Term:
    x, y, size = z.real, z.imag, _absolute(z)
    along_real = x.like(1).apply("copysign", x).plus_imaginary(0)
    along_imaginary = x.like(0).plus_imaginary(x.like(1).apply("copysign", y))
    both = x.is_infinite() & y.is_infinite()
    endless = both.where(complex(math.nan, math.nan), x.is_infinite().where(along_real, along_imaginary))
    return size.equals(0).where(0, size.is_infinite().where(endless, (x / size).plus_imaginary(y / size)))


_WHOLE_POWERS = 100  # below this, NumPy multiplies, so that (1j) ** n is exact
_SHORT_POWERS = 3  # the others start from 1 + 0j, which shows in zeros and infinities


def _at_zero(z: Term, exponent: Term, power: Term) -> Term:
    of_zero = (exponent.real > 0).where(z.like(0), complex(math.nan, math.nan))
    return _is_zero(exponent).where(1, _is_zero(z).where(of_zero, power))


def _power(z: Term, exponent: Term) -> Term:
    times = exponent.real
    is_whole = exponent.imag.equals(0) & times.equals(times.apply("trunc")) & (abs(times) < _WHOLE_POWERS)
    count = is_whole.where(abs(times), 0).cast(INT32)
    product, square = z.like(1), z
    for bit in range(_WHOLE_POWERS.bit_length()):
        started = (count & ((1 << bit) - 1)).differs(0) | (times < 0) | (times > _SHORT_POWERS)
        product = (
            (count & (1 << bit)).differs(0).where(started.where(_multiply(product, square), square), product)
        )
        square = _multiply(square, square)
    product = (times < 0).where(_divide(z.like(1), product), product)
    return _at_zero(z, exponent, is_whole.where(product, _exp(_multiply_as_c(exponent, _log(z)))))


def constant_power(z: Term, exponent: float) -> Term:
    short_cuts: dict[float, Formula] = {0.5: _sqrt, -1: _reciprocal, 2: COMPLEX["square"]}
    if exponent in short_cuts:  # NumPy's `**` takes these too
        return short_cuts[exponent](z)  # type: ignore[no-any-return]
    if exponent != int(exponent) or abs(exponent) >= _WHOLE_POWERS:
        return _at_zero(z, z.like(exponent), _exp(_scaled(_log(z), exponent)))
    product = whole_power(
        z, abs(int(exponent)), _multiply, None if 0 <= exponent <= _SHORT_POWERS else z.like(1)
    )
    if product is None:
        return z.like(1)
    return _at_zero(z, z.like(exponent), _divide(z.like(1), product) if exponent < 0 else product)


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
    "reciprocal": _reciprocal,
    "sign": _sign,
    "power": _power,
    "float_power": _power,
    "exp2": lambda z: _exp(_scaled(z, math.log(2))),
    "expm1": _expm1,
    "log2": lambda z: _scaled(_log(z), math.log2(math.e)),
    "log10": lambda z: _scaled(_log(z), math.log10(math.e)),
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _over_i(_sinh(_times_i(z))),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "less": _less,
    "less_equal": _less_equal,
    "greater": lambda a, b: _less(b, a),
    "greater_equal": lambda a, b: _less_equal(b, a),
    "maximum": lambda a, b: (_is_nan(a) | _less_equal(b, a)).where(a, b),
    "minimum": lambda a, b: (_is_nan(a) | _less_equal(a, b)).where(a, b),
    "fmax": lambda a, b: (_is_nan(b) | _less_equal(b, a)).where(a, b),
    "fmin": lambda a, b: (_is_nan(b) | _less_equal(a, b)).where(a, b),
    "isnan": _is_nan,
    "isinf": _is_infinite,
    "isfinite": lambda z: _is_finite(z.real) & _is_finite(z.imag),
}
