"""New host arrays. Those of POOLED_BYTES or more come from a bounded pool, aligned to a page."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusedsl.codegen.cpu.entry import POOLED_BYTES
from fusedsl.runtime.backend import Allocation
from fusedsl.runtime.cpu import native
from fusedsl.runtime.cpu.launch import allocator

__all__ = ["POOLED_BYTES", "empty", "empty_pool", "idle_bytes"]


def empty(allocation: Allocation) -> np.ndarray[Any, Any]:
    """An ordinary array that owns its data."""
    shape, strides, dtype, zeroed = allocation
    size = math.prod(shape) * dtype.itemsize
    if size >= POOLED_BYTES:
        pooled: np.ndarray[Any, Any] = allocator(allocation)()[0]
        return pooled
    array = np.ndarray(shape, dtype, strides=strides) if size and shape else np.empty(shape, dtype)
    if zeroed:
        array.fill(0)
    return array


def empty_pool() -> None:
    """Give the idle blocks back to the system. Live arrays are not affected."""
    if native.is_loaded():
        native.runtime().empty_pool()


def idle_bytes() -> int:
    """Memory that the pool holds for later arrays."""
    return native.runtime().idle_bytes if native.is_loaded() else 0
