"""ndarray's methods and properties, as calls of the NumPy functions that do the same."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

# These four mark requests of the session. `dispatch` answers them, and never calls them.


def demand(array: Any) -> Any:
    """A copy of the values on the host, for Python to look at."""


def expose(array: Any) -> Any:
    """The real host array, for code that we cannot see."""


def hand_over(array: Any, kind: Any, cuts_gradient: bool = False) -> Any:
    """The real array, as that kind, for its library's code."""


def namespace() -> Any:
    """NumPy, with the functions that never dispatch replaced."""


def astype(
    array: Any, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Any:
    return array.astype(dtype, order, casting, subok, copy)


def flatten(array: Any, order: Any = "C") -> Any:
    return array.flatten(order)


def fill(array: Any, value: Any) -> None:
    array.fill(value)


def view(array: Any, *args: Any, **kwargs: Any) -> Any:
    return array.view(*args, **kwargs)


def strides(array: Any) -> Any:
    return array.strides


def reshape(array: Any, *shape: Any, **kwargs: Any) -> Any:
    return array._session.dispatch(np.reshape, (array, shape[0] if len(shape) == 1 else shape), kwargs)


def _transpose(array: Any, *axes: Any) -> Any:
    is_whole = len(axes) == 1 and (axes[0] is None or isinstance(axes[0], tuple | list))
    return np.transpose(array, axes[0] if is_whole else axes or None)


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda array, *args, **kwargs: array._session.dispatch(function, (array, *args), kwargs)


def _on_values(name: str) -> Callable[..., Any]:
    def method(array: Any, *args: Any, **kwargs: Any) -> Any:
        tape = array._session.tape
        if name in ("item", "tolist") and tape.varies(array):
            return tape.converted(array, name, args)
        if name == "tobytes":
            tape.release(array, "becomes bytes")
        return getattr(array._session.dispatch(demand, (array,), {}), name)(*args, **kwargs)

    return method


def _sorting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda array, *args, **kwargs: operator.setitem(array, ..., function(array, *args, **kwargs))


_SAME_AS_FUNCTIONS = """
    all any argmax argmin argpartition argsort choose cumprod cumsum diagonal dot max mean min nonzero prod
    put ravel repeat round searchsorted squeeze std sum swapaxes take trace var
"""

METHODS: dict[str, Callable[..., Any]] = {
    **{name: _calling(getattr(np, name)) for name in _SAME_AS_FUNCTIONS.split()},
    **{function.__name__: _calling(function) for function in (astype, flatten, fill, view)},
    **{name: _on_values(name) for name in ("item", "tolist", "tobytes", "is_integer")},
    "reshape": reshape,
    "transpose": _transpose,
    "sort": _sorting(np.sort),
    "partition": _sorting(np.partition),
    "copy": lambda array, order="C": array if array._is_scalar else np.copy(array, order),
    "clip": lambda array, min=None, max=None, out=None, **kwargs: np.clip(array, min, max, out, **kwargs),
    **dict.fromkeys(
        ("conj", "conjugate"), lambda array: np.conjugate(array) if array.dtype.kind in "cV" else array
    ),
}

PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "real": np.real,
    "imag": np.imag,
    "strides": _calling(strides),
}


def unknown_attribute(array: Any, name: str) -> Any:
    """An attribute of the real array, such as `flags` or `flat`."""
    real = array._session.dispatch(expose, (array,), {})
    return getattr(real[()] if array._is_scalar else real, name)
