"""Carries an index through a reshape, without dividing wherever the loops allow."""

from __future__ import annotations

from fusedsl.graph.symbolic import Shape, Size, product
from fusedsl.schedule.loops.draft import Draft
from fusedsl.schedule.loops.indices import ZERO, Affine, Axis, Index, combine, is_within, row_major


class AxisWasSplit(Exception):
    """A loop axis was split to follow a reshape. Indices made before that are out of date."""


def reshaped_index(at: Index, shape: Shape, source: Shape, draft: Draft) -> Index:
    """The index in `source` of the element that lies at `at` in `shape`."""
    facts = draft.facts
    ours, theirs = ([a for a, n in enumerate(side) if not facts.equal(n, 1)] for side in (shape, source))
    index = [ZERO] * len(source)
    while ours:
        # The shortest runs of trailing axes that hold as many elements on both sides.
        own, other = [ours.pop()], [theirs.pop()]
        while not facts.equal(
            *(sizes := (product(shape[a] for a in own), product(source[a] for a in other)))
        ):
            run, rest = (own, ours) if facts.less(*sizes) else (other, theirs)
            run.insert(0, rest.pop())
        flat = row_major([at[a] for a in own], [shape[a] for a in own], facts)
        for axis in reversed(other[1:]):
            flat, index[axis] = _divide(flat, source[axis], draft)
        index[other[0]] = flat
    return tuple(index)


def _divide(flat: Affine, divisor: Size, draft: Draft) -> tuple[Affine, Affine]:
    facts = draft.facts
    whole = tuple((atom, weight // divisor) for atom, weight in flat.terms if facts.divides(divisor, weight))
    rest = tuple((atom, weight) for atom, weight in flat.terms if not facts.divides(divisor, weight))
    remainder = Affine(flat.constant % divisor, rest)
    if is_within(remainder, divisor, facts):
        quotient = Affine(flat.constant // divisor, whole)
        return combine(0, [(quotient, 1)], facts), combine(0, [(remainder, 1)], facts)
    for atom, weight in rest:
        if (
            isinstance(atom, Axis)
            and atom.splittable
            and facts.less(0, weight)
            and facts.divides(weight, divisor)
        ):
            inner = divisor // weight
            if facts.less(inner, atom.extent) and facts.divides(inner, atom.extent):
                atom.split(inner)
                raise AxisWasSplit
    return draft.divide(flat, divisor)
