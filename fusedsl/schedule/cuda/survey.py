"""Reads a nest's strides: which axes are worth walking, and how wide a vector they allow."""

from __future__ import annotations

from collections.abc import Sequence

from fusedsl.schedule.cuda.facts import Traffic, facts_of
from fusedsl.schedule.loops.nest import Geometry, Nest

VECTOR_BYTES = 16
Axes = tuple[int, ...]


def row_axes(geometry: Geometry) -> tuple[Axes, Axes]:
    """The axes across rows and along them, without placeholders."""
    across: list[int] = []
    along: list[int] = []
    for axis, extent in enumerate(geometry.extents):
        if extent > 1:
            (along if geometry.reduced[axis] else across).append(axis)
    return tuple(across), tuple(along)


def varying_accesses(nest: Nest, axes: Axes) -> frozenset[int]:
    accesses = nest.geometry.accesses
    return frozenset(
        [at for at in facts_of(nest.body).accesses for axis in axes if accesses[at].strides[axis]]
    )


def bulk_traffic(nest: Nest) -> list[Traffic]:
    """The accesses that carry most of the data: those that are not broadcast, or least so."""
    extents, accesses = nest.geometry.extents, nest.geometry.accesses
    traffic = facts_of(nest.body).traffic
    sizes = []
    for item in traffic:
        size = 1
        for extent, stride in zip(extents, accesses[item.access].strides, strict=True):
            if stride:
                size *= extent
        sizes.append(size)
    largest = max(sizes)
    return [item for item, size in zip(traffic, sizes, strict=True) if 4 * size > largest]


def vector_limit(geometry: Geometry, item: Traffic, axis: int) -> int:
    """The most elements along `axis` that one aligned access can move."""
    offset, strides = geometry.accesses[item.access]
    if item.masked or strides[axis] != 1:
        return 1
    bits = offset | max(min(geometry.alignments[item.buffer], VECTOR_BYTES) // item.itemsize, 1)
    for other, stride in enumerate(strides):
        if other != axis and geometry.extents[other] > 1:
            bits |= stride
    return bits & -bits


def best_vector(geometry: Geometry, bulk: Sequence[Traffic], axes: Axes, tail_allowed: bool) -> int:
    """The widest vector along the last of `axes` that keeps all of `bulk` coalesced."""
    if not axes:
        return 1
    axis, extent = axes[-1], geometry.extents[axes[-1]]
    moving = (item for item in bulk if geometry.accesses[item.access].strides[axis])
    vector = min((vector_limit(geometry, item, axis) for item in moving), default=1)
    return vector if tail_allowed and len(axes) == 1 else min(vector, extent & -extent)


def vector_refusal(geometry: Geometry, axes: Axes, vector: int, tail_allowed: bool) -> str | None:
    """Accesses that cannot move a whole vector go lane by lane, so only the extent can refuse."""
    extent = geometry.extents[axes[-1]] if axes else 1
    if extent % vector and not (tail_allowed and len(axes) == 1):
        return f"vectors of {vector} do not divide an axis of {extent}"
    return None
