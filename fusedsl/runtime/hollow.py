"""*Hollow* arrays: they have the layouts and overlaps of others, but no contents, and take no memory."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusedsl.runtime.arrays import address_of, byte_range
from fusedsl.runtime.cuda.array import DeviceArray

_ALIGNMENT = 64


def clusters(arrays: Iterable[Any]) -> list[list[Any]]:
    """In the order of their addresses. No array shares memory with one of another cluster."""
    found: list[list[Any]] = []
    end = 0
    for (low, high), array in sorted(((byte_range(each), each) for each in arrays), key=lambda pair: pair[0]):
        if low >= end:
            found.append([])
        found[-1].append(array)
        end = max(end, high)
    return found


def hollows_for(arrays: Iterable[Any]) -> dict[int, Any]:
    """By the id of each ndarray or DeviceArray."""
    made: dict[int, Any] = {}
    for cluster in clusters(arrays):
        low = byte_range(cluster[0])[0] // _ALIGNMENT * _ALIGNMENT
        is_on_host = type(cluster[0]) is np.ndarray
        owner = _pages(max(byte_range(x)[1] for x in cluster) - low) if is_on_host else object()
        for array in cluster:
            made[id(array)] = _hollow(array, owner, address_of(array) - low)
    return made


def hollow_on_host(array: DeviceArray) -> np.ndarray[Any, Any]:
    low, high = byte_range(array)
    return np.ndarray(array.shape, array.dtype, _pages(high - low), array.pointer - low, array.strides)


def _pages(size: int) -> Any:
    """While nothing writes to them, the system does not provide them."""
    return mmap.mmap(-1, size)


def _hollow(array: Any, owner: Any, offset: int) -> Any:
    if type(array) is DeviceArray:
        layout = array.shape, array.strides, array.dtype, array.device
        pointer = (id(owner) << 64) + offset  # past all real addresses
        return DeviceArray(*layout, pointer, array.stream, owner, array.writeable)
    hollow = np.ndarray(array.shape, array.dtype, owner, offset, array.strides)
    hollow.flags.writeable = array.flags.writeable
    return hollow
