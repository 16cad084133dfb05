"""`unrolled(n)`: `range(n)` for a loop that NVVM must unroll.

An array stays in registers only if every index into it is a constant. NVVM unrolls small loops by
itself, but not long bodies, and loops written out in Python take several times longer to compile.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.extending import lower_builtin, models, register_model

from fusedsl.codegen.cuda.primitives.llvm import I64, emitting, intrinsic

__all__ = ["unrolled"]


class Unrolled(types.SimpleIteratorType):  # type: ignore[misc]
    """Its value is the number of turns."""

    def __init__(self) -> None:
        super().__init__("unrolled", types.int64)


@intrinsic
def unrolled(_: Any, count: Any) -> Any:
    return emitting(Unrolled()(types.int64), lambda builder, turns: turns)


def _next_turn(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    # LLVM reads a loop's hints from its back edge, which numba has yet to emit. So the block that
    # numba will jump back to becomes the back edge, and the loop is entered after it.
    latch, header = builder.block, builder.append_basic_block("unrolled")
    (entry,) = (block for block in builder.function.blocks if _jumps_to(block, latch))
    earlier, latch.instructions = latch.instructions, []
    entry.terminator.replace_usage(latch, header)
    builder.position_at_end(header)
    turn = builder.phi(I64)
    header.instructions.extend(earlier)
    builder.position_at_end(latch)
    turn.add_incoming(I64(0), entry)
    turn.add_incoming(builder.add(turn, I64(1), flags=["nsw"]), latch)
    builder.branch(header).set_metadata("llvm.loop", _unroll_hint(builder.module))
    builder.position_at_end(header)
    result.set_valid(builder.icmp_signed("<", turn, arguments[0]))
    result.yield_(turn)


def _jumps_to(block: Any, target: Any) -> bool:
    return block.is_terminated and any(operand is target for operand in block.terminator.operands)


def _unroll_hint(module: Any) -> Any:
    hint = module.add_metadata(["llvm.loop.unroll.full"])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)
    return loop


register_model(Unrolled)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64))
lower_builtin("getiter", Unrolled)(lambda context, builder, signature, arguments: arguments[0])
lower_builtin("iternext", Unrolled)(iternext_impl(RefType.UNTRACKED)(_next_turn))
