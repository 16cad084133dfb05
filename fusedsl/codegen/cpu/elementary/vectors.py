"""LLVM vectors with Python's operators, so that the functions read as formulas.

No operation carries a fast-math flag: the formulas depend on the order of their roundings.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

from llvmlite import ir

from fusedsl.codegen.cpu.elementary import coefficients
from fusedsl.codegen.cpu.elementary.libm import call_by_lane
from fusedsl.codegen.cpu.function import call

# Longer polynomials run as two chains, or their latency would bound the loop.
_LONGEST_CHAIN = 9


@dataclass(frozen=True)
class Format:
    """An IEEE 754 binary format."""

    width: int
    fraction_bits: int
    bias: int

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)

    @property
    def shifter(self) -> float:
        """Adding this rounds to an integer, and leaves that integer in the sum's low bits."""
        return math.ldexp(1.5, self.fraction_bits)

    def round(self, value: float) -> float:
        return value if self.width == 64 else float(struct.unpack("f", struct.pack("f", value))[0])

    def bits(self, value: float) -> int:
        return int.from_bytes(struct.pack(">d" if self.width == 64 else ">f", value), signed=True)

    def split(self, value: Fraction, *widths: int) -> list[float]:
        """Positive parts that sum to `value`: leading ones of so many bits each, then the rest."""
        parts = []
        for width in widths:
            unit = Fraction(2) ** (math.frexp(value)[1] - width)
            parts.append(float(value // unit * unit))
            value %= unit
        return [*parts, self.round(float(value))]


SINGLE, DOUBLE = Format(32, 23, 127), Format(64, 52, 1023)


@dataclass(frozen=True)
class Context:
    builder: ir.IRBuilder
    fma: bool
    fastmath: bool


@dataclass(frozen=True, eq=False)
class _Vector:
    context: Context
    value: ir.Value

    @property
    def builder(self) -> ir.IRBuilder:
        return self.context.builder

    def _of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.value.type.count)

    def _constant(self, number: Any) -> ir.Value:
        return _splat(self.value.type, str(number))

    def _apply(self, instruction: str, other: Any) -> Self:
        operand = other.value if isinstance(other, _Vector) else self._constant(other)
        return replace(self, value=getattr(self.builder, instruction)(self.value, operand))

    def _intrinsic(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        vector = self.value.type
        return call(
            self.builder, f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}", result, operands
        )


class _Bitwise(_Vector):
    def __and__(self, other: Self | int) -> Self:
        return self._apply("and_", other)

    def __or__(self, other: Self | int) -> Self:
        return self._apply("or_", other)

    def __xor__(self, other: Self | int) -> Self:
        return self._apply("xor", other)


class Mask(_Bitwise):
    def __invert__(self) -> Mask:
        return self._apply("xor", "true")

    def any(self) -> ir.Value:
        return self._intrinsic("vector.reduce.or", ir.IntType(1), self.value)


class Bits(_Bitwise):
    """Integers as wide as the floats that they came from. They wrap, and `>>` shifts zeros in."""

    def __add__(self, other: Bits | int) -> Bits:
        return self._apply("add", other)

    def __mul__(self, factor: int) -> Bits:
        return self._apply("mul", factor)

    def __lshift__(self, count: int) -> Bits:
        return self._apply("shl", count)

    def __rshift__(self, count: int) -> Bits:
        return self._apply("lshr", count)

    def is_negative(self) -> Mask:
        return Mask(self.context, self.builder.icmp_signed("<", self.value, self._constant(0)))

    def is_at_least(self, unsigned: int) -> Mask:
        return Mask(self.context, self.builder.icmp_unsigned(">=", self.value, self._constant(unsigned)))

    def as_real(self) -> Real:
        element = ir.DoubleType() if self.value.type.element.width == 64 else ir.FloatType()
        return Real(self.context, self.builder.bitcast(self.value, self._of(element)))


class Real(_Vector):
    """Floats. A comparison with NaN is false, and a Python number stands for itself in every lane."""

    @property
    def format(self) -> Format:
        return DOUBLE if isinstance(self.value.type.element, ir.DoubleType) else SINGLE

    def _constant(self, number: float) -> ir.Value:
        return super()._constant("0x" + struct.pack(">d", self.format.round(number)).hex().upper())

    def like(self, other: Real | float) -> Real:
        return other if isinstance(other, Real) else Real(self.context, self._constant(other))

    def _compare(self, relation: str, other: Real | float) -> Mask:
        return Mask(self.context, self.builder.fcmp_ordered(relation, self.value, self.like(other).value))

    def _call(self, name: str, *others: Real | float) -> Real:
        operands = [self.like(other).value for other in others]
        return Real(self.context, self._intrinsic(name, self.value.type, self.value, *operands))

    def __add__(self, other: Real | float) -> Real:
        return self._apply("fadd", other)

    def __sub__(self, other: Real | float) -> Real:
        return self._apply("fsub", other)

    def __rsub__(self, other: float) -> Real:
        return self.like(other) - self

    def __mul__(self, other: Real | float) -> Real:
        return self._apply("fmul", other)

    def __truediv__(self, other: Real | float) -> Real:
        return self._apply("fdiv", other)

    def __rtruediv__(self, other: float) -> Real:
        return self.like(other) / self

    def __neg__(self) -> Real:
        return Real(self.context, self.builder.fneg(self.value))

    def __abs__(self) -> Real:
        return self._call("fabs")

    def __lt__(self, other: Real | float) -> Mask:
        return self._compare("<", other)

    def __gt__(self, other: Real | float) -> Mask:
        return self._compare(">", other)

    def equals(self, other: Real | float) -> Mask:
        return self._compare("==", other)

    def is_nan(self) -> Mask:
        return ~self.equals(self)

    def sqrt(self) -> Real:
        return self._call("sqrt")

    def trunc(self) -> Real:
        return self._call("trunc")

    def with_sign_of(self, other: Real) -> Real:
        return self._call("copysign", other)

    def at_most(self, limit: float) -> Real:
        """NaN stays NaN."""
        return where(self > limit, limit, self)

    def at_least(self, limit: float) -> Real:
        """NaN stays NaN."""
        return where(self < limit, limit, self)

    def bits(self) -> Bits:
        return Bits(self.context, self.builder.bitcast(self.value, self._of(ir.IntType(self.format.width))))

    def widened(self) -> Real:
        return Real(self.context, self.builder.fpext(self.value, self._of(ir.DoubleType())))

    def narrowed(self) -> Real:
        return Real(self.context, self.builder.fptrunc(self.value, self._of(ir.FloatType())))


def _splat(vector: ir.VectorType, text: str) -> ir.Value:
    """llvmlite would print each lane of the constant, and LLVM would parse each."""
    constant = ir.FormattedConstant(vector.element, f"splat ({vector.element} {text})")
    constant.type = vector  # Given at first, it would make a list of the text.
    return constant


def fma(a: Real, b: Real | float, c: Real | float) -> Real:
    """a * b + c, rounded twice where the target has no such instruction."""
    return a._call("fma", b, c) if a.context.fma else a * b + c


def where(mask: Mask, chosen: Real | float, otherwise: Real) -> Real:
    return Real(mask.context, mask.builder.select(mask.value, otherwise.like(chosen).value, otherwise.value))


def polynomial(name: str, x: Real) -> Real:
    """The P of that name in `coefficients`."""
    table = coefficients.FLOAT64 if x.format is DOUBLE else coefficients.FLOAT32
    terms = table[name, x.context.fastmath]
    if len(terms) <= _LONGEST_CHAIN:
        return _horner(terms, x)
    square = x * x
    # The constant term goes in last, so that only one rounding is of the result's own size.
    return fma(fma(_horner(terms[2::2], square), x, _horner(terms[1::2], square)), x, terms[0])


def _horner(terms: Sequence[float], x: Real) -> Real:
    total = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def rarely(mask: Mask, usual: Sequence[Real], careful: Callable[[], Sequence[Real]]) -> list[Real]:
    """`careful()` in the lanes of `mask` and `usual` in the others, computed only if a lane needs it.

    The choice is by lane, so that a result never depends on its neighbours.
    """
    builder = mask.builder
    before = builder.block
    rare, after = builder.append_basic_block("rare"), builder.append_basic_block("after_rare")
    builder.cbranch(mask.any(), rare, after).set_weights([1, 2000])

    builder.position_at_end(rare)
    mended = [where(mask, new, old) for new, old in zip(careful(), usual, strict=True)]
    rare_end = builder.block
    builder.branch(after)

    builder.position_at_end(after)
    merged = []
    for old, new in zip(usual, mended, strict=True):
        phi = builder.phi(old.value.type)
        phi.add_incoming(old.value, before)
        phi.add_incoming(new.value, rare_end)
        merged.append(replace(old, value=phi))
    return merged


def from_libm(name: str, *operands: Real) -> Real:
    first = operands[0]
    return Real(first.context, call_by_lane(first.builder, name, [operand.value for operand in operands]))


def libm_where(mask: Mask, usual: Real, name: str, *operands: Real) -> Real:
    return rarely(mask, [usual], lambda: [from_libm(name, *operands)])[0]
