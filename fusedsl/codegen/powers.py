"""`x ** y` for a constant y, in fewer instructions than a general power, and with the same special values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Generic, TypeVar

import numpy as np

from fusedsl.codegen.combiners import Arithmetic

V = TypeVar("V")

MAX_EXPONENT = 1024  # past this, the square of a product's error is no longer negligible
MAX_BY_LOGARITHM = 4  # the logarithm's error grows with the exponent, and is about 1 ULP here
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
# Terms of the series for the logarithm and for the exponential, each to a tenth of an ULP.
_TERMS = {"float32": (4, 8), "float64": (10, 14)}


class ConstantPower(Generic[V]):
    """It needs a true fused multiply-add."""

    def __init__(self, emit: Arithmetic[V], dtype: str) -> None:
        self.emit, self.dtype, self.integer = emit, dtype, dtype.replace("float", "int")
        self.format = np.finfo(np.dtype(dtype))

    def of(self, x: V, exponent: float) -> V | None:
        """None where the general power must serve."""
        if not 0 < abs(exponent) <= MAX_EXPONENT or exponent in (1, -1):
            return None
        whole = math.trunc(exponent)
        if exponent == whole:
            return self._whole(x, whole)
        if abs(exponent - whole) == 0.5 and abs(whole) > 1:
            x = self.for_root(x)
            return self._do("multiply" if whole > 0 else "divide", self._whole(x, whole), self._do("sqrt", x))
        if abs(exponent) <= MAX_BY_LOGARITHM:
            return self._by_logarithm(x, exponent)
        return self._do(
            "multiply", self._whole(self._do("absolute", x), whole), self._by_logarithm(x, exponent - whole)
        )

    def _operand(self, operand: V | float, dtype: str) -> V:
        if isinstance(operand, int | float):
            return self.emit.constant(np.dtype(dtype).type(operand).item(), dtype)
        return operand

    def _do(self, op: str, *operands: V | float, dtype: str | None = None) -> V:
        dtype = dtype or self.dtype
        return self.emit.apply(op, dtype, *(self._operand(each, dtype) for each in operands))

    def _on_bits(self, op: str, *operands: V | int) -> V:
        return self._do(op, *operands, dtype=self.integer)

    def _test(self, op: str, *operands: V | float) -> V:
        return self.emit.apply(op, "bool", *(self._operand(each, self.dtype) for each in operands))

    def _where(self, test: V, yes: V | float, no: V | float) -> V:
        return self._do("where", test, yes, no)

    def _bits(self, number: float) -> int:
        return int(np.array(number, self.dtype).view(self.integer))

    def for_root(self, x: V) -> V:
        """A power that is no whole number takes -inf and -0.0 as positive."""
        return self._where(self._test("equal", x, -math.inf), math.inf, self._do("add", x, 0.0))

    # Whole powers go by squaring. Each value is a pair, whose second part is what rounding took from the
    # first; a pair of one part is exact.

    def reciprocal(self, x: V) -> tuple[V, V]:
        do, inverse = self._do, self._do("divide", 1.0, x)
        return inverse, do("multiply", do("fma", do("negative", inverse), x, 1.0), inverse)

    def times(self, left: Sequence[V], right: Sequence[V]) -> tuple[V, V]:
        product = self._do("multiply", left[0], right[0])
        lost = self._do("fma", left[0], right[0], self._do("negative", product))
        tail = self._cross_terms(left, right, lost)
        return product, lost if tail is None else tail

    def rounded(self, high: V, low: V) -> V:
        return self._mended(high, low, self._do("add", high, low))

    def _cross_terms(self, left: Sequence[V], right: Sequence[V], total: V | None) -> V | None:
        for one, other in ((left, right), (right, left)):
            for low in one[1:]:
                total = (
                    self._do("multiply", low, other[0])
                    if total is None
                    else self._do("fma", low, other[0], total)
                )
        return total

    def _mended(self, high: V, low: V, exact: V) -> V:
        """Zeros, infinities and NaN leave a second part that means nothing."""
        return self._where(
            self._test("less", self._do("absolute", low), self._do("absolute", high)), exact, high
        )

    def _whole(self, x: V, exponent: int) -> V:
        # The reciprocal goes first, or a result that is only tiny would overflow on the way.
        base: Sequence[V] = self.reciprocal(x) if exponent < 0 else (x,)
        # For each bit after the first: square, and then multiply by the base if the bit is set.
        *squarings, last_squares = [
            step for bit in f"{abs(exponent):b}"[1:] for step in ([True, False] if bit == "1" else [True])
        ]
        power = base
        for squares in squarings:
            power = self.times(power, power if squares else base)
        factor = power if last_squares else base
        product, tail = self._do("multiply", power[0], factor[0]), self._cross_terms(power, factor, None)
        return (
            product
            if tail is None
            else self._mended(product, tail, self._do("fma", power[0], factor[0], tail))
        )

    def _series(self, x: V, coefficients: list[float]) -> V:
        total: V | float = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = self._do("fma", total, x, coefficient)
        return self._operand(total, self.dtype)

    def _split(self, x: V) -> tuple[V, V]:
        """m and e, such that x is m * 2**e and m lies between the roots of 1/2 and 2."""
        do, on_bits, width = self._do, self._on_bits, int(self.format.nmant)
        is_tiny = self._test("less", x, float(self.format.smallest_normal))
        bits = on_bits("bitcast", self._where(is_tiny, do("multiply", x, 2.0**width), x))
        power = on_bits("right_shift", on_bits("subtract", bits, self._bits(math.sqrt(0.5))), width)
        mantissa = do("bitcast", on_bits("subtract", bits, on_bits("left_shift", power, width)))
        return mantissa, do("add", do("cast", power), self._where(is_tiny, -width, 0.0))

    def _by_logarithm(self, x: V, exponent: float) -> V:
        """2**(y * e + y * log2(m)). The large terms of that sum cancel exactly against its whole part."""
        do, (log_terms, exp_terms) = self._do, _TERMS[self.dtype]
        mantissa, power = self._split(x)
        # log(1 + u) is 2 * artanh(s), which is written here as u and a small tail.
        u = do("subtract", mantissa, 1.0)
        s = do("fast_divide" if self.dtype == "float32" else "divide", u, do("add", mantissa, 1.0))
        square, half = do("multiply", s, s), do("multiply", do("multiply", u, 0.5), u)
        series = self._series(square, [2 / (2 * k + 3) for k in range(log_terms)])
        tail = do("fma", s, do("fma", series, square, half), do("negative", half))

        exact = Fraction(exponent) / _LN2
        slope = np.dtype(self.dtype).type(float(exact)).item()
        shifter = 1.5 * 2.0 ** int(self.format.nmant)  # adding it leaves an integer in the low bits
        shifted = do("add", do("fma", do("add", u, tail), slope, do("multiply", power, exponent)), shifter)
        fraction = do("fma", u, slope, do("fma", power, exponent, do("subtract", shifter, shifted)))
        fraction = do(
            "add", fraction, do("fma", tail, slope, do("multiply", u, float(exact - Fraction(slope))))
        )
        result = self._series(fraction, [float(_LN2**k / math.factorial(k)) for k in range(exp_terms)])
        result = self._scaled(
            result, self._on_bits("subtract", self._on_bits("bitcast", shifted), self._bits(shifter))
        )

        at_zero, at_infinity = (0.0, math.inf) if exponent > 0 else (math.inf, 0.0)
        result = self._where(self._test("less", 0.0, x), result, math.nan)
        result = self._where(self._test("equal", x, 0.0), at_zero, result)
        return self._where(self._test("equal", do("absolute", x), math.inf), at_infinity, result)

    def _scaled(self, x: V, power: V) -> V:
        """x * 2**power, in two steps, so that each factor is a normal number."""
        on_bits, bias = self._on_bits, int(self.format.maxexp) - 1
        power = on_bits("maximum", on_bits("minimum", power, 2 * bias - 4), 4 - 2 * bias)
        half = on_bits("right_shift", power, 1)
        for part in (half, on_bits("subtract", power, half)):
            factor = on_bits("left_shift", on_bits("add", part, bias), int(self.format.nmant))
            x = self._do("multiply", x, self._do("bitcast", factor))
        return x
