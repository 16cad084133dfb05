"""Parts a geometry into what shapes a kernel's code, and the numbers that are passed to it."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from fusedsl.schedule.cuda.facts import facts_of
from fusedsl.schedule.cuda.masks import steady_indices
from fusedsl.schedule.cuda.survey import Axes, skewed_limit, vector_limit
from fusedsl.schedule.loops.nest import Nest

# Loop counters may run a tile past their end, and must still fit.
MAX_NARROW_INDEX = (1 << 31) - (1 << 20)

# A size's own name, or what it is, and the access and axis that it belongs to.
Label = str | tuple[str, int, int]


class Pattern(NamedTuple):
    """How an access moves. A stride is 0, 1, or `SHARED + a` for the parameter of access `a`."""

    access: int
    has_offset: bool
    strides: tuple[int, ...]
    vectorised: bool


SHARED = 2


class Layout(NamedTuple):
    """Axes are numbered afresh: first those across rows, then those along them."""

    across: int
    along: int
    patterns: tuple[Pattern, ...]
    ragged: bool  # a row may end inside a vector
    sure_steps: int  # the first steps of every tile, which no thread needs to test against the row's end
    index_type: str  # int32 or int64


class Sizes:
    """The size parameters of one launch."""

    def __init__(self, largest: int) -> None:
        self.index = "int32" if largest < MAX_NARROW_INDEX else "int64"
        self.entries: list[tuple[Label, str, int]] = []

    def add(self, label: Label, number: int) -> None:
        self.entries.append((label, self.index, number))

    def add_divisor(self, name: str, number: int) -> None:
        multiplier, shift = magic_numbers(number, 32 if self.index == "int32" else 64)
        self.add(name, number)
        self.entries.append((f"{name}_magic", f"u{self.index}", multiplier))
        self.add(f"{name}_shift", shift)

    def add_extents(self, extents: tuple[int, ...], axes: Axes, first: int) -> None:
        """What a kernel needs to take a flat index over `axes` apart."""
        for number in range(1, len(axes)):
            self.add_divisor(f"extent{first + number}", extents[axes[number]])


def magic_numbers(divisor: int, bits: int) -> tuple[int, int]:
    """(m, s) such that n // divisor == (n * m // 2**bits + n) >> s, for all n below 2**(bits - 1)."""
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << bits) // divisor + 1, shift


def describe_accesses(
    nest: Nest, axes: Axes, vectorised: Collection[int], sizes: Sizes
) -> tuple[Pattern, ...]:
    """Accesses with equal strides share a parameter, and so the arithmetic on it."""
    owners: dict[tuple[int, int], int] = {}
    patterns = []
    for access in facts_of(nest.body).accesses:
        offset, strides = nest.geometry.accesses[access]
        codes = []
        for number, axis in enumerate(axes):
            stride = strides[axis]
            if stride == 0 or stride == 1:
                codes.append(stride)
                continue
            owner = owners.setdefault((number, stride), access)
            if owner == access:
                sizes.add(("stride", access, number), stride)
            codes.append(SHARED + owner)
        if offset:
            sizes.add(("offset", access, 0), offset)
        patterns.append(Pattern(access, offset != 0, tuple(codes), access in vectorised))
    return tuple(patterns)


def vectorised_accesses(nest: Nest, axes: Axes, vector: int, skew: bool = False) -> list[int]:
    """The accesses that can move `vector` elements along the last of `axes` at once.

    The access of an index is among them if its first lane can stand for the others.
    """
    if vector == 1:
        return []
    limit = skewed_limit if skew else vector_limit
    moving = [item.access for item in facts_of(nest.body).traffic if limit(nest, item, axes[-1]) >= vector]
    return (
        moving
        if skew or not facts_of(nest.body).has_masks
        else moving + steady_indices(nest, axes[-1], vector)
    )
