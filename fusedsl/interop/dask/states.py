"""Reductions across chunks: the state that each chunk gives, and how states merge in Dask's tree.

    sum, prod, min, max, any, all   (value,), with float sums in float64
    argmin, argmax                  (best value, its position in the whole array)
    squared_deviations              (count, mean, remainder, squared deviations), in float64

The remainder is what rounding took from the mean. Chan's merge needs the gaps between the chunks' means,
and where the data lie far from zero, the means alone would lose those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedsl.driver.options import Options
from fusedsl.driver.pipeline import Driver
from fusedsl.graph.dtypes import DType
from fusedsl.graph.primitives import FOLDS
from fusedsl.interop.dask import devices
from fusedsl.interop.dask.recipe import Along, blocks_in, in_chunk
from fusedsl.runtime.cuda.foreign import is_device_array

State = tuple[Any, ...]


class Reduction(NamedTuple):
    op: str
    dtype: DType
    fields: slice  # of a task's results
    extents: tuple[int | Along, ...]  # of the axes that it reduces

    def state(self, results: tuple[Any, ...]) -> State:
        if self.op != "squared_deviations":
            return results[self.fields]
        return float(math.prod(in_chunk(self.extents, results[-1]))), *results[self.fields]


def _merge(op: str, left: State, right: State) -> State:
    if op in FOLDS:
        return (getattr(np, FOLDS[op])(left[0], right[0]),)
    if op == "squared_deviations":
        count = left[0] + right[0]
        gap, share = (right[1] - left[1]) + (right[2] - left[2]), right[0] / count
        return count, left[1], left[2] + gap * share, left[3] + right[3] + gap * (gap * left[0] * share)
    old, new = left[0], right[0]
    better = (new < old if op == "argmin" else new > old) | (np.isnan(new) & ~np.isnan(old))
    wins = better | (((new == old) | np.isnan(new)) & (right[1] < left[1]))
    return np.where(wins, new, old), np.where(wins, right[1], left[1])


def _finish(state: State, dtype: DType) -> Any:
    return state[-1].astype(dtype)


_drivers: dict[Callable[..., Any], Driver] = {each: Driver(each, Options()) for each in (_merge, _finish)}


def _run(function: Callable[..., Any], sample: Any, *args: Any) -> Any:
    """On the host, states are too small to be worth a compile."""
    if is_device_array(sample):
        return _drivers[function].call(args, {})
    with np.errstate(all="ignore"):
        return function(*args)


class Tree(NamedTuple):
    """The three functions of a `dask.array.reduction`, for reductions over the same axes of a grid."""

    reductions: Sequence[Reduction]
    kind: str

    def chunk(self, results: Any, axis: Any, keepdims: bool) -> tuple[State, ...]:
        return tuple(each.state(results) for each in self.reductions)

    def combine(self, blocks: Any, axis: Any, keepdims: bool) -> tuple[State, ...]:
        def merged(op: str, states: Sequence[State]) -> State:
            return functools.reduce(lambda a, b: _run(_merge, a[-1], op, a, b), states)

        by_reduction = zip(self.reductions, zip(*blocks_in(blocks), strict=True), strict=True)
        return tuple(merged(each.op, states) for each, states in by_reduction)

    def aggregate(self, blocks: Any, axis: Any, keepdims: bool) -> tuple[Any, ...]:
        states = zip(self.reductions, self.combine(blocks, axis, keepdims), strict=True)
        return tuple(
            devices.as_chunk(_run(_finish, state[-1], state, each.dtype), self.kind) for each, state in states
        )
