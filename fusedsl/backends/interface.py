"""The one interface between a plan and the device that runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fusedsl.runtime.launching import Allocation, CompileCounts, Launch
from fusedsl.schedule.loops.nest import Nest


class Schedule(Protocol):
    """A frozen dataclass whose fields are ints, bools and strings. It holds no size of a call."""

    def describe(self) -> str:
        """One line, in words."""


class Kernel(Protocol):
    """One launch. Nothing is generated or compiled until it is asked for, and none needs a GPU."""

    @property
    def name(self) -> str: ...

    @property
    def source(self) -> str:
        """numba.cuda Python, or LLVM IR for the CPU."""

    def assembly(self, arch: str | None = None) -> str:
        """PTX, or the CPU's assembly."""

    def resources(self, arch: str | None = None) -> Any:
        """A frozen dataclass of what the real compiler reports."""


class Backend(Protocol):
    """One device. Its arrays have `shape`, `strides` (bytes) and `dtype`: ndarrays or DeviceArrays.

    A back end takes every nest that `schedule.nest` describes, at any size and with any strides,
    in several launches if it must. Scheduling and `kernels` work with no such device present.
    """

    @property
    def device(self) -> str:
        """ "cpu" or "cuda:N"."""

    def choose(self, nest: Nest) -> Schedule:
        """The schedule expected to be fastest. This and `prepare` run for each new shape."""

    def candidates(self, nest: Nest) -> Sequence[Schedule]:
        """Legal schedules worth trying, with the chosen one first."""

    def refusal(self, nest: Nest, schedule: object) -> str | None:
        """Why `schedule`, which may be anything, cannot run `nest`; None if it can."""

    def kernels(self, nest: Nest, schedule: Schedule) -> Sequence[Kernel]: ...

    def prepare(
        self, nest: Nest, schedule: Schedule, results: Sequence[Allocation], counts: CompileCounts
    ) -> Launch:
        """Compile or find the kernels, and bind the sizes. `results` are the nest's last buffers."""

    def empty(self, allocation: Allocation) -> Any:
        """A new array, which may have no elements."""

    def view(
        self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, dtype: np.dtype[Any]
    ) -> Any:
        """The same memory, from `offset` bytes past the first element of `array`."""

    def upload(self, array: np.ndarray[Any, Any]) -> Any:
        """A host array's values on this device, in C order. The caller may then change `array`."""

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        """The values on the host, once all work on them has ended."""
