"""Registers, shared memory, and accesses to global memory. Every array is a bare pointer."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from fusedsl.codegen.cuda.primitives.llvm import I16, I32, emitting, intrinsic, literal_intrinsic

__all__ = ["load", "load_if", "load_vector", "read_vector", "registers", "shared_memory", "store_vector"]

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


def _read_only(builder: Any, loaded: Any) -> Any:
    loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
    return loaded


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array[at]` through the read-only cache: the kernel must not write to `array`."""

    def emit(builder: Any, pointer: Any, index: Any) -> Any:
        return _read_only(builder, builder.load(builder.gep(pointer, [index])))

    return emitting(array.dtype(array, types.int64), emit)


@intrinsic
def load_if(_: Any, wanted: Any, array: Any, at: Any) -> Any:
    """`array[at]` if `wanted`, else zero."""

    def emit(builder: Any, condition: Any, pointer: Any, index: Any) -> Any:
        skipped = builder.block
        with builder.if_then(condition):
            loaded, taken = builder.load(builder.gep(pointer, [index])), builder.block
        result = builder.phi(loaded.type)
        result.add_incoming(loaded, taken)
        result.add_incoming(loaded.type(0), skipped)
        return result

    return emitting(array.dtype(types.boolean, array, types.int64), emit)


def _words(size: int) -> Any:
    """The type in which `size` bytes move as one access."""
    return {2: I16, 4: I32}.get(size) or ir.VectorType(I32, size // 4)


def _vector_reader(array: Any, tile: Any, count: Any, read_only: bool) -> Any:
    lanes = count.literal_value
    size = lanes * array.dtype.bitwidth // 8

    def emit(builder: Any, pointer: Any, index: Any, into: Any, slot: Any, _: Any) -> None:
        words = builder.load(
            builder.bitcast(builder.gep(pointer, [index]), _words(size).as_pointer()), align=size
        )
        if read_only:
            _read_only(builder, words)
        vector = builder.bitcast(words, ir.VectorType(pointer.type.pointee, lanes))
        first = builder.gep(into, [slot])
        for lane in range(lanes):
            builder.store(builder.extract_element(vector, I32(lane)), builder.gep(first, [I32(lane)]))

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
def store_vector(_: Any, array: Any, at: Any, tile: Any, slot: Any, count: Any) -> Any:
    """`array[at:at + count] = tile[slot:slot + count]`, as one aligned access."""
    lanes = count.literal_value
    size = lanes * array.dtype.bitwidth // 8

    def emit(builder: Any, pointer: Any, index: Any, source: Any, start: Any, _: Any) -> None:
        vector = ir.VectorType(pointer.type.pointee, lanes)(ir.Undefined)
        first = builder.gep(source, [start])
        for lane in range(lanes):
            vector = builder.insert_element(vector, builder.load(builder.gep(first, [I32(lane)])), I32(lane))
        target = builder.bitcast(builder.gep(pointer, [index]), _words(size).as_pointer())
        builder.store(builder.bitcast(vector, _words(size)), target, align=size)

    return emitting(types.void(array, types.int64, tile, types.int64, count), emit)
