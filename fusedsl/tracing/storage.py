"""The memory behind proxies, and the chains of views through which they see it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.graph.dtypes import DType
from fusedsl.graph.node import Node
from fusedsl.graph.symbolic import Expr, Shape
from fusedsl.graph.views import Order, evaluated, mapped_strides, reshaped_strides
from fusedsl.runtime.deferred import Deferred


@dataclass(eq=False)
class Storage:
    """What a NumPy array's base would be. Writing to it only replaces `node`, until a flush."""

    dtype: DType
    order: Order
    node: Node | None = None  # None: `real` has not been read since it was last written
    real: Any = None  # the array that it mirrors, if there is one yet
    slot: int | None = None  # of `real` among the program's inputs
    name: str = "array"
    original: Any = None  # what the caller gave, of which `real` may be a view
    source: Any = None  # the recorder's operand for `real`
    origin: Any = None  # and that for `original`
    tag: Hashable = None  # by which another run of the body knows it
    is_swapped: bool = False  # `real` has the other byte order, and `dtype` is the native one
    movable: bool = False  # a host array that is uploaded where a device needs it
    is_captured: bool = False  # it is no argument
    is_window: bool = False  # `real` is a part of `original`
    is_draw: bool = False  # `real` is a new host array from a generator, which nothing else has seen
    is_private: bool = False  # `real` is a dry run's copy
    known: np.ndarray[Any, Any] | None = None  # its contents, where they depend on no argument


class ViewStep(NamedTuple):
    op: str  # "view", "reshape", "part", or "bits" for the same bytes as another type
    attr: Any
    shape: Shape
    dtype: DType

    def evaluated(self, value_of: Callable[[Any], Any]) -> ViewStep:
        attr = evaluated(self.attr, value_of) if self.op == "view" else self.attr
        return ViewStep(self.op, attr, tuple(map(value_of, self.shape)), self.dtype)


def _layout_through(steps: Sequence[ViewStep], shape: Any, strides: Any, dtype: DType) -> tuple[Any, ...]:
    """The shape, strides, offset and dtype of a view of an array that has these."""
    offset: Any = 0
    for step in steps:
        if step.op == "view":
            strides, shift = mapped_strides(step.attr, len(step.shape), strides)
            offset += shift
        elif step.op == "reshape":
            strides = reshaped_strides(shape, strides, tuple(map(int, step.shape)))  # type: ignore[arg-type]
        else:
            offset += step.attr * step.dtype.itemsize
        shape = step.shape
    own = steps[-1].dtype
    return shape, strides, 0 if 0 in shape else offset, own if dtype.isnative else own.newbyteorder()


def view_of(array: Any, steps: Sequence[ViewStep]) -> Any:
    """A real array through steps whose sizes are plain integers."""
    if not steps:
        return array
    if type(array) is Deferred:
        return array.owner.viewed(array, steps)
    return backend_for(array.device).view(
        array, *_layout_through(steps, array.shape, array.strides, array.dtype)
    )


def evaluated_view(
    array: Any, steps: Sequence[ViewStep], value_of: Callable[[Any], Any], *, writeable: bool
) -> Any:
    """The same through steps whose sizes may be symbolic."""
    view = view_of(array, [step.evaluated(value_of) for step in steps])
    if not writeable and type(view) is np.ndarray:
        view.flags.writeable = False
    return view


def viewer(steps: Sequence[ViewStep], *, writeable: bool) -> Callable[..., Any]:
    """Makes that view in each call, from an array and the sizes that the steps refer to by number."""
    host_view = backend_for("cpu").view

    def numbered(sizes: Sequence[int]) -> Callable[[Any], Any]:
        return lambda size: sizes[size.attr] if type(size) is Expr else size

    @functools.lru_cache(maxsize=8)
    def layout(shape: Any, strides: Any, dtype: DType, sizes: Sequence[int]) -> tuple[Any, ...]:
        return _layout_through([step.evaluated(numbered(sizes)) for step in steps], shape, strides, dtype)

    def view(array: Any, *sizes: int) -> Any:
        if writeable and type(array) is np.ndarray:
            return host_view(array, *layout(array.shape, array.strides, array.dtype, sizes))
        return evaluated_view(array, steps, numbered(sizes), writeable=writeable)

    return view
