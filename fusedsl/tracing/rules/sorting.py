"""Sorts and medians. Short rows go through a sorting network, in registers, and a library takes long ones."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import INT32, widened
from fusedsl.graph.terms import Term
from fusedsl.tracing.arrays import as_array, fresh, read
from fusedsl.tracing.numbers import force, is_number, peek
from fusedsl.tracing.rules import library
from fusedsl.tracing.rules.creation import positions
from fusedsl.tracing.rules.table import along_axis, axes_of, axis_of, listed, rule, sample
from fusedsl.tracing.session import NotFusable

MAX_SORTED = 32  # a network for this many has 191 exchanges


def _exchanges(count: int) -> Iterator[tuple[int, int]]:
    """The pairs of Batcher's odd-even merge sort."""
    run = 1
    while run < count:
        for gap in (run >> halvings for halvings in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                for low in range(start, min(start + gap, count - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap
        run *= 2


def _in_order(terms: list[Term]) -> list[Term]:
    """For terms with no NaN. What nothing reads is never computed, so a median costs less than a sort."""
    terms = list(terms)
    for low, high in _exchanges(len(terms)):
        a, b = terms[low], terms[high]
        terms[low], terms[high] = (b < a).where(b, a), (b < a).where(a, b)
    return terms


def _is_short(array: Any, axes: tuple[int, ...]) -> bool:
    length = math.prod(array.shape[axis] for axis in axes)
    return array.dtype.kind in "iuf" and array.size != 0 and bool(axes) and length <= MAX_SORTED


def _elements(array: Any, axes: tuple[int, ...]) -> list[Term]:
    """A term for each place along `axes`, which keep a length of 1."""
    places = [
        [slice(at, at + 1) for at in range(force(extent))] if axis in axes else [slice(None)]
        for axis, extent in enumerate(array.shape)
    ]
    return [read(array[key]).cast(widened(array.dtype)) for key in itertools.product(*places)]


def _sorted_along(array: Any, axis: int) -> Any:
    terms = _elements(array, (axis,))
    place = read(along_axis(positions(len(terms)), axis, array.ndim)).cast(INT32)
    is_float = array.dtype.kind == "f"
    result, *others = _in_order([x.is_nan().where(math.inf, x) for x in terms] if is_float else terms)
    for at, term in enumerate(others, 1):
        result = place.equals(at).where(term, result)
    if is_float:
        numbers = functools.reduce(operator.add, (x.equals(x).cast(INT32) for x in terms))
        result = (place < numbers).where(result, math.nan)
    return fresh(result.cast(array.dtype).stretched(array._shape), array._order)


@rule(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    array = np.ravel(as_array(a)) if axis is None else as_array(a)
    # A network may swap 0.0 and -0.0, which a stable sort leaves as they are.
    is_stable = array.dtype.kind == "f" and (stable or kind not in (None, "quicksort"))
    if not array.ndim or is_stable or not _is_short(array, (along := axis_of(axis or 0, array.ndim),)):
        return library.sorted_by_library(np.sort, a, axis, kind, stable=stable)
    np.sort(sample(array), kind=kind, stable=stable)  # for its errors
    return _sorted_along(array, along)


@rule(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    """A sorted row is partitioned at every place."""
    array = np.ravel(as_array(a)) if axis is None else as_array(a)
    if not array.ndim or not _is_short(array, (along := axis_of(axis or 0, array.ndim),)):
        raise NotFusable(f"it is given no real rows of at most {MAX_SORTED} elements")
    length = array.shape[along]
    if not all(is_number(k) and type(peek(k)) is int and -length <= k < length for k in listed(kth)):
        raise NotFusable("its places are not integers within the row")
    return _sorted_along(array, along)


@rule(np.median)
def median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    array = as_array(a)
    if not array.ndim or not _is_short(array, axes := axes_of(axis, array.ndim)):
        return library.median_by_library(np.median, array, axis, keepdims=keepdims)
    terms, dtype = _elements(array, axes), np.median(sample(array)).dtype
    middle = [x.cast(widened(dtype)) for x in _in_order(terms)[(len(terms) - 1) // 2 : len(terms) // 2 + 1]]
    result = (middle[0] if len(middle) == 1 else (middle[0] + middle[1]) * 0.5) + 0.0
    if array.dtype.kind == "f":
        result = functools.reduce(operator.or_, map(Term.is_nan, terms)).where(math.nan, result)
    kept = fresh(result.cast(dtype), array._order)
    if keepdims:
        return kept
    dropped: Any = np.squeeze(kept, axes)
    return fresh(read(dropped), dropped._order, scalar=True)
