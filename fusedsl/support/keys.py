"""Cache keys for plain values."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np


class Interned:
    """Two that are alike are one object, which can so be its own key."""

    __slots__ = ()


def exact_key(value: Any) -> Hashable:
    """Tells apart what Python calls equal, such as 0.0 and -0.0, or 1 and True."""
    kind: Any = type(value)
    if kind is tuple:
        return tuple(map(exact_key, value))
    if kind is slice:
        return kind, exact_key((value.start, value.stop, value.step))
    if kind is int or kind is str or issubclass(kind, Interned):
        return value  # type: ignore[no-any-return]
    if kind is float and value == value:
        return kind, repr(value)
    if isinstance(value, float | complex | np.generic):
        # By bits, for print options and subclasses can give two numbers one repr.
        number = np.asarray(value)
        return kind, number.dtype.str, number.tobytes()
    return kind, repr(value) if getattr(value, "shape", None) == () else value
