"""Boolean indexing of ndarrays.

NumPy tests each element of a mask with a branch, which the processor mostly gets wrong, and is slow over
rows too. To list the positions and take those is several times as quick.
"""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

MIN_ROWS, MIN_ELEMENTS = 64, 4096  # of a mask that picks rows, and of one that picks elements
CHUNK = 1 << 15  # of the mask, whose positions then stay in the caches
SAMPLE, LONG_RUN = 1024, 16  # NumPy copies a run of true elements as a whole


def selected(array: Array, mask: Array) -> Array:
    """`array[mask]`, where the mask is known to fit."""
    least = MIN_ROWS if array.ndim > mask.ndim else MIN_ELEMENTS
    if mask.size < least or not (array.size and array.flags.c_contiguous and mask.flags.c_contiguous):
        return array[mask]
    rows, flat = array.reshape(mask.size, *array.shape[mask.ndim :]), mask.ravel()
    if rows.ndim == 1 and _has_long_runs(flat):
        return array[mask]
    if mask.size <= CHUNK:
        return rows.take(flat.nonzero()[0], 0)
    result, filled = np.empty((np.count_nonzero(flat), *rows.shape[1:]), array.dtype), 0
    for start in range(0, mask.size, CHUNK):
        (positions,) = flat[start : start + CHUNK].nonzero()
        # In its default mode, `take` would go by way of a buffer.
        rows[start:].take(positions, 0, result[filled : filled + len(positions)], "clip")
        filled += len(positions)
    return result


def _has_long_runs(mask: Array) -> bool:
    sample = mask[len(mask) // 2 :][:SAMPLE]
    return bool(np.count_nonzero(sample[1:] != sample[:-1]) * LONG_RUN < SAMPLE)
