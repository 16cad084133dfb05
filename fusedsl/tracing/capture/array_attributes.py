"""The attributes of an array that its proxy lacks. Most of them need the real array."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from fusedsl.runtime.arrays import is_writeable
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.tracing import methods
from fusedsl.tracing.breaks import on_host
from fusedsl.tracing.bytecode.operations import MISSING, class_attribute
from fusedsl.tracing.capture.gate import UNKNOWN, Gate, handles
from fusedsl.tracing.capture.recipes import Remade
from fusedsl.tracing.numbers import is_number
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.rules.table import is_contiguous

_NOT_IN_PLACE = "Incompatible shape for in-place modification"
_KNOWN = {"dtype", "shape", "ndim", "size", "itemsize", "nbytes", "device", "__class__", "__array_priority__"}


def has(array: Proxy, name: str) -> bool:
    kind = array._kind() or array._session.executor.deferrer
    return class_attribute(array.__class__, name) is not MISSING or bool(kind and kind.has_attribute(name))


def load(gate: Gate, array: Proxy, name: str) -> Any:
    if name in _KNOWN or name in methods.PROPERTIES:
        return getattr(array, name)
    if not has(array, name):
        raise AttributeError(f"'numpy.{array.__class__.__name__}' object has no attribute {name!r}")
    if name == "__array__":
        return functools.partial(np.asarray, array)
    if name in methods.METHODS or (name.startswith("__") and callable(vars(Proxy).get(name))):
        return getattr(array, name)
    if name == "base" and array._storage.origin is None:
        return Proxy(gate.session, array._storage) if array._steps else None
    if name in ("flags", "flat"):
        return (Flags if name == "flags" else Flat)(array)
    if callable(method := getattr(array.__class__, name, None)):
        return functools.partial(method, array)
    if not method and gate.executor.deferrer:
        if not gate.recorder.has_effects:
            gate.session.unwind(f"it uses .{name}, which only Dask arrays have")
        return gate.call_externally(getattr, (array, name), {}, only_holds=True)
    kind = None if method else array._kind()
    if kind is None:
        return gate.call_externally(getattr, (array, name), {})
    value = gate.call_externally(_attribute, (array, name), {}, cuts_gradient=kind.cuts_gradient(name))
    return functools.partial(_call_bound, gate, value) if callable(value) else value


def _attribute(array: Any, name: str) -> Any:
    """Being ours, it is given the library's own kind of array."""
    return getattr(array, name)


def _call_bound(gate: Gate, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return gate.call_externally(method, args, kwargs)


def store(gate: Gate, array: Proxy, name: Any, value: Any) -> Any:
    if name in ("real", "imag") and array.dtype.kind == "c" and not array._is_scalar:
        return operator.setitem(getattr(array, name), ..., value)
    if name == "flat" and not array._is_scalar:
        return Flat(array).__setitem__(slice(None), value)
    if array._kind():
        return gate.call_externally(setattr, (array, name, value), {}, only_holds=True)
    if name == "shape" and not (array._is_scalar or gate.objects.find(array) or gate.executor.deferrer):
        return _set_shape(gate, array, value)
    if name not in ("real", "imag", "shape", "dtype", "strides"):
        setattr(np.zeros((), array.dtype)[() if array._is_scalar else ...], name, None)  # which raises
    if array.device == "cpu" or name in ("real", "imag"):
        return UNKNOWN
    return gate.call_externally(_set_on_device, (array, name, value), {})


def _set_shape(gate: Gate, array: Proxy, shape: Any) -> None:
    """Of an array that nothing outside has seen, so that its proxy is all there is to change."""
    view = gate.call(np.reshape, array, shape)
    if view._storage is not array._storage:
        raise AttributeError(_NOT_IN_PLACE)
    array._steps, array._order = view._steps, view._order
    gate.session.views[id(array)] = array
    gate.recipes.forget_proxies(lambda proxy: proxy is array)


def _set_on_device(array: DeviceArray, name: str, value: Any) -> None:
    if name != "shape":
        raise AttributeError(f"the {name} of an array on {array.device} cannot be set")
    view: Any = np.reshape(array, value)
    if view.owner is not array.owner:
        raise AttributeError(_NOT_IN_PLACE)
    array.shape, array.strides = view.shape, view.strides


@handles(np.ndarray.setflags)
def _set_flags(gate: Gate, array: Any, write: Any = None, *others: Any, **named: Any) -> Any:
    if not is_proxy(array) or others or named or write is None:
        return UNKNOWN
    return gate.call_externally(_set_writeable, (array, write), {}, cuts_gradient=True)


def _set_writeable(array: Any, value: Any) -> None:
    if type(array) is DeviceArray:
        array.writeable = bool(value)
    else:
        array.flags.writeable = value


def _attribute_on_host(array: Any, name: str) -> Any:
    return getattr(on_host(array), name)


class _Part(Remade):
    """Whatever it does not define is asked of the real thing."""

    _array: Any

    def __init__(self, array: Proxy) -> None:
        vars(self)["_array"] = array

    def recipe(self) -> tuple[Any, ...]:
        return _attribute_on_host, self._array, type(self).__name__.lower()

    def _really(self, function: Any, *args: Any) -> Any:
        return self._array._session.outside.call_externally(function, (self, *args), {})

    def __getattr__(self, name: str) -> Any:
        return self._really(getattr, name)


class Flags(_Part):
    def __getattr__(self, name: str) -> Any:
        array = self._array
        if name in ("c_contiguous", "contiguous", "c", "f_contiguous", "fortran", "f"):
            return is_contiguous(array, "F" if name[0] == "f" else "C")
        if name not in ("writeable", "w"):
            return super().__getattr__(name)
        if array._storage.real is None or array._is_scalar or not array._writeable:
            return array._writeable and not array._is_scalar
        recorder, real = array._session.recorder, array._session.outside.recipes.array(array)
        return recorder.guard_value(recorder.read(is_writeable, real), "an array's flags changed")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("writeable", "w"):
            _set_flags(self._array._session.outside, self._array, value)
        else:
            self._really(setattr, name, value)

    def __getitem__(self, key: str) -> Any:
        return (
            getattr(self, key.lower())
            if key[:1] in "CFW" and key.isupper()
            else self._really(operator.getitem, key)
        )

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key.lower(), value)


class Flat(_Part):
    def __len__(self) -> Any:
        return self._array.size

    def __getitem__(self, key: Any) -> Any:
        return np.ravel(self._array)[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        gate = self._array._session.outside
        places = gate.call(np.arange, self._array.size)[key].copy()  # a view would have all stored
        if np.ndim(places) or is_number(value) or (is_proxy(value) and not value.ndim):
            np.put(self._array, places, value)
        else:  # which refuses several values for one place
            self._really(operator.setitem, key, value)
