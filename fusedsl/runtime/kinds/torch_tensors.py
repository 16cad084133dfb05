"""PyTorch's tensors, on the CPU and on CUDA."""

from __future__ import annotations

from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from fusedsl.errors import FusionError
from fusedsl.runtime.arrays import address_of, may_overlap
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.dlpack import bfloat16
from fusedsl.runtime.cuda.foreign import require_alignment
from fusedsl.runtime.cuda.keepalive import Loan
from fusedsl.runtime.cuda.streams import Stream
from fusedsl.runtime.kinds.kind import Kind, exportable, stream_from

_TYPE_NAMES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
    float16 bfloat16 float32 float64 complex64 complex128
"""
_NAMES = {getattr(torch, name): name for name in _TYPE_NAMES.split() if hasattr(torch, name)}


@cache
def _numpy_type(dtype: Any) -> np.dtype[Any]:
    return bfloat16() if dtype is torch.bfloat16 else np.dtype(_NAMES[dtype])


class TorchTensors(Kind):
    acts_as_ndarray = False

    def refusal(self, array: Any) -> Exception | None:
        if array.requires_grad and torch.is_grad_enabled():
            return FusionError(
                "a tensor that requires grad reached a fused function, which autograd cannot see through. "
                "Pass tensor.detach(), or call it under torch.no_grad()"
            )
        if not (array.is_cpu or (array.is_cuda and not torch.version.hip)):
            return TypeError(
                f"fused functions take tensors on the CPU or an NVIDIA GPU, not on {array.device}"
            )
        if array.layout is not torch.strided or array.is_nested:
            layout = "nested" if array.is_nested else array.layout
            return TypeError(f"fused functions take dense tensors, not {layout} ones")
        if array.dtype not in _NAMES:
            return TypeError(f"fused functions do not take tensors of {array.dtype}")
        if forward_ad.unpack_dual(array).tangent is not None:  # no_grad does not stop these
            return FusionError("a dual tensor reached a fused function, which would drop its tangent")
        return None

    def memory(self, array: Any) -> Any:
        # By hand, for `numpy()` lacks bfloat16 and forbids the tensor ever to be resized.
        dtype, shape, pointer = _numpy_type(array.dtype), tuple(array.shape), array.data_ptr()
        strides, storage = tuple([step * dtype.itemsize for step in array.stride()]), array.untyped_storage()
        if not pointer and 0 not in shape:
            raise TypeError("this tensor has no memory of its own for a fused function to read")
        if array.is_cuda:
            index = array.device.index
            stream = self.stream(index)
            owner = Loan(storage, stream)
            view = DeviceArray(shape, strides, dtype, f"cuda:{index}", pointer, stream.handle, owner)
            require_alignment(view)
            return view
        if not pointer:
            return np.empty(shape, dtype)
        interface = {
            "version": 3,
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{dtype.itemsize}",
            "data": (pointer, False),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, storage=storage)).view(dtype)

    def is_lazy(self, array: Any) -> bool:
        return bool(array.is_conj() or array.is_neg())

    def view(self, array: Any) -> Any:
        if refusal := self.refusal(array):
            raise refusal
        if not self.is_lazy(array):
            return self.memory(array)
        values = self.memory(array.resolve_conj().resolve_neg())
        (values.flags if array.is_cpu else values).writeable = False  # a write to this copy would be lost
        return values

    def wrap(self, view: Any) -> Any:
        is_reversed = min(view.strides, default=0) < 0  # which no tensor can be
        if type(view) is DeviceArray:
            return torch.from_dlpack(view.copy() if is_reversed else exportable(view))
        host = np.asarray(view)
        host = host.copy() if is_reversed or not host.flags.writeable else host
        if host.dtype.kind == "V":
            return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(host)

    def wrap_view(self, view: Any, array: Any) -> Any:
        """A view that PyTorch takes itself shares the array's version counter."""
        base, memory = array.detach(), self.memory(array)
        if min(view.strides, default=0) < 0 or not may_overlap(view, memory):
            return self.wrap(view)
        base = base if view.dtype == memory.dtype else torch.view_as_real(base)
        size = view.dtype.itemsize
        offset = base.storage_offset() + (address_of(view) - address_of(memory)) // size
        return base.as_strided(view.shape, [stride // size for stride in view.strides], offset)

    def has_attribute(self, name: str) -> bool:
        return hasattr(torch.Tensor, name)

    def note_write(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def stream(self, index: int) -> Stream:
        return stream_from(torch.cuda.current_stream(index))


TORCH = TorchTensors()
