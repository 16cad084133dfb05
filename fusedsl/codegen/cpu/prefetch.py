"""Asks for memory before the loop needs it."""

from __future__ import annotations

from fusedsl.codegen.cpu.function import Size
from fusedsl.codegen.cpu.scope import Scope
from fusedsl.graph.primitives import ITEMSIZE
from fusedsl.schedule.cpu.costs import CACHE_LINE
from fusedsl.schedule.cpu.passes import Pass
import os

AHEAD_BYTES = int(os.environ.get("AHEAD", 2048))
LOC = int(os.environ.get("LOC", 3))
NLOC = int(os.environ.get("NLOC", 2))
TILED_AHEAD_BYTES = int(os.environ.get("TAHEAD", 512))


def prefetch_ahead(point: Scope, sweep: Pass) -> None:
    frame, program = point.frame, point.frame.program
    if not program.loops.prefetch or (point.mask and not program.masked_only):
        return
    sweeps, loops = program.passes.sweeps, program.loops
    for access in program.prefetched:
        dtype = point.dtype(access)
        itemsize = ITEMSIZE[dtype]
        ahead: Size = (TILED_AHEAD_BYTES if loops.across else AHEAD_BYTES) // itemsize
        locality = LOC
        if sweep is not sweeps[0] and not loops.split:
            if loops.across or not NLOC:
                continue
            ahead, locality = point.stride(access, frame.axes.outer[-1]), NLOC
        pointer = frame.memory.advance(point.pointer(access), dtype, ahead)
        for lane in range(0, point.lanes, CACHE_LINE // itemsize):
            frame.memory.prefetch(frame.memory.advance(pointer, dtype, lane), locality)
