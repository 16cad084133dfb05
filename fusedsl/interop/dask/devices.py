"""The kinds of chunk that fuse: "numpy", "cupy" and "fusedsl", which is a DeviceArray."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.array.dispatch import concatenate_lookup

from fusedsl.driver.options import Options
from fusedsl.driver.pipeline import Driver
from fusedsl.graph.dtypes import DType
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array, to_device

_joining = Driver(np.concatenate, Options())
concatenate_lookup.register(DeviceArray, lambda arrays, axis=0: _joining.call((arrays, axis), {}))


def kind_of(meta: Any) -> str | None:
    if type(meta) in (np.ndarray, np.memmap) or isinstance(meta, np.generic):
        return "numpy"
    if type(meta) is DeviceArray:
        return "fusedsl"
    return "cupy" if type(meta).__module__.partition(".")[0] == "cupy" else None


def device_of(meta: Any) -> str:
    kind = kind_of(meta)
    return "cpu" if kind == "numpy" else f"cuda:{meta.device.id}" if kind == "cupy" else str(meta.device)


def meta_of(kind: str, rank: int, dtype: DType) -> Any:
    return moved(np.zeros((0,) * rank, dtype), kind)


def moved(chunk: Any, kind: str) -> Any:
    """A host chunk as one of this kind."""
    if kind == "cupy":
        return importlib.import_module("cupy").asarray(chunk)
    return to_device(chunk) if kind == "fusedsl" else chunk


def gpu_of(chunks: Sequence[Any]) -> str:
    return next((as_device_array(chunk).device for chunk in chunks if is_device_array(chunk)), "cuda:0")


def placed(chunk: Any, device: str) -> Any:
    """A chunk as a kernel on `device` takes it."""
    if type(chunk) is not np.ndarray:
        if is_device_array(chunk):
            chunk = as_device_array(chunk)
        elif isinstance(chunk, np.memmap | np.generic | int | float | complex):
            chunk = np.asarray(chunk)
        else:
            raise TypeError(
                f"a Dask array whose meta is a plain array holds a {type(chunk).__name__}, which cannot be "
                "fused; give it the true meta, and the function will run unfused"
            )
    if chunk.device == device:
        return chunk
    return chunk.copy_to_host() if device == "cpu" else to_device(chunk, device)


def as_chunk(array: Any, kind: str) -> Any:
    """A kernel's result as Dask would have it."""
    if type(array) is np.ndarray:
        return array if array.ndim else array[()]
    return moved(array, kind) if kind == "cupy" else array


def on_host(lazy: Any) -> Any:
    """dask.array's own functions cannot work on DeviceArrays, which have no operators."""
    if type(lazy._meta) is not DeviceArray:
        return lazy
    return lazy.map_blocks(placed, "cpu", meta=meta_of("numpy", lazy.ndim, lazy.dtype))


def off_host(lazy: Any, kind: str) -> Any:
    if kind == "numpy" or kind_of(lazy._meta) != "numpy":
        return lazy
    return lazy.map_blocks(moved, kind, meta=meta_of(kind, lazy.ndim, lazy.dtype))
