"""Conversions and roundings that some CPUs lack, written so that no library call is needed."""

from __future__ import annotations

from typing import Protocol

from llvmlite import ir

from fusedsl.codegen.cpu.vectors import Vector, vector_type
from fusedsl.schedule.cpu.target import CpuTarget

# float32 has this many more fraction bits than float16, and this much more exponent bias.
EXTRA_BITS = 13
EXTRA_BIAS = (127 - 15) << 23
LEAST_NORMAL_HALF = 2.0**-14
OVERFLOWS_HALF = 65520.0


class Emitter(Protocol):
    builder: ir.IRBuilder
    target: CpuTarget

    def do(self, op: str, *operands: Vector | int | float) -> Vector: ...
    def cast(self, vector: Vector, dtype: str) -> Vector: ...
    def bitcast(self, vector: Vector, dtype: str) -> Vector: ...


def round_to_integer(emit: Emitter, op: str, x: Vector) -> Vector:
    do = emit.do
    no_fraction = 2.0 ** (23 if x.dtype == "float32" else 52)
    size = do("absolute", x)
    nearest = do("subtract", do("add", size, no_fraction), no_fraction)
    if op == "trunc":
        nearest = do("where", do("less", size, nearest), do("subtract", nearest, 1), nearest)
    nearest = do("copysign", nearest, x)
    if op == "floor":
        nearest = do("where", do("less", x, nearest), do("subtract", nearest, 1), nearest)
    if op == "ceil":
        nearest = do("where", do("less", nearest, x), do("add", nearest, 1), nearest)
    return do("where", do("less", size, no_fraction), do("copysign", nearest, x), x)


def widen_half(emit: Emitter, half: Vector) -> Vector:
    do = emit.do
    if half.dtype == "float16" and emit.target.converts_float16:
        native = emit.builder.bitcast(half.value, ir.VectorType(ir.HalfType(), half.lanes))
        return Vector(emit.builder.fpext(native, vector_type("float32", half.lanes)), "float32")
    bits = emit.cast(Vector(half.value, "uint16"), "uint32")
    if half.dtype == "bfloat16":
        return emit.bitcast(do("left_shift", bits, 16), "float32")
    size = do("bitwise_and", bits, 0x7FFF)
    normal = do("add", do("left_shift", size, EXTRA_BITS), EXTRA_BIAS)
    normal = do("where", do("less", size, 0x7C00), normal, do("add", normal, EXTRA_BIAS))
    subnormal = do("multiply", emit.cast(Vector(size.value, "int32"), "float32"), 2.0**-24)
    result = do("where", do("less", size, 0x0400), subnormal, emit.bitcast(normal, "float32"))
    return do("copysign", result, emit.bitcast(do("left_shift", bits, 16), "float32"))


def narrow_to_half(emit: Emitter, x: Vector, dtype: str) -> Vector:
    do = emit.do
    if x.dtype == "float64":
        x = _round_to_odd(emit, x)
    if dtype == "float16" and emit.target.converts_float16:
        native = emit.builder.fptrunc(x.value, ir.VectorType(ir.HalfType(), x.lanes))
        return Vector(emit.builder.bitcast(native, vector_type(dtype, x.lanes)), dtype)

    top = do("right_shift", emit.bitcast(x, "uint32"), 16)
    if dtype == "bfloat16":
        rounded = _shift_to_nearest_even(emit, emit.bitcast(x, "uint32"), 16)
        bits = do("where", do("equal", x, x), rounded, do("bitwise_or", top, 0x0040))
    else:
        size = do("absolute", x)
        normal = _shift_to_nearest_even(
            emit, do("subtract", emit.bitcast(size, "uint32"), EXTRA_BIAS), EXTRA_BITS
        )
        # Beside 0.5, the last place of a float32 is the spacing of float16's subnormals.
        subnormal = do("bitwise_and", emit.bitcast(do("add", size, 0.5), "uint32"), 0x07FF)
        bits = do("where", do("less", size, LEAST_NORMAL_HALF), subnormal, normal)
        bits = do("where", do("less", size, OVERFLOWS_HALF), bits, 0x7C00)
        bits = do("where", do("equal", x, x), bits, 0x7E00)
        bits = do("bitwise_or", bits, do("bitwise_and", top, 0x8000))
    return Vector(emit.cast(bits, "uint16").value, dtype)


def _shift_to_nearest_even(emit: Emitter, bits: Vector, count: int) -> Vector:
    odd = emit.do("bitwise_and", emit.do("right_shift", bits, count), 1)
    return emit.do("right_shift", emit.do("add", emit.do("add", bits, (1 << count - 1) - 1), odd), count)


def _round_to_odd(emit: Emitter, x: Vector) -> Vector:
    """A float32 that rounds to the same half as `x`: cut toward zero, and odd if anything was cut."""
    do = emit.do
    nearest = emit.cast(x, "float32")
    back, bits = emit.cast(nearest, "float64"), emit.bitcast(nearest, "uint32")
    bits = do("where", do("less", do("absolute", x), do("absolute", back)), do("subtract", bits, 1), bits)
    return emit.bitcast(do("where", do("equal", x, back), bits, do("bitwise_or", bits, 1)), "float32")
