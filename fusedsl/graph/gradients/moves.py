"""The gradients of nodes that move elements: each cotangent goes back to where its element came from."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import INT64
from fusedsl.graph.gradients.cotangents import Cotangent, Rule, Step, Zeros, by_parts, summed
from fusedsl.graph.node import Node
from fusedsl.graph.symbolic import Shape, Size, product
from fusedsl.graph.terms import Term
from fusedsl.graph.views import Coordinate, IndexMap, along, compose, is_whole

Steps = list[dict[int, Size]]  # for each axis of a view's source, the step of each view axis along it


def _replaced(items: Sequence[Any], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at + 1 :])


def _identity(rank: int) -> IndexMap:
    return tuple(map(along, range(rank)))


def sliced(term: Term, axis: int, start: Size, length: Size, step: int = 1) -> Term:
    shape = term.node.shape
    index_map = _replaced(_identity(len(shape)), axis, along(axis, start, step))
    return term.moved("view", _replaced(shape, axis, length), index_map)


def spread(term: Term, shape: Shape, axes: Sequence[int]) -> Term:
    """A view of this shape, in which the term's axes are `axes`, and which repeats along the others."""
    return term.moved("view", shape, tuple(map(along, axes)))


def patched(base: Term, index_map: IndexMap, patch: Term) -> Term:
    node = base.builder.node("update", [base.node, patch.node], base.node.shape, base.dtype, index_map)
    return Term(base.builder, node)


def padded(term: Term, axis: int, start: Size, length: Size, step: Size = 1, filler: int = 0) -> Term:
    """The inverse of `sliced`."""
    shape = _replaced(term.node.shape, axis, length)
    index_map = _replaced(_identity(len(shape)), axis, along(axis, start, step))
    return patched(term.like(filler).stretched(shape), index_map, term)


def counter(builder: Builder, shape: Shape, axis: int) -> Term:
    """Each element's position along `axis`."""
    return spread(Term(builder, builder.node("iota", (), (shape[axis],), INT64)), shape, [axis])


def _dropped(term: Term, steps: Steps, axes: Sequence[int]) -> tuple[Term, Steps]:
    """Sums over these axes, and numbers the others anew."""
    kept = [axis for axis in range(len(term.node.shape)) if axis not in axes]
    renumbered = [{kept.index(axis): by for axis, by in each.items() if axis in kept} for each in steps]
    return summed(term, tuple(sorted(axes))), renumbered


def _off_diagonals(term: Term, steps: Steps) -> Term:
    """Gives a view axis that moves along two of the source's a twin, with zeros where the two differ."""
    seen: set[int] = set()
    for each in steps:
        for axis in [axis for axis in each if axis in seen]:
            rank, shape = len(term.node.shape), (*term.node.shape, term.node.shape[axis])
            on_diagonal = counter(term.builder, shape, axis).equals(counter(term.builder, shape, rank))
            term, each[rank] = on_diagonal.where(spread(term, shape, range(rank)), 0), each.pop(axis)
        seen |= each.keys()
    return term


def _overlaid(term: Term, steps: Steps, at: int) -> tuple[Term, Steps, Size]:
    """Makes one axis of two that move along the source's axis `at`, as windows do. Its start moves too."""
    facts, shape = term.builder.facts, term.node.shape
    short, long = sorted(steps[at], key=lambda axis: facts.peek(shape[axis]))[:2]
    lowest, spans = {}, {}
    for axis in (short, long):
        reach = steps[at][axis] * (shape[axis] - 1)
        lowest[axis], spans[axis] = (reach, -reach) if facts.less(steps[at][axis], 0) else (0, reach)
    length = spans[long] + spans[short] + 1
    wide = padded(term, long, spans[short] - lowest[long], length + spans[short], steps[at][long])
    sheared = Coordinate(spans[short] + lowest[short], tuple(sorted([(long, 1), (short, -steps[at][short])])))
    term = wide.moved("view", _replaced(shape, long, length), _replaced(_identity(len(shape)), long, sheared))
    steps[at][long] = 1
    return *_dropped(term, steps, [short]), lowest[long] + lowest[short]


def _among_zeros(term: Term, shape: Shape, index_map: IndexMap) -> Term:
    """For `x[1::2]`, the axis is made as pairs, so that no element has to divide its position."""
    facts = term.builder.facts
    split: list[Size] = []
    places: list[Coordinate] = []
    for place, extent in zip(index_map, shape, strict=True):
        axis, by = place.steps[0] if place.steps else (0, 1)
        if type(by) is int and by > 1 and facts.equal(term.node.shape[axis] * by, extent):
            split += term.node.shape[axis], by
            places += along(axis), Coordinate(place.start)
        else:
            split.append(extent)
            places.append(place)
    whole = patched(term.like(0).stretched(tuple(split)), tuple(places), term)
    return whole.moved("reshape", shape) if len(split) > len(shape) else whole


