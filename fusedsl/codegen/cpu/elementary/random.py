"""The Philox primitives. Words are held in 64-bit lanes, where one instruction gives a whole product."""

from __future__ import annotations

from fusedsl.codegen.cpu.elementary.vectors import Bits, Context
from fusedsl.codegen.cpu.vectors import Lanes, Registers, Vector, literal, vector_type, zeros
from fusedsl.graph.philox import halves, philox


def stream_words(emit: Lanes, dtype: str, position: Vector, draw: Vector, key: Vector) -> Vector:
    """Lanes at consecutive positions share their counters, which saves most of the work."""
    builder, lanes, shift = emit.builder, position.lanes, 2 if dtype == "uint32" else 1

    def bits(vector: Vector, count: int) -> Bits:
        return Bits(Context(builder, False, False), emit.broadcast(vector, count).value)

    def words(blocks: Bits, draw: Vector, key: Vector) -> list[Vector]:
        count = blocks.value.type.count
        a, b, c, d = philox((*halves(blocks), *halves(bits(draw, count))), halves(bits(key, count)))
        pairs = [a | b << 32, c | d << 32]
        if dtype == "uint64":
            return [Vector(pair.value, dtype) for pair in pairs]
        return [Vector(builder.trunc(word.value, vector_type(dtype, count)), dtype) for word in (a, b, c, d)]

    def lane_by_lane() -> Vector:
        count = max(lanes, draw.lanes, key.lanes)
        places = bits(position, count)
        chosen, *others = words(places >> shift, draw, key)
        for at, other in enumerate(others, 1):
            is_earlier = ~(places & (1 << shift) - 1).is_at_least(at)
            chosen = Vector(builder.select(is_earlier.value, chosen.value, other.value), dtype)
        return chosen

    count = lanes >> shift
    if not count or draw.lanes > 1 or key.lanes > 1:
        return lane_by_lane()
    first = emit.pick(position, [0])
    in_order = (bits(first, lanes) >> shift << shift) + bits(literal(range(lanes), "uint64"), lanes)
    shares = emit.every_lane(Vector(builder.icmp_unsigned("==", position.value, in_order.value), "bool"))
    result = Registers(emit, [zeros(dtype, 1)], lanes)
    with emit.function.when(shares):
        blocks = (bits(first, count) >> shift) + bits(literal(range(count), "uint64"), count)
        order = ((lane & (1 << shift) - 1) * count + (lane >> shift) for lane in range(lanes))
        result.set([emit.pick(emit.join(words(blocks, draw, key)), order)])
    with emit.function.when(builder.not_(shares)):
        result.set([lane_by_lane()])
    return result.get()[0]
