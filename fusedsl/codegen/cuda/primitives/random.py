"""The Philox primitives. The compiler shares one counter's rounds among neighbouring positions."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba.cuda import types

from fusedsl.codegen.cuda import vocabulary
from fusedsl.codegen.cuda.primitives.llvm import I32, I64, emitting, intrinsic
from fusedsl.graph.philox import philox

__all__ = [*vocabulary.RANDOM]


class _Word(NamedTuple):
    builder: Any
    value: Any

    def __xor__(self, other: _Word) -> _Word:
        return _Word(self.builder, self.builder.xor(self.value, other.value))

    def __add__(self, number: Any) -> _Word:
        return _Word(self.builder, self.builder.add(self.value, I32(number)))

    def __and__(self, number: int) -> _Word:
        return _Word(self.builder, self.builder.and_(self.value, I32(number)))


def _words(builder: Any, block: Any, draw: Any, key: Any) -> list[Any]:
    def halves(wide: Any) -> tuple[_Word, _Word]:
        low, high = (builder.trunc(each, I32) for each in (wide, builder.lshr(wide, I64(32))))
        return _Word(builder, low), _Word(builder, high)

    def product(word: _Word, factor: int) -> tuple[_Word, _Word]:
        return halves(builder.mul(builder.zext(word.value, I64), I64(factor)))

    return [word.value for word in philox((*halves(block), *halves(draw)), halves(key), product)]


def _by_bit(builder: Any, position: Any, bit: int, clear: Any, set_: Any) -> Any:
    return builder.select(builder.icmp_unsigned("==", builder.and_(position, I64(bit)), I64(0)), clear, set_)


@intrinsic
def philox32(_: Any, position: Any, draw: Any, key: Any) -> Any:
    def emit(builder: Any, place: Any, *stream: Any) -> Any:
        a, b, c, d = _words(builder, builder.lshr(place, I64(2)), *stream)
        return _by_bit(builder, place, 2, _by_bit(builder, place, 1, a, b), _by_bit(builder, place, 1, c, d))

    return emitting(types.uint32(types.uint64, types.uint64, types.uint64), emit)


@intrinsic
def philox64(_: Any, position: Any, draw: Any, key: Any) -> Any:
    def emit(builder: Any, place: Any, *stream: Any) -> Any:
        a, b, c, d = _words(builder, builder.lshr(place, I64(1)), *stream)
        low, high = (builder.zext(_by_bit(builder, place, 1, *pair), I64) for pair in ((a, c), (b, d)))
        return builder.or_(low, builder.shl(high, I64(32)))

    return emitting(types.uint64(types.uint64, types.uint64, types.uint64), emit)
