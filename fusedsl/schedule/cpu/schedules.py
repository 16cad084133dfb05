"""The schedules of a CPU kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fusedsl.schedule.loops.nest import Body


@dataclass(frozen=True)
class LoopSchedule:
    """Vectors run along the rows, and are folded at each row's end, or across them, a row to a lane."""

    vector_axis: int
    across: bool = False
    unroll: int = 1  # registers per value
    split: bool = False  # a row is cut into several tasks, and each pass is a phase of its own
    tiled: bool = False  # across only: a few steps of many vectors at a time, so memory is read in order
    row_tile: int = 1  # rows, or vectors of rows, reduced together, so that they share loads
    save: bool = False  # costly values are kept from one pass to the next
    prefetch: bool = False
    stream: bool = False  # non-temporal stores
    turned: bool = False  # across only: short dense rows are transposed in registers, and not gathered

    def describe(self) -> str:
        direction = "across rows, on" if self.across else "along"
        notes = {
            "split over tasks": self.split,
            "tiles in memory order": self.tiled,
            "rows turned in registers": self.turned,
            f"{self.row_tile} rows at a time": self.row_tile > 1,
            "costly values saved": self.save,
            "prefetch": self.prefetch,
            "non-temporal stores": self.stream,
        }
        head = f"vectors x{self.unroll} {direction} axis {self.vector_axis}"
        return ", ".join([head, *(note for note, holds in notes.items() if holds)])


@dataclass(frozen=True)
class TransposeSchedule:
    """Inputs that are dense along `tile_axis` are turned in registers, a tile at a time."""

    kind: ClassVar[str] = "transpose"

    vector_axis: int
    tile_axis: int
    unroll: int = 1
    prefetch: bool = False
    stream: bool = False

    def describe(self) -> str:
        notes = {"prefetch": self.prefetch, "non-temporal stores": self.stream}
        head = (
            f"tiles turned from axis {self.tile_axis}, vectors x{self.unroll} along axis {self.vector_axis}"
        )
        return ", ".join([head, *(note for note, holds in notes.items() if holds)])


CpuSchedule = LoopSchedule | TransposeSchedule


class Axes(NamedTuple):
    """Tasks divide the outer axes, and a pass runs over the swept ones."""

    vector: int
    outer: tuple[int, ...]
    swept: tuple[int, ...]

    @property
    def neighbour(self) -> int | None:
        """The axis along which the rows of a `row_tile` follow one another."""
        return max((axis for axis in self.outer if axis != self.vector), default=None)


def arrange_axes(body: Body, reduced: tuple[bool, ...], vector_axis: int, across: bool) -> Axes:
    rank = len(reduced)
    if body.kind != "pointwise":
        swept = tuple(axis for axis in range(rank) if reduced[axis])
    elif not across:
        swept = (vector_axis,)
    else:
        # Sweeping the axis outside the last lets values that depend on the last alone be hoisted.
        swept = tuple(range(vector_axis + 1, rank)) or (vector_axis - 1,)
    return Axes(vector_axis, tuple(axis for axis in range(rank) if axis not in swept), swept)
