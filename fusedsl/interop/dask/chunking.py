"""How the axes of a node follow those of its operands, and the chunks that come of that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusedsl.graph.node import Node
from fusedsl.graph.primitives import REDUCTIONS, SCANS, SCATTERS
from fusedsl.graph.symbolic import Shape
from fusedsl.graph.views import IndexMap, is_whole

Cuts: TypeAlias = tuple[int, ...]  # the lengths of the chunks along one axis
Chunks: TypeAlias = tuple[Cuts, ...]
Preference: TypeAlias = tuple[Cuts | None, ...]  # None for an axis that can be cut anywhere
Axes: TypeAlias = tuple[int | None, ...]

LONGEST_CHUNK = 1 << 22  # along an axis for which no argument suggests chunks


class Links(NamedTuple):
    """What a chunk of a node needs of its operands."""

    # Each operand, with the node's axis that each of its own follows. None: all of that axis is needed.
    operands: list[tuple[Node, Axes]]
    uncut: frozenset[int] = frozenset()  # the node's axes that can only be computed whole


def links_of(node: Node) -> Links:
    rank, op = len(node.shape), node.op
    if op in REDUCTIONS:
        kept = iter(range(rank))
        source = node.args[0]
        return Links(
            [(source, tuple(None if a in node.attr else next(kept) for a in range(len(source.shape))))]
        )
    if op in SCANS or op == "concatenate":
        axis = node.attr[0] if op in SCANS else node.attr
        axes = tuple(None if a == axis else a for a in range(rank))
        return Links([(arg, axes) for arg in node.args], frozenset([axis]))
    if op in SCATTERS:
        return Links([(arg, (None,) * len(arg.shape)) for arg in node.args], frozenset([0]))
    if op == "view":
        axes, uncut = _followed(node.attr, node.args[0].shape, node.shape)
        return Links([(node.args[0], axes)], uncut)
    if op == "reshape":
        axes = _kept_by_reshape(node.args[0].shape, node.shape)
        return Links([(node.args[0], axes)], frozenset(range(rank)).difference(axes))
    if op == "update":
        base, patch = node.args
        of_patch, _ = _followed(node.attr, base.shape, patch.shape)
        own = tuple(None if axis is None else a for a, axis in enumerate(of_patch))
        back = tuple(of_patch.index(a) if a in of_patch else None for a in range(len(patch.shape)))
        return Links([(base, own), (patch, back)], frozenset(range(rank)).difference(own))
    if op == "gather":
        source, *indices = node.args
        picked = len(indices[0].shape)
        looked_up = [index for index, axis in zip(indices, node.attr, strict=True) if axis is None]
        return Links(
            [(source, (*node.attr, *range(picked, rank))), *((i, tuple(range(picked))) for i in looked_up)]
        )
    return Links([(arg, _broadcast(arg.shape, rank)) for arg in node.args])


def _broadcast(shape: Shape, rank: int) -> Axes:
    return tuple(None if extent == 1 else axis for axis, extent in enumerate(shape, rank - len(shape)))


def _followed(index_map: IndexMap, source: Shape, shape: Shape) -> tuple[Axes, frozenset[int]]:
    axes = tuple(
        c.steps[0][0] if is_whole(c, n, shape) else None for c, n in zip(index_map, source, strict=True)
    )
    uncut = (a for c, axis in zip(index_map, axes, strict=True) if axis is None for a, _ in c.steps)
    return axes, frozenset(uncut)


def _kept_by_reshape(source: Shape, shape: Shape) -> Axes:
    """An axis survives if its length does, and the number of elements before it."""

    def places(extents: Any) -> list[tuple[int, int]]:
        return [(math.prod(extents[:axis]), extent) for axis, extent in enumerate(extents)]

    new = places(shape)
    return tuple(new.index(place) if place in new and place[1] != 1 else None for place in places(source))


def preferred(node: Node, links: Links, of_operands: Sequence[Preference]) -> Preference:
    """The coarsest chunks that cross no boundary of an operand's, as Dask itself would choose."""
    found: list[set[Cuts]] = [set() for _ in node.shape]
    for (_, axes), preference in zip(links.operands, of_operands, strict=True):
        for axis, cuts in zip(axes, preference, strict=True):
            if axis is not None and cuts is not None:
                found[axis].add(cuts)
    extents: Any = node.shape
    return tuple((extents[a],) if a in links.uncut else _refined(each) for a, each in enumerate(found))


def _refined(options: set[Cuts]) -> Cuts | None:
    if len(options) < 2:
        return next(iter(options), None)
    ends = sorted({end for cuts in options for end in itertools.accumulate(cuts, initial=0)})
    return tuple(stop - start for start, stop in itertools.pairwise(ends)) or (0,)


def settled(shape: Any, preference: Preference, models: Sequence[Chunks]) -> Chunks:
    """With the open choices made, after the example of the arguments' chunks."""
    if None not in preference:
        return preference  # type: ignore[return-value]
    model = next((chunks for chunks in models if tuple(map(sum, chunks)) == shape), None)

    def choice(axis: int) -> Cuts:
        if model:
            return model[axis]
        full, rest = divmod(shape[axis], LONGEST_CHUNK)
        even = (LONGEST_CHUNK,) * full + (rest,) * bool(rest or not full)
        return next((cuts for chunks in models for cuts in chunks if sum(cuts) == shape[axis]), even)

    return tuple(cuts or choice(axis) for axis, cuts in enumerate(preference))


def whole(shape: Iterable[Any]) -> Chunks:
    return tuple((extent,) for extent in shape)


def without_empty_chunks(chunks: Iterable[Iterable[Any]]) -> Chunks:
    return tuple(tuple(int(length) for length in cuts if length) or (0,) for cuts in chunks)
