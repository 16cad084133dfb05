"""CuPy's arrays. Whoever has one has imported CuPy, so it is looked up and never imported."""

from __future__ import annotations

import sys
from math import gcd, prod
from typing import Any

from fusedsl.runtime.cuda.array import DeviceArray, LibraryMemory
from fusedsl.runtime.cuda.driver import LEGACY_STREAM
from fusedsl.runtime.cuda.foreign import require_alignment
from fusedsl.runtime.cuda.streams import Stream, shareable
from fusedsl.runtime.kinds.kind import GPU_NAMES, Kind, exportable
from fusedsl.runtime.launching import Allocation


class CupyArrays(Kind):
    def __init__(self) -> None:
        self._default_stream = Stream(LEGACY_STREAM, None, self, LEGACY_STREAM)

    def memory(self, array: Any) -> DeviceArray:
        # Not through its CUDA Array Interface, which names the stream of the current GPU, or none.
        data, shape, strides, dtype = array.data, array.shape, array.strides, array.dtype
        index, pointer = data.device_id, data.ptr
        home = sys.modules["cupy"].cuda.get_current_stream(index).ptr
        home = shareable(home) if home else LEGACY_STREAM
        view = DeviceArray(shape, strides, dtype, GPU_NAMES[index], pointer, home, data)
        if gcd(pointer, *strides) % dtype.alignment:
            require_alignment(view)
        return view

    view = memory  # No array of CuPy's is lazy.

    def allocate(self, allocation: Allocation, index: int, stream: Stream) -> LibraryMemory:
        cuda, nbytes = sys.modules["cupy"].cuda, prod(allocation.shape) * allocation.dtype.itemsize
        if cuda.runtime.getDevice() == index:
            memory = cuda.alloc(nbytes)
        else:
            with cuda.Device(index):
                memory = cuda.alloc(nbytes)
        return LibraryMemory(memory, memory.ptr, stream)

    def wrap(self, view: Any) -> Any:
        cupy, owner = sys.modules["cupy"], view.owner
        memory = owner.memory if type(owner) is LibraryMemory else owner
        if type(memory) is not cupy.cuda.MemoryPointer:
            return cupy.from_dlpack(exportable(view))
        offset = view.pointer - memory.ptr
        return cupy.ndarray(view.shape, view.dtype, memory + offset if offset else memory, view.strides)

    def has_attribute(self, name: str) -> bool:
        return hasattr(sys.modules["cupy"].ndarray, name)

    def stream(self, index: int) -> Stream:
        current = sys.modules["cupy"].cuda.get_current_stream(index)
        handle = shareable(current.ptr) if current.ptr else LEGACY_STREAM
        return self._default_stream if handle == LEGACY_STREAM else Stream(handle, current, self, handle)


CUPY = CupyArrays()
