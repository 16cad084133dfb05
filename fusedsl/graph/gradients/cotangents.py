"""A cotangent is the gradient of the final result in one node's value. Rules compute with these."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedsl.graph.node import Meaning, Node
from fusedsl.graph.symbolic import Shape
from fusedsl.graph.terms import Term
from fusedsl.graph.views import Coordinate, along


class Zeros(enum.IntEnum):
    """Whether a cotangent has zeros that stand for elements on which the result does not depend."""

    NONE = 0
    UNUSED = 1  # outside a slice, or on the losing side of a maximum
    UNSELECTED = 2  # left out by a mask or an index, as invalid data is


def by_parts(function: Callable[..., Term], *terms: Term) -> Term:
    """A function that is linear over the reals, of terms that may be complex."""
    if terms[0].dtype.kind != "c":
        return function(*terms)
    return function(*(t.real for t in terms)).plus_imaginary(function(*(t.imag for t in terms)))


def without_nan(product: Term, factor: Term) -> Term:
    """A zero `factor` beats an infinity or a NaN. Elsewhere it stays a factor, for higher derivatives."""
    return (factor.equals(0) & product.is_nan()).where(0, product)


def _is_ones(node: Node) -> bool:
    while node.op == "view":
        node = node.args[0]
    return node.op == "constant" and float(node.attr) == 1


@dataclass(frozen=True, slots=True)
class Cotangent:
    """That of a half type is float32. That of a complex value holds the cotangents of its two parts."""

    term: Term
    zeros: Zeros = Zeros.NONE

    def mapped(self, function: Callable[[Term], Term], zeros: Zeros = Zeros.NONE) -> Cotangent:
        return Cotangent(function(self.term), max(self.zeros, zeros))

    def _scaled(self, op: str, factor: Any) -> Cotangent:
        product = by_parts(lambda part: part.apply(op, factor), self.term)
        if self.zeros and isinstance(factor, Term) and factor.node.op != "constant":
            product = by_parts(without_nan, product, self.term)
        return Cotangent(product, self.zeros)

    def __mul__(self, factor: Any) -> Cotangent:
        if isinstance(factor, Term) and _is_ones(self.term.node):  # so a library can read `factor` itself
            facts = factor.builder.facts
            if facts.same_shape(factor.node.shape, self.term.node.shape):
                return Cotangent(factor, self.zeros)
        return self._scaled("multiply", factor)

    def __truediv__(self, divisor: Any) -> Cotangent:
        return self._scaled("divide", divisor)

    def __neg__(self) -> Cotangent:
        return self.mapped(lambda term: by_parts(Term.__neg__, term))

    def __add__(self, other: Cotangent) -> Cotangent:
        return self.mapped(lambda term: by_parts(Term.__add__, term, other.term), other.zeros)

    def only(self, holds: Term, zeros: Zeros = Zeros.UNUSED) -> Cotangent:
        return self.mapped(lambda term: holds.where(term, 0), zeros)

    def unless(self, holds: Term, zeros: Zeros = Zeros.UNUSED) -> Cotangent:
        return self.mapped(lambda term: holds.where(0, term), zeros)

    def summed_to(self, shape: Shape) -> Cotangent:
        """For an operand of this shape, which was broadcast."""
        return self.mapped(lambda term: summed_to(term, shape))


def summed(term: Term, axes: tuple[int, ...]) -> Term:
    return by_parts(lambda part: part.reduced("sum", axes), term) if axes else term


def summed_to(term: Term, shape: Shape) -> Term:
    facts, full = term.builder.facts, term.node.shape
    if facts.same_shape(full, shape):  # a view that only renamed the sizes could cost a copy
        return term
    if len(full) < len(shape):
        return summed_to(term.stretched(term.builder.broadcast_shapes(full, shape)), shape)
    skipped = len(full) - len(shape)
    kept = [at for at, n in enumerate(shape) if facts.equal(n, full[at + skipped]) or not facts.equal(n, 1)]
    total = summed(term, tuple(at for at in range(len(full)) if at - skipped not in kept))
    if len(kept) == len(shape):
        return total.stretched(shape)
    fits = (facts.equal(shape[at], extent) for at, extent in zip(kept, total.node.shape, strict=True))
    return total.moved(
        "view", shape, tuple(along(at) if fit else Coordinate(0) for at, fit in zip(kept, fits, strict=True))
    )


class Step(NamedTuple):
    """What a rule is given: a node's cotangent, its value, its operands and its attr."""

    g: Cotangent
    y: Term
    operands: list[Term]
    attr: Any
    meanings: Mapping[Node, Meaning]


# The cotangent of the operand at a position, or None for zero. It may still be of a broadcast shape.
Rule = Callable[[Step, int], Cotangent | None]
