"""The arrays of a planned program, and where a node's elements lie in them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fusedsl.graph.dtypes import DType, part_of
from fusedsl.graph.symbolic import Shape, Size
from fusedsl.schedule.loops.indices import Affine, Index, combine


@dataclass(frozen=True, eq=False)
class Memory:
    """An array that exists while a program runs."""

    name: str
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    device: str
    slot: int | None = None  # its number among the program's inputs
    zeroed: bool = False

    @property
    def itemsize(self) -> int:
        """Of the real elements that kernels address."""
        return part_of(self.dtype).itemsize


class Place(NamedTuple):
    """Where a node's elements lie."""

    memory: Memory
    strides: Shape  # in the memory's real elements
    offset: Size = 0

    @classmethod
    def whole(cls, memory: Memory) -> Place:
        return cls(memory, tuple(stride // memory.itemsize for stride in memory.strides))

    def position(self, index: Index, part: int) -> Affine:
        return combine(self.offset + part, zip(index, self.strides, strict=True))
