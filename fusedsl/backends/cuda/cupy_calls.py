"""Runs a call in CuPy, and has it answer as NumPy would."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from fusedsl.runtime.arrays import is_bare_host_value
from fusedsl.runtime.cuda.array import DeviceArray, LibraryMemory, upload
from fusedsl.runtime.cuda.driver import LEGACY_STREAM, Gpu
from fusedsl.runtime.cuda.streams import Stream, current_stream
from fusedsl.runtime.kinds.cupy_arrays import CUPY
from fusedsl.runtime.strides import is_c_contiguous
from fusedsl.support.trees import map_leaves

_PACKAGES = {"numpy": "cupy", "scipy": "cupyx.scipy"}
_NUMBER_KINDS = "biufc"
# How CuPy says that it lacks a type or an option, or takes no list. If the call itself is wrong, as for a
# singular matrix, NumPy then says so in its own words.
_REFUSALS = (TypeError, NotImplementedError, ValueError, AttributeError)


def run(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], gpu: Gpu) -> Any:
    """NotImplemented where CuPy cannot. The work goes on the stream of the thread's new arrays."""
    if (theirs := _counterpart(function)) is None:
        return NotImplemented
    cupy, stream = module("cupy"), current_stream(gpu.index)

    def lend(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.ndim:
            leaf = upload(gpu, leaf)
        if not isinstance(leaf, DeviceArray):
            return leaf
        if leaf.dtype.kind not in _NUMBER_KINDS:
            raise TypeError(f"CuPy has no {leaf.dtype}")
        # Built by hand, for `cupy.asarray` would block the host on the array's stream.
        memory = cupy.cuda.UnownedMemory(leaf.pointer, leaf.nbytes, leaf, gpu.index)
        return cupy.ndarray(leaf.shape, leaf.dtype, cupy.cuda.MemoryPointer(memory, 0), leaf.strides)

    def adopt(leaf: Any) -> Any:
        if not isinstance(leaf, cupy.ndarray):
            return on_device(leaf, gpu)
        owner = LibraryMemory(leaf.data, leaf.data.ptr, stream._replace(library=CUPY))
        array = DeviceArray(leaf.shape, leaf.strides, leaf.dtype, gpu.name, owner.pointer, stream.home, owner)
        is_new = not isinstance(leaf.data.mem, cupy.cuda.UnownedMemory)
        return array if is_new and stream.library in (None, CUPY) and is_c_contiguous(array) else array.copy()

    with ExitStack() as settings:
        settings.enter_context(cupy.cuda.Device(gpu.index))
        if stream.library is not CUPY:
            settings.enter_context(_as_cupys(stream, gpu))
        if "linalg" in str(getattr(function, "__module__", "")):  # CuPy's default is to return garbage
            settings.enter_context(module("cupyx").errstate(linalg="raise"))
        try:
            if adapter := _ADAPTERS.get(function):
                theirs, args, kwargs = (
                    partial(adapter, function, theirs),
                    *_with_arrays(function, args, kwargs),
                )
            result = theirs(*map_leaves(lend, tuple(args)), **map_leaves(lend, dict(kwargs)))
        except _REFUSALS:
            return NotImplemented
        return map_leaves(adopt, result)


def _as_cupys(stream: Stream, gpu: Gpu) -> Any:
    cuda = module("cupy").cuda
    if stream.home == LEGACY_STREAM:
        return cuda.Stream.null
    is_before_14 = not hasattr(cuda.Stream, "from_external")
    return cuda.ExternalStream(stream.home, gpu.index) if is_before_14 else cuda.Stream.from_external(stream)


def on_device(leaf: Any, gpu: Gpu) -> Any:
    """A part of a library's result, which is uploaded if it is a host array of numbers."""
    is_numeric = is_bare_host_value(leaf) and not leaf.dtype.hasobject
    return upload(gpu, np.asarray(leaf)) if is_numeric and leaf.dtype.kind not in "SU" else leaf


def _counterpart(function: Callable[..., Any]) -> Callable[..., Any] | None:
    name = getattr(function, "__name__", "")
    # Ufuncs do not all say where they are from, and other functions may name a private module.
    home = [part for part in (getattr(function, "__module__", None) or "").split(".") if part[:1] != "_"]
    for path in ("numpy", "scipy.special") if isinstance(function, np.ufunc) else (".".join(home),):
        package, dot, rest = path.partition(".")
        theirs = module(_PACKAGES[package] + dot + rest) if package in _PACKAGES else None
        if theirs is not None and getattr(module(path), name, None) is function:
            return getattr(theirs, name, None)
    return None


@cache
def module(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        return None


# Where CuPy differs. An adapter takes NumPy's function and CuPy's, and then the arguments.


def _with_arrays(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The arguments, with an array for each list or number that CuPy wants as one."""
    if function not in (np.isin, np.digitize):
        return args, kwargs
    bound = inspect.signature(function).bind(*args, **kwargs)
    for name, value in list(bound.arguments.items())[:2]:
        bound.arguments[name] = value if type(value) is DeviceArray else np.asarray(value)
    return bound.args, bound.kwargs


def _as_it_is(_: Any, theirs: Any, *args: Any, **kwargs: Any) -> Any:
    return theirs(*args, **kwargs)


def _sort(ours: Any, theirs: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """CuPy's sort is always stable, and refuses to be asked for any other."""
    ours([], kind=kind, stable=stable)
    return theirs(a, axis)


def _lexsort(_: Any, theirs: Any, keys: Any, axis: int = -1) -> Any:
    if isinstance(keys, tuple | list):
        if len({key.dtype for key in keys}) > 1:
            raise NotImplementedError("keys of several types could lose digits in one array")
        keys = module("cupy").stack(keys)
    if axis != -1:
        raise NotImplementedError("CuPy's lexsort has no axis")
    return theirs(keys)


def _quantile(
    _: Any, theirs: Any, a: Any, q: Any, axis: Any = None, *, keepdims: bool = False, method: str = "linear"
) -> Any:
    """CuPy sorts NaN last and takes no further notice of it."""
    cupy, result = module("cupy"), theirs(a, q, axis=axis, method=method, keepdims=keepdims)
    if a.dtype.kind != "f":
        return result
    result = cupy.where(cupy.isnan(a).any(axis=axis, keepdims=keepdims), np.nan, result)
    return result.astype(a.dtype, copy=False) if type(q) in (int, float) else result


def _named(ours: Any, theirs: Any, *args: Any, **kwargs: Any) -> Any:
    """CuPy gives plain tuples."""
    result = theirs(*args, **kwargs)
    return (
        _tuple_type(ours)(*result)
        if type(result) is tuple and "raw" not in (*args[1:], kwargs.get("mode"))
        else result
    )


@cache
def _tuple_type(function: Any) -> Any:
    return type(function(np.eye(1)))


_ADAPTERS: dict[Any, Callable[..., Any]] = {
    np.isin: _as_it_is,
    np.digitize: _as_it_is,
    np.sort: _sort,
    np.argsort: _sort,
    np.lexsort: _lexsort,
    np.quantile: _quantile,
    np.percentile: _quantile,
    **{getattr(np.linalg, name): _named for name in ("eig", "eigh", "svd", "qr", "slogdet")},
}
