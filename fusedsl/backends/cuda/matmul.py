"""`np.matmul` and `np.dot` on the device, for real types, where CuPy is absent."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, cast

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.backends.cuda.backend import CudaBackend
from fusedsl.backends.cuda.copies import Axis, c_order, converted, summed_products
from fusedsl.codegen.cuda.launch import LaunchSequence
from fusedsl.codegen.cuda.matmul_kernel import Tiling, tiled_launch
from fusedsl.graph.primitives import COMPUTED, HALVES
from fusedsl.runtime.cuda.array import DeviceArray, view_of
from fusedsl.runtime.cuda.driver import gpu_at
from fusedsl.runtime.cuda.kernel import cubin_of
from fusedsl.runtime.cuda.launcher import Launcher
from fusedsl.runtime.launching import Allocation, CompileCounts, Launch
from fusedsl.schedule.loops.geometry import merged

_SMALL_SIDE, _LARGE_SIDE = 4, 8
# A product this thin fills too little of a tile, and is bound by memory, as a reduction is.
_MAX_THIN_EXTENT = 4
# A few tiles with a long summed axis would leave the chip idle; a reduction splits that axis.
_MAX_DEEP_RESULT = 32 * 32
_MIN_DEEP_DEPTH = 1 << 14


def is_supported(function: Callable[..., Any], left: Any, right: Any) -> bool:
    """Whether the operands are real and fit together. NumPy raises the error where they do not."""
    if not (left.ndim and right.ndim and {left.dtype.name, right.dtype.name} <= {*COMPUTED, *HALVES}):
        return False
    batches = zip(left.shape[-3::-1], right.shape[-3::-1], strict=False) if function is np.matmul else ()
    return left.shape[-1] == right.shape[-2:][0] and all(a == b or 1 in (a, b) for a, b in batches)


def product(function: Callable[..., Any], left: DeviceArray, right: DeviceArray) -> DeviceArray:
    dtype = _result_type(function, left.dtype, right.dtype)
    # Unsigned sums wrap as signed ones should, and half precision is summed in float32.
    accumulator = np.dtype(f"{'u' if dtype.kind in 'biu' else 'f'}{max(4, dtype.itemsize)}")
    result, axes = _layout(function, left, right, dtype)
    if 0 in result.shape or not left.shape[-1]:
        return cast(DeviceArray, backend_for(left.device).empty(result._replace(zeroed=True)))
    depth, rows, columns = (axis.extent for axis in axes[:3])
    is_deep = depth >= _MIN_DEEP_DEPTH and prod(result.shape) <= _MAX_DEEP_RESULT
    if min(rows, columns) <= _MAX_THIN_EXTENT or is_deep:
        return summed_products(left, right, axes, accumulator, result)

    left, right = _as_type(left, accumulator), _as_type(right, accumulator)
    result, axes = _layout(function, left, right, accumulator)
    return _as_type(_tiled(left.device, tuple(axes), result)(left, right)[0], dtype)


@lru_cache(256)
def _result_type(function: Callable[..., Any], left: np.dtype[Any], right: np.dtype[Any]) -> np.dtype[Any]:
    return cast("np.dtype[Any]", function(np.zeros((1, 1), left), np.zeros((1, 1), right)).dtype)


def _as_type(array: DeviceArray, dtype: np.dtype[Any]) -> DeviceArray:
    same_bits = array.dtype.kind in "iu" and dtype.kind in "iu" and array.itemsize == dtype.itemsize
    if array.dtype == dtype or same_bits:
        return view_of(array, array.shape, array.strides, 0, dtype)
    return converted(array, dtype)


def _layout(
    function: Callable[..., Any], left: DeviceArray, right: DeviceArray, dtype: np.dtype[Any]
) -> tuple[Allocation, list[Axis]]:
    """The result, and the loops that fill it: depth, rows, columns, then any batch axes."""
    of_left = [
        Axis(extent, (step if extent > 1 else 0, 0))
        for extent, step in zip(left.shape, left.strides, strict=True)
    ]
    of_right = [
        Axis(extent, (0, step if extent > 1 else 0))
        for extent, step in zip(right.shape, right.strides, strict=True)
    ]
    depth = _shared(of_left.pop(), of_right.pop(-min(2, right.ndim)))
    row, column = of_left[-1:], of_right[-1:]  # empty for a vector
    left_batch, right_batch = of_left[:-1], of_right[:-1]
    if function is np.matmul:
        rank, absent = max(len(left_batch), len(right_batch)), Axis(1, (0, 0))
        padded = ([absent] * (rank - len(batch)) + batch for batch in (left_batch, right_batch))
        before, between = [*map(_shared, *padded)], []
    else:
        before, between = left_batch, right_batch
    kept = before + row + between + column
    result = c_order(tuple(axis.extent for axis in kept), dtype)
    kept = [Axis(axis.extent, (*axis.strides, step)) for axis, step in zip(kept, result.strides, strict=True)]
    columns = kept.pop() if column else Axis(1, (0, 0, 0))
    rows = kept.pop(len(before)) if row else Axis(1, (0, 0, 0))
    return result, [Axis(depth.extent, (*depth.strides, 0), reduced=True), rows, columns, *kept]


def _shared(of_left: Axis, of_right: Axis) -> Axis:
    extent = of_right.extent if of_left.extent == 1 else of_left.extent
    return Axis(extent, (of_left.strides[0], of_right.strides[1]))


@lru_cache(256)
def _tiled(device: str, axes: tuple[Axis, ...], result: Allocation) -> Launch:
    backend, itemsize = cast(CudaBackend, backend_for(device)), result.dtype.itemsize
    depth, rows, columns, *batch = (
        Axis(axis.extent, tuple(stride // itemsize for stride in axis.strides)) for axis in axes
    )
    batch = [*map(Axis._make, merged(batch))]
    batches = prod(axis.extent for axis in batch)
    large_tiles = batches * (rows.extent // (16 * _LARGE_SIDE)) * (columns.extent // (16 * _LARGE_SIDE))
    tiling = Tiling(
        result.dtype.name,
        side=_LARGE_SIDE
        if itemsize == 4 and large_tiles >= backend.properties.multiprocessors
        else _SMALL_SIDE,
        batch_axes=len(batch),
        left_runs_along_depth=abs(depth.strides[0]) <= abs(rows.strides[0]),
        right_runs_along_depth=abs(depth.strides[1]) < abs(columns.strides[1]),
    )
    sizes = [
        depth.extent,
        *depth.strides[:2],
        rows.extent,
        *rows.strides[::2],
        columns.extent,
        columns.strides[1],
    ]
    sizes += [size for axis in batch for size in (axis.extent, *axis.strides)]
    launch = tiled_launch(tiling, batches, rows.extent, columns.extent, sizes)
    cubin = cubin_of(launch, backend.properties.arch, False, CompileCounts())
    sequence = LaunchSequence(scratch=(), launches=(launch,))
    return Launcher(
        gpu_at(backend.index), backend.properties, sequence, [cubin], 2, [result], scalars=()
    ).launch
