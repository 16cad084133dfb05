"""Has NumPy work out the views of device arrays that no rule covers. Writes to a copy would be lost."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusedsl.runtime.arrays import address_of, is_traceable
from fusedsl.runtime.cuda.array import DeviceArray, view_of
from fusedsl.runtime.hollow import hollow_on_host
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.support.words import words

# But for `trim_zeros`, these read no element of their first argument unless they copy it.
_VIEW_MAKERS = words("""
    array_split as_strided broadcast_to diagonal dsplit expand_dims flip getitem hsplit moveaxis reshape
    rollaxis rot90 sliding_window_view split squeeze swapaxes transpose trim_zeros view vsplit
""")


def device_view(leaf: Any, doubles: Iterable[tuple[DeviceArray, Any]]) -> DeviceArray | None:
    """If it views the host's double of a device array, the same view of that."""
    for array, double in doubles if type(leaf) is np.ndarray and is_traceable(leaf) else ():
        if double.strides == array.strides and np.may_share_memory(leaf, double):
            view = view_of(array, leaf.shape, leaf.strides, address_of(leaf) - address_of(double), leaf.dtype)
            view.writeable &= leaf.flags.writeable
            return view
    return None


def views_by_numpy(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """The call's result if it is all views of the first argument, and otherwise None."""
    if name not in _VIEW_MAKERS or not args or type(array := args[0]) is not DeviceArray or not array.size:
        return None
    if name == "getitem" and any(np.ndim(each) for each in np.index_exp[args[1]]):
        return None
    rest, named = map_leaves(
        lambda x: x.copy_to_host()[()] if type(x) is DeviceArray else x, (args[1:], kwargs)
    )
    double = hollow_on_host(array)
    if name == "trim_zeros":
        double[...] = array.copy_to_host()
    result = function(double, *rest, **named)

    def moved(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and not leaf.size:
            return view_of(array, leaf.shape, leaf.strides, 0, leaf.dtype)
        return device_view(leaf, [(array, double)])

    views = map_leaves(moved, result)
    return None if any(each is None for each in leaves_of(views)) else views
