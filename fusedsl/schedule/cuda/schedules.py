"""The choices that decide a CUDA kernel. None holds a size of the call.

A *team* of threads shares one row. Each member takes `steps` vectors of `vector` elements at a
time, and issues all their loads before it uses the first. What a team takes at a time is a *tile*.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

Storage = Literal["registers", "shared", "stream"]
_SKEWED = ", aligned to memory and not to the row"


@dataclass(frozen=True)
class PointwiseSchedule:
    """Rows are the innermost axis or, if `flat`, the whole nest is one row. A team takes one tile.

    `skew` is as in `RowSchedule`.
    """

    threads: int
    team: int
    vector: int
    steps: int
    flat: bool
    skew: bool = False

    def describe(self) -> str:
        shape = "flat" if self.flat else f"{self.team} to a row"
        tile = _tile(self.steps, self.vector)
        return f"{self.threads} threads, {shape}, each with {tile}{_SKEWED * self.skew}"


@dataclass(frozen=True)
class StencilSchedule:
    """A thread makes `steps` results down by `vector` along, and loads what they share once."""

    threads: int
    team: int  # threads along a row
    vector: int
    steps: int

    def describe(self) -> str:
        patch = f"{self.steps} x {self.vector}"
        return f"{self.threads} threads, {self.team} to a row, each with a patch of {patch} results"


@dataclass(frozen=True)
class ShortRowSchedule:
    """A thread takes `rows` whole rows. A block's rows come and go through shared memory, as vectors."""

    threads: int
    rows: int

    @property
    def rows_per_block(self) -> int:
        return self.threads * self.rows

    def describe(self) -> str:
        rows = f"{self.rows} whole row{'s' * (self.rows > 1)}"
        return f"{self.threads} threads, each with {rows}, staged in shared memory"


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

    team     if it is larger than a block, it is a cluster of blocks, which hold the row in registers
    outer    neighbouring threads, and the lanes of a vector, take neighbouring rows, not
             neighbouring elements of one row
    storage  where a row waits between passes: in "registers" (it is one tile), in "shared" memory,
             or nowhere, so that each pass must "stream" it again
    split    several blocks share each row, and their results are merged in a fixed order
    peel     the row's last, partial tile has code of its own, so the loop tests no bounds
    skew     a row that starts inside a vector is walked from that vector's start, so all others are whole
    """

    threads: int
    team: int
    vector: int
    steps: int
    outer: bool = False
    storage: Storage = "stream"
    split: bool = False
    peel: bool = False
    skew: bool = False

    @property
    def teams(self) -> int:
        """In a block."""
        return max(self.threads // self.team, 1)

    @property
    def cluster(self) -> int:
        """The blocks of a team."""
        return max(self.team // self.threads, 1)

    @property
    def padding(self) -> int:
        """The most places that a walk passes before a row's first element."""
        return self.vector - 1 if self.skew else 0

    @property
    def tile_length(self) -> int:
        """The elements of one row in a tile."""
        return self.team * self.steps * (1 if self.outer else self.vector)

    @property
    def rows_per_block(self) -> int:
        return self.teams * (self.vector if self.outer else 1)

    def describe(self) -> str:
        where = {"registers": "held in registers", "shared": "held in shared memory", "stream": "streamed"}
        return (
            f"{self.threads} threads, {self.team} to each {'outer' if self.outer else 'inner'} row, "
            f"each with {_tile(self.steps, self.vector)}, {where[self.storage]}"
            f"{f' by a cluster of {self.cluster} blocks' if self.cluster > 1 else ''}"
            f"{_SKEWED * self.skew}"
            f"{', last tile apart' if self.peel else ''}"
            f"{', split over blocks' if self.split else ''}"
        )


CudaSchedule = PointwiseSchedule | TransposeSchedule | StencilSchedule | ShortRowSchedule | RowSchedule


def _tile(steps: int, vector: int) -> str:
    things = "element" if vector == 1 else "vector"
    return f"{steps} {things}{'s' if steps > 1 else ''}{f' of {vector}' if vector > 1 else ''}"
