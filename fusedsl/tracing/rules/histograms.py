"""Counting into bins."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedsl.graph.dtypes import FLOAT64, INT32, INT64, DType
from fusedsl.graph.ranges import is_always_below
from fusedsl.tracing.arrays import as_array, current, read
from fusedsl.tracing.numbers import as_size, compute, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.creation import linspace, positions
from fusedsl.tracing.rules.scatters import flat_index, scattered
from fusedsl.tracing.rules.searching import searchsorted
from fusedsl.tracing.rules.table import (
    along_axis,
    fusable,
    integer,
    is_known,
    known_values,
    rule,
    sample,
    steered_rule,
    unless,
)
from fusedsl.tracing.session import NotFusable

MIN_TALLIED_BYTES = 1 << 16  # from here on, it pays to count each of the 256 values and then bin those


def _totals(bins: Any, weights: Any, count: Any) -> Any:
    """Counts as int64, or the float64 sums of the weights. An element whose bin is negative is left out."""
    if current().executor.deferrer:
        raise NotFusable("Dask has a way of its own")
    if weights is None:
        return scattered("scatter_sum", bins, as_array(1), count)
    if weights.shape != bins.shape or not np.can_cast(weights.dtype, FLOAT64):
        raise NotFusable("its weights are not real numbers, one for each element")
    return scattered("scatter_sum", bins, weights.astype(FLOAT64), count) + 0.0


def bincount(x: Any, weights: Any, length: int) -> Any:
    """`np.bincount`, once its length is known."""
    return np.bincount(x, weights, length)


@rule(bincount)
def _bincount(x: Any, weights: Any, length: Any) -> Any:
    bins = x.astype(INT64)
    if not is_always_below(current(), read(bins).node, 2**63):
        bins = unless(bins < 0, "'list' argument must have no negative elements", bins)
    return _totals(bins, None if weights is None else as_array(weights), length)


@steered_rule(np.bincount)
def _bincount_of_any_length(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    if not is_proxy(x) or current().executor.deferrer or x.ndim != 1 or not np.can_cast(x.dtype, np.intp):
        raise NotFusable
    if not is_number(minlength) or type(peek(minlength)) is bool or integer(minlength) < 0 or x.size == 0:
        raise NotFusable
    length = integer(minlength)
    if not is_always_below(current(), read(x).cast(INT64).node, as_size(length)) and (
        length == 0 or np.any(x >= length)
    ):
        length = max(int(x.max()) + 1, 1)
    return x._session.dispatch(bincount, (x, weights, length), {})


class Binned(NamedTuple):
    edges: Any
    index: Any  # of each element's bin, where `is_inside`
    is_inside: Any


def _by_search(x: Any, edges: Any) -> Binned:
    count = edges.shape[0] - 1
    index = searchsorted(edges, x, "right") - 1 - (x == edges[-1])
    return Binned(edges, index, (index >= 0) & (index < count))


def _between(x: Any, bins: Any) -> Binned:
    edges = as_array(bins)
    if edges.ndim != 1 or edges.shape[0] < 2 or edges.dtype.kind not in "iuf":
        raise NotFusable("its bins are no vector of edges")
    if is_known(edges) and not np.all(known_values(edges)[:-1] <= known_values(edges)[1:]):
        raise NotFusable("its edges do not increase")
    found = _by_search(x, edges)
    if is_known(edges):
        return found
    return found._replace(index=unless(np.any(edges[:-1] > edges[1:]), "`bins` must increase", found.index))


def _is_divisible(first: Any, last: Any, count: int, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        edges = np.linspace(first, last, count + 1, dtype=dtype)
    return bool(np.all(edges[:-1] < edges[1:]) and np.isfinite(edges).all())


@functools.cache
def _refuses_empty_bins() -> bool:
    """Early versions of NumPy 2 accept a range that is too narrow for its bins."""
    try:
        np.histogram_bin_edges([1, 1 + 2.0**-52], 4)
    except ValueError:
        return True
    return False


def _limits(x: Any, given: Any) -> tuple[Any, Any]:
    if given is None:
        first, last = (end.astype(x.dtype if x.dtype.kind == "f" else FLOAT64) for end in (x.min(), x.max()))
        first = unless(~(np.isfinite(first) & np.isfinite(last)), "autodetected range is not finite", first)
        return np.where(first == last, first - 0.5, first), np.where(first == last, last + 0.5, last)
    ends = [end if is_number(end) else as_array(end) for end in given]
    if len(ends) != 2 or not all(map(is_number, ends)):
        raise NotFusable("its range is not two numbers")
    return (ends[0] - 0.5, ends[1] + 0.5) if ends[0] == ends[1] else (ends[0], ends[1])


def _equal_bins(x: Any, count: Any, first: Any, last: Any, dtype: DType) -> Binned:
    """An estimate is off by at most one bin, and the edges beside it, worked out as `linspace` does, say."""
    kind = np.result_type(sample(first), sample(last), 1.0)
    if not is_proxy(first) and not compute(_is_divisible, first, last, count, dtype):
        raise NotFusable("its range is empty, infinite, or too narrow for its bins")
    edges, step = linspace(first, last, count + 1, retstep=True, dtype=dtype)
    start = first if is_proxy(first) else compute(kind.type, first)
    value = x.astype(np.result_type(x.dtype, dtype))
    place = np.minimum(np.floor((value.astype(kind) - start) / step), count - 1)
    below, above = ((at * step + start).astype(dtype) for at in (place, place + 1))
    place = np.where(value < below, place - 1, np.where(value >= above, place + 1, place))
    index = np.clip(place.astype(INT32 if count < 2**31 else INT64), 0, count - 1)
    return Binned(edges, index, (value >= edges[0]) & (value <= edges[-1]))


def _data(x: Any) -> Any:
    array = as_array(x)
    if array.dtype.kind not in "iuf" or array.dtype == np.float16 or array.size == 0 or not array.ndim:
        raise NotFusable("it is given no integers, and no floats of 32 bits or more")
    return array


def _bin_count(bins: Any) -> Any:
    if not isinstance(peek(bins), int | np.integer) or not 1 <= bins < 2**24:
        raise NotFusable("its number of bins is no positive integer that float32 holds")
    return integer(bins)


@rule(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    x, masses = _data(a), None if weights is None else as_array(weights)
    if masses is not None and masses.dtype.kind != "f":
        raise NotFusable("NumPy rounds sums of weights that are no floats")
    limits = _limits(x, range) if is_number(bins) else ()
    tally = None
    if masses is None and x.itemsize == 1 and x.size >= MIN_TALLIED_BYTES:
        tally, x = _totals(x.view(np.uint8).astype(INT32), None, 256), positions(256).astype(x.dtype)
    if limits:
        dtype = fusable(np.result_type(*map(sample, limits), x.dtype, 1.0))
        edges, index, is_inside = _equal_bins(x, _bin_count(bins), *limits, dtype)
        if range is not None:
            is_inside = (x >= limits[0]) & (x <= limits[1])
        elif _refuses_empty_bins():
            edges = unless(np.any(edges[:-1] >= edges[1:]), "Too many bins for data range", edges)
    else:
        edges, index, is_inside = _between(x, bins)
    index, count = np.where(is_inside, index, -1), edges.shape[0] - 1
    totals = _totals(index, masses, count) if tally is None else scattered("scatter_sum", index, tally, count)
    totals = totals if masses is None else totals.astype(masses.dtype)
    return totals / np.diff(edges).astype(FLOAT64) / totals.sum() if density else totals, edges


def _binned(x: Any, bins: Any, given: Any) -> Binned:
    if not is_number(bins):
        return _between(x, bins)
    count, (first, last) = _bin_count(bins), _limits(x, given)
    if given is None:  # nothing refuses edges that coincide, and only a search gets those right
        return _by_search(x, linspace(first, last, count + 1))
    return _equal_bins(x, count, first, last, np.result_type(sample(first), sample(last), 1.0))


def _grid(
    columns: Sequence[Any], bins: Any, ranges: Any, density: Any, weights: Any
) -> tuple[Any, list[Any]]:
    ranges = [None] * len(columns) if ranges is None else ranges
    if not len(bins) == len(ranges) == len(columns) or any(
        each.shape != columns[0].shape[:1] for each in columns
    ):
        raise NotFusable("its coordinates, bins and ranges do not match")
    edges, indices, insides = zip(*map(_binned, columns, bins, ranges), strict=True)
    shape = [each.shape[0] - 1 for each in edges]
    flat = flat_index([index.astype(INT64) for index in indices], shape)
    flat = np.where(functools.reduce(np.logical_and, insides), flat, -1)
    totals = _totals(flat, None if weights is None else as_array(weights), math.prod(shape))
    grid = totals.astype(FLOAT64).reshape(shape)
    if density:
        for axis, each in enumerate(edges):
            grid = grid / along_axis(np.diff(each), axis, len(edges))
        grid = grid / totals.sum()
    return grid, list(edges)


@rule(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if not is_proxy(sample) or sample.ndim != 2:
        raise NotFusable("it is given no matrix")
    columns = list(_data(sample).T)
    return _grid(columns, [bins] * len(columns) if is_number(bins) else bins, range, density, weights)


@rule(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    columns = _data(x), _data(y)
    dtype = np.result_type(*(each.dtype for each in columns))
    bins = [bins, bins] if is_number(bins) or len(bins) > 2 else bins
    grid, edges = _grid([each.astype(dtype) for each in columns], bins, range, density, weights)
    return grid, *edges


@rule(np.digitize)
def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    edges, side = as_array(bins), "left" if right else "right"
    if edges.ndim != 1 or edges.dtype.kind not in "iuf" or edges.shape[0] < 2:
        raise NotFusable("its bins are no vector of edges")
    if is_known(edges) and np.all(known_values(edges)[:-1] <= known_values(edges)[1:]):
        return searchsorted(edges, x, side)
    falls, rises = np.any(edges[:-1] > edges[1:]), np.any(edges[:-1] < edges[1:])
    falls = unless(falls & rises, "bins must be monotonically increasing or decreasing", falls)
    count = searchsorted(np.where(falls, edges[::-1], edges), x, side)
    return np.where(falls, edges.shape[0] - count, count)[()]
