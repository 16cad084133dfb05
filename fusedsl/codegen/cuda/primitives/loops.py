"""`unrolled(n)`: `range(n)` for a loop that NVVM must unroll.

An array stays in registers only if every index into it is a constant. NVVM unrolls small loops by
itself, but not long bodies, and loops written out in Python take several times longer to compile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.extending import lower_builtin, models, register_model

from fusedsl.codegen.cuda.primitives.llvm import I32, I64, emitting, intrinsic

__all__ = ["unrolled"]


class Unrolled(types.SimpleIteratorType):  # type: ignore[misc]
    """Its value points to the next turn, and to the number of turns after that in memory."""

    def __init__(self) -> None:
        super().__init__("unrolled", types.int64)


class _BackEdges:
    """Puts the hint to unroll on each jump back to a loop's header, which is where LLVM reads it.

    numba emits those jumps itself, before or after the header, so this watches its builder.
    """

    def __init__(self, builder: Any) -> None:
        self.entries: set[Any] = set()  # blocks that jump into a loop from outside
        self._hints: dict[Any, Any] = {}
        self._builder = builder
        for method in ("branch", "cbranch"):
            setattr(builder, method, self._watching(getattr(builder, method)))

    @classmethod
    def of(cls, builder: Any) -> _BackEdges:
        if not hasattr(builder, "back_edges"):
            builder.back_edges = cls(builder)
        found: _BackEdges = builder.back_edges
        return found

    def add_header(self, header: Any) -> None:
        module = self._builder.module
        unroll = module.add_metadata(["llvm.loop.unroll.full"])
        hint = self._hints[header] = ir.MDValue(module, [], name=str(len(module.metadata)))
        hint.operands = (hint, unroll)
        for block in self._builder.function.blocks:
            if block.is_terminated:
                self._mark(block.terminator)

    def _watching(self, emit: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: self._mark(emit(*arguments))

    def _mark(self, jump: Any) -> Any:
        for target in jump.operands:
            if isinstance(target, ir.Block) and target in self._hints and jump.parent not in self.entries:
                jump.set_metadata("llvm.loop", self._hints[target])
        return jump


@intrinsic
def unrolled(_: Any, count: Any) -> Any:
    def emit(builder: Any, turns: Any) -> Any:
        _BackEdges.of(builder).entries.add(builder.block)
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(I64, 2))
        state = builder.gep(memory, [I32(0), I32(0)])
        builder.store(I64(0), state)
        builder.store(turns, builder.gep(state, [I32(1)]))
        return state

    return emitting(Unrolled()(types.int64), emit)


def _next_turn(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    _BackEdges.of(builder).add_header(builder.block)
    (state,) = arguments
    turn = builder.load(state)
    builder.store(builder.add(turn, I64(1), flags=["nsw"]), state)
    result.set_valid(builder.icmp_signed("<", turn, builder.load(builder.gep(state, [I32(1)]))))
    result.yield_(turn)


register_model(Unrolled)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64.as_pointer()))
lower_builtin("getiter", Unrolled)(lambda context, builder, signature, arguments: arguments[0])
lower_builtin("iternext", Unrolled)(iternext_impl(RefType.UNTRACKED)(_next_turn))
