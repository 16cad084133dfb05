"""Where a thread is, and how threads talk. Grids and blocks have one dimension."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.cuda import types

from fusedsl.codegen.cuda.primitives.llvm import I32, I64, call, emitting, intrinsic

__all__ = ["barrier", "block_count", "block_index", "shuffle", "shuffle_up", "shuffle_xor", "thread_index"]

_SHUFFLE_MODES = {"index": (0, 31), "up": (1, 0), "xor": (3, 31)}  # NVVM's number, and the lane to clamp at


def _special_register(name: str) -> Any:
    return emitting(types.int32(), lambda builder: call(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32))


@intrinsic
def thread_index(_: Any) -> Any:
    return _special_register("tid")


@intrinsic
def block_index(_: Any) -> Any:
    return _special_register("ctaid")


@intrinsic
def block_count(_: Any) -> Any:
    return _special_register("nctaid")


@intrinsic
def barrier(_: Any) -> Any:
    def emit(builder: Any) -> None:
        call(builder, "llvm.nvvm.barrier0", ir.VoidType())

    return emitting(types.void(), emit)


def _shuffler(mode: str, dtype: Any) -> Any:
    number, clamp = _SHUFFLE_MODES[mode]

    def move(builder: Any, word: Any, lane: Any) -> Any:
        pair = ir.LiteralStructType([I32, ir.IntType(1)])
        moved = call(builder, "llvm.nvvm.shfl.sync.i32", pair, I32(-1), I32(number), word, lane, I32(clamp))
        return builder.extract_value(moved, 0)

    def emit(builder: Any, value: Any, lane: Any) -> Any:
        bits = builder.bitcast(value, ir.IntType(dtype.bitwidth))
        if dtype.bitwidth <= 32:
            moved = builder.trunc(move(builder, builder.zext(bits, I32), lane), bits.type)
        else:
            halves = (builder.trunc(builder.lshr(bits, I64(shift)), I32) for shift in (0, 32))
            low, high = (builder.zext(move(builder, half, lane), I64) for half in halves)
            moved = builder.or_(low, builder.shl(high, I64(32)))
        return builder.bitcast(moved, value.type)

    return emitting(dtype(dtype, types.int32), emit)


@intrinsic
def shuffle(_: Any, value: Any, lane: Any) -> Any:
    """The `value` of lane `lane % 32`. Every thread of the block must reach each shuffle."""
    return _shuffler("index", value)


@intrinsic
def shuffle_xor(_: Any, value: Any, mask: Any) -> Any:
    return _shuffler("xor", value)


@intrinsic
def shuffle_up(_: Any, value: Any, distance: Any) -> Any:
    """The `value` of the lane `distance` below, or the thread's own if there is none."""
    return _shuffler("up", value)
