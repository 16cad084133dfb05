"""Reads a nest's strides: which axes are worth walking, and how wide a vector they allow."""

from __future__ import annotations

from collections.abc import Sequence

from fusedsl.schedule.cuda.facts import Traffic, facts_of
from fusedsl.schedule.cuda.masks import masked_run
from fusedsl.schedule.loops.nest import Geometry, Nest

VECTOR_BYTES = 16
WORD_BYTES = 4
MIN_SKEWED_ROW = 256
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


def _aligned_elements(geometry: Geometry, item: Traffic) -> int:
    return max(min(geometry.alignments[item.buffer], VECTOR_BYTES) // item.itemsize, 1)


def vector_limit(nest: Nest, item: Traffic, axis: int) -> int:
    """The most elements along `axis` that one aligned access can move."""
    geometry = nest.geometry
    offset, strides = geometry.accesses[item.access]
    if strides[axis] != 1:
        return 1
    bits = offset | _aligned_elements(geometry, item) | (item.masked and masked_run(nest, item.access, axis))
    for other, stride in enumerate(strides):
        if other != axis and geometry.extents[other] > 1:
            bits |= stride
    return bits & -bits


def skewed_limit(nest: Nest, item: Traffic, axis: int) -> int:
    """The same for rows that are walked from where the vectors of the first bulk access start."""
    geometry, leader = nest.geometry, _skew_leader(nest, axis)
    own = geometry.accesses[item.access]
    if leader is None or item.masked or own.strides[axis] != 1:
        return 1
    theirs = geometry.accesses[leader.access]
    bits = (own.offset - theirs.offset) | _aligned_elements(geometry, item)
    for extent, a, b in zip(geometry.extents, own.strides, theirs.strides, strict=True):
        bits |= (a - b) * (extent > 1)
    return bits & -bits


def _skew_leader(nest: Nest, axis: int) -> Traffic | None:
    return next(
        (item for item in bulk_traffic(nest) if nest.geometry.accesses[item.access].strides[axis]), None
    )


def best_vector(nest: Nest, bulk: Sequence[Traffic], axes: Axes, tail_allowed: bool) -> int:
    """The widest vector along the last of `axes` that keeps all of `bulk` coalesced."""
    if not axes:
        return 1
    axis, extent = axes[-1], nest.geometry.extents[axes[-1]]
    moving = (item for item in bulk if nest.geometry.accesses[item.access].strides[axis])
    vector = min((vector_limit(nest, item, axis) for item in moving), default=1)
    return vector if tail_allowed and len(axes) == 1 else min(vector, extent & -extent)


def skewed_vector(nest: Nest, axes: Axes, vector: int) -> int | None:
    """A wider vector than `vector` that skewed rows allow, where that is worth their ragged ends."""
    if len(axes) != 1 or nest.geometry.extents[axes[0]] < MIN_SKEWED_ROW:
        return None
    bulk, accesses = bulk_traffic(nest), nest.geometry.accesses
    moving = [item for item in facts_of(nest.body).traffic if accesses[item.access].strides[axes[0]]]
    itemsize = max(item.itemsize for item in bulk)
    # An operand that all rows share can then only be read lane by lane.
    if vector * itemsize >= (VECTOR_BYTES // 2 if all(item in bulk for item in moving) else WORD_BYTES):
        return None
    wider = min((skewed_limit(nest, item, axes[0]) for item in moving if item in bulk), default=1)
    return wider if wider > vector else None


def skew_refusal(nest: Nest, axes: Axes, vector: int) -> str | None:
    leader = _skew_leader(nest, axes[0]) if len(axes) == 1 and vector > 1 else None
    if leader is None or skewed_limit(nest, leader, axes[0]) < vector:
        return "only vectors along one dense axis of an aligned array can be skewed"
    return None


def vector_refusal(geometry: Geometry, axes: Axes, vector: int, tail_allowed: bool) -> str | None:
    """Accesses that cannot move a whole vector go lane by lane, so only the extent can refuse."""
    extent = geometry.extents[axes[-1]] if axes else 1
    if extent % vector and not (tail_allowed and len(axes) == 1):
        return f"vectors of {vector} do not divide an axis of {extent}"
    return None
