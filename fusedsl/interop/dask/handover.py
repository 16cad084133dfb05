"""What no one task can compute: dask.array's equivalent of each such node."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.reductions import cumreduction

from fusedsl.driver.options import Options
from fusedsl.driver.pipeline import Driver
from fusedsl.graph.node import Node
from fusedsl.graph.primitives import SCATTERS
from fusedsl.interop.dask.dataflow import LibraryResult
from fusedsl.interop.dask.recipe import only_block
from fusedsl.support.trees import leaves_of, unflatten
from fusedsl.tracing import methods

LARGEST_TABLE = 1 << 20  # elements that each task may get whole, to look values up in them

_SORTS = (np.sort, np.argsort)
_RANKINGS = (np.median, np.nanmedian, np.quantile, np.nanquantile, np.percentile, np.nanpercentile)
_ON_MATRICES = (np.linalg.inv, np.linalg.cholesky, np.linalg.det)


def has_equivalent(node: Node) -> bool:
    """Otherwise its tasks get whole axes."""
    if node.op == "gather":
        return math.prod(node.args[0].shape) > LARGEST_TABLE  # type: ignore[operator]
    if node.op in SCATTERS:
        return False
    return node.op != "view" or all(len(steps) <= 2 for _, steps in node.attr)


def chunks_of(node: Node, call: LibraryResult | None, operands: Sequence[Node], chunks: Sequence[Any]) -> Any:
    """Dask chooses them, so ask it, with arrays that are never computed."""
    blanks = [da.empty(x.shape, dtype=x.dtype, chunks=c) for x, c in zip(operands, chunks, strict=True)]
    return handed(node, call, blanks).chunks


def handed(node: Node, call: LibraryResult | None, operands: Sequence[Any]) -> Any:
    """The operands are Dask arrays, but for those indices of a gather that are known already."""
    if call:
        return _library(node, call, operands)
    return _EQUIVALENTS[node.op](node, *operands)


def _slice(start: int, step: int, count: int) -> slice:
    stop = start + step * (count - 1) + (1 if step > 0 else -1)
    return slice(start, None if stop < 0 else stop, step)


def _view(node: Node, source: Any) -> Any:
    shape: Any = node.shape
    key: list[Any] = []
    axes: list[int] = []
    windows: list[tuple[int, slice]] = []  # Dask puts their axes last
    for at, (start, steps) in enumerate(node.attr):
        if len(steps) == 2:
            (axis, step), *steps = sorted(steps, key=lambda each: shape[each[0]])
            span = step * (shape[axis] - 1)
            source = da.lib.stride_tricks.sliding_window_view(source, abs(span) + 1, at)
            windows.append((axis, _slice(max(-span, 0), step, shape[axis])))
            start += min(span, 0)
        key.append(_slice(start, steps[0][1], shape[steps[0][0]]) if steps else start)
        axes += [axis for axis, _ in steps]
    picked = source[(*key, *(piece for _, piece in windows))]
    return picked.transpose(np.argsort(axes + [axis for axis, _ in windows]).tolist())


def _reshaped(source: Any, shape: Any) -> Any:
    try:
        return source.reshape(shape)
    except NotImplementedError:  # Dask only merges axes, or splits them
        return source.reshape(-1).reshape(shape)


def _update(node: Node, base: Any, patch: Any) -> Any:
    key = tuple(
        _slice(start, steps[0][1], patch.shape[steps[0][0]]) if steps else start for start, steps in node.attr
    )
    axes = [axis for _, steps in node.attr for axis, _ in steps]
    single = [axis for axis in range(patch.ndim) if axis not in axes]
    result = base.copy()
    result[key] = patch.transpose(single + axes)[(0,) * len(single)]
    return result


def _gather(node: Node, source: Any, *indices: Any) -> Any:
    """Dask takes only one index array, of one dimension."""
    picked, rest = source.shape[: len(indices)], source.shape[len(indices) :]
    flat: Any = sum(index * math.prod(picked[at + 1 :]) for at, index in enumerate(indices))
    rows = _reshaped(source, (math.prod(picked), *rest))
    return _reshaped(rows[flat.reshape(-1)], node.shape)


def _running_extreme(ufunc: np.ufunc, node: Node, source: Any) -> Any:
    limits = (
        (-np.inf, np.inf) if node.dtype.kind == "f" else (np.iinfo(node.dtype).min, np.iinfo(node.dtype).max)
    )
    scan = _running_minimum if ufunc is np.minimum else _running_maximum
    return cumreduction(scan, ufunc, limits[ufunc is np.minimum], source, node.attr[0], node.dtype)


# CuPy's ufuncs accumulate only sums and products, so a kernel of ours takes each chunk.
_minima, _maxima = Driver(np.minimum.accumulate, Options()), Driver(np.maximum.accumulate, Options())


def _running_minimum(chunk: Any, axis: int) -> Any:
    return _minima.call((chunk, axis), {})


def _running_maximum(chunk: Any, axis: int) -> Any:
    return _maxima.call((chunk, axis), {})


_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "view": _view,
    "reshape": lambda node, source: _reshaped(source, node.shape),
    "concatenate": lambda node, *pieces: da.concatenate(pieces, node.attr),
    "update": _update,
    "gather": _gather,
    "cumsum": lambda node, source: da.cumsum(source, node.attr[0], node.dtype),
    "cumprod": lambda node, source: da.cumprod(source, node.attr[0], node.dtype),
    "cummin": functools.partial(_running_extreme, np.minimum),
    "cummax": functools.partial(_running_extreme, np.maximum),
}


class Application:
    """A recorded call, waiting for its arrays. It holds no node, so it pickles small."""

    def __init__(self, call: LibraryResult) -> None:
        self.function, self.structure, leaves = call.call
        self.position = call.position
        self.holes = [at for at, leaf in enumerate(leaves) if type(leaf) is Node]
        self.leaves = [None if type(leaf) is Node else leaf for leaf in leaves]

    def arguments(self, arrays: Sequence[Any]) -> Any:
        filled = dict(enumerate(self.leaves)) | dict(zip(self.holes, arrays, strict=True))
        return unflatten(self.structure, iter(filled.values()))

    def __call__(self, *blocks: Any) -> Any:
        args, kwargs = self.arguments([only_block(block) for block in blocks])
        return leaves_of(self.function(*args, **kwargs))[self.position]


def on_dask(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if function is methods.astype:  # Dask's method takes no order
        return args[0].astype(args[1] if len(args) > 1 else kwargs["dtype"])
    result = function(*args, **kwargs)
    if function is np.bincount:  # Dask takes `minlength` for the length, which the values may exceed
        return result.map_blocks(np.asarray, chunks=((math.nan,),), meta=result._meta)
    return result


def needs_numpy(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether dask.array lacks this function of NumPy's, or would silently give another answer."""
    if not isinstance(function, type(np.pad)) or not function.__module__.startswith("numpy"):
        return False
    if not hasattr(functools.reduce(_submodule, function.__module__.split(".")[1:], da), function.__name__):
        return True
    differs = _DIFFERENCES.get(function)
    return differs is not None and bool(differs(inspect.signature(function).bind(*args, **kwargs).arguments))


