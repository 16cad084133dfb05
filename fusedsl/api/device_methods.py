"""Gives `DeviceArray` operators, ndarray's methods and NumPy's dispatch, each a fused call of one op."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fusedsl.api.function import FusedFunction
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.foreign import is_device_array, to_device
from fusedsl.support.trees import leaves_of, map_leaves

_BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_COMPARISONS = "eq ne lt le gt ge"
_METHODS = """
    all any argmax argmin argsort astype clip conj conjugate cumprod cumsum diagonal dot fill flatten max mean
    min nonzero prod ravel repeat reshape round searchsorted sort squeeze std sum swapaxes take trace
    transpose var
"""
_PROPERTIES = "real imag mT"
_WRITERS = (np.copyto, np.put, np.putmask, np.place, np.fill_diagonal, np.put_along_axis)
_OPERANDS = (DeviceArray, np.ndarray, np.generic, int, float, complex, list, tuple)


@lru_cache(1024)
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return FusedFunction(function, {})


def _is_on_host(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0


def _run(function: Callable[..., Any], args: Any, kwargs: Any, target: Any = None) -> Any:
    """Beside a host array, the op runs where its `target` is, and with none on the host, as in NumPy."""
    if any(map(_is_on_host, leaves_of((args, kwargs)))):
        if type(target) is not DeviceArray:
            args, kwargs = map_leaves(
                lambda x: x.copy_to_host() if type(x) is DeviceArray else x, (args, kwargs)
            )
            return function(*args, **kwargs)
        args, kwargs = map_leaves(
            lambda x: to_device(x, target.device) if _is_on_host(x) else x, (args, kwargs)
        )
    return _fused(function)(*args, **kwargs)


@lru_cache(64, typed=True)
def _constant_power(function: Callable[..., Any], exponent: float) -> Callable[..., Any]:
    """An exponent that is written in the code gets NumPy's short cuts, which an argument does not."""
    return lambda array: function(array, exponent)


def _operator(function: Callable[..., Any], form: str) -> Callable[..., Any]:
    def method(array: DeviceArray, other: Any) -> Any:
        if not isinstance(other, _OPERANDS) and not is_device_array(other):
            return NotImplemented
        if (
            function in (operator.pow, operator.ipow)
            and form != "r"
            and type(other) in (int, float)
            and abs(other) <= 4
        ):
            return _fused(_constant_power(function, other))(array)
        return _run(
            function, (other, array) if form == "r" else (array, other), {}, array if form == "i" else None
        )

    return method


def _call_method(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda array, *args, **kwargs: _run(function, (array, *args), kwargs, array)


def _array_ufunc(_: DeviceArray, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if not all(
        isinstance(each, _OPERANDS) or is_device_array(each) or not hasattr(each, "__array_ufunc__")
        for each in inputs
    ):
        return NotImplemented
    target = inputs[0] if method == "at" else kwargs.get("out", (None,))[0]
    return _run(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs, target)


def _array_function(_: DeviceArray, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not all(issubclass(each, DeviceArray | np.ndarray) for each in types):
        return NotImplemented
    return _run(function, args, kwargs, args[0] if function in _WRITERS and args else kwargs.get("out"))


def copy(array: DeviceArray) -> DeviceArray:
    """A new array in C order, on the same device."""
    from fusedsl.backends.cuda.copies import packed  # `import fusedsl` loads no scheduler.

    return packed(array)


def install() -> None:
    """The runtime cannot define these for itself: it is handed kernels, and makes none."""
    members: dict[str, Any] = {
        "copy": copy,
        "_indexed": _method(operator.getitem),
        "__setitem__": _method(operator.setitem),
        "__array_ufunc__": _array_ufunc,
        "__array_function__": _array_function,
        "__divmod__": _operator(np.divmod, ""),
        "__rdivmod__": _operator(np.divmod, "r"),
    }
    for name in _BINARY.split():
        for form in ("", "r", "i"):
            function = getattr(operator, f"__{'i' * (form == 'i')}{name}__")
            members[f"__{form}{name}__"] = _operator(function, form)
    members |= {f"__{name}__": _operator(getattr(operator, name), "") for name in _COMPARISONS.split()}
    members |= {f"__{name}__": _method(getattr(operator, name)) for name in ("neg", "pos", "abs", "invert")}
    members |= {name: _method(partial(_call_method, name)) for name in _METHODS.split()}
    members |= {name: property(_method(partial(_read_property, name))) for name in _PROPERTIES.split()}
    for name, member in members.items():
        setattr(DeviceArray, name, member)


def _read_property(name: str, array: Any) -> Any:
    return getattr(array, name)
