"""Measures the two roofs of a roofline, with fused functions that do little else."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusedsl.function import fuse
from fusedsl.runtime.backend import Allocation, backend_for
from fusedsl.tuning.trials import time_launches

_CHAINS, _LINKS = 4, 16  # independent chains hide the latency of each operation
_ARITHMETIC_POINTS = {True: 1 << 18, False: 1 << 22}  # on a CPU, and on a GPU
_MAX_STREAMED_BYTES = 1 << 28


class Roofs(NamedTuple):
    bytes_per_second: float
    operations_per_second: float  # float32, with no FMA, as the user's arithmetic runs


@fuse
def _stream(x: Any) -> Any:
    return x + 1


@fuse
def _arithmetic(x: Any) -> Any:
    chains = [x + start for start in range(1, _CHAINS + 1)]
    for _ in range(_LINKS):
        chains = [chain * x + x for chain in chains]
    return sum(chains[1:], chains[0])


def measure_roofs(device: str, traffic: int) -> Roofs:
    """Bandwidth is measured on as many bytes as the segment moves, so that the same caches serve both."""

    def seconds(function: Any, points: int) -> float:
        zeros = backend_for(device).empty(Allocation((points,), (4,), np.dtype(np.float32), zeroed=True))
        x = _stream(zeros)  # Untouched zeros may all be one page of memory.
        function(x)
        return time_launches([function], lambda: [x], device)[0]

    streamed, computed = max(2, min(traffic, _MAX_STREAMED_BYTES) // 8), _ARITHMETIC_POINTS[device == "cpu"]
    operations = computed * (2 * _CHAINS * (_LINKS + 1) - 1)
    return Roofs(8 * streamed / seconds(_stream, streamed), operations / seconds(_arithmetic, computed))