def _view(step: Step, _: int) -> Cotangent:
    term, source = step.g.term, step.operands[0].node.shape
    facts, starts = term.builder.facts, [start for start, _ in step.attr]
    steps = [{axis: by for axis, by in moves if not facts.equal(by, 0)} for _, moves in step.attr]
    repeats = [axis for axis in range(len(term.node.shape)) if not any(axis in each for each in steps)]
    term, steps = _dropped(term, steps, repeats)
    term = _off_diagonals(term, steps)
    for at in range(len(steps)):
        while len(steps[at]) > 1:
            term, steps, shift = _overlaid(term, steps, at)
            starts[at] = starts[at] + shift
    index_map = tuple(
        Coordinate(start, tuple(each.items())) for start, each in zip(starts, steps, strict=True)
    )
    pairs, shape = list(zip(index_map, source, strict=True)), term.node.shape
    if not all(is_whole(each, n, shape) if each.steps else facts.equal(n, 1) for each, n in pairs):
        return step.g.mapped(lambda _: _among_zeros(term, source, index_map), Zeros.UNUSED)
    places = {axis: at for at, each in enumerate(steps) for axis in each}
    axes = [places[axis] for axis in range(len(shape))]
    return step.g.mapped(lambda _: term if axes == list(range(len(source))) else spread(term, source, axes))


def _reshape(step: Step, _: int) -> Cotangent:
    return step.g.mapped(lambda term: term.moved("reshape", step.operands[0].node.shape))


def _update(step: Step, position: int) -> Cotangent:
    shape = step.operands[1].node.shape
    if position:
        return step.g.mapped(lambda term: term.moved("view", shape, step.attr))
    return step.g.mapped(
        lambda term: patched(term, step.attr, term.like(0).stretched(shape)), Zeros.UNSELECTED
    )


def _concatenate(step: Step, position: int) -> Cotangent:
    lengths = [piece.node.shape[step.attr] for piece in step.operands]
    return step.g.mapped(lambda term: sliced(term, step.attr, sum(lengths[:position]), lengths[position]))


def _counted_axis(index: Node) -> int | None:
    """The axis along which an index is 0, 1, 2..., if it is so."""
    index_map = _identity(len(index.shape))
    while index.op == "view":
        index, index_map = index.args[0], compose(index.attr, index_map)
    if index.op != "iota" or index_map[0].start != 0 or [by for _, by in index_map[0].steps] != [1]:
        return None
    return index_map[0].steps[0][0]


def _gather_without_scatter(step: Step) -> Cotangent | None:
    """Where each element of the source can be picked only once, and finds out by a comparison.

    So it is with `x[np.arange(n), labels]` and `x[np.argmax(y)]`. Other gathers give None.
    """
    source, *indices = step.operands
    builder, shape, picked = source.builder, source.node.shape, indices[0].node.shape
    places = {_counted_axis(index.node): at for at, index in enumerate(indices)}
    coordinates = []
    for axis, extent in enumerate(picked):
        if axis in places and builder.facts.equal(extent, shape[places[axis]]):
            coordinates.append(along(places[axis]))
        elif builder.facts.equal(extent, 1):
            coordinates.append(Coordinate(0))
        else:
            return None
    index_map = (*coordinates, *map(along, range(len(indices), len(shape))))
    result = step.g.mapped(lambda term: term.moved("view", shape, index_map))
    for at, index in enumerate(indices):
        if along(at) not in coordinates:
            is_picked = index.moved("view", shape, tuple(coordinates)).equals(counter(builder, shape, at))
            result = result.only(is_picked, Zeros.UNSELECTED)
    return result


def _gather(step: Step, _: int) -> Cotangent:
    if direct := _gather_without_scatter(step):
        return direct
    source, *indices = step.operands
    shape, picked, rank = source.node.shape, step.y.node.shape, len(indices[0].node.shape)
    places = [spread(index, picked, range(rank)) for index in indices]
    bins, *others = *places, *(counter(source.builder, picked, axis) for axis in range(rank, len(picked)))
    for place, extent in zip(others, shape[1:], strict=True):
        bins = bins * extent + place

    def totals(part: Term) -> Term:
        return part.scattered("scatter_sum", bins, product(shape)).moved("reshape", shape) + 0.0

    return step.g.mapped(functools.partial(by_parts, totals), Zeros.UNSELECTED)


def _of_bins(totals: Term, bins: Term) -> Term:
    """For each element, what its bin holds."""
    index = bins.apply("maximum", 0).cast(INT64).node
    return Term(bins.builder, bins.builder.node("gather", [totals.node, index], index.shape, totals.dtype))


def _scatter_sum(step: Step, _: int) -> Cotangent:
    bins, _values = step.operands
    return step.g.mapped(lambda term: _of_bins(term, bins)).unless(bins < 0, Zeros.UNSELECTED)


def _scatter_max(step: Step, _: int) -> Cotangent:
    bins, values = step.operands
    loses = (bins < 0) | (values < _of_bins(step.y, bins))
    winners = loses.where(0, values.like(1)).scattered("scatter_sum", bins, step.y.node.shape[0])
    return step.g.mapped(lambda term: _of_bins(term / winners.apply("maximum", 1), bins)).unless(loses)


RULES: dict[str, Rule] = {
    "view": _view,
    "reshape": _reshape,
    "update": _update,
    "concatenate": _concatenate,
    "gather": _gather,
    "scatter_sum": _scatter_sum,
    "scatter_max": _scatter_max,
}
