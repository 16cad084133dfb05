"""The source and launch shape of the tiled matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusedsl.codegen.cuda.launch import KernelLaunch, Parameter
from fusedsl.support.rounding import ceil_div

_THREADS = 256  # 16 by 16, each with a square of the block's tile of the result
_DEPTH = 16  # of the operands' tiles along the summed axis
# With rows this much longer than the tile, a warp that fills 16 depths of 2 columns meets no bank twice.
_PADDING = 2


class Tiling(NamedTuple):
    """All that decides the code. Sizes and strides are parameters."""

    dtype: str
    side: int  # of a thread's square of the result
    batch_axes: int
    left_runs_along_depth: bool  # so that neighbouring threads load neighbouring elements
    right_runs_along_depth: bool

    @property
    def tile(self) -> int:
        return 16 * self.side


def tiled_launch(tiling: Tiling, batches: int, rows: int, columns: int, sizes: Sequence[int]) -> KernelLaunch:
    """`sizes` are the depth and its two strides, then each other axis's extent and strides, in elements.

    Rows have the strides of left and result, columns that of right, and batch axes all three.
    """
    row_tiles, column_tiles = ceil_div(rows, tiling.tile), ceil_div(columns, tiling.tile)
    parameters = (
        *(Parameter("buffer", tiling.dtype, at) for at in range(3)),
        *(Parameter("size", "uint32", tiles) for tiles in (row_tiles, column_tiles)),
        *(Parameter("size", "int64", size) for size in sizes),
    )
    grid, block = (batches * row_tiles * column_tiles, 1, 1), (_THREADS, 1, 1)
    return KernelLaunch(
        "matmul", f"matmul {tiling}", grid, block, 0, _THREADS, parameters, lambda: _source(tiling)
    )


def _source(tiling: Tiling) -> str:
    dtype, side, tile = tiling.dtype, tiling.side, tiling.tile
    batch_axes = range(tiling.batch_axes)
    batch_parameters = "".join(
        f"    batch{n}, left_step{n}, right_step{n}, out_step{n},\n" for n in batch_axes
    )
    batch_offsets = "".join(
        f"""
    index, block = int64(block % uint32(batch{n})), uint32(block // uint32(batch{n}))
    left_at += index * left_step{n}
    right_at += index * right_step{n}
    out_at += index * out_step{n}
"""
        for n in reversed(batch_axes)
    )
    operands = (
        ("left", "row", tiling.left_runs_along_depth),
        ("right", "column", tiling.right_runs_along_depth),
    )
    places, loads, stores = (
        "".join(part) for part in zip(*(_staging(tiling, *o) for o in operands), strict=True)
    )
    product = (
        "cuda.fma(lefts[i], rights[j], sums[i, j])"
        if "float" in dtype
        else "lefts[i] * rights[j] + sums[i, j]"
    )
    imports = ", ".join(sorted({dtype, "int64", "uint32"}))
    return f'''\
from numba import cuda, {imports}


def matmul(
    left, right, out, row_tiles, column_tiles,
    depth, left_depth_step, right_depth_step,
    rows, left_row_step, out_row_step, columns, right_column_step,
{batch_parameters}):
    """A block makes {tile} x {tile} of the result, from tiles that it loads once into shared memory."""
    left_tile = cuda.shared.array(({_DEPTH}, {tile + _PADDING}), {dtype})
    right_tile = cuda.shared.array(({_DEPTH}, {tile + _PADDING}), {dtype})
    left_next, right_next = cuda.local.array({side}, {dtype}), cuda.local.array({side}, {dtype})
    lefts, rights = cuda.local.array({side}, {dtype}), cuda.local.array({side}, {dtype})
    sums = cuda.local.array(({side}, {side}), {dtype})
    for i in range({side}):
        for j in range({side}):
            sums[i, j] = {dtype}(0)

    thread, block = uint32(cuda.threadIdx.x), uint32(cuda.blockIdx.x)
    first_column, block = int64(block % column_tiles) * {tile}, uint32(block // column_tiles)
    first_row, block = int64(block % row_tiles) * {tile}, uint32(block // row_tiles)
    left_at, right_at, out_at = int64(0), int64(0), int64(0)
{batch_offsets}{places}
    down, across = int64(thread) >> 4, int64(thread) & 15

    # The next tiles are on their way from global memory while the present ones are multiplied.
    start = int64(0)
    while start < depth + {_DEPTH}:{loads}
        if start > 0:
            for k in range({_DEPTH}):
                for i in range({side}):
                    lefts[i] = left_tile[k, down + 16 * i]
                    rights[i] = right_tile[k, across + 16 * i]
                for i in range({side}):
                    for j in range({side}):
                        sums[i, j] = {product}
        cuda.syncthreads()
        for i in range({side}):{stores}
        cuda.syncthreads()
        start += {_DEPTH}

    for i in range({side}):
        row = first_row + down + 16 * i
        for j in range({side}):
            column = first_column + across + 16 * j
            if row < rows and column < columns:
                out[out_at + row * out_row_step + column] = sums[i, j]
'''


def _staging(tiling: Tiling, operand: str, axis: str, runs_along_depth: bool) -> tuple[str, str, str]:
    """Code that finds a thread's place in an operand's tile, loads its elements, and stores them there."""
    run = _DEPTH if runs_along_depth else tiling.tile
    fast, slow = f"int64(thread) & {run - 1}", f"int64(thread) >> {run.bit_length() - 1}"
    depth, place, step = f"{operand}_depth", f"{operand}_{axis}", f" + {_THREADS // run} * i"
    k, line = (depth, place + step) if runs_along_depth else (depth + step, place)
    find = f"\n    {depth}, {place} = " + (f"{fast}, {slow}" if runs_along_depth else f"{slow}, {fast}")
    load = f"""
        for i in range({tiling.side}):
            k, {axis} = start + {k}, first_{axis} + {line}
            at = {operand}_at + k * {operand}_depth_step + {axis} * {operand}_{axis}_step
            {operand}_next[i] = {operand}[at] if k < depth and {axis} < {axis}s else {tiling.dtype}(0)"""
    return find, load, f"\n            {operand}_tile[{k}, {line}] = {operand}_next[i]"
