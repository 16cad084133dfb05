"""Which of NumPy's types we fuse, and how complex and half types map to the computed ones."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from fusedsl.graph.primitives import HALVES, ITEMSIZE

DType: TypeAlias = np.dtype[Any]

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


@cache
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy works out slowly each time."""
    return str(dtype.name)


def is_fusable(dtype: DType) -> bool:
    return dtype.isnative and (name_of(dtype) in ITEMSIZE or name_of(dtype) in ("complex64", "complex128"))


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder()


def is_half(dtype: DType) -> bool:
    return name_of(dtype) in HALVES


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_half(dtype)


def part_of(dtype: DType) -> DType:
    """The type of a real or imaginary part; a real type itself."""
    return (FLOAT32 if dtype.itemsize == 8 else FLOAT64) if dtype.kind == "c" else dtype


def is_inexact(dtype: DType) -> bool:
    return dtype.kind == "c" or is_float(dtype)


def widened(dtype: DType) -> DType:
    """The type in which values of `dtype` are computed."""
    return FLOAT32 if is_half(dtype) else dtype
