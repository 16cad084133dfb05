"""Joining, splitting and repeating arrays, all as index arithmetic."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from fusedsl.graph.trees import leaves_of
from fusedsl.tracing.arrays import as_array, common_order, current, fresh, read, term_of
from fusedsl.tracing.numbers import as_size, force, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules.creation import positions
from fusedsl.tracing.rules.indexing import gather
from fusedsl.tracing.rules.table import RULES, axis_of, deliver, fusable, integer, known_values, listed, rule
from fusedsl.tracing.session import NotFusable
from fusedsl.tracing.terms import Term

MAX_PIECES = 64  # every element tests which piece it is in, so past this a copy is quicker


def cut(array: Any, axis: int, start: Any = None, stop: Any = None, step: Any = None) -> Any:
    return array[(*[slice(None)] * axis, slice(start, stop, step))]


@rule(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    pieces = [as_array(each) for each in arrays]
    if axis is None:
        pieces, axis = [np.ravel(piece) for piece in pieces], 0
    if len(pieces) > MAX_PIECES:
        raise NotFusable(f"it joins more than {MAX_PIECES} arrays")
    if not pieces[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis, shape = axis_of(axis, pieces[0].ndim), list(pieces[0].shape)
    for piece in pieces[1:]:
        if piece.ndim != len(shape) or any(n != shape[at] for at, n in enumerate(piece.shape) if at != axis):
            shapes = " and ".join(str(tuple(map(peek, each.shape))) for each in (pieces[0], piece))
            raise ValueError(
                f"all the input array dimensions except for the concatenation axis must match exactly, but got {shapes}"
            )
        shape[axis] = shape[axis] + piece.shape[axis]
    kind = fusable(np.result_type(*(piece.dtype for piece in pieces)) if dtype is None else dtype)
    if not all(np.can_cast(piece.dtype, kind, casting) for piece in pieces):
        raise TypeError(f"Cannot cast array data to {kind!r} according to the rule {casting!r}")
    session = current()
    nodes = [read(piece).cast(kind).node for piece in pieces]
    node = session.node("concatenate", nodes, tuple(map(as_size, shape)), kind, axis)
    return deliver(fresh(Term(session, node), common_order(pieces, len(shape))), out)


@rule(np.stack)
def stack(arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Any:
    pieces = [as_array(each) for each in arrays]
    if any(piece.shape != pieces[0].shape for piece in pieces):
        raise ValueError("all input arrays must have the same shape")
    return concatenate([np.expand_dims(piece, axis) for piece in pieces], axis, out, **options)


@rule(np.hstack)
def hstack(tup: Any, **options: Any) -> Any:
    pieces = [np.atleast_1d(as_array(each)) for each in tup]
    return concatenate(pieces, int(pieces[0].ndim > 1), **options)


RULES[np.vstack] = lambda tup, **options: concatenate([np.atleast_2d(as_array(x)) for x in tup], 0, **options)
RULES[np.dstack] = lambda tup: concatenate([np.atleast_3d(as_array(x)) for x in tup], 2)
RULES[np.column_stack] = lambda tup: concatenate(
    [x if np.ndim(x) > 1 else as_array(x).reshape(-1, 1) for x in tup], 1
)
RULES[np.append] = lambda arr, values, axis=None: concatenate([arr, values], axis)


def _split(evenly: bool, ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    extent = ary.shape[axis]
    if is_number(indices_or_sections):
        sections = int(force(indices_or_sections))
        if sections <= 0:
            raise NotFusable("it asks for no sections")
        size, extra = extent // sections, force(extent % sections)
        if evenly and extra:
            raise ValueError("array split does not result in an equal division")
        edges = [at * size + min(at, extra) for at in range(1, sections)]
    else:
        edges = listed(indices_or_sections)
    return [cut(ary, axis_of(axis, ary.ndim), *ends) for ends in itertools.pairwise([0, *edges, None])]


RULES[np.split], RULES[np.array_split] = functools.partial(_split, True), functools.partial(_split, False)
RULES[np.hsplit] = lambda ary, indices_or_sections: _split(True, ary, indices_or_sections, int(ary.ndim > 1))
if hasattr(np, "unstack"):
    RULES[np.unstack] = lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0))


@rule(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(np.ravel(a), shift, 0).reshape(a.shape)
    shifts, axes = listed(shift), listed(axis)
    if 1 not in (len(shifts), len(axes)) and len(shifts) != len(axes):
        raise ValueError("shape mismatch: `shift` and `axis` cannot be broadcast together")
    totals: dict[int, Any] = {}
    for at in range(max(len(shifts), len(axes))):
        along = axis_of(axes[at % len(axes)], a.ndim)
        totals[along] = totals.get(along, 0) + integer(shifts[at % len(shifts)])
    result = a
    for along, total in totals.items():
        if a.shape[along] != 0:
            edge = -total % a.shape[along]
            result = concatenate([cut(result, along, edge), cut(result, along, 0, edge)], along)
    return fresh(read(result), a._order)


def _repeated(array: Any, axis: int, count: Any, *, inner: bool) -> Any:
    """Repeat each element along `axis` (inner), or the whole axis."""
    shape = list(array.shape)
    stretched = [*shape[: axis + inner], count, *shape[axis + inner :]]
    shape[axis] = shape[axis] * count
    return fresh(read(np.broadcast_to(np.expand_dims(array, axis + inner), stretched).reshape(shape)))


@rule(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if not is_number(repeats):
        raise NotFusable("its counts are an array")
    array, axis = (np.ravel(a), 0) if axis is None else (as_array(a), axis)
    return _repeated(array, axis_of(axis, array.ndim), integer(repeats), inner=True)


@rule(np.tile)
def tile(A: Any, reps: Any) -> Any:
    counts, array = [integer(count) for count in listed(reps)], as_array(A)
    result = np.copy(array[(*[None] * (len(counts) - array.ndim), ...)])
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        result = result if count == 1 else _repeated(result, axis, count, inner=False)
    return result


def _pairs(value: Any, rank: int) -> list[tuple[Any, Any]]:
    """A (before, after) pair for each axis, from any form that `pad` takes."""
    value = known_values(value).tolist() if is_proxy(value) and value.ndim else value
    rows = [
        listed(row) if not is_proxy(row) else [row]
        for row in (value if type(value) in (list, tuple) else [value])
    ]
    if all(type(row) not in (list, tuple) for row in (value if type(value) in (list, tuple) else [value])):
        rows = [leaves_of(rows)]
    if type(value) is dict or len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise NotFusable("this form of widths or values is not covered")
    return [(rows[axis % len(rows)][0], rows[axis % len(rows)][-1]) for axis in range(rank)]


def _margins(array: Any, axis: int, before: Any, after: Any, mode: str) -> list[Any] | None:
    """Both margins as views, where they are no wider than the array."""
    extent, skipped = array.shape[axis], int(mode == "reflect")
    if mode == "edge":
        ends = (cut(array, axis, 0, 1), before), (cut(array, axis, -1), after)
        return [
            np.broadcast_to(end, (*array.shape[:axis], width, *array.shape[axis + 1 :]))
            for end, width in ends
        ]
    if max(before, after) > extent - skipped:
        return None
    if mode == "wrap":
        return [cut(array, axis, extent - before), cut(array, axis, 0, after)]
    inner = (
        cut(array, axis, skipped, skipped + before),
        cut(array, axis, extent - skipped - after, extent - skipped),
    )
    return [np.flip(each, axis) for each in inner]


def _periodic(array: Any, axis: int, before: Any, after: Any, mode: str) -> Any:
    extent = array.shape[axis]
    period = {"wrap": extent, "symmetric": 2 * extent, "reflect": max(2 * extent - 2, 1)}[mode]
    phase = (positions(before + extent + after) - before) % period
    index = np.where(phase < extent, phase, period - phase - (mode == "symmetric"))
    return np.moveaxis(gather(np.moveaxis(array, axis, 0), [read(index)]), 0, axis)


@rule(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Any:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric") or (
        mode != "constant" and constant_values is not None
    ):
        raise NotFusable(f"mode={mode!r} is not covered")
    result, fills = array, _pairs(0 if constant_values is None else constant_values, array.ndim)
    for axis, widths in enumerate(_pairs(pad_width, array.ndim)):
        before, after = map(integer, widths)
        if before < 0 or after < 0:
            raise ValueError("index can't contain negative values")
        if before == 0 and after == 0:
            continue
        if mode == "constant":
            shapes = [(*result.shape[:axis], width, *result.shape[axis + 1 :]) for width in (before, after)]
            values = [fresh(term_of(as_array(value), array.dtype)) for value in fills[axis]]
            margins: Any = [
                np.broadcast_to(value, shape) for value, shape in zip(values, shapes, strict=True)
            ]
        elif result.shape[axis] == 0:
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
        else:
            margins = _margins(result, axis, before, after, mode)
        result = (
            concatenate([margins[0], result, margins[1]], axis)
            if margins
            else _periodic(result, axis, before, after, mode)
        )
    return fresh(read(result), array._order)


@rule(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    result = as_array(a)
    if n == 0:
        return result
    if n < 0 or not result.ndim:
        raise ValueError(
            "diff takes an order that is not negative, and input that is at least one dimensional"
        )
    axis = axis_of(axis, result.ndim)
    edge = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
    pieces = [as_array(each) for each in (prepend, result, append) if each is not None]
    if len(pieces) > 1:
        result = concatenate([each if each.ndim else np.broadcast_to(each, edge) for each in pieces], axis)
    for _ in range(n):
        result = (np.not_equal if result.dtype == bool else np.subtract)(
            cut(result, axis, 1), cut(result, axis, 0, -1)
        )
    return result


@rule(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    axes = [axis_of(each, f.ndim) for each in (range(f.ndim) if axis is None else listed(axis))]
    steps = list(spacings or [1.0]) * (len(axes) if len(spacings) < 2 else 1)
    if (
        len(steps) != len(axes)
        or any(np.ndim(step) for step in steps)
        or edge_order not in (1, 2)
        or f.dtype == bool
    ):
        raise NotFusable("its spacing is not uniform")
    values = f.astype(float) if f.dtype.kind in "iu" else f
    results = []
    for along, step in zip(axes, steps, strict=True):
        if values.shape[along] < edge_order + 1:
            raise ValueError("Shape of array too small to calculate a numerical gradient")
        head = [cut(values, along, at, at + 1) for at in range(edge_order + 1)]
        tail = [cut(values, along, -at - 1, -at or None) for at in reversed(range(edge_order + 1))]
        if edge_order == 1:
            first, last = (head[1] - head[0]) / step, (tail[1] - tail[0]) / step
        else:
            first = -1.5 / step * head[0] + 2.0 / step * head[1] + -0.5 / step * head[2]
            last = 0.5 / step * tail[0] + -2.0 / step * tail[1] + 1.5 / step * tail[2]
        middle = (cut(values, along, 2) - cut(values, along, 0, -2)) / (2.0 * step)
        results.append(concatenate([first, middle, last], along, dtype=values.dtype, casting="unsafe"))
    return results[0] if len(results) == 1 else tuple(results)
