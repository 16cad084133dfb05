"""Copies that a program runs on in place of a call's own arrays.

*Staging* gives it clean copies of host arrays that kernels cannot address, being byte-swapped or packed.
Tracing works with the real arrays, so aliases and views stay as in NumPy. A *private* copy takes the
writes of a run that must leave no mark.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.driver.runner import Runner
from fusedsl.graph.dtypes import native
from fusedsl.graph.program import Program
from fusedsl.runtime.arrays import Spec, needs_staging
from fusedsl.runtime.deferred import Deferred
from fusedsl.runtime.strides import offset_bounds

_ALIGNMENT = 16


def staged(program: Program, inputs: Sequence[Any]) -> list[Any]:
    return _with_copies(inputs, _slots(program, inputs))


def staging_for(program: Program, inputs: Sequence[Any]) -> Callable[[Runner], Runner]:
    """Adapts a runner that was planned for `staged` inputs to arrays with the types and strides of these."""
    slots = _slots(program, inputs)
    written = program.written.intersection(slots)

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


def private_copy(array: Any) -> Any:
    """A copy that any kernel bound to `array` can take in its place: strides and alignment are the same."""
    if type(array) in (Spec, Deferred) or 0 in array.shape:
        return array
    backend = backend_for(array.device)
    low, high = offset_bounds(array.shape, array.strides)
    if array.device != "cpu":  # CPU kernels assume no alignment of what the caller gives
        low -= (array.pointer + low) % _ALIGNMENT
    span = backend.view(array, (high - low + array.dtype.itemsize,), (1,), low, np.dtype(np.uint8))
    return backend.view(span.copy(), array.shape, array.strides, -low, array.dtype)


def with_private_copies(arrays: Sequence[Any], written: Container[int | None]) -> list[Any]:
    return [private_copy(each) if at in written else each for at, each in enumerate(arrays)]
