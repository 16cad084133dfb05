"""The gradients of reductions and scans. Those of products divide by nothing, so zeros do no harm."""

from __future__ import annotations

import functools

from fusedsl.graph.gradients.cotangents import Cotangent, Rule, Step, Zeros
from fusedsl.graph.gradients.moves import padded, sliced, spread
from fusedsl.graph.symbolic import call, product
from fusedsl.graph.terms import Term


def _restored(step: Step, term: Term) -> Term:
    """With the reduced axes back, each of length 1."""
    shape = step.operands[0].node.shape
    kept = [axis for axis in range(len(shape)) if axis not in step.attr]
    return spread(term, tuple(n if axis in kept else 1 for axis, n in enumerate(shape)), kept)


def _sum(step: Step, _: int) -> Cotangent:
    return step.g.mapped(functools.partial(_restored, step))


def _squared_deviations(step: Step, _: int) -> Cotangent:
    (x,) = step.operands
    mean = x.reduced("sum", step.attr) / product(x.node.shape[axis] for axis in step.attr)
    return (step.g * 2).mapped(functools.partial(_restored, step)) * (x - _restored(step, mean))


def _extreme(is_max: bool, step: Step, _: int) -> Cotangent:
    (x,), best = step.operands, _restored(step, step.y)
    loses = x < best if is_max else x > best
    winners = loses.where(0, x.like(1)).reduced("sum", step.attr)
    return step.g.mapped(lambda term: _restored(step, term / winners)).unless(loses)


def _flipped(term: Term, axis: int) -> Term:
    length = term.node.shape[axis]
    return sliced(term, axis, length - 1, length, -1)


def _shifted(term: Term, axis: int, by: int, filler: int) -> Term:
    """Each element moves `by` places up the axis, which is at least that long."""
    length = term.node.shape[axis]
    return padded(sliced(term, axis, max(-by, 0), length - abs(by)), axis, max(by, 0), length, filler=filler)


def _product_before(x: Term, axis: int) -> Term:
    return _shifted(x.apply("cumprod", attr=(axis,)), axis, 1, 1)


def _prod(step: Step, _: int) -> Cotangent:
    """The product of the others is that along one axis, times that of the other lines' products."""
    (x,), g = step.operands, _sum(step, 0)
    for axis in step.attr:
        g = g * (_product_before(x, axis) * _flipped(_product_before(_flipped(x, axis), axis), axis))
        x = _restored(step._replace(operands=[x], attr=(axis,)), x.reduced("prod", (axis,)))
    return g


def _cumsum(step: Step, _: int) -> Cotangent:
    (axis,) = step.attr
    return step.g.mapped(lambda term: _flipped(_flipped(term, axis).apply("cumsum", attr=step.attr), axis))


def _carried_back(g: Cotangent, weights: Term, axis: int) -> Cotangent:
    """Solves s[i] = g[i] + weights[i + 1] * s[i + 1], in rounds that each reach twice as far."""
    weights = _shifted(weights, axis, -1, 0)
    for bit in range(weights.builder.facts.force(call(int.bit_length, weights.node.shape[axis] - 1))):
        later = functools.partial(_shifted, axis=axis, by=-(1 << bit), filler=0)
        g, weights = g + g.mapped(later, Zeros.UNUSED) * weights, weights * later(weights)
    return g


def _cumprod(step: Step, _: int) -> Cotangent:
    (x,), (axis,) = step.operands, step.attr
    return _carried_back(step.g, x, axis) * _shifted(step.y, axis, 1, 1)


def _running_extreme(step: Step, _: int) -> Cotangent:
    """As for a chain of `maximum`s, each of which shares a tie between its two operands."""
    (x,), (axis,) = step.operands, step.attr
    is_kept = _shifted(x.like(1).stretched(x.node.shape), axis, 1, 0) * step.y.equals(
        _shifted(step.y, axis, 1, 0)
    ).cast(x.dtype)
    carried = is_kept * x.equals(step.y).where(0.5, x.like(1))
    return (_carried_back(step.g, carried, axis) * (1 - carried)).unless(carried.equals(1))


RULES: dict[str, Rule] = {
    "sum": _sum,
    "prod": _prod,
    "max": functools.partial(_extreme, True),
    "min": functools.partial(_extreme, False),
    "squared_deviations": _squared_deviations,
    "cumsum": _cumsum,
    "cumprod": _cumprod,
    "cummax": _running_extreme,
    "cummin": _running_extreme,
}
