"""Registers, shared memory, and accesses to global memory. Every array is a bare pointer."""

from __future__ import annotations

from functools import reduce
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from fusedsl.codegen.cuda import vocabulary
from fusedsl.codegen.cuda.primitives.llvm import I16, I32, emitting, intrinsic, literal_intrinsic, ptx

__all__ = [*vocabulary.MEMORY]

SHARED_ADDRESS_SPACE = 3


@literal_intrinsic
def registers(_: Any, dtype: Any, count: Any) -> Any:
    """An array private to the thread, to be indexed by constants only."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = ir.ArrayType(context.get_data_type(dtype.dtype), count.literal_value)
        with builder.goto_entry_block():
            memory = builder.alloca(array)
        return builder.gep(memory, [I32(0), I32(0)])

    return types.CPointer(dtype.dtype)(dtype, count), lower


@intrinsic
def shared_memory(_: Any, dtype: Any, byte_offset: Any) -> Any:
    """The block's dynamic shared memory, from `byte_offset` on."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        memory = builder.module.globals.get("fusedsl_shared")
        if memory is None:
            unsized = ir.ArrayType(cgutils.int8_t, 0)
            memory = ir.GlobalVariable(builder.module, unsized, "fusedsl_shared", SHARED_ADDRESS_SPACE)
            memory.linkage, memory.align = "external", 16
        start = builder.addrspacecast(builder.gep(memory, [I32(0), I32(0)]), cgutils.voidptr_t)
        at = builder.gep(start, [arguments[1]], inbounds=True)
        return builder.bitcast(at, context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(dtype, types.int32), lower


@intrinsic
def advance(_: Any, array: Any, count: Any) -> Any:
    """`array[count:]`. A constant index into it costs no instruction."""
    return emitting(array(array, types.int64), lambda builder, pointer, index: builder.gep(pointer, [index]))


def _read_only(builder: Any, loaded: Any) -> Any:
    loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
    return loaded


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array[at]` through the read-only cache: the kernel must not write to `array`."""

    def emit(builder: Any, pointer: Any, index: Any) -> Any:
        return _read_only(builder, builder.load(builder.gep(pointer, [index])))

    return emitting(array.dtype(array, types.int64), emit)


def _loaded_if(builder: Any, condition: Any, address: Any, align: int | None = None) -> Any:
    skipped = builder.block
    with builder.if_then(condition):
        loaded, taken = builder.load(address, align=align), builder.block
    result = builder.phi(loaded.type)
    result.add_incoming(loaded, taken)
    result.add_incoming(loaded.type(None), skipped)
    return result


@intrinsic
def load_if(_: Any, wanted: Any, array: Any, at: Any) -> Any:
    """`array[at]` if `wanted`, else zero."""

    def emit(builder: Any, condition: Any, pointer: Any, index: Any) -> Any:
        return _loaded_if(builder, condition, builder.gep(pointer, [index]))

    return emitting(array.dtype(types.boolean, array, types.int64), emit)


def _as_words(builder: Any, pointer: Any, index: Any, size: int) -> Any:
    """The place `pointer[index]`, typed so that `size` bytes move as one access."""
    words = ir.VectorType(I32, size // 4) if size >= 4 else ir.VectorType(I16, 1)
    return builder.bitcast(builder.gep(pointer, [index]), words.as_pointer())


# Elements narrower than a word go in and out of it by hand: NVVM would turn a vector of eight halves
# into two accesses.


def _unpack(builder: Any, words: Any, element: Any, lanes: int) -> list[Any]:
    if lanes <= words.type.count:
        vector = builder.bitcast(words, ir.VectorType(element, lanes))
        return [builder.extract_element(vector, I32(lane)) for lane in range(lanes)]
    elements = []
    for at in range(words.type.count):
        word = builder.extract_element(words, I32(at))
        if element == I16:
            pair = ptx(builder, "mov.b32 {$0, $1}, $2;", "=h,=h,r", ir.LiteralStructType([I16, I16]), word)
            elements += [builder.extract_value(pair, half) for half in range(2)]
        else:
            shifts = range(0, word.type.width, 8)
            elements += [builder.trunc(builder.lshr(word, word.type(shift)), element) for shift in shifts]
    return elements


def _pack(builder: Any, elements: list[Any], words: Any) -> Any:
    per_word = len(elements) // words.count
    if per_word > 1:
        groups = (elements[at : at + per_word] for at in range(0, len(elements), per_word))
        elements = [_word_of(builder, group, words.element) for group in groups]
    vector = ir.VectorType(elements[0].type, len(elements))(ir.Undefined)
    for at, element in enumerate(elements):
        vector = builder.insert_element(vector, element, I32(at))
    return builder.bitcast(vector, words)


def _word_of(builder: Any, elements: list[Any], word: Any) -> Any:
    if elements[0].type == I16:
        return ptx(builder, "mov.b32 $0, {$1, $2};", "=r,h,h", I32, *elements)
    shifted = (builder.shl(builder.zext(byte, word), word(8 * at)) for at, byte in enumerate(elements))
    return reduce(builder.or_, shifted)


def _spread(builder: Any, words: Any, first: Any, lanes: int) -> None:
    for lane, element in enumerate(_unpack(builder, words, first.type.pointee, lanes)):
        builder.store(element, builder.gep(first, [I32(lane)]))


def _vector_reader(array: Any, tile: Any, count: Any, read_only: bool) -> Any:
    lanes = count.literal_value
    size = lanes * array.dtype.bitwidth // 8

    def emit(builder: Any, pointer: Any, index: Any, into: Any, slot: Any, _: Any) -> None:
        words = builder.load(_as_words(builder, pointer, index, size), align=size)
        if read_only:
            _read_only(builder, words)
        _spread(builder, words, builder.gep(into, [slot]), lanes)

    return emitting(types.void(array, types.int64, tile, types.int64, count), emit)


@literal_intrinsic
def load_vector(_: Any, array: Any, at: Any, tile: Any, slot: Any, count: Any) -> Any:
    """`tile[slot:slot + count] = array[at:at + count]`, as one aligned, read-only access."""
    return _vector_reader(array, tile, count, read_only=True)


@literal_intrinsic
def read_vector(_: Any, array: Any, at: Any, tile: Any, slot: Any, count: Any) -> Any:
    """`load_vector` from memory that the kernel also writes."""
    return _vector_reader(array, tile, count, read_only=False)


@literal_intrinsic
def load_vector_if(_: Any, wanted: Any, array: Any, at: Any, tile: Any, slot: Any, count: Any) -> Any:
    """`read_vector` if `wanted`, else zeros."""
    lanes = count.literal_value
    size = lanes * array.dtype.bitwidth // 8

    def emit(builder: Any, condition: Any, pointer: Any, index: Any, into: Any, start: Any, _: Any) -> None:
        words = _loaded_if(builder, condition, _as_words(builder, pointer, index, size), size)
        _spread(builder, words, builder.gep(into, [start]), lanes)

    return emitting(types.void(types.boolean, array, types.int64, tile, types.int64, count), emit)


@literal_intrinsic
def store_vector(_: Any, array: Any, at: Any, tile: Any, slot: Any, count: Any) -> Any:
    """`array[at:at + count] = tile[slot:slot + count]`, as one aligned access."""
    lanes = count.literal_value
    size = lanes * array.dtype.bitwidth // 8

    def emit(builder: Any, pointer: Any, index: Any, source: Any, start: Any, _: Any) -> None:
        first, target = builder.gep(source, [start]), _as_words(builder, pointer, index, size)
        elements = [builder.load(builder.gep(first, [I32(lane)])) for lane in range(lanes)]
        builder.store(_pack(builder, elements, target.type.pointee), target, align=size)

    return emitting(types.void(array, types.int64, tile, types.int64, count), emit)
