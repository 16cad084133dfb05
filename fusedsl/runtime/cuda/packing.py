"""Copy a strided device array into a new one in C order."""

from __future__ import annotations

from functools import cache
from math import gcd

from fusedsl.runtime.backend import Allocation, CompileCounts, backend_for
from fusedsl.runtime.cuda.array import DeviceArray, c_strides
from fusedsl.schedule.nest import Access, Body, Buffer, Geometry, Nest, Store, Value

_WIDEST_WORD = 8
_WIDEST_ACCESS = 16


def packed(array: DeviceArray) -> DeviceArray:
    """Elements move as unsigned words, so any dtype will do."""
    backend = backend_for(array.device)
    result = Allocation(array.shape, c_strides(array.shape, array.itemsize), array.dtype)
    if not array.nbytes:
        return backend.empty(result)  # type: ignore[no-any-return]
    axes = [(extent, stride) for extent, stride in zip(array.shape, array.strides, strict=True) if extent > 1]
    word = gcd(_WIDEST_WORD, array.itemsize, array.pointer, *(stride for _, stride in axes))
    if array.itemsize > word:
        axes.append((array.itemsize // word, word))
    extents, strides = zip(*_merged(axes) or [(1, word)], strict=True)
    source = Access(0, tuple(stride // word for stride in strides))
    reach = max(array.nbytes, sum(abs(stride) * (extent - 1) for extent, stride in axes)) // word
    geometry = Geometry(
        extents,
        reduced=(False,) * len(extents),
        accesses=(source, Access(0, c_strides(extents, 1))),
        alignments=(gcd(_WIDEST_ACCESS, array.pointer), _WIDEST_ACCESS),
        reach=reach,
    )
    nest = Nest(_copy_body(f"uint{8 * word}"), geometry)
    copy: DeviceArray = backend.prepare(nest, backend.choose(nest), [result], CompileCounts())(array)[0]
    return copy


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for extent, stride in axes:
        outer = merged.pop()[0] if merged and merged[-1][1] == extent * stride else 1
        merged.append((outer * extent, stride))
    return merged


@cache
def _copy_body(dtype: str) -> Body:
    return Body(
        buffers=(Buffer(dtype, "source"), Buffer(dtype, "copy")),
        accesses=(0, 1),
        scalars=(),
        values=(Value("load", dtype, attr=0),),
        stores=(Store(1, 0, "point"),),
    )
