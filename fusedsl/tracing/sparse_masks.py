"""Finds the masks that pick so little of a large host array that NumPy, which skips the rest, is quicker."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusedsl.tracing.arrays import current, may_leave_to_numpy
from fusedsl.tracing.numbers import peek
from fusedsl.tracing.proxy import Proxy
from fusedsl.tracing.rules.scatters import SPARSE_SHARE
from fusedsl.tracing.sites import current_site

MIN_COUNTED = 1 << 18  # elements of an array, for its mask to be worth counting
MIN_LINE = 16  # elements under each of a mask's, for it to count as picking rows or columns
SPARSE_SHARE_OF_ELEMENTS = 128  # for each one that is picked
SPARSE_SHARE_BY_ROW = 3  # the same, where each row is reduced
MAX_SPARSE_SHARE = 8  # the same, where the picked ones must be counted anyway
# What an earlier call has found of the selection on a line.
_SPARSE, _BY_ROW = "a selection has proved sparse", "the rows of a selection are each reduced"


def _is_large(array: Any) -> bool:
    return type(array) is Proxy and may_leave_to_numpy(array) and bool(array.size >= MIN_COUNTED)


def picks_few(array: Any, mask: Any) -> bool:
    """A mask that is at hand is sampled in each call."""
    session = current()
    if not _is_large(array) or array._storage.real is None or type(mask) is not Proxy or mask.device != "cpu":
        return False
    if (is_by_row := _is_marked(_BY_ROW)) and session.contents(mask._storage).op != "input":
        session.flush()
    if mask._storage.real is None or session.contents(mask._storage).op != "input":
        return False
    session.require_unwritten(mask._storage)
    share = SPARSE_SHARE if MIN_LINE * mask.size <= array.size else SPARSE_SHARE_OF_ELEMENTS
    share = SPARSE_SHARE_BY_ROW if is_by_row else share
    is_sparse = session.recorder.read(_is_sparse, session.outside.recipes.array(mask), share)
    return bool(session.recorder.guard_value(is_sparse, "a mask picks another share of its array"))


def _is_sparse(mask: np.ndarray[Any, Any], share: int) -> bool:
    """A long mask is judged by a few runs of it."""
    step = len(mask) // 8
    runs = [mask[at : at + step // 32] for at in range(step // 2, len(mask), step)] if step > 4096 else [mask]
    return bool(share * sum(map(np.count_nonzero, runs)) < sum(run.size for run in runs))


def was_sparse(array: Any) -> bool:
    return _is_large(array) and _is_marked(_SPARSE)


def note_share(picked: Proxy, dense: Proxy, location: str) -> None:
    """After work at full size. If little of that was wanted, later calls pick first."""
    if MAX_SPARSE_SHARE * peek(picked.size) < peek(dense.size) >= MIN_COUNTED:
        picked._session.recorder.history[_SPARSE, location] = True


def note_row_reduction(dense: Proxy, mask: Proxy, location: str) -> None:
    """Kernels reduce the rows that are not picked too, so later calls work out the mask first."""
    if max(MIN_LINE * peek(mask.size), MIN_COUNTED) <= peek(dense.size):
        dense._session.recorder.history[_BY_ROW, location] = True


def _is_marked(finding: str) -> bool:
    recorder = current().recorder
    is_marked = recorder.read(dict.__contains__, recorder.history, (finding, current_site().location))
    return bool(recorder.guard_value(is_marked, finding))
