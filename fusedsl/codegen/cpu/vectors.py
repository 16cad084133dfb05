"""Typed vectors, and the operations that move their lanes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from fusedsl.codegen.cpu.function import I1, I32, Function, Size, raw
from fusedsl.graph.primitives import FLOATS, ITEMSIZE

INTERLEAVED_BYTES = 16  # x86 and Arm both zip two vectors within each run of so many


class Vector(NamedTuple):
    """A vector of one lane stands for the same value in every lane."""

    value: ir.Value
    dtype: str

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)


@cache
def element_type(dtype: str) -> ir.Type:
    """Half types are held as their bits."""
    if dtype in FLOATS:
        return ir.FloatType() if dtype == "float32" else ir.DoubleType()
    return I1 if dtype == "bool" else ir.IntType(8 * ITEMSIZE[dtype])


@cache
def vector_type(dtype: str, lanes: int) -> ir.VectorType:
    return ir.VectorType(element_type(dtype), lanes)


def suffix(dtype: str, lanes: int) -> str:
    """How the name of an intrinsic spells this vector type."""
    return f"v{lanes}{element_type(dtype).intrinsic_name}"


def literal(numbers: Iterable[bool | int | float], dtype: str) -> Vector:
    element = element_type(dtype)
    items = [ir.Constant(element, number if dtype in FLOATS else int(number)) for number in numbers]
    return Vector(ir.Constant(vector_type(dtype, len(items)), items), dtype)


@cache
def zeros(dtype: str, lanes: int) -> Vector:
    constant = ir.values.FormattedConstant(vector_type(dtype, lanes), "")
    constant.constant = "zeroinitializer"  # given to the constructor, it would be repeated for each lane
    return Vector(constant, dtype)


@cache
def _lane_numbers(numbers: tuple[int, ...] | range) -> ir.Value:
    return literal(numbers, "int32").value


class Lanes:
    def __init__(self, function: Function) -> None:
        self.function, self.builder = function, function.builder

    def scalar(self, value: ir.Value, dtype: str) -> Vector:
        return Vector(self.builder.insert_element(zeros(dtype, 1).value, value, I32(0)), dtype)

    def size(self, size: Size) -> Vector:
        return self.scalar(raw(size), "int64")

    def broadcast(self, vector: Vector, lanes: int) -> Vector:
        if vector.lanes == lanes:
            return vector
        if vector.dtype == "bool" and lanes in (8, 16, 32, 64):
            # By way of an integer, for LLVM would build the mask of a shuffle bit by bit.
            bits = self.builder.sext(self.builder.extract_element(vector.value, I32(0)), ir.IntType(lanes))
            return Vector(self.builder.bitcast(bits, vector_type("bool", lanes)), "bool")
        spread = self.pick(vector, [0] * lanes)
        # The short spelling, which llvmlite's own check of the order would reject.
        spread.value.operands = (vector.value, vector.value, zeros("int32", lanes).value)
        return spread

    def pick(self, vector: Vector, lanes: Iterable[int], other: Vector | None = None) -> Vector:
        """Lanes of `vector`, and after them of `other`, by number."""
        order = _lane_numbers(tuple(lanes))
        return Vector(self.builder.shuffle_vector(vector.value, (other or vector).value, order), vector.dtype)

    def join(self, parts: Sequence[Vector]) -> Vector:
        """Equal vectors end to end, followed by repeats up to a power of two of them."""
        while len(parts) > 1:
            pairs = [parts[at : at + 2] for at in range(0, len(parts), 2)]
            parts = [self.pick(pair[0], range(2 * pair[0].lanes), pair[-1]) for pair in pairs]
        return parts[0]

    def transpose(self, rows: Sequence[Vector]) -> list[Vector]:
        """Turns each square of lanes, by swapping its off-diagonal blocks at every scale.

        Squares of 16 bytes a side are turned by interleaving, which takes one instruction for each step.
        """
        vectors, lanes, block = list(rows), rows[0].lanes, len(rows) // 2
        side = INTERLEAVED_BYTES // ITEMSIZE[rows[0].dtype]
        while block:
            if 2 * block == side:
                squares = (vectors[first : first + side] for first in range(0, len(rows), side))
                return [vector for square in squares for vector in self._interleaved(square)]
            low = [lane + lanes - block if lane & block else lane for lane in range(lanes)]
            high = [lane + lanes if lane & block else lane + block for lane in range(lanes)]
            for upper in (row for row in range(len(rows)) if not row & block):
                first, second = vectors[upper], vectors[upper + block]
                vectors[upper] = self.pick(first, low, second)
                vectors[upper + block] = self.pick(first, high, second)
            block //= 2
        return vectors

    def _interleaved(self, rows: list[Vector]) -> list[Vector]:
        """Zips the first half of the rows with the second, as often as their count can be halved."""
        side, lanes, half = len(rows), rows[0].lanes, len(rows) // 2
        low = [lane - lane % side + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
        orders = low, [lane + half for lane in low]
        for _ in range(half.bit_length()):
            rows = [self.pick(rows[at], order, rows[at + half]) for at in range(half) for order in orders]
        return rows

    def first_lanes(self, count: Size, lanes: int) -> Vector:
        """A mask of `count` lanes, which is at most `lanes`."""
        limit = self.broadcast(self.scalar(self.builder.trunc(raw(count), I32), "int32"), lanes)
        return Vector(self.builder.icmp_signed("<", _lane_numbers(range(lanes)), limit.value), "bool")

    def any_lane(self, mask: Vector) -> ir.Value:
        return self.function.call(f"llvm.vector.reduce.or.{suffix('bool', mask.lanes)}", I1, mask.value)

    def every_lane(self, mask: Vector) -> ir.Value:
        return self.function.call(f"llvm.vector.reduce.and.{suffix('bool', mask.lanes)}", I1, mask.value)


class Registers:
    """A variable that holds several vectors, such as the state of a reduction."""

    def __init__(self, emit: Lanes, initial: Sequence[Vector], lanes: int) -> None:
        self._emit, self._lanes = emit, lanes
        self._dtypes = [field.dtype for field in initial]
        self._slots = [emit.function.variable(emit.broadcast(field, lanes).value) for field in initial]

    def get(self) -> tuple[Vector, ...]:
        return tuple(
            Vector(self._emit.builder.load(slot, typ=vector_type(dtype, self._lanes)), dtype)
            for slot, dtype in zip(self._slots, self._dtypes, strict=True)
        )

    def set(self, fields: Sequence[Vector]) -> None:
        for slot, field in zip(self._slots, fields, strict=True):
            self._emit.builder.store(self._emit.broadcast(field, self._lanes).value, slot)
