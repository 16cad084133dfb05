"""Copies a call's arguments, so that it can be made many times and leave no mark on them."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.runtime.arrays import ARRAY_TYPES, address_of, is_writeable
from fusedsl.runtime.strides import offset_bounds
from fusedsl.support.trees import leaves_of

_ALIGNMENT = 16  # kernels are chosen by an address's remainder


def copied(arguments: Any) -> Any:
    """A deep copy. Arrays that are not inside an object also keep their strides and their overlaps."""
    leaves = leaves_of(arguments)
    kept = [*sys.modules.values(), *(leaf for leaf in leaves if hasattr(type(leaf), "cache_info"))]
    arrays = [x for x in leaves if type(x) in ARRAY_TYPES and 0 not in x.shape and not x.dtype.hasobject]
    memo = {id(each): each for each in kept}
    for group in _sharing_memory(arrays):
        memo |= zip(map(id, group), _together(group), strict=True)
    try:
        return copy.deepcopy(arguments, memo)
    except TypeError as error:
        raise TypeError(f"profile runs on copies of the arguments, and one has none: {error}") from error


def _bounds(array: Any) -> tuple[int, int]:
    low, high = offset_bounds(array.shape, array.strides)
    return address_of(array) + low, address_of(array) + high + array.dtype.itemsize


def _sharing_memory(arrays: Sequence[Any]) -> Iterator[list[Any]]:
    """Each group starts with its lowest array."""
    group: list[Any] = []
    reached = 0
    for array in sorted(arrays, key=lambda array: (array.device, _bounds(array))):
        start, end = _bounds(array)
        if group and (array.device != group[0].device or start >= reached):
            yield group
            group, reached = [], 0
        group.append(array)
        reached = max(reached, end)
    if group:
        yield group


def _together(group: Sequence[Any]) -> Sequence[Any]:
    if not any(map(is_writeable, group)):
        return group
    first, backend = group[0], backend_for(group[0].device)
    start, end = _bounds(first)[0], max(_bounds(array)[1] for array in group)
    start -= 0 if first.device == "cpu" else start % _ALIGNMENT
    memory = backend.view(first, (end - start,), (1,), start - address_of(first), np.dtype(np.uint8)).copy()
    return [backend.view(memory, x.shape, x.strides, address_of(x) - start, x.dtype) for x in group]
