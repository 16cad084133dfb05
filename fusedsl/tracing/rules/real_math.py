"""NumPy's ufuncs on booleans, integers and floats, written in primitives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import BOOL, FLOAT32, INT32, DType
from fusedsl.graph.primitives import ELEMENTWISE, FLOATS, NUMBERS
from fusedsl.graph.terms import Term, primitive

Formula = Callable[..., Any]  # from terms to a term, or to a tuple of them


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _same(x: Term) -> Term:
    return x


def _always(answer: bool) -> Formula:
    return lambda x: Term.number(x.builder, answer, BOOL)


_ANY_NUMBER: dict[str, Formula] = {
    **{name: primitive(name) for name, each in ELEMENTWISE.items() if each.types == NUMBERS},
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "positive": _same,
    "conjugate": _same,
    "square": lambda x: x * x,
}

LOGICAL: dict[str, Formula] = {
    "logical_and": lambda a, b: a.cast(BOOL) & b.cast(BOOL),
    "logical_or": lambda a, b: a.cast(BOOL) | b.cast(BOOL),
    "logical_xor": lambda a, b: a.cast(BOOL) ^ b.cast(BOOL),
    "logical_not": lambda x: ~x.cast(BOOL),
}

_ANY_BITS: dict[str, Formula] = {
    **{name: primitive(name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")},
    **dict.fromkeys(("floor", "ceil", "trunc"), _same),
    "isnan": _always(False),
    "isinf": _always(False),
    "isfinite": _always(True),
}

BOOLEAN: dict[str, Formula] = {
    **_ANY_BITS,
    **dict.fromkeys(("add", "maximum", "fmax"), primitive("bitwise_or")),
    **dict.fromkeys(("multiply", "minimum", "fmin"), primitive("bitwise_and")),
    "absolute": _same,
    "equal": lambda a, b: ~(a ^ b),
    "not_equal": lambda a, b: a ^ b,
    "less": lambda a, b: ~a & b,
    "less_equal": lambda a, b: ~a | b,
    "greater": lambda a, b: a & ~b,
    "greater_equal": lambda a, b: a | ~b,
}


def _safe_divisor(b: Term) -> Term:
    """1 in place of 0 and -1, on which a processor may trap."""
    return (b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0)).where(1, b)


def _integer_divmod(a: Term, b: Term) -> tuple[Term, Term]:
    is_positive = b.node.op == "constant" and int(b.node.attr) > 0
    quotient, rest = _divmod_by_constant(a, int(b.node.attr)) if is_positive else _divmod_by_any(a, b)
    a.builder.graph.divisors[rest.node] = b.node
    return quotient, rest


def _divmod_by_constant(a: Term, divisor: int) -> tuple[Term, Term]:
    """Compilers turn a quotient by a constant into a product."""
    if divisor.bit_count() == 1:
        return a.apply("right_shift", divisor.bit_length() - 1), a & (divisor - 1)
    if a.dtype.kind == "u":
        quotient = a.apply("quotient", divisor)
    else:  # for a negative `a`, `a // d` is `~(~a // d)`
        sign = a.apply("right_shift", 8 * a.dtype.itemsize - 1)
        quotient = (a ^ sign).cast(_unsigned(a.dtype)).apply("quotient", divisor).cast(a.dtype) ^ sign
    return quotient, a - quotient * divisor


def _divmod_by_any(a: Term, b: Term) -> tuple[Term, Term]:
    divisor = _safe_divisor(b)
    quotient = a.apply("quotient", divisor)
    rest = a - quotient * divisor
    if a.dtype.kind == "i":
        rounded_up = rest.differs(0) & ((rest ^ divisor) < 0)
        quotient = b.equals(-1).where(-a, quotient - rounded_up.cast(a.dtype))
        rest = rounded_up.where(rest + divisor, rest)
    return b.equals(0).where(0, quotient), rest


def _shift(direction: str) -> Formula:
    def shift(a: Term, count: Term) -> Term:
        width = 8 * a.dtype.itemsize
        fits = count.cast(_unsigned(a.dtype)) < width
        shifted = a.apply(direction, fits.where(count, width - 1))
        return shifted if direction == "right_shift" and a.dtype.kind == "i" else fits.where(shifted, 0)

    return shift


def _integer_power(base: Term, exponent: Term) -> Term:
    if exponent.dtype.kind == "i":
        exponent = exponent.checked(exponent < 0, ValueError, NEGATIVE_POWER)
    return base.apply("integer_power", exponent)


NEGATIVE_POWER = "Integers to negative integer powers are not allowed."


def _magnitude(x: Term) -> Term:
    return abs(x).cast(_unsigned(x.dtype))


def _lcm(a: Term, b: Term) -> Term:
    first, second = _magnitude(a), _magnitude(b)
    return (first.apply("quotient", first.apply("gcd", second).apply("maximum", 1)) * second).cast(a.dtype)


INTEGER: dict[str, Formula] = {
    **_ANY_NUMBER,
    **_ANY_BITS,
    "fmax": primitive("maximum"),
    "fmin": primitive("minimum"),
    "divmod": _integer_divmod,
    "floor_divide": lambda a, b: _integer_divmod(a, b)[0],
    "remainder": lambda a, b: _integer_divmod(a, b)[1],
    "fmod": lambda a, b: a.apply("modulo", _safe_divisor(b)),
    "power": _integer_power,
    "left_shift": _shift("left_shift"),
    "right_shift": _shift("right_shift"),
    "sign": lambda x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    "reciprocal": lambda x: (1.0 / x.cast(np.dtype(float))).cast(x.dtype),
    "gcd": lambda a, b: _magnitude(a).apply("gcd", _magnitude(b)).cast(a.dtype),
    "lcm": _lcm,
    "bitwise_count": lambda x: _magnitude(x).apply("bitwise_count"),
}


def _float_divmod(a: Term, b: Term) -> tuple[Term, Term]:
    """The remainder is exact, and the quotient is made to agree with it."""
    rest = a.apply("fmod", b)
    wrong_sign = rest.differs(0) & ((b < 0) ^ (rest < 0))
    exact = (a - rest) / b - wrong_sign.cast(a.dtype)
    whole = exact.apply("floor")
    whole = (exact - whole > 0.5).where(whole + 1, whole)
    quotient = exact.equals(0).where(a.like(0).apply("copysign", a / b), whole)
    rest = rest.equals(0).where(rest.apply("copysign", b), wrong_sign.where(rest + b, rest))
    return b.equals(0).where(a / b, quotient), rest


def _log_add(exponential: str, scale: float) -> Formula:
    def log_add(a: Term, b: Term) -> Term:
        gap = (-abs(a - b)).apply(exponential).apply("log1p")
        return a.equals(b).where(a + math.log(2) * scale, a.apply("maximum", b) + gap * scale)

    return log_add


def _modf(x: Term) -> tuple[Term, Term]:
    whole = x.apply("trunc")
    return x.is_infinite().where(0, x - whole).apply("copysign", x), whole


def _frexp(x: Term) -> tuple[Term, Term]:
    info = np.finfo(x.dtype)
    tiny = abs(x) < float(info.tiny)
    bits = abs(tiny.where(x * 2.0**64, x)).bits()
    exponent = bits.apply("right_shift", info.nmant).cast(INT32) + info.minexp
    exponent = tiny.where(exponent - 64, exponent)
    exponent = (x.differs(0) & (abs(x) < math.inf)).where(exponent, 0)
    return x.apply("ldexp", -exponent), exponent


def _ldexp(x: Term, exponent: Term) -> Term:
    limit = 1 << 20  # far past any float's range
    return x.apply("ldexp", exponent.apply("maximum", -limit).apply("minimum", limit).cast(INT32))


def _spacing(x: Term) -> Term:
    away = (x < 0).where(-math.inf, x.like(math.inf))
    return x.apply("nextafter", away) - x


def sign_keeping_zeros(x: Term) -> Term:
    """As bfloat16 has it: the sign of -0.0 is -0.0."""
    return (abs(x) > 0).where(x.like(1).apply("copysign", x), x)


def _hypot(a: Term, b: Term) -> Term:
    if a.dtype == FLOAT32:
        return a.apply("hypot", b)
    # CUDA's function is not exact where one side is negligible, so it can overflow at the largest float.
    larger = abs(a).apply("maximum", abs(b))
    return (abs(a) + abs(b)).equals(larger).where(larger, a.apply("hypot", b))


FLOAT: dict[str, Formula] = {
    **_ANY_NUMBER,
    **{name: primitive(name) for name, each in ELEMENTWISE.items() if each.types == FLOATS},
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (x.dtype.type(math.pi) / x.dtype.type(180))),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (x.dtype.type(180) / x.dtype.type(math.pi))),
    "float_power": primitive("power"),
    "hypot": _hypot,
    "fabs": abs,
    "reciprocal": lambda x: 1 / x,
    "fmax": lambda a, b: ((a > b) | b.is_nan()).where(a, b),
    "fmin": lambda a, b: ((a < b) | b.is_nan()).where(a, b),
    "divmod": _float_divmod,
    "floor_divide": lambda a, b: _float_divmod(a, b)[0],
    "remainder": lambda a, b: _float_divmod(a, b)[1],
    "sign": lambda x: x.is_nan().where(x, (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)),
    "heaviside": lambda x, at_zero: x.is_nan().where(x, x.equals(0).where(at_zero, (x > 0).cast(x.dtype))),
    "signbit": lambda x: x.bits() < 0,
    "isnan": Term.is_nan,
    "isinf": Term.is_infinite,
    "isfinite": lambda x: abs(x) < math.inf,
    "logaddexp": _log_add("exp", 1.0),
    "logaddexp2": _log_add("exp2", 1 / math.log(2)),
    "modf": _modf,
    "frexp": _frexp,
    "ldexp": _ldexp,
    "spacing": _spacing,
}


def _half_step(x: Term, outward: Term) -> Term:
    """The gap from a float16 value, held in float32, to the next one away from zero or toward it."""
    size = outward.where(abs(x), abs(x) * (1 - 2.0**-12)).apply("maximum", 2.0**-14)
    return (size.bits() & 0x7F800000).apply("bitcast", dtype=FLOAT32) * 2.0**-10


def _half_nextafter(x: Term, target: Term) -> Term:
    outward = x.equals(0) | ((x > 0) ^ (target < x))
    step = _half_step(x, outward)
    moved = outward.where(abs(x) + step, x.is_infinite().where(65504, abs(x) - step))
    signed = moved.apply("copysign", x.equals(0).where(target, x))
    # Versions of NumPy differ on which of two zeros it gives.
    unmoved = target if np.signbit(np.nextafter(np.float16(0.0), np.float16(-0.0))) else x
    return (x.is_nan() | target.is_nan()).where(math.nan, x.equals(target).where(unmoved, signed))


def _half_spacing(x: Term) -> Term:
    step = x.equals(65504).where(math.inf, _half_step(x, x >= 0))
    return (abs(x) < math.inf).where(step, math.nan)


# The other ufuncs compute float16 in float32 and round once.
FLOAT16: dict[str, Formula] = {"nextafter": _half_nextafter, "spacing": _half_spacing}


def whole_power(base: Term, exponent: int, multiply: Formula, product: Term | None) -> Term | None:
    """`product` times the power, by squaring. None stands for a 1 that is never multiplied."""
    while exponent:
        if exponent & 1:
            product = base if product is None else multiply(product, base)
        base, exponent = multiply(base, base), exponent >> 1
    return product


def constant_power(base: Term, exponent: float, *, fastmath: bool) -> Term | None:
    """A power as multiplications and roots, where those are exact or stay within 4 ULP."""
    is_integer = base.dtype.kind in "iu"
    if exponent == int(exponent) and 0 <= exponent <= (64 if fastmath or is_integer else 4):
        result = whole_power(base, int(exponent), Term.__mul__, None)
        return base.like(1) if result is None else result
    if is_integer:
        return None
    if exponent in (-1, -2):
        return constant_power(1 / base, -exponent, fastmath=fastmath)
    if abs(exponent) not in (0.5, 1.5):
        return None
    x = base.equals(-math.inf).where(math.inf, base + 0.0)  # power takes -inf and -0.0 as positive here
    root = x.apply("sqrt")
    if exponent > 0:
        return root if exponent == 0.5 else x * root
    return 1 / root if exponent == -0.5 else 1 / root / x
