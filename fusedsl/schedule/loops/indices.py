"""Loop axes that can be split, and affine indices over them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from fusedsl.graph.facts import Facts
from fusedsl.graph.symbolic import Size, product

_serials = itertools.count()


class Atom:
    """An integer that varies from point to point, between `low` and `high` inclusive."""

    def __init__(self, low: Size, high: Size) -> None:
        self.low, self.high, self.serial = low, high, next(_serials)


class Axis(Atom):
    """A loop's counter. Once split, it stands for its two parts in row-major order."""

    def __init__(self, extent: Size, *, splittable: bool = True) -> None:
        super().__init__(0, extent - 1)
        self.extent, self.splittable = extent, splittable
        self.parts: tuple[Axis, ...] = ()

    def split(self, inner: Size) -> tuple[Axis, ...]:
        self.parts = Axis(self.extent // inner), Axis(inner)
        return self.parts


class Computed(Atom):
    """An integer that the body computes, such as a gather's index."""

    def __init__(self, value: int, low: Size, high: Size) -> None:
        super().__init__(low, high)
        self.value = value


class Affine(NamedTuple):
    constant: Size
    terms: tuple[tuple[Atom, Size], ...] = ()  # (atom, coefficient)


Index: TypeAlias = tuple[Affine, ...]
ZERO = Affine(0)


def leaves(axes: Iterable[Axis]) -> list[Axis]:
    return [leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else [axis])]


def combine(constant: Size, parts: Iterable[tuple[Affine, Size]], facts: Facts | None = None) -> Affine:
    """`constant + sum(affine * weight)`; with `facts`, in the one spelling that equal ones share."""
    terms: dict[Atom, Size] = {}
    for affine, weight in parts:
        constant = constant + affine.constant * weight
        for atom, coefficient in affine.terms:
            terms[atom] = terms.get(atom, 0) + coefficient * weight
    if facts:
        constant, terms = facts.canonical(constant), {a: facts.canonical(c) for a, c in terms.items()}
    return Affine(constant, tuple(sorted(((a, c) for a, c in terms.items() if c), key=lambda t: t[0].serial)))


def of_atom(atom: Atom) -> Affine:
    return Affine(0, ((atom, 1),))


def row_major(index: Sequence[Affine], extents: Sequence[Size], facts: Facts) -> Affine:
    return combine(0, ((part, product(extents[at + 1 :])) for at, part in enumerate(index)), facts)


def counter(axes: Iterable[Axis], facts: Facts) -> Affine:
    """The position along `axes` taken together."""
    parts = leaves(axes)
    return row_major([of_atom(axis) for axis in parts], [axis.extent for axis in parts], facts)


def bounds(affine: Affine, facts: Facts) -> tuple[Size, Size]:
    low = high = affine.constant
    for atom, coefficient in affine.terms:
        least, most = (atom.high, atom.low) if facts.less(coefficient, 0) else (atom.low, atom.high)
        low, high = low + coefficient * least, high + coefficient * most
    return low, high


def is_within(affine: Affine, extent: Size, facts: Facts) -> bool:
    low, high = bounds(affine, facts)
    return not facts.less(low, 0) and facts.less(high, extent)


def as_counter(affine: Affine, extent: Size, facts: Facts) -> list[Axis] | None:
    """The axes of which `affine` is the `counter`, if it so visits each of `extent` places once."""
    axes: list[Axis] = []
    covered: Size = 1
    for atom, coefficient in sorted(affine.terms, key=lambda term: facts.peek(term[1])):
        if not isinstance(atom, Axis) or not facts.equal(coefficient, covered):
            return None
        axes.insert(0, atom)
        covered = covered * atom.extent
    return axes if facts.equal(affine.constant, 0) and facts.equal(covered, extent) else None


def pair_up(left: Iterable[Axis], right: Iterable[Axis], facts: Facts) -> list[tuple[Axis, Axis]] | None:
    """Split axes until the two runs count alike, and pair them. None if no splitting does."""
    sides = leaves(left), leaves(right)
    if not facts.equal(*(product(axis.extent for axis in side) for side in sides)):
        return None
    pairs = []
    while all(sides):
        if facts.equal(sides[0][-1].extent, sides[1][-1].extent):
            pairs.append((sides[0].pop(), sides[1].pop()))
            continue
        short, long = sides if facts.less(sides[0][-1].extent, sides[1][-1].extent) else sides[::-1]
        if not long[-1].splittable or not facts.divides(short[-1].extent, long[-1].extent):
            return None
        long += long.pop().split(short[-1].extent)
    return None if any(sides) else pairs
