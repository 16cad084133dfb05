"""The few nests that the runtime runs for its own ends: copies, casts and sums of products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from math import gcd
from operator import floordiv
from typing import Any, NamedTuple

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.graph.primitives import HALVES, ITEMSIZE
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.launching import Allocation, CompileCounts, Launch
from fusedsl.runtime.strides import c_strides
from fusedsl.schedule.loops.geometry import geometry_of, merged
from fusedsl.schedule.loops.nest import Body, Buffer, Nest, Store, Value

_WIDEST_WORD = 8
_WIDEST_ACCESS = 16


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # in bytes: one for each operand, then the result's
    reduced: bool = False


def c_order(shape: tuple[int, ...], dtype: np.dtype[Any], *, zeroed: bool = False) -> Allocation:
    return Allocation(shape, c_strides(shape, dtype.itemsize), dtype, zeroed)


def packed(array: DeviceArray) -> DeviceArray:
    """A copy in C order. Elements move as unsigned words, so any dtype will do."""
    result = c_order(array.shape, array.dtype)
    axes = [*map(Axis._make, merged(_axes_of(array, result)))]
    word = gcd(_WIDEST_WORD, array.itemsize, array.pointer, *(axis.strides[0] for axis in axes))
    axes.append(Axis(array.itemsize // word, (word, word)))
    return _run(_cast_body((f"uint{8 * word}",)), [array], result, axes)


def converted(array: DeviceArray, dtype: np.dtype[Any]) -> DeviceArray:
    """A copy in C order, of another real type. Floats do not go to integers."""
    result = c_order(array.shape, dtype)
    return _run(_cast_body(_casts(array.dtype.name, dtype.name)), [array], result, _axes_of(array, result))


def summed_products(
    left: DeviceArray,
    right: DeviceArray,
    axes: Sequence[Axis],
    accumulator: np.dtype[Any],
    result: Allocation,
) -> DeviceArray:
    """The sum of `left * right` over the reduced axes."""
    larger = int(right.nbytes > left.nbytes)
    in_memory_order = sorted(axes, key=lambda axis: -abs(axis.strides[larger]))
    body = _product_body(left.dtype.name, right.dtype.name, accumulator.name, result.dtype.name)
    return _run(body, [left, right], result, in_memory_order)


def _axes_of(array: DeviceArray, result: Allocation) -> list[Axis]:
    return [
        Axis(extent, (a, b)) for extent, a, b in zip(array.shape, array.strides, result.strides, strict=True)
    ]


def _run(
    body: Body, operands: Sequence[DeviceArray], result: Allocation, axes: Sequence[Axis]
) -> DeviceArray:
    device = operands[0].device
    if 0 in result.shape:
        return backend_for(device).empty(result)  # type: ignore[no-any-return]
    alignments = (*(gcd(_WIDEST_ACCESS, operand.pointer) for operand in operands), _WIDEST_ACCESS)
    return _launch_for(device, body, tuple(axes), alignments, result)(*operands)[0]  # type: ignore[no-any-return]


@lru_cache(256)
def _launch_for(
    device: str, body: Body, axes: tuple[Axis, ...], alignments: tuple[int, ...], result: Allocation
) -> Launch:
    widths = [ITEMSIZE[buffer.dtype] for buffer in body.buffers]
    loops = [(extent, tuple(map(floordiv, strides, widths)), reduced) for extent, strides, reduced in axes]
    nest = Nest(body, geometry_of(loops, bool(body.reductions), [0] * len(widths), alignments, 0))
    backend = backend_for(device)
    return backend.prepare(nest, backend.choose(nest), [result], CompileCounts())


def _casts(source: str, target: str) -> tuple[str, ...]:
    """The types on the way, ends included: half types convert only to and from float32."""
    middle = ("float32",) if source in HALVES or target in HALVES else ()
    return tuple(dict.fromkeys((source, *middle, target)))


def _append_casts(values: list[Value], dtypes: tuple[str, ...]) -> int:
    for dtype in dtypes[1:]:
        values.append(Value("cast", dtype, (len(values) - 1,)))
    return len(values) - 1


@cache
def _cast_body(dtypes: tuple[str, ...]) -> Body:
    values = [Value("load", dtypes[0], attr=0)]
    store = Store(1, _append_casts(values, dtypes), "point")
    return Body(
        (Buffer(dtypes[0], "source"), Buffer(dtypes[-1], "copy")), (0, 1), (), tuple(values), (store,)
    )


@cache
def _product_body(left: str, right: str, accumulator: str, result: str) -> Body:
    values, factors = [], []
    for access, dtype in enumerate((left, right)):
        values.append(Value("load", dtype, attr=access))
        factors.append(_append_casts(values, _casts(dtype, accumulator)))
    values += [Value("multiply", accumulator, tuple(factors)), Value("sum", accumulator, (len(values),))]
    store = Store(2, _append_casts(values, _casts(accumulator, result)), "row")
    buffers = (Buffer(left, "left"), Buffer(right, "right"), Buffer(result, "product"))
    return Body(buffers, (0, 1, 2), (), tuple(values), (store,))
