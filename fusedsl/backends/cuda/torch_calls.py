"""Runs products, sorts and Fourier transforms in PyTorch, for calls on its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from fusedsl.runtime.cuda.array import DeviceArray, LibraryMemory, upload
from fusedsl.runtime.cuda.driver import Gpu
from fusedsl.runtime.cuda.streams import current_stream
from fusedsl.runtime.kinds.torch_tensors import TORCH, torch_type
from fusedsl.runtime.launching import Allocation

_SORTED = "uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_FOURIER = "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn"


def run(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], gpu: Gpu) -> Any:
    """NotImplemented where PyTorch would not answer as NumPy does. The work goes on its current stream."""
    operands = (
        [upload(gpu, arg) if type(arg) is np.ndarray else arg for arg in args]
        if function in ON_TENSORS
        else []
    )
    arrays = [arg for arg in operands if type(arg) is DeviceArray]
    if not arrays or not all(array.size and array.ndim and torch_type(array.dtype) for array in arrays):
        return NotImplemented
    tensors = [TORCH.wrap(arg) if type(arg) is DeviceArray else arg for arg in operands]
    with torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled() else nullcontext():
        result = ON_TENSORS[function](function, *tensors, **kwargs)
    if result is NotImplemented:
        return result
    array = TORCH.memory(result := result.resolve_conj().contiguous())
    whole = Allocation(array.shape, array.strides, array.dtype)
    array.owner = LibraryMemory(result, array.pointer, current_stream(gpu.index), whole)
    return array


def _name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _product(function: Any, left: Any, right: Any, *more: Any, **options: Any) -> Any:
    if more or options or not (torch.is_tensor(left) and torch.is_tensor(right)):
        return NotImplemented
    batches = zip(left.shape[-3::-1], right.shape[-3::-1], strict=False)
    fits = left.shape[-1] == right.shape[-2:][0] and all(a == b or 1 in (a, b) for a, b in batches)
    if not fits or (function is np.dot and right.ndim > 2):
        return NotImplemented
    dtype = torch_type(function(*(np.zeros((1, 1), _name(each)) for each in (left, right))).dtype)
    # PyTorch multiplies no integers on a GPU.
    return left.to(dtype) @ right.to(dtype) if dtype.is_floating_point or dtype.is_complex else NotImplemented


def _sort(function: Any, a: Any, axis: Any = -1, *more: Any, **options: Any) -> Any:
    """A stable sort serves for every `kind`."""
    if more or options.keys() - {"kind", "stable"} or _name(a) not in _SORTED.split():
        return NotImplemented
    # A GPU's radix sort goes by the bits, and NumPy takes all NaNs alike, and both zeros.
    keys = torch.where(a == a, a + 0, torch.nan) if a.is_floating_point() else a
    a, keys, axis = (a.flatten(), keys.flatten(), 0) if axis is None else (a, keys, axis)
    order = torch.argsort(keys, dim=axis, stable=True)
    return order if function is np.argsort else a.gather(axis, order)


def _transform(function: Any, a: Any, *args: Any, **options: Any) -> Any:
    if options.keys() - {"n", "s", "axis", "axes", "norm"} or (
        a.is_complex() and function.__name__[0] == "r"
    ):
        return NotImplemented
    single = _name(a) in ("float16", "float32", "complex64")
    if function.__name__.startswith("ir") and _name(a) == "float16":  # NumPy gives halves back
        return NotImplemented
    wide = a if a.is_complex() else a.to(torch.float32 if single else torch.float64)
    options = {"dim" if name in ("axis", "axes") else name: value for name, value in options.items()}
    return getattr(torch.fft, function.__name__)(wide, *args, **options)


# Each takes NumPy's function, and then its arguments with tensors for arrays.
ON_TENSORS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.matmul, np.dot), _product),
    **dict.fromkeys((np.sort, np.argsort), _sort),
    **{getattr(np.fft, name): _transform for name in _FOURIER.split()},
}
