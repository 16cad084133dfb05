"""Types, and the scalar operations that Python's operators do not give with NumPy's meaning."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan
from typing import Any

from llvmlite import ir
from numba.cuda import types

from fusedsl.codegen.cuda import vocabulary
from fusedsl.codegen.cuda.primitives.llvm import (
    F32,
    I32,
    I64,
    call,
    emitting,
    from_sm,
    intrinsic,
    ptx,
)

__all__ = ["inf", "nan", *vocabulary.TYPES, *vocabulary.LIBDEVICE, *vocabulary.ARITHMETIC]

globals().update({name: getattr(types, name) for name in vocabulary.TYPES})


def _libdevice(name: str, stem: str, arity: int) -> Any:
    def resolve(dtype: Any, *others: Any) -> Any:
        symbol = f"__nv_{stem}f" if dtype == types.float32 else f"__nv_{stem}"
        return emitting(dtype(dtype, *others), lambda builder, *xs: call(builder, symbol, xs[0].type, *xs))

    forms: dict[int, Callable[..., Any]] = {
        1: lambda _, x: resolve(x),
        2: lambda _, x, y: resolve(x, y),
        3: lambda _, x, y, z: resolve(x, y, z),
    }
    forms[arity].__name__ = name
    return intrinsic(forms[arity])


globals().update({name: _libdevice(name, *form) for name, form in vocabulary.LIBDEVICE.items()})


@intrinsic
def where(context: Any, condition: Any, x: Any, y: Any) -> Any:
    dtype = context.unify_pairs(x, y)
    return emitting(dtype(types.boolean, dtype, dtype), lambda builder, *operands: builder.select(*operands))


def _pick(builder: Any, dtype: Any, relation: str, x: Any, y: Any) -> Any:
    if isinstance(dtype, types.Float):
        wins = builder.or_(builder.fcmp_ordered(relation, x, y), builder.fcmp_unordered("!=", x, x))
    else:
        wins = (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(relation, x, y)
    return builder.select(wins, x, y)


@intrinsic
def minimum(context: Any, x: Any, y: Any) -> Any:
    """A NaN on either side wins, and a tie gives `y`."""
    dtype = context.unify_pairs(x, y)
    return emitting(dtype(dtype, dtype), lambda builder, a, b: _pick(builder, dtype, "<", a, b))


@intrinsic
def maximum(context: Any, x: Any, y: Any) -> Any:
    dtype = context.unify_pairs(x, y)
    return emitting(dtype(dtype, dtype), lambda builder, a, b: _pick(builder, dtype, ">", a, b))


def _extreme(dtype: Any, instruction: str, relation: str) -> Any:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        if dtype != types.float32:
            return _pick(builder, dtype, relation, x, y)
        return from_sm(
            80,
            builder,
            lambda: ptx(builder, f"{instruction}.NaN.f32 $0, $1, $2;", "=f,f,f", F32, x, y),
            lambda: _pick(builder, dtype, relation, x, y),
        )

    return emitting(dtype(dtype, dtype), emit)


@intrinsic
def least(_: Any, x: Any, y: Any) -> Any:
    """`minimum` in one instruction where there is one: a tie between zeros may give either."""
    return _extreme(x, "min", "<")


@intrinsic
def greatest(_: Any, x: Any, y: Any) -> Any:
    return _extreme(x, "max", ">")


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        if isinstance(x, types.Float):
            return call(builder, "__nv_fabsf" if x == types.float32 else "__nv_fabs", value.type, value)
        return builder.select(builder.icmp_signed("<", value, value.type(0)), builder.neg(value), value)

    return emitting(x(x), emit)


@intrinsic
def quotient(_: Any, x: Any, y: Any) -> Any:
    """Division that truncates, as in C."""
    return emitting(x(x, x), ir.IRBuilder.sdiv if x.signed else ir.IRBuilder.udiv)


@intrinsic
def modulo(_: Any, x: Any, y: Any) -> Any:
    return emitting(x(x, x), ir.IRBuilder.srem if x.signed else ir.IRBuilder.urem)


@intrinsic
def divide_index(_: Any, index: Any, multiplier: Any, shift: Any) -> Any:
    """`index // divisor`, given the two numbers that `layout.magic_numbers` makes of the divisor."""
    dtype = types.int32 if multiplier == types.uint32 else types.int64

    def emit(builder: Any, number: Any, magic: Any, bits: Any) -> Any:
        high = call(
            builder, "__nv_umulhi" if dtype == types.int32 else "__nv_umul64hi", number.type, number, magic
        )
        return builder.lshr(builder.add(high, number), bits)

    return emitting(dtype(dtype, multiplier, dtype), emit)


def _repeat(builder: Any, state: list[Any], advance: Callable[..., list[Any]]) -> list[Any]:
    """Apply `advance` to `state` until the first of its values is zero."""
    entry = builder.block
    test, turn, done = (builder.append_basic_block(name) for name in ("test", "turn", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    current = [builder.phi(value.type) for value in state]
    builder.cbranch(builder.icmp_unsigned("!=", current[0], current[0].type(0)), turn, done)
    builder.position_at_end(turn)
    for phi, first, following in zip(current, state, advance(*current), strict=True):
        phi.add_incoming(first, entry)
        phi.add_incoming(following, turn)
    builder.branch(test)
    builder.position_at_end(done)
    return current


@intrinsic
def gcd(_: Any, x: Any, y: Any) -> Any:
    def emit(builder: Any, first: Any, second: Any) -> Any:
        return _repeat(builder, [second, first], lambda small, big: [builder.urem(big, small), small])[1]

    return emitting(x(x, x), emit)


@intrinsic
def integer_power(_: Any, x: Any, y: Any) -> Any:
    def emit(builder: Any, base: Any, exponent: Any) -> Any:
        def advance(bits: Any, square: Any, product: Any) -> list[Any]:
            taken = builder.select(builder.trunc(bits, ir.IntType(1)), builder.mul(product, square), product)
            return [builder.lshr(bits, bits.type(1)), builder.mul(square, square), taken]

        return _repeat(builder, [exponent, base, base.type(1)], advance)[2]

    return emitting(x(x, x), emit)


@intrinsic
def bitwise_count(_: Any, x: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        return builder.trunc(builder.ctpop(builder.zext(value, I64 if x.bitwidth == 64 else I32)), value.type)

    return emitting(x(x), emit)


@intrinsic
def bitcast(_: Any, dtype: Any, x: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[1], context.get_value_type(dtype.dtype))

    return dtype.dtype(dtype, x), lower
