"""The gradient of each elementwise primitive, and of the ufuncs that stand as meanings.

An entry has a formula for each operand, of the cotangent g, the result y and the operands. None stands
for an operand that is no float, or in which the result is piecewise constant.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from fusedsl.graph.dtypes import widened
from fusedsl.graph.gradients.cotangents import Cotangent, Rule, Step, Zeros, without_nan
from fusedsl.graph.node import VIEWS, Meaning, Node
from fusedsl.graph.primitives import COMPARISONS
from fusedsl.graph.symbolic import product
from fusedsl.graph.terms import Term
from fusedsl.support.walks import reachable

Formula = Callable[..., Cotangent]

LOG_2, LOG_10, ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)


def _same(g: Cotangent, *_: Term) -> Cotangent:
    return g


def _symmetric(formula: Formula) -> tuple[Formula, Formula]:
    return formula, lambda g, y, a, b: formula(g, y, b, a)


def _sign(x: Term) -> Term:
    return x.like(1).apply("copysign", x)


def _winner(g: Cotangent, loses: Term, ties: Term) -> Cotangent:
    return g.mapped(lambda term: ties.where(term * 0.5, term)).unless(loses)


def _is_broadcast(operand: Term, result: Term) -> bool:
    """Either answer is right, so it needs no guard."""
    own, full = (operand.builder.facts.peek(product(each.node.shape)) for each in (operand, result))
    return bool(own < full)


def _dividend(g: Cotangent, y: Term, a: Term, b: Term) -> Cotangent:
    return g * (1 / b) if _is_broadcast(b, y) else g / b


def _divisor(g: Cotangent, y: Term, a: Term, b: Term) -> Cotangent:
    """A sum that needs no quotient can share a pass with the one that gives the divisor."""
    return -((g * a).summed_to(b.node.shape) / b / b) if _is_broadcast(b, y) else -(g / b * y)


def _squares_behind(node: Node | Meaning) -> tuple[Node, ...]:
    if node.op in (*VIEWS, "sum", "add", "cast", "copy"):
        return node.args
    return node.args[:1] if node.op == "divide" else node.args[1:] if node.op == "where" else ()


def _is_sum_of_squares(total: Node, meanings: Mapping[Node, Meaning]) -> bool:
    """As under the root of a norm, a distance or a standard deviation."""
    behind = reachable([total], lambda node: _squares_behind(meanings.get(node, node)))
    return all(
        node.op == "squared_deviations"
        or (node.op == "multiply" and node.args[0] is node.args[1])
        or (node.op == "constant" and not float(node.attr))
        for node in (meanings.get(each, each) for each in behind)
        if not _squares_behind(node)
    )


def _sqrt(step: Step, _: int) -> Cotangent:
    (x,), slope = step.operands, step.g * 0.5 / step.y
    return slope.unless(x.equals(0)) if _is_sum_of_squares(x.node, step.meanings) else slope


def _base(g: Cotangent, y: Term, base: Term, exponent: Term) -> Cotangent:
    node = exponent.node
    lower = float(node.attr) - 1 if node.op == "constant" else exponent - 1
    return g * without_nan(exponent * base.apply("power", lower), exponent)


def _exponent(g: Cotangent, y: Term, base: Term, exponent: Term) -> Cotangent:
    return g * (y * base.equals(0).where(1, base).apply("log"))


def _angle(g: Cotangent, across: Term, a: Term, b: Term) -> Cotangent:
    radius = a.apply("hypot", b)  # its square could overflow
    return (g * (across / radius / radius)).unless(radius.equals(0))


def _share(a: Term, b: Term, scale: float) -> Term:
    """The part of exp(a * scale) + exp(b * scale) that the first term makes."""
    gap = (a.equals(b) & a.is_infinite()).where(0, (a - b) * scale)
    return (1 / ((-gap).apply("exp") + 1)).meaning("expit", [gap])


def _whole_times(g: Cotangent, y: Term, a: Term, b: Term) -> Cotangent:
    return g * ((y - a) / b).apply("rint")


SLOPES: dict[str, tuple[Formula | None, ...]] = {
    "add": (_same, _same),
    "subtract": (_same, lambda g, y, a, b: -g.summed_to(b.node.shape)),
    "multiply": _symmetric(lambda g, y, a, b: g * b),
    "divide": (_dividend, _divisor),
    "negative": (lambda g, y, x: -g,),
    "absolute": (lambda g, y, x: g.mapped(lambda term: x.equals(0).where(0, term * _sign(x))),),
    "maximum": _symmetric(lambda g, y, a, b: _winner(g, a < b, a.equals(b))),
    "minimum": _symmetric(lambda g, y, a, b: _winner(g, a > b, a.equals(b))),
    "where": (
        None,
        lambda g, y, test, *_: g.only(test, Zeros.UNSELECTED),
        lambda g, y, test, *_: g.unless(test, Zeros.UNSELECTED),
    ),
    "cast": (lambda g, y, x: g.mapped(lambda term: term.cast(widened(x.dtype))),),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), (None,)),
    **dict.fromkeys(COMPARISONS, (None, None)),
    "copysign": (lambda g, y, a, b: g * (_sign(a) * _sign(b)), None),
    "nextafter": (_same, None),
    "ldexp": (lambda g, y, x, n: g.mapped(lambda term: term.apply("ldexp", n)), None),
    "fmod": (_same, _whole_times),
    "cbrt": (lambda g, y, x: g / (y * y * 3),),
    "power": (_base, _exponent),
    "hypot": _symmetric(lambda g, y, a, b: (g * (a / y)).unless(y.equals(0))),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * (y * LOG_2),),
    "expm1": (lambda g, y, x: g * x.apply("exp"),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * LOG_2),),
    "log10": (lambda g, y, x: g / (x * LOG_10),),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: g * -x.apply("sin"),),
    "tan": (lambda g, y, x: g * (y * y + 1),),
    "arcsin": (lambda g, y, x: g / ((1 - x) * (x + 1)).apply("sqrt"),),
    "arccos": (lambda g, y, x: g / -((1 - x) * (x + 1)).apply("sqrt"),),
    "arctan": (lambda g, y, x: g / (x * x + 1),),
    "arctan2": (lambda g, y, a, b: _angle(g, b, a, b), lambda g, y, a, b: _angle(g, -a, a, b)),
    "sinh": (lambda g, y, x: g * x.apply("cosh"),),
    "cosh": (lambda g, y, x: g * x.apply("sinh"),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "arcsinh": (lambda g, y, x: g / x.apply("hypot", 1),),
    "arccosh": (lambda g, y, x: g / ((x - 1).apply("sqrt") * (x + 1).apply("sqrt")),),
    "arctanh": (lambda g, y, x: g / ((1 - x) * (x + 1)),),
    "erf": (lambda g, y, x: g * ((-(x * x)).apply("exp") * ERF_SLOPE),),
    "erfc": (lambda g, y, x: g * ((-(x * x)).apply("exp") * -ERF_SLOPE),),
    # Nodes that only pass values on
    "copy": (_same,),
    "checked": (_same, None),
    "complex": (lambda g, *_: g.mapped(lambda t: t.real), lambda g, *_: g.mapped(lambda t: t.imag)),
    # Meanings, by the names of their ufuncs
    "fmax": _symmetric(lambda g, y, a, b: _winner(g, a.differs(y), a.equals(b))),
    "fmin": _symmetric(lambda g, y, a, b: _winner(g, a.differs(y), a.equals(b))),
    "remainder": (_same, _whole_times),
    "logaddexp": _symmetric(lambda g, y, a, b: g * _share(a, b, 1)),
    "logaddexp2": _symmetric(lambda g, y, a, b: g * _share(a, b, LOG_2)),
    "expit": (lambda g, y, x: g * (y * (1 - y)),),
    "xlogy": (lambda g, y, a, b: g * b.apply("log"), lambda g, y, a, b: g * without_nan(a / b, a)),
    "xlog1py": (lambda g, y, a, b: g * b.apply("log1p"), lambda g, y, a, b: g * without_nan(a / (b + 1), a)),
    "three_halves": (lambda g, y, x: g * (x.apply("sqrt") * 1.5),),
}


def _by_formula(formulas: tuple[Formula | None, ...], step: Step, position: int) -> Cotangent | None:
    formula = formulas[position]
    return formula(step.g, step.y, *step.operands) if formula else None


def _part(step: Step, _: int) -> Cotangent:
    return step.g.mapped(lambda t: t.like(0).plus_imaginary(t) if step.attr else t.plus_imaginary(0))


RULES: dict[str, Rule] = {
    **{name: functools.partial(_by_formula, formulas) for name, formulas in SLOPES.items()},
    "part": _part,
    "sqrt": _sqrt,
}
