"""Measures the two roofs of a roofline, with kernels that do little else."""

from __future__ import annotations

from typing import NamedTuple

from fusedsl.backends import backend_for
from fusedsl.driver.templates import Templates
from fusedsl.driver.tuning.trials import time_launches
from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import FLOAT32
from fusedsl.graph.terms import Term
from fusedsl.runtime.launching import Allocation, CompileCounts
from fusedsl.schedule.fusion.controls import Controls

_CHAINS, _LINKS = 8, 8  # independent chains hide the latency of each operation
_CPU_POINTS, _GPU_POINTS = 1 << 19, 1 << 24
_MAX_STREAMED_BYTES = 1 << 28
_BYTES_PER_POINT = 8


class Roofs(NamedTuple):
    bytes_per_second: float
    operations_per_second: float  # float32, with no FMA, as the user's arithmetic runs


def measure_roofs(device: str, traffic: int) -> Roofs:
    computed, operations = _CPU_POINTS if device == "cpu" else _GPU_POINTS, _CHAINS * (2 * _LINKS + 2) - 1
    return Roofs(
        measure_bandwidth(device, traffic),
        operations * computed / _seconds(_CHAINS, _LINKS, computed, device),
    )


def measure_bandwidth(device: str, traffic: int) -> float:
    """On as many bytes as the segment moves, so that the same caches serve both."""
    streamed = max(2, min(traffic, _MAX_STREAMED_BYTES) // _BYTES_PER_POINT)
    return _BYTES_PER_POINT * streamed / _seconds(1, 0, streamed, device)


def _seconds(chains: int, links: int, points: int, device: str) -> float:
    """To sum the chains, each of which starts at `x + k` and takes `links` steps of `* x + x`."""
    zeros = backend_for(device).empty(Allocation((points,), (4,), FLOAT32, zeroed=True))
    builder = Builder()
    x = Term(builder, builder.new_array(zeros, "x"))
    ends = [x + (start + 1) for start in range(chains)]
    for _ in range(links):
        ends = [end * x + x for end in ends]
    builder.end_piece([(sum(ends[1:], ends[0]).node, None)])
    run = Templates(builder.finish(device), Controls()).sized([zeros], 0, {}, None).compile(CompileCounts())
    touched = run([zeros])  # Untouched zeros may all be one page.
    return time_launches([run], lambda: [touched], device)[0]
