"""Look-ups in a sorted table, by a binary search that is unrolled into gathers."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusedsl.graph.dtypes import FLOAT64, INT64
from fusedsl.graph.terms import Term
from fusedsl.support.walks import reachable
from fusedsl.support.words import words
from fusedsl.tracing.arrays import as_array, fresh, may_leave_to_numpy, read
from fusedsl.tracing.numbers import compute, force
from fusedsl.tracing.rules.indexing import gather
from fusedsl.tracing.rules.table import fusable, rule
from fusedsl.tracing.session import NotFusable

MIN_SWEPT_KEYS = 2048
MAX_SEARCHED_ANYWAY = 16  # entries, in a table of `searchsorted`
_SAMPLES = 16
# What these make of sweeps is mostly a sweep too.
_SMOOTH = words("""
    add subtract multiply divide negative sqrt exp log power minimum maximum cast where equal less less_equal
    view reshape copy iota input
""")


def _is_sweep(array: Any) -> bool:
    if type(array) is not np.ndarray or array.size < _SAMPLES or array.dtype.kind not in "iuf":
        return False
    samples = array.flat[:: array.size // _SAMPLES].tolist()
    return bool(samples == sorted(samples) and samples[0] < samples[-1])


def _refuse_sweep(keys: Any) -> None:
    """As in resampling. NumPy looks for each key beside the one before, and kernels search afresh."""
    if not may_leave_to_numpy(keys) or keys.ndim != 1 or keys.size < MIN_SWEPT_KEYS:
        return
    session = keys._session
    nodes = reachable([read(keys).node], lambda node: (each for each in node.args if each.shape))
    sources = [node for node in nodes if node.op in ("iota", "input")]
    if not sources or any(node.op not in _SMOOTH for node in nodes):
        return
    for node in sources:
        if node.op == "input":
            is_sweep = session.recorder.read(_is_sweep, session.slots.sources[node.attr[0]])
            if not session.recorder.guard_value(is_sweep, "the keys of a search are in another order"):
                return
    raise NotFusable("its keys ascend, which makes NumPy's search quicker")


def _count_before(table: Any, keys: Any, *, ties: bool) -> Any:
    """How many entries come before each key, where NaN comes last. Both have one type."""
    (length,) = table.shape
    count = fresh(Term.number(keys._session, 0, INT64).stretched(keys._shape))
    for bit in reversed(range(force(compute(int.bit_length, length)))):
        probe = np.minimum(count + (1 << bit), length)
        entry = gather(table, [read(probe - 1)])
        if ties:
            passes = (entry <= keys) | np.isnan(keys)
        else:
            passes = (entry < keys) | (np.isnan(keys) & ~np.isnan(entry))
        count = np.where(passes, probe, count)
    return count


@rule(np.searchsorted)
def searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    table, keys = as_array(a), as_array(v)
    dtype = fusable(np.promote_types(table.dtype, keys.dtype))
    if table.ndim != 1 or side not in ("left", "right") or dtype.kind not in "biuf":
        raise NotFusable("it searches no vector of real numbers")
    if table.size > MAX_SEARCHED_ANYWAY:
        _refuse_sweep(keys)
    count = _count_before(table.astype(dtype), keys.astype(dtype), ties=side == "right")
    return fresh(read(count), scalar=True)


@rule(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    operands = [as_array(each) for each in (x, xp, fp, *(end for end in (left, right) if end is not None))]
    if any(each.dtype.kind not in "biuf" for each in operands) or any(each.ndim for each in operands[3:]):
        raise NotFusable("it is given more than real numbers")
    points, knots, heights, *ends = (each.astype(FLOAT64) for each in operands)
    if knots.ndim != 1 or knots.shape != heights.shape or knots.shape[0] == 0:
        raise NotFusable("its table is not two vectors of one length")
    _refuse_sweep(operands[0])
    last = knots.shape[0] - 1
    if last == 0:
        values = heights[0]
    else:
        start = np.clip(_count_before(knots, points, ties=True) - 1, 0, last - 1)
        x0, x1, y0, y1 = (gather(each, [read(start + at)]) for each in (knots, heights) for at in (0, 1))
        slope = (y1 - y0) / (x1 - x0)
        # An infinite height gives NaN from one end of its piece, so the other end is tried.
        values = slope * (points - x0) + y0
        values = np.where(np.isnan(values), slope * (points - x1) + y1, values)
        values = np.where((np.isnan(values) & (y0 == y1)) | (points == x0), y0, values)
        values = np.where(np.isnan(points), points, np.where(points == knots[-1], heights[-1], values))
    values = np.where(points < knots[0], heights[0] if left is None else ends[0], values)
    values = np.where(points > knots[-1], heights[-1] if right is None else ends[-1], values)
    return fresh(read(values), scalar=True)
