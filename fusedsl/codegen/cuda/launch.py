"""What the runtime needs in order to compile and launch the kernels of one nest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fusedsl.support.lazy import cached_property


class Parameter(NamedTuple):
    """One argument of a kernel. `dtype` is the signature's: uint16 for halves, uint8 for bool.

    buffer, scratch  a pointer to `dtype`: the nest's buffer, or the scratch buffer, number `value`
    scalar           the nest's scalar number `value`
    size             the number `value` itself
    """

    kind: Literal["buffer", "scratch", "scalar", "size"]
    dtype: str
    value: int


@dataclass
class KernelLaunch:
    name: str
    key: str  # decides the compiled code; free of sizes and of the user's names
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int  # dynamic
    launch_bounds: int
    parameters: tuple[Parameter, ...]
    generate: Callable[[], str] = field(repr=False, compare=False)
    cluster: int = 1  # blocks that run together, and reach each other's shared memory

    @cached_property
    def source(self) -> str:
        """A Python module that defines the undecorated function `name`."""
        return self.generate()


class Scratch(NamedTuple):
    """Memory that only the launches of one call use. It is aligned to 16 bytes."""

    dtype: str
    size: int  # in elements
    zeroed: bool = False  # the launches need it so
    left_zeroed: bool = False  # and leave it so, ready for the next call on the same stream


class LaunchSequence(NamedTuple):
    scratch: tuple[Scratch, ...]
    launches: tuple[KernelLaunch, ...]
