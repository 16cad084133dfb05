"""DLPack capsules, written and read through ctypes."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fusedsl.runtime.python_api import capsule_pointer, python_api

CPU, CUDA, CUDA_MANAGED = 1, 2, 13

_VERSION = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_BFLOAT = 4
# A capsule points to its name and does not own it, so the names are constants.
_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"
_USED = {_PLAIN: b"used_dltensor", _VERSIONED: b"used_dltensor_versioned"}
_NUMPY_WRITES_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


class Tensor(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None is C order
    dtype: np.dtype[Any]
    writeable: bool
    owner: object


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _DLTensor), ("context", ctypes.c_void_p), ("deleter", _Deleter))


class _ManagedVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_get_name = python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_set_name = python_api("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)


def _contents(capsule: object) -> _Managed | _ManagedVersioned:
    name = _get_name(capsule)
    if name not in _USED:
        raise BufferError(f"expected an unused DLPack capsule, not one named {name!r}")
    address = capsule_pointer(capsule, name)
    return _Managed.from_address(address) if name == _PLAIN else _ManagedVersioned.from_address(address)


def capsule_of(
    tensor: Tensor, device: tuple[int, int], max_version: tuple[int, int] | None, *, copied: bool
) -> object:
    """NumPy makes the capsule, as if for host memory, and we correct its device and type.

    That gives it a deleter in C, which a consumer may call from any thread or during shutdown.
    """
    is_bfloat = tensor.dtype.name == "bfloat16"
    if tensor.dtype.kind not in _TYPE_CODES and not is_bfloat:
        raise BufferError(f"DLPack has no type for {tensor.dtype}")
    interface = {
        "data": (tensor.pointer or 1, not tensor.writeable),  # NumPy reads a null pointer as "allocate"
        "shape": tensor.shape,
        "strides": tensor.strides,
        "typestr": "u2" if is_bfloat else tensor.dtype.str,
        "version": 3,
    }
    stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor.owner))
    versioned = _NUMPY_WRITES_VERSIONS and max_version is not None and max_version[0] >= _VERSION[0]
    capsule = stand_in.__dlpack__(max_version=_VERSION) if versioned else stand_in.__dlpack__()
    managed = _contents(capsule)
    managed.tensor.device_type, managed.tensor.device_id = device
    if is_bfloat:
        managed.tensor.code = _BFLOAT
    if not stand_in.size:
        managed.tensor.data = None
    if versioned and copied:
        managed.flags |= _IS_COPIED
    return capsule


class _Consumed:
    """Tells the producer, by dying, that its memory is no longer in use."""

    def __init__(self, managed: _Managed | _ManagedVersioned) -> None:
        self._deleter, self._address = managed.deleter, ctypes.addressof(managed)

    def __del__(self) -> None:
        if self._deleter:
            self._deleter(self._address)


def tensor_of(producer: Any, stream: int) -> Tensor:
    """The producer's memory, ready for work on `stream`."""
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = producer.__dlpack__(stream=stream)
    managed = _contents(capsule)
    versioned = isinstance(managed, _ManagedVersioned)
    if versioned and managed.major != _VERSION[0]:
        raise BufferError(f"DLPack {managed.major}.{managed.minor} is not supported")
    tensor = managed.tensor
    dtype = _dtype_of(tensor)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = (
        tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    writeable = not (versioned and managed.flags & _READ_ONLY)
    _set_name(capsule, _USED[_get_name(capsule)])
    return Tensor(
        (tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, writeable, _Consumed(managed)
    )


def bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError("bfloat16 arrays need ml_dtypes: pip install ml_dtypes") from error
    return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]


def _dtype_of(tensor: _DLTensor) -> np.dtype[Any]:
    if (tensor.code, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1):
        return bfloat16()
    kind = next((kind for kind, code in _TYPE_CODES.items() if code == tensor.code), None)
    if kind is None or tensor.lanes != 1 or tensor.bits % 8:
        raise BufferError(f"NumPy has no DLPack type {tensor.code} of {tensor.lanes} x {tensor.bits} bits")
    return np.dtype(f"{kind}{tensor.bits // 8}")
