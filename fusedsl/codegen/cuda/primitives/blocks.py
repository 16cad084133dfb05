"""How blocks talk: through the shared memory of a cluster, or through global memory.

No emulator can check a fence, so each primitive says why PTX's memory model makes it right.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.cuda import types

from fusedsl.codegen.cuda import vocabulary
from fusedsl.codegen.cuda.primitives.llvm import I32, I64, emitting, intrinsic, ordered_ptx, ptx

__all__ = [*vocabulary.BLOCKS]

_VOID = ir.VoidType()
_WRITTEN = 1 << 32  # above the 32 bits of a published word


def _instruction(text: str) -> Any:
    def emit(builder: Any) -> None:
        ordered_ptx(builder, text, "", _VOID)

    return emitting(types.void(), emit)


@intrinsic
def cluster_started(_: Any) -> Any:
    """Says that this block runs. After `cluster_wait`, all of the cluster do, and may be written to."""
    return _instruction("barrier.cluster.arrive.relaxed;")


@intrinsic
def cluster_wait(_: Any) -> Any:
    return _instruction("barrier.cluster.wait;")


@intrinsic
def cluster_barrier(_: Any) -> Any:
    """`barrier` for a whole cluster: the arrival releases, and the wait acquires, at the cluster's scope."""
    return _instruction("barrier.cluster.arrive; barrier.cluster.wait;")


@intrinsic
def in_block(_: Any, array: Any, rank: Any) -> Any:
    """The shared `array` of block number `rank` of this cluster."""

    def emit(builder: Any, pointer: Any, block: Any) -> Any:
        address = ptx(builder, "mapa.u64 $0, $1, $2;", "=l,l,r", I64, builder.ptrtoint(pointer, I64), block)
        return builder.inttoptr(address, pointer.type)

    return emitting(array(array, types.int32), emit)


def _address(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.ptrtoint(builder.gep(pointer, [index]), I64)


@intrinsic
def arrives_last(_: Any, counters: Any, at: Any, count: Any) -> Any:
    """Whether this is the last of `count` arrivals at `counters[at]`, which then is zero again.

    One thread calls it, between two barriers. Each arrival releases, and reads what the one before it
    wrote, so the last acquires from all. Causality passes through barriers: what any thread of any
    block stored before its first barrier, every thread of the last block sees after its second.
    """

    def emit(builder: Any, pointer: Any, index: Any, total: Any) -> Any:
        last, address = builder.sub(total, I32(1)), _address(builder, pointer, index)
        earlier = ordered_ptx(builder, "atom.acq_rel.gpu.inc.u32 $0, [$1], $2;", "=r,l,r", I32, address, last)
        return builder.icmp_unsigned("==", earlier, last)

    return emitting(types.boolean(counters, types.int64, types.int32), emit)


@intrinsic
def take_ticket(_: Any, words: Any) -> Any:
    """0, 1, 2... from `words[0]`. Whoever holds a lower ticket has started, so may be waited for."""

    def emit(builder: Any, pointer: Any) -> Any:
        address = builder.ptrtoint(pointer, I64)
        return ordered_ptx(builder, "atom.relaxed.gpu.add.u32 $0, [$1], 1;", "=r,l", I32, address)

    return emitting(types.int32(words), emit)


def _word_addresses(builder: Any, pointer: Any, index: Any, dtype: Any) -> list[Any]:
    count = 2 if dtype.bitwidth == 64 else 1
    return [_address(builder, pointer, builder.add(index, I64(word))) for word in range(count)]


@intrinsic
def publish(_: Any, dtype: Any, words: Any, at: Any, value: Any) -> Any:
    """Leave `value` in the zeroed `words[at]`, and its upper half, if it has 64 bits, in the next.

    Each word holds its own mark that it was written, and moves in one relaxed access of the device's
    scope, which cannot tear. Nothing else is inferred from the mark, so there is nothing to fence.
    """

    def emit(builder: Any, _: Any, pointer: Any, index: Any, number: Any) -> None:
        bits = builder.zext(builder.bitcast(number, ir.IntType(dtype.dtype.bitwidth)), I64)
        for half, address in enumerate(_word_addresses(builder, pointer, index, dtype.dtype)):
            payload = builder.and_(builder.lshr(bits, I64(32 * half)), I64(_WRITTEN - 1))
            word = builder.or_(payload, I64(_WRITTEN))
            ordered_ptx(builder, "st.relaxed.gpu.u64 [$0], $1;", "l,l", _VOID, address, word)

    return emitting(types.void(dtype, words, types.int64, dtype.dtype), emit)


@intrinsic
def wait_for(_: Any, dtype: Any, words: Any, at: Any) -> Any:
    """The value that another block will `publish`, or has."""
    wanted = dtype.dtype

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = _word_addresses(builder, arguments[1], arguments[2], wanted)
        poll, done = builder.append_basic_block("poll"), builder.append_basic_block("published")
        builder.branch(poll)
        builder.position_at_end(poll)
        found = [
            ordered_ptx(builder, "ld.relaxed.gpu.u64 $0, [$1];", "=l,l", I64, each) for each in addresses
        ]
        builder.cbranch(
            builder.icmp_unsigned(">=", builder.and_(found[0], found[-1]), I64(_WRITTEN)), done, poll
        )
        builder.position_at_end(done)
        bits = builder.or_(builder.and_(found[0], I64(_WRITTEN - 1)), builder.shl(found[-1], I64(32)))
        return builder.bitcast(
            builder.trunc(bits, ir.IntType(wanted.bitwidth)), context.get_value_type(wanted)
        )

    return wanted(dtype, words, types.int64), lower
