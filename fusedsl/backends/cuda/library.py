"""Run a NumPy function that has no fusion rule on device arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from fusedsl.backends.cuda import matmul
from fusedsl.errors import warn_once
from fusedsl.runtime.cuda.array import DeviceArray, upload
from fusedsl.runtime.cuda.driver import LEGACY_STREAM, Gpu, gpu_named
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array
from fusedsl.runtime.cuda.keepalive import Loan, loans_of
from fusedsl.runtime.cuda.streams import current_stream
from fusedsl.runtime.strides import is_c_contiguous
from fusedsl.support.trees import map_leaves

_CUPY_TWINS = {"numpy": "cupy", "scipy": "cupyx.scipy"}
_NUMBER_KINDS = "biufc"


def call_library(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device: str,
    name: str,
    warned_about: set[str],
) -> Any:
    """`function(*args, **kwargs)`, with each array of the result new, in C order and on `device`.

    The function must not change its arguments. A trip to the host warns if `name` is not
    yet in `warned_about`.
    """
    gpu = gpu_named(device)
    if (twin := _cupy_twin(function)) is not None:
        try:
            return _through_cupy(twin, args, kwargs, gpu)
        except (TypeError, NotImplementedError):
            pass  # CuPy lacks this type or option. If the call itself is wrong, NumPy will say so.
    if function in (np.matmul, np.dot) and len(args) == 2 and not kwargs:
        operands = [arg if isinstance(arg, DeviceArray) else np.asarray(arg) for arg in args]
        if matmul.is_supported(function, *operands):
            left, right = (a if isinstance(a, DeviceArray) else upload(gpu, a) for a in operands)
            return matmul.product(function, left, right)
    result = _through_host(function, args, kwargs, gpu)
    advice = "CuPy cannot run this call" if _module("cupy") else "installing CuPy may avoid that"
    message = f"{name} is not fused, so its arrays went from {device} to the host and back; {advice}"
    warn_once(name, warned_about, message)
    return result


def _through_host(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], gpu: Gpu
) -> Any:
    copies: dict[int, np.ndarray[Any, Any]] = {}

    def fetch(leaf: Any) -> Any:
        if isinstance(leaf, DeviceArray) and id(leaf) not in copies:
            copies[id(leaf)] = leaf.copy_to_host()
        return copies.get(id(leaf), leaf)

    result = function(*map_leaves(fetch, tuple(args)), **map_leaves(fetch, dict(kwargs)))
    return map_leaves(lambda leaf: _on_device(leaf, gpu), result)


def _through_cupy(twin: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], gpu: Gpu) -> Any:
    cupy, stream = _module("cupy"), current_stream(gpu.index).handle
    lent: list[DeviceArray] = []

    def lend(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.ndim:
            leaf = upload(gpu, leaf)
        if not isinstance(leaf, DeviceArray):
            return leaf
        if leaf.dtype.kind not in _NUMBER_KINDS:
            raise TypeError(f"CuPy has no {leaf.dtype}")
        lent.append(leaf)
        if leaf.stream != stream:
            gpu.order(leaf.stream, stream)
        # Built by hand, for `cupy.asarray` would block the host on the array's stream.
        memory = cupy.cuda.UnownedMemory(leaf.pointer, leaf.nbytes, leaf, gpu.index)
        return cupy.ndarray(leaf.shape, leaf.dtype, cupy.cuda.MemoryPointer(memory, 0), leaf.strides)

    def adopt(leaf: Any) -> Any:
        if not is_device_array(leaf):
            return _on_device(leaf, gpu)
        array = as_device_array(leaf)
        is_new = not isinstance(leaf.data.mem, cupy.cuda.UnownedMemory)
        return array if is_new and is_c_contiguous(array) else array.copy()

    on_stream = (
        cupy.cuda.Stream.null if stream == LEGACY_STREAM else cupy.cuda.ExternalStream(stream, gpu.index)
    )
    with gpu.current(), cupy.cuda.Device(gpu.index), on_stream:
        try:
            return map_leaves(adopt, twin(*map_leaves(lend, tuple(args)), **map_leaves(lend, dict(kwargs))))
        finally:
            with gpu.lock:
                for other in {array.stream for array in lent} - {stream}:
                    gpu.order(stream, other)
                loans_of(gpu).note_launch([a.owner for a in lent if isinstance(a.owner, Loan)], stream)


def _on_device(leaf: Any, gpu: Gpu) -> Any:
    is_numeric = isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject
    return upload(gpu, np.asarray(leaf)) if is_numeric and leaf.dtype.kind not in "SU" else leaf


def _cupy_twin(function: Callable[..., Any]) -> Callable[..., Any] | None:
    name = getattr(function, "__name__", "")
    # Ufuncs do not all say where they are from, and other functions may name a private module.
    home = [part for part in (getattr(function, "__module__", None) or "").split(".") if part[:1] != "_"]
    for path in ("numpy", "scipy.special") if isinstance(function, np.ufunc) else (".".join(home),):
        package, dot, rest = path.partition(".")
        twins = _module(_CUPY_TWINS[package] + dot + rest) if package in _CUPY_TWINS else None
        if twins is not None and getattr(_module(path), name, None) is function:
            return getattr(twins, name, None)
    return None


@cache
def _module(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        return None
