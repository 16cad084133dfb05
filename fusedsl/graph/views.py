"""Views as index maps, and the strides that they give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from fusedsl.graph.symbolic import Shape, Size


class Coordinate(NamedTuple):
    """One coordinate in a view's source: `start + sum(step * index[axis])` over the view's axes."""

    start: Size
    steps: tuple[tuple[int, Size], ...] = ()  # (axis, step)


# A coordinate for each axis of the source. Slices, transposes, broadcasts and windows are all this.
IndexMap: TypeAlias = tuple[Coordinate, ...]

# Axes from the outermost in memory to the innermost; None for C order.
Order: TypeAlias = tuple[int, ...] | None


def along(axis: int, start: Size = 0, step: Size = 1) -> Coordinate:
    return Coordinate(start, ((axis, step),))


def is_whole(coordinate: Coordinate, extent: Size, shape: Shape) -> bool:
    """Whether it runs over all of its axis, in step with one axis of the view."""
    start, steps = coordinate
    return start == 0 and len(steps) == 1 and steps[0][1] == 1 and shape[steps[0][0]] == extent


def evaluated(index_map: IndexMap, value_of: Callable[[Size], int]) -> IndexMap:
    return tuple(
        Coordinate(value_of(start), tuple((axis, value_of(step)) for axis, step in steps))
        for start, steps in index_map
    )


def compose(first: IndexMap, second: IndexMap) -> IndexMap:
    """The one map of a view through `first` that is then viewed through `second`."""
    composed = []
    for start, steps in first:
        merged: dict[int, Size] = {}
        for middle, step in steps:
            start = start + step * second[middle].start
            for axis, inner_step in second[middle].steps:
                merged[axis] = merged.get(axis, 0) + step * inner_step
        composed.append(Coordinate(start, tuple(sorted(merged.items()))))
    return tuple(composed)


def mapped_strides(index_map: IndexMap, rank: int, strides: Shape) -> tuple[Shape, Size]:
    """A view's strides, and how far its first element lies from its source's."""
    result: list[Size] = [0] * rank
    offset: Size = 0
    for (start, steps), stride in zip(index_map, strides, strict=True):
        offset = offset + start * stride
        for axis, step in steps:
            result[axis] = result[axis] + step * stride
    return tuple(result), offset


def dense_strides(shape: Shape, order: Order, itemsize: int) -> Shape:
    strides: list[Size] = [0] * len(shape)
    step: Size = itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def as_order(axes: Sequence[int]) -> Order:
    return None if list(axes) == sorted(axes) else tuple(axes)


@lru_cache(maxsize=1024)  # a replay asks for each array that it hands to other code
def order_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Order:
    """Axes whose stride says nothing, as they are broadcast or of length 1, keep their places."""
    telling = [axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1]
    ranked = iter(sorted(telling, key=lambda axis: -abs(strides[axis])))
    return as_order([next(ranked) if axis in telling else axis for axis in range(len(shape))])


def reshaped_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], new_shape: tuple[int, ...]
) -> tuple[int, ...] | None:
    """The strides of a reshape that moves no data, or None where NumPy would copy."""
    if 0 in shape:
        return (0,) * len(new_shape)
    runs: list[tuple[int, int]] = []  # (length, stride) of each evenly spaced stretch
    for extent, stride in zip(shape, strides, strict=True):
        if extent > 1:
            joins = runs and runs[-1][1] == extent * stride
            runs.append((extent * (runs.pop()[0] if joins else 1), stride))
    result = []
    left, stride = 1, strides[-1] if strides else 0
    for extent in reversed(new_shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % extent:
            return None
        result.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(result))
