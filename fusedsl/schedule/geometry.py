"""Puts one call's loops in memory order, and merges those that every access allows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from operator import mul

from fusedsl.schedule.nest import Access, Body, Geometry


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
    axes = [axis for axis in zip(extents, reduced, strides, strict=True) if axis[0] > 1]
    if not _is_in_memory_order(axes):
        voters = _voters(body, accesses)
        for moved in range(1, len(axes)):
            _sift(axes, moved, voters)
    merged = axes[:1]
    for extent, folded, steps in axes[1:]:
        outer_extent, outer_folded, outer_steps = merged[-1]
        if folded == outer_folded and outer_steps == tuple([step * extent for step in steps]):
            merged[-1] = outer_extent * extent, folded, steps
        else:
            merged.append((extent, folded, steps))
    present = {folded for _, folded, _ in merged}
    for folded in (True, False) if any(reduced) else (False,):
        if folded not in present:
            merged.insert(0, (1, folded, (0,) * len(offsets)))
    final_extents, final_reduced, by_axis = zip(*merged, strict=True)
    final = tuple(map(Access, offsets, zip(*by_axis, strict=True)))
    lasts = [extent - 1 for extent in final_extents]
    reach = max([abs(offset) + sum(map(mul, map(abs, steps), lasts)) for offset, steps in final])
    return Geometry(final_extents, final_reduced, final, alignments, reach + displacement)


def _is_in_memory_order(axes: list[tuple[int, bool, tuple[int, ...]]]) -> bool:
    """The usual case, in which no access would vote for a change."""
    for outer, inner in combinations(axes, 2):
        for a, b in zip(outer[2], inner[2], strict=True):
            if a and abs(a) < abs(b):
                return False
    return True


def _voters(body: Body, accesses: Sequence[Sequence[int]]) -> list[int]:
    """Accesses to memory, from those that span the most axes; among equals, stores go first."""
    stores = {store.access for store in body.stores}
    in_memory = [at for at, buffer in enumerate(body.accesses) if buffer is not None]
    return sorted(in_memory, key=lambda at: (accesses[at][1:].count(0), at not in stores))


def _sift(axes: list[tuple[int, bool, tuple[int, ...]]], moved: int, voters: list[int]) -> None:
    """Move an axis outward past those with smaller strides. The first access that has both decides."""
    steps, place = axes[moved][2], moved
    for earlier in reversed(range(moved)):
        other = axes[earlier][2]
        voter = next((at for at in voters if steps[at] and other[at]), None)
        if voter is not None:
            if abs(steps[voter]) <= abs(other[voter]):
                break
            place = earlier
    axes.insert(place, axes.pop(moved))
