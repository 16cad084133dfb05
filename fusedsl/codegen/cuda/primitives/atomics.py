"""Atomics on unsigned integers. Each skips a negative place, and an amount of 0, which changes nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba.cuda import types

from fusedsl.codegen.cuda import vocabulary
from fusedsl.codegen.cuda.primitives.llvm import I32, I64, emitting, intrinsic

__all__ = [*vocabulary.ATOMICS]


def _atomic(array: Any, fold: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, pointer: Any, place: Any, amount: Any) -> None:
        counts = builder.icmp_unsigned("!=", amount, amount.type(0))
        with builder.if_then(builder.and_(builder.icmp_signed(">=", place, I64(0)), counts)):
            fold(builder, builder.gep(pointer, [place]), amount)

    return emitting(types.void(array, types.int64, array.dtype), emit)


@intrinsic
def scatter_max(_: Any, array: Any, place: Any, amount: Any) -> Any:
    return _atomic(array, lambda builder, *operands: builder.atomic_rmw("umax", *operands, "monotonic"))


@intrinsic
def scatter_sum(_: Any, array: Any, place: Any, amount: Any) -> Any:
    return _atomic(array, lambda builder, *operands: builder.atomic_rmw("add", *operands, "monotonic"))


@intrinsic
def scatter_sum_in_halves(_: Any, array: Any, place: Any, amount: Any) -> Any:
    """For shared memory, which adds only 32 bits without a loop. Whoever wraps the low half carries."""

    def fold(builder: Any, address: Any, wide: Any) -> None:
        halves, low = builder.bitcast(address, I32.as_pointer()), builder.trunc(wide, I32)
        before = builder.atomic_rmw("add", halves, low, "monotonic")
        carry = builder.zext(builder.icmp_unsigned("<", builder.add(before, low), low), I32)
        high = builder.add(builder.trunc(builder.lshr(wide, I64(32)), I32), carry)
        with builder.if_then(builder.icmp_unsigned("!=", high, I32(0))):
            builder.atomic_rmw("add", builder.gep(halves, [I32(1)]), high, "monotonic")

    return _atomic(array, fold)
