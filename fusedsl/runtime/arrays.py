"""What fusedsl needs to know of an array, be it an ndarray, a DeviceArray or a spec."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from fusedsl.graph.dtypes import DType, is_fusable, native, part_of
from fusedsl.graph.views import dense_strides
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.deferred import Deferred
from fusedsl.runtime.strides import offset_bounds


@dataclass(frozen=True)
class Spec:
    """An array's description, with no data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    device: str
    arch: str | None
    is_leaf: ClassVar[bool] = True  # not a container of arguments, though a dataclass


def spec(
    shape: int | Sequence[int],
    dtype: npt.DTypeLike,
    device: str = "cpu",
    *,
    strides: Sequence[int] | None = None,
    arch: str | None = None,
) -> Spec:
    """Describe an array for `plan`. `strides` are in bytes, and `arch` is a GPU's, such as "sm_80"."""
    extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    kind = np.dtype(dtype)
    if min(extents, default=0) < 0:
        raise ValueError(f"negative dimensions are not allowed: {extents}")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
    if arch is not None and (device == "cpu" or not re.fullmatch(r"sm_\d{2,3}", arch)):
        raise ValueError(f'arch goes with device="cuda" and looks like "sm_90", not {arch!r}')
    steps: Any = dense_strides(extents, None, kind.itemsize) if strides is None else strides
    if len(steps) != len(extents):
        raise ValueError(f"strides {tuple(steps)} do not match the shape {extents}")
    result = Spec(
        extents, tuple(map(operator.index, steps)), kind, "cuda:0" if device == "cuda" else device, arch
    )
    if not is_traceable(result):
        raise TypeError(f"fusedsl does not fuse arrays of type {kind} with strides {result.strides}")
    return result


ARRAY_TYPES = (np.ndarray, DeviceArray, Spec, Deferred)
_MAX_OVERLAP_WORK: Any = 1000  # past this many steps, NumPy's exact test answers "maybe"


def is_traceable(array: Any) -> bool:
    """Whether kernels can address it as it is."""
    return type(array) in ARRAY_TYPES and _is_addressable(array.dtype, array.strides)


def is_bare_host_value(value: Any) -> bool:
    """Whether its elements are all there is to it. On a device, a masked array would lose its mask."""
    return type(value) is np.ndarray or isinstance(value, np.generic)


def needs_staging(array: Any) -> bool:
    """Whether it is a byte-swapped or packed array of numbers, of which kernels take a clean copy."""
    return type(array) is np.ndarray and _host_layout(array.dtype, array.strides)[-1]


def can_be_input(array: Any) -> bool:
    return is_traceable(array) or needs_staging(array)


def _is_addressable(dtype: DType, strides: tuple[int, ...]) -> bool:
    itemsize = _element_size(dtype)
    return bool(itemsize) and math.gcd(itemsize, *strides) == itemsize


@lru_cache(maxsize=1024)  # a replay asks for each array that it hands to other code
def _host_layout(dtype: DType, strides: tuple[int, ...]) -> tuple[int, DType, str, bool]:
    is_staged = not _is_addressable(dtype, strides) and bool(_element_size(native(dtype)))
    return len(strides), dtype, "cpu", is_staged


@lru_cache(maxsize=256)
def _element_size(dtype: DType) -> int:
    """Of what kernels address, or 0 for a type that is not fused."""
    return part_of(dtype).itemsize if is_fusable(dtype) else 0


def signature_of(array: Any) -> tuple[Hashable, ...]:
    """All of an array that a plan depends on."""
    if type(array) is np.ndarray:
        return array.shape, array.strides, array.dtype
    return array.shape, array.strides, array.dtype, array.device, type(array) is Spec or array.pointer & 15


def layout_of(array: Any) -> Hashable:
    """All of an array that a trace depends on, whatever its guards say."""
    if type(array) is np.ndarray:
        return _host_layout(array.dtype, array.strides)
    return len(array.shape), array.dtype, array.device, False


def alignment_of(array: Any) -> int:
    if type(array) is DeviceArray:
        address = array.pointer | 16
        return int(address & -address)
    return 1 if array.device == "cpu" else 16


def is_part(array: Any) -> bool:
    """Whether it is a host array that views at most half of another."""
    is_view = type(array) is np.ndarray and isinstance(array.base, np.ndarray)
    return is_view and 2 * array.nbytes <= array.base.nbytes


def is_writeable(array: Any) -> bool:
    return bool(
        array.flags.writeable if type(array) is np.ndarray else type(array) is Spec or array.writeable
    )


def is_same_array(a: Any, b: Any) -> bool:
    """Whether two views, which another library's array gets anew in each call, are of one array."""
    return a is b or (
        type(a) is type(b)
        and type(a) not in (Spec, Deferred)
        and (address_of(a), a.shape, a.strides) == (address_of(b), b.shape, b.strides)
    )


def address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0] if type(array) is np.ndarray else array.pointer)


def snapshot(array: Any) -> Any:
    return array.copy(order="K") if type(array) is np.ndarray else array.copy()


def may_overlap(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or type(a) is Spec:
        return False
    if type(a) is Deferred:
        return a is b
    if type(a) is np.ndarray:
        if not np.may_share_memory(a, b):
            return False
        # Fields of packed records interleave, and would each have to run alone if taken to overlap.
        return (is_traceable(a) and is_traceable(b)) or np.may_share_memory(a, b, _MAX_OVERLAP_WORK)
    (a_low, a_high), (b_low, b_high) = byte_range(a), byte_range(b)
    return a_low < b_high and b_low < a_high


def overlapping_pairs(
    inputs: Sequence[Any], slots: Sequence[int], watched: Container[int]
) -> set[tuple[int, int]]:
    """Those of `slots`, one of them watched, for which `may_overlap` holds, in near-linear time."""
    real = [at for at in slots if type(inputs[at]) is not Spec]
    if _have_own_memories([inputs[at] for at in real]):  # the usual case, and much quicker than addresses
        return set()
    spans = [(*byte_range(inputs[at]), at) for at in real]
    pairs = set()
    reaching: list[tuple[int, int]] = []
    for low, high, at in sorted(spans):
        reaching = [(end, other) for end, other in reaching if end > low]
        for _, other in reaching:
            if (at in watched or other in watched) and may_overlap(inputs[at], inputs[other]):
                pairs.add((min(at, other), max(at, other)))
        reaching.append((high, at))
    return pairs


def _have_own_memories(arrays: Sequence[Any]) -> bool:
    """Whether each is an ndarray that allocated its memory, or a view of one, and no two share that one."""
    owners = set()
    for array in arrays:
        owner = array.base if type(array) is np.ndarray and array.base is not None else array
        if type(owner) is not np.ndarray or not owner.flags.owndata:
            return False
        owners.add(id(owner))
    return len(owners) == len(arrays)


def byte_range(array: Any) -> tuple[int, int]:
    """Of an ndarray or a DeviceArray."""
    (low, high), address = offset_bounds(array.shape, array.strides), address_of(array)
    return (0, 0) if 0 in array.shape else (address + low, address + high + array.dtype.itemsize)
