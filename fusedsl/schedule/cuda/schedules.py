"""The choices that decide a CUDA kernel. None holds a size of the call.

A *team* of threads shares one row. Each member takes `steps` vectors of `vector` elements at a
time, and issues all their loads before it uses the first. What a team takes at a time is a *tile*.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

Storage = Literal["registers", "shared", "stream"]


@dataclass(frozen=True)
class PointwiseSchedule:
    """Rows are the innermost axis or, if `flat`, the whole nest is one row. A team takes one tile."""

    threads: int
    team: int
    vector: int
    steps: int
    flat: bool

    def describe(self) -> str:
        shape = "flat" if self.flat else f"{self.team} to a row"
        return f"{self.threads} threads, {shape}, each with {_tile(self.steps, self.vector)}"


@dataclass(frozen=True)
class TransposeSchedule:
    """Square tiles pass through shared memory, so that both reads and writes are coalesced."""

    kind: ClassVar[str] = "transpose"

    threads: int
    edge: int
    vector: int

    def describe(self) -> str:
        return f"{self.threads} threads, {self.edge} x {self.edge} tiles, vectors of {self.vector}"


@dataclass(frozen=True)
class RowSchedule:
    """For reductions, normalisations and scans.

    outer    neighbouring threads, and the lanes of a vector, take neighbouring rows, not
             neighbouring elements of one row
    storage  where a row waits between passes: in "registers" (it is one tile), in "shared" memory,
             or nowhere, so that each pass must "stream" it again
    split    several blocks share each row, and a second launch merges their results in order
    peel     the row's last, partial tile has code of its own, so the loop tests no bounds
    """

    threads: int
    team: int
    vector: int
    steps: int
    outer: bool = False
    storage: Storage = "stream"
    split: bool = False
    peel: bool = False

    @property
    def tile_length(self) -> int:
        """The elements of one row in a tile."""
        return self.team * self.steps * (1 if self.outer else self.vector)

    @property
    def rows_per_block(self) -> int:
        return self.threads // self.team * (self.vector if self.outer else 1)

    def describe(self) -> str:
        where = {"registers": "held in registers", "shared": "held in shared memory", "stream": "streamed"}
        return (
            f"{self.threads} threads, {self.team} to each {'outer' if self.outer else 'inner'} row, "
            f"each with {_tile(self.steps, self.vector)}, {where[self.storage]}"
            f"{', last tile apart' if self.peel else ''}"
            f"{', split over blocks' if self.split else ''}"
        )


CudaSchedule = PointwiseSchedule | TransposeSchedule | RowSchedule


def _tile(steps: int, vector: int) -> str:
    things = "element" if vector == 1 else "vector"
    return f"{steps} {things}{'s' if steps > 1 else ''}{f' of {vector}' if vector > 1 else ''}"
