"""Half precision. It travels as uint16: numba's own half types call out to code that would need linking."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.cuda import types

from fusedsl.codegen.cuda import vocabulary
from fusedsl.codegen.cuda.primitives.llvm import F32, I16, I32, call, emitting, from_sm, intrinsic, ptx

__all__ = [*vocabulary.HALF_PRECISION]


@intrinsic
def from_float16(_: Any, bits: Any) -> Any:
    return emitting(types.float32(types.uint16), lambda b, x: ptx(b, "cvt.f32.f16 $0, $1;", "=f,h", F32, x))


@intrinsic
def to_float16(_: Any, x: Any) -> Any:
    text, constraints = f"cvt.rn.f16.f{x.bitwidth} $0, $1;", "=h,f" if x == types.float32 else "=h,d"
    return emitting(types.uint16(x), lambda builder, value: ptx(builder, text, constraints, I16, value))


def _from_bfloat16(builder: Any, half: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(half, I32), I32(16)), F32)


def _to_bfloat16(builder: Any, value: Any) -> Any:
    def round_to_even() -> Any:
        bits = builder.bitcast(value, I32)
        bias = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
        rounded = builder.trunc(builder.lshr(builder.add(bits, bias), I32(16)), I16)
        return builder.select(builder.fcmp_unordered("!=", value, value), I16(0x7FFF), rounded)

    return from_sm(
        80, builder, lambda: ptx(builder, "cvt.rn.bf16.f32 $0, $1;", "=h,f", I16, value), round_to_even
    )


@intrinsic
def from_bfloat16(_: Any, bits: Any) -> Any:
    return emitting(types.float32(types.uint16), _from_bfloat16)


@intrinsic
def to_bfloat16(_: Any, x: Any) -> Any:
    return emitting(types.uint16(types.float32), _to_bfloat16)


def _arithmetic(instruction: str, half: str) -> Any:
    """The explicit rounding keeps the assembler from fusing two of these."""

    def emit(builder: Any, x: Any, y: Any) -> Any:
        def native() -> Any:
            return ptx(
                builder, f"{instruction}.rn.{half.replace('loat', '')} $0, $1, $2;", "=h,h,h", I16, x, y
            )

        def widened() -> Any:
            operands = _from_bfloat16(builder, x), _from_bfloat16(builder, y)
            return _to_bfloat16(builder, getattr(ir.IRBuilder, f"f{instruction}")(builder, *operands))

        return native() if half == "float16" else from_sm(90, builder, native, widened)

    return intrinsic(lambda _, x, y: emitting(types.uint16(types.uint16, types.uint16), emit))


globals().update(
    {
        f"{op}_{half}": _arithmetic(instruction, half)
        for op, instruction in vocabulary.HALF_OPS.items()
        for half in ("float16", "bfloat16")
    }
)


@intrinsic
def divide_float16(_: Any, x: Any, y: Any) -> Any:
    """The quotient of two widened float16 values, near enough that it rounds to float16 as the exact one.

    That is either a tie, which one correction hits exactly, or over 2**-23 of itself from any. Nothing
    can leave float32's range, and a divisor that many share gives them one reciprocal.
    """

    def emit(builder: Any, dividend: Any, divisor: Any) -> Any:
        inverse = ptx(builder, "rcp.approx.ftz.f32 $0, $1;", "=f,f", F32, divisor)
        rough = builder.fmul(dividend, inverse)
        rest = call(builder, "__nv_fmaf", F32, builder.fsub(F32(-0.0), rough), divisor, dividend)
        corrected = call(builder, "__nv_fmaf", F32, rest, inverse, rough)
        # Zeros keep their signs, and infinities leave a remainder of NaN.
        return builder.select(builder.fcmp_ordered("!=", rest, F32(0)), corrected, rough)

    return emitting(types.float32(types.float32, types.float32), emit)
