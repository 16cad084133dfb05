"""Takes other libraries' arrays in as DeviceArrays: as views, or with `to_device` as copies."""

from __future__ import annotations

import inspect
import sys
from math import gcd
from typing import Any

import numpy as np

from fusedsl.runtime.cuda import dlpack
from fusedsl.runtime.cuda.array import DeviceArray, upload
from fusedsl.runtime.cuda.driver import api, check, gpu_at, gpu_named
from fusedsl.runtime.cuda.keepalive import Foreign
from fusedsl.runtime.cuda.streams import current_stream, handle_of, shareable
from fusedsl.runtime.strides import c_strides

# The types whose view costs next to nothing. Numba's joins when it is first met, for it is slow to import.
QUICK_TYPES: set[type] = {DeviceArray}
_NO_VIEW: tuple[object, Any] = (object(), None)


def is_device_array(obj: Any) -> bool:
    if type(obj) in QUICK_TYPES:
        return True
    if _is_jax_array(obj) and len(obj.sharding.device_set) > 1:
        return False  # It has no one address, so the plain function runs, with JAX's operators.
    if isinstance(obj, type):
        return False
    return _has_own(obj, "__cuda_array_interface__") or _offers_cuda_dlpack(obj)


def _has_own(obj: Any, name: str) -> bool:
    """An object whose `__getattr__` answers to any name is no array."""
    return inspect.getattr_static(obj, name, None) is not None and hasattr(obj, name)


def as_device_array(obj: Any) -> DeviceArray:
    """A view that keeps the memory of `obj` alive and knows the stream of its pending work."""
    if type(obj) is DeviceArray:
        return obj
    if type(obj) in QUICK_TYPES:
        # The view is kept on the array, for making one costs as much as a launch. `bind` copies an
        # array's attributes, the view among them, and then changes its stream.
        stream, view = getattr(obj, "_fusedsl_view", _NO_VIEW)
        return view if stream is obj.stream else _from_numba(obj)
    numba_arrays = sys.modules.get("numba.cuda.cudadrv.devicearray")
    if type(obj) is getattr(numba_arrays, "DeviceNDArray", None) and hasattr(obj, "gpu_data"):
        QUICK_TYPES.add(type(obj))
        return _from_numba(obj)
    interface = getattr(obj, "__cuda_array_interface__", None)
    # Before version 3 the interface names no stream, and it has no way to say bfloat16.
    says_all = interface is not None and interface["version"] >= 3 and interface["typestr"][1:] != "V2"
    if not says_all and _offers_cuda_dlpack(obj):
        array = _from_dlpack(obj)
        # JAX's arrays are immutable, which its capsules have no way to say.
        array.writeable &= (interface is None or not interface["data"][1]) and not _is_jax_array(obj)
    elif interface is not None:
        array = _from_interface(obj, interface)
    else:
        raise TypeError(f"a {type(obj).__name__} offers neither __cuda_array_interface__ nor DLPack on CUDA")
    require_alignment(array)
    return array


def to_device(array: Any, device: int | str = 0) -> DeviceArray:
    """A copy of `array` in C order on a GPU, which is given by its index or as "cuda:N"."""
    if isinstance(device, str) and not device.removeprefix("cuda:").isdecimal() and device != "cuda":
        raise ValueError(f"device must be a GPU's index or 'cuda:N', not {device!r}")
    gpu = gpu_at(0) if device == "cuda" else gpu_named(device) if isinstance(device, str) else gpu_at(device)
    if not is_device_array(array):
        return upload(gpu, np.asarray(array))
    source = as_device_array(array)
    return source.copy() if source.device == gpu.name else upload(gpu, source.copy_to_host())


def _is_jax_array(obj: Any) -> bool:
    kind = type(obj)
    return kind.__name__ == "ArrayImpl" and str(kind.__module__).startswith("jax")


def _offers_cuda_dlpack(obj: Any) -> bool:
    return _has_own(obj, "__dlpack_device__") and obj.__dlpack_device__()[0] in (
        dlpack.CUDA,
        dlpack.CUDA_MANAGED,
    )


def _from_numba(obj: Any) -> DeviceArray:
    # Numba's interface is slow, calls a broadcast array contiguous, and loses bfloat16.
    pointer, dtype = obj.gpu_data.device_ctypes_pointer.value or 0, obj.dtype
    stream = shareable(handle_of(obj.stream))
    owner = Foreign(obj.gpu_data, obj.stream)
    array = DeviceArray(obj.shape, obj.strides, dtype, _device_of(pointer), pointer, stream, owner)
    require_alignment(array)
    obj._fusedsl_view = obj.stream, array
    return array


def _from_interface(obj: Any, interface: dict[str, Any]) -> DeviceArray:
    if interface.get("mask") is not None:
        raise TypeError("masked device arrays are not supported")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        own = getattr(obj, "dtype", None)
        dtype = own if isinstance(own, np.dtype) and own.itemsize == dtype.itemsize else dtype
    shape, strides = tuple(map(int, interface["shape"])), interface.get("strides")
    strides = c_strides(shape, dtype.itemsize) if strides is None else tuple(map(int, strides))
    if len(strides) != len(shape) or min(shape, default=0) < 0:
        raise ValueError(
            f"__cuda_array_interface__ has shape {shape} and strides {strides}, which is no array"
        )
    pointer, read_only = interface["data"]
    if not pointer and 0 not in shape:
        raise ValueError(f"__cuda_array_interface__ has shape {shape} and a null pointer")
    pointer, stream = int(pointer or 0), shareable(interface.get("stream"))
    return DeviceArray(
        shape, strides, dtype, _device_of(pointer), pointer, stream, Foreign(obj), not read_only
    )


def _from_dlpack(obj: Any) -> DeviceArray:
    gpu = gpu_at(int(obj.__dlpack_device__()[1]))
    stream = current_stream(gpu.index)
    with gpu.current():
        pointer, shape, strides, dtype, writeable, owner = dlpack.tensor_of(obj, stream.handle)
    strides = c_strides(shape, dtype.itemsize) if strides is None else strides
    return DeviceArray(
        shape, strides, dtype, gpu.name, pointer, stream.handle, Foreign(owner, stream), writeable
    )


def _device_of(pointer: int) -> str:
    if not pointer:  # An empty array has no memory to ask about, so it counts as on the current device.
        status, current = api().cuCtxGetDevice()
        return f"cuda:{0 if status else int(current)}"
    driver = api()
    status, index = driver.cuPointerGetAttribute(
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer
    )
    if status:
        if status.name == "CUDA_ERROR_INVALID_VALUE":
            raise ValueError(f"a device array points to {pointer:#x}, which is not in GPU memory")
        check((status,))
    return f"cuda:{index}"


def require_alignment(array: DeviceArray) -> None:
    """A misaligned access would fault, and end the process's use of the GPU."""
    alignment = array.dtype.alignment
    if gcd(alignment, array.pointer, *array.strides) == alignment:
        return
    steps = (stride for extent, stride in zip(array.shape, array.strides, strict=True) if extent > 1)
    if array.size and any(offset % alignment for offset in (array.pointer, *steps)):
        raise ValueError(
            f"a device array of {array.dtype} must be aligned to {alignment} bytes; "
            f"this one is at {array.pointer:#x}, with strides {array.strides}"
        )
