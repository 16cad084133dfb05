"""Measures the two roofs of a roofline, with kernels that do little else."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.driver.tuning.trials import time_launches
from fusedsl.runtime.launching import Allocation, CompileCounts
from fusedsl.schedule.loops.nest import Access, Body, Buffer, Geometry, Nest, Store, Value

_CHAINS, _LINKS = 8, 8  # independent chains hide the latency of each operation
_CPU_POINTS, _GPU_POINTS = 1 << 19, 1 << 24
_MAX_STREAMED_BYTES = 1 << 28
_BYTES_PER_POINT = 8


class Roofs(NamedTuple):
    bytes_per_second: float
    operations_per_second: float  # float32, with no FMA, as the user's arithmetic runs


def measure_roofs(device: str, traffic: int) -> Roofs:
    """Bandwidth is measured on as many bytes as the segment moves, so that the same caches serve both."""
    streamed = max(2, min(traffic, _MAX_STREAMED_BYTES) // _BYTES_PER_POINT)
    computed, busy = _CPU_POINTS if device == "cpu" else _GPU_POINTS, _chains(_CHAINS, _LINKS)
    operations = computed * sum(bool(value.args) for value in busy.values)
    return Roofs(
        _BYTES_PER_POINT * streamed / _seconds(_chains(1, 0), streamed, device),
        operations / _seconds(busy, computed, device),
    )


def _chains(count: int, links: int) -> Body:
    """The sum of `count` chains, each of which starts at `x + k` and takes `links` steps of `* x + x`."""
    values = [Value("load", "float32", attr=0)]

    def emit(op: str, *args: int, attr: str | None = None) -> int:
        values.append(Value(op, "float32", args, attr))
        return len(values) - 1

    ends = [emit("add", 0, emit("constant", attr=repr(start + 1.0))) for start in range(count)]
    for _ in range(links):
        ends = [emit("add", emit("multiply", end, 0), 0) for end in ends]
    total = ends.pop()
    for end in ends:
        total = emit("add", total, end)
    buffers = Buffer("float32", "x"), Buffer("float32", "out")
    return Body(buffers, (0, 1), (), tuple(values), (Store(1, total, "point"),))


def _seconds(body: Body, points: int, device: str) -> float:
    backend, dense = backend_for(device), Access(0, (1,))
    nest = Nest(body, Geometry((points,), (False,), (dense, dense), (16, 16), points))
    array = Allocation((points,), (4,), np.dtype(np.float32))
    launch = backend.prepare(nest, backend.choose(nest), [array], CompileCounts())
    (x,) = launch(backend.empty(array._replace(zeroed=True)))  # Untouched zeros may all be one page.
    return time_launches([launch], lambda: [x], device)[0]
