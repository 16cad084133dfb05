"""Host arrays that kernels cannot address, being byte-swapped or packed: a program runs on clean copies.

Only the run sees the copies. Tracing works with the real arrays, so aliases and views stay as in NumPy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusedsl.driver.executor import Runner
from fusedsl.graph.dtypes import native
from fusedsl.graph.program import Program
from fusedsl.runtime.arrays import needs_staging


def staged(program: Program, inputs: Sequence[Any]) -> list[Any]:
    return _with_copies(inputs, _slots(program, inputs))


def staging_for(program: Program, inputs: Sequence[Any]) -> Callable[[Runner], Runner]:
    """Adapts a runner that was planned for `staged` inputs to arrays with the types and strides of these."""
    slots = _slots(program, inputs)
    written = {slot for piece in program.pieces for slot, _ in piece.writes}.intersection(slots)

    def run_on_copies(run: Runner, given: Sequence[Any]) -> tuple[Any, ...]:
        copies = _with_copies(given, slots)
        try:
            return run(copies)
        finally:
            for slot in written:
                given[slot][...] = copies[slot]

    return lambda run: functools.partial(run_on_copies, run) if slots else run


def _slots(program: Program, inputs: Sequence[Any]) -> list[int]:
    return [slot for slot in program.arrays if needs_staging(inputs[slot])]


def _with_copies(inputs: Sequence[Any], slots: Sequence[int]) -> list[Any]:
    copies = list(inputs)
    for slot in slots:
        copies[slot] = inputs[slot].astype(native(inputs[slot].dtype), order="K")
    return copies
