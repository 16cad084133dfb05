"""Has NumPy make a call on tiny likenesses of its arrays, for what a rule should not have to repeat."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedsl.support.trees import map_leaves
from fusedsl.tracing.numbers import peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.session import NotFusable, untraced

_MAX_EXTENT, _MAX_SIZE = 8, 512


def rehearse(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """NumPy's result, or None. Arguments of a kind that it refuses go to it in earnest, for its own error."""
    is_ufunc = isinstance(function, np.ufunc)
    if (
        kwargs.keys() <= {"out"}
        if is_ufunc
        else not str(getattr(function, "__module__", "")).startswith("numpy")
    ):
        return None
    if type(kwargs.get("copy")) is str or not str(kwargs.get("device") or "cpu").startswith(("cpu", "cuda:")):
        raise NotFusable("NumPy refuses its arguments")
    args, kwargs = map_leaves(
        _likeness, (args, {name: value for name, value in kwargs.items() if name != "device"})
    )
    try:
        with np.errstate(all="ignore"):
            return untraced(function, *args, **kwargs)
    except TypeError:
        raise NotFusable("NumPy refuses its arguments") from None
    except (ValueError, IndexError, ArithmeticError):  # which may be about the shrunken sizes
        return None


def _likeness(value: Any) -> Any:
    if not is_proxy(value):
        value = peek(value)
        is_large = isinstance(value, int | float | np.integer) and not -_MAX_EXTENT <= value <= _MAX_EXTENT
        return type(value)(_MAX_EXTENT) if is_large else value
    if "_storage" not in vars(value):  # a selection, whose length is not known yet
        return np.ones((2,) * value.ndim, value.dtype)
    shape = [min(peek(extent), _MAX_EXTENT) for extent in value.shape]
    array = np.ones(shape if math.prod(shape) <= _MAX_SIZE else [min(n, 2) for n in shape], value.dtype)
    return array[()] if value._is_scalar else array
