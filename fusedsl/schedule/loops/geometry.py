"""Puts one call's loops in memory order, and merges those that every access allows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import combinations
from operator import mul

from fusedsl.schedule.loops.nest import Access, Body, Geometry

Loop = tuple[int, tuple[int, ...], bool]  # its extent, each access's stride, and whether it is reduced


def simplified_geometry(
    body: Body,
    extents: Sequence[int],
    reduced: Sequence[bool],
    accesses: Sequence[Sequence[int]],
    alignments: tuple[int, ...],
    displacement: int,
) -> Geometry:
    """Each access is its offset, then a stride for each axis. Gathers add at most `displacement`."""
    offsets, *strides = zip(*accesses, strict=True)
    axes: list[Loop] = [axis for axis in zip(extents, strides, reduced, strict=True) if axis[0] > 1]
    if not _is_in_memory_order(axes):
        voters = _voters(body, accesses)
        for moved in range(1, len(axes)):
            _sift(axes, moved, voters)
    return geometry_of(axes, any(reduced), offsets, alignments, displacement)


def ordered(geometry: Geometry, direction: int) -> Geometry:
    """For one loop, whose points must be taken from the first (1) or from the last (-1)."""
    last = geometry.extents[0] - 1
    backwards = (Access(offset + last * stride, (-stride,)) for offset, (stride,) in geometry.accesses)
    return geometry._replace(
        accesses=geometry.accesses if direction > 0 else tuple(backwards), is_ordered=True
    )


def geometry_of(
    axes: Iterable[Loop], folds: bool, offsets: Sequence[int], alignments: tuple[int, ...], displacement: int
) -> Geometry:
    """For loops that are in order already. A nest that `folds` needs a reduced axis, if only of extent 1."""
    loops = merged(axes)
    present = {folded for _, _, folded in loops}
    for folded in (True, False) if folds else (False,):
        if folded not in present:
            loops.insert(0, (1, (0,) * len(offsets), folded))
    extents, by_axis, reduced = zip(*loops, strict=True)
    accesses = tuple(map(Access, offsets, zip(*by_axis, strict=True)))
    lasts = [extent - 1 for extent in extents]
    reach = max([abs(offset) + sum(map(mul, map(abs, steps), lasts)) for offset, steps in accesses])
    return Geometry(extents, reduced, accesses, alignments, reach + displacement)


def merged(axes: Iterable[Loop]) -> list[Loop]:
    """Without axes of extent 1, and with neighbours joined where every access allows."""
    loops: list[Loop] = []
    for extent, steps, folded in axes:
        if extent != 1:
            if loops and loops[-1][1:] == (tuple([step * extent for step in steps]), folded):
                extent *= loops.pop()[0]
            loops.append((extent, steps, folded))
    return loops


def _is_in_memory_order(axes: list[Loop]) -> bool:
    """The usual case, in which no access would vote for a change."""
    for outer, inner in combinations(axes, 2):
        for a, b in zip(outer[1], inner[1], strict=True):
            if a and abs(a) < abs(b):
                return False
    return True


def _voters(body: Body, accesses: Sequence[Sequence[int]]) -> list[int]:
    """Accesses to memory, from those that span the most axes; among equals, stores go first."""
    stores = {store.access for store in body.stores}
    in_memory = [at for at, buffer in enumerate(body.accesses) if buffer is not None]
    return sorted(in_memory, key=lambda at: (accesses[at][1:].count(0), at not in stores))


def _sift(axes: list[Loop], moved: int, voters: list[int]) -> None:
    """Move an axis outward past those with smaller strides. The first access that has both decides."""
    steps, place = axes[moved][1], moved
    for earlier in reversed(range(moved)):
        other = axes[earlier][1]
        voter = next((at for at in voters if steps[at] and other[at]), None)
        if voter is not None:
            if abs(steps[voter]) <= abs(other[voter]):
                break
            place = earlier
    axes.insert(place, axes.pop(moved))
