"""The attributes of an array that its proxy lacks. Most of them need the real array."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.tracing import methods
from fusedsl.tracing.arrays import can_write
from fusedsl.tracing.capture.gate import UNKNOWN, Gate
from fusedsl.tracing.capture.polyfills import Flags, Flat
from fusedsl.tracing.proxy import Proxy
from fusedsl.tracing.rules.table import is_contiguous

_OWN = {"dtype", "shape", "ndim", "size", "itemsize", "nbytes", "device", "__class__", "__array_priority__"}
_SETTABLE = ("shape", "dtype", "strides", "flat")


def has(array: Proxy, name: str) -> bool:
    kind = array._kind()
    return hasattr(array.__class__, name) or bool(kind and kind.has_attribute(name))


def load(gate: Gate, array: Proxy, name: str) -> Any:
    if name in _OWN or name in methods.PROPERTIES:
        return getattr(array, name)
    if not has(array, name):
        raise AttributeError(f"'numpy.{array.__class__.__name__}' object has no attribute {name!r}")
    if name in methods.METHODS or (name.startswith("__") and callable(vars(Proxy).get(name))):
        return getattr(array, name)
    if name == "flags":
        return Flags(array)
    if name == "flat" and not array._is_scalar:
        return Flat(array)
    kind = None if hasattr(array.__class__, name) else array._kind()
    cuts_gradient = bool(kind and kind.cuts_gradient(name))
    if callable(getattr(array.__class__, name, None)):
        return methods.Unfused(array, name)
    return gate.call_externally(getattr, (array, name), {}, only_holds=bool(kind), cuts_gradient=cuts_gradient)


def store(gate: Gate, array: Proxy, name: Any, value: Any) -> Any:
    if name in ("real", "imag") and array.dtype.kind == "c" and not array._is_scalar:
        return operator.setitem(getattr(array, name), ..., value)
    if name == "flat" and not array._is_scalar:
        return gate.call(operator.setitem, Flat(array), slice(None), value)
    if array._kind():
        return gate.call_externally(setattr, (array, name, value), {}, only_holds=True)
    if name not in ("real", "imag", *_SETTABLE):
        setattr(np.zeros((), array.dtype)[() if array._is_scalar else ...], name, None)  # which raises
    return UNKNOWN


def flag(array: Proxy, name: str) -> Any:
    """MISSING for one that only the real array can tell."""
    if name in ("c_contiguous", "contiguous", "C", "f_contiguous", "fortran", "F"):
        return is_contiguous(array, "F" if name[0] in "fF" else "C")
    return can_write(array) and not array._is_scalar if name in ("writeable", "W") else UNKNOWN


def set_writeable(array: Any, value: bool) -> None:
    if type(array) is DeviceArray:
        array.writeable = value
    else:
        array.flags.writeable = value