def _submodule(module: Any, name: str) -> Any:
    return getattr(module, name, None)


# By NumPy's function, a test of its arguments.
_DIFFERENCES: dict[Any, Callable[[dict[str, Any]], Any]] = {
    np.pad: lambda given: given.get("kwargs", {}).get("reflect_type") == "odd",  # Dask ignores it
    np.percentile: lambda given: given["a"].ndim == 1,  # Dask estimates it
    np.delete: lambda given: np.asarray(getattr(given["obj"], "_meta", given["obj"])).dtype == bool,
    np.linalg.svd: lambda given: given.get("full_matrices", True),
    np.unique: lambda given: (  # Dask counts and finds no NaN
        given["ar"].dtype.kind in "fcmM"
        and any(given.get(f"return_{extra}") for extra in ("index", "inverse", "counts"))
    ),
    **dict.fromkeys(
        (np.var, np.std, np.nanvar, np.nanstd), lambda given: np.dtype(given.get("dtype")).kind in "biu"
    ),
}


def _library(node: Node, call: LibraryResult, operands: Sequence[Any]) -> Any:
    application = Application(call)
    function, (args, kwargs) = application.function, application.arguments(operands)
    core = _core_axes(function, args, kwargs) if node.op == "library" else None
    if core is None and _is_in_dask(function) and not needs_numpy(function, args, kwargs):
        try:
            result = leaves_of(on_dask(function, args, kwargs))[call.position]
        except (NotImplementedError, TypeError, ValueError):  # NumPy's rule has accepted these arguments
            result = None
        if isinstance(result, da.Array) and result.shape == node.shape:
            return result.astype(node.dtype)
    return _on_whole_axes(node, application, operands, core, kwargs)


def _is_in_dask(function: Any) -> bool:
    if isinstance(function, np.ufunc) or function in (operator.getitem, methods.astype):
        return True
    name = getattr(function, "__name__", "")
    return function is getattr(np, name, None) and hasattr(da, name)


def _core_axes(function: Any, args: Any, kwargs: Any) -> list[int] | None:
    """The axes of the first operand that a function needs whole, if it treats the others as a batch.

    Dask lacks most of these, or needs the axes in one chunk, or only estimates the result.
    """
    if function in _ON_MATRICES:
        axes = [-2, -1]
    elif function in _SORTS:
        axes = args[1]
    elif function in _RANKINGS or getattr(function, "__module__", None) == "numpy.fft":
        axes = kwargs.get("axes", kwargs.get("axis"))
    else:
        return None
    rank = args[0].ndim
    return list(range(rank)) if axes is None else [int(axis) % rank for axis in np.atleast_1d(axes)]


def _on_whole_axes(
    node: Node, application: Application, operands: Sequence[Any], core: list[int] | None, kwargs: Any
) -> Any:
    """NumPy's function on each chunk of the batch; with no batch, in one task."""
    rank = len(node.shape)
    batch = [] if core is None else [axis for axis in range(operands[0].ndim) if axis not in core]
    function = application.function
    if function is np.linalg.det or (function in _RANKINGS and not kwargs["keepdims"]):
        places = dict(zip(batch, range(rank - len(batch), rank), strict=True))
    else:
        places = {axis: axis + rank - operands[0].ndim for axis in batch}
    arguments: list[Any] = []
    for number, operand in enumerate(operands):
        own = {} if number else places
        arguments.append(operand.rechunk({axis: -1 for axis in range(operand.ndim) if axis not in own}))
        arguments.append(tuple(f"r{own[a]}" if a in own else f"o{number}_{a}" for a in range(operand.ndim)))
    return da.blockwise(
        application,
        tuple(f"r{axis}" for axis in range(rank)),
        *arguments,
        new_axes={f"r{axis}": n for axis, n in enumerate(node.shape) if axis not in places.values()},
        token=getattr(function, "__name__", "call"),
        meta=np.zeros_like(operands[0]._meta, node.dtype, shape=(0,) * rank),
        align_arrays=False,
    )
