"""Ufuncs that are differentiated as what they mean, and not as the formulas that compute them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import DType, is_inexact, widened
from fusedsl.graph.gradients.cotangents import Cotangent, Rule, Step, by_parts
from fusedsl.graph.gradients.elementwise import SLOPES
from fusedsl.graph.primitives import ELEMENTWISE
from fusedsl.graph.terms import Term
from fusedsl.tracing.arrays import fresh, read, term_of

# The derivative in each operand, of the result y and the operands, as arrays.
HOLOMORPHIC: dict[str, tuple[Callable[..., Any], ...]] = {
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "reciprocal": (lambda y, z: -y * y,),
    "sqrt": (lambda y, z: 0.5 / y,),
    "power": (
        lambda y, z, n: np.where(n == 0, 0, n * z ** (n - 1)),
        lambda y, z, n: y * np.log(np.where(z == 0, 1, z)),
    ),
    "exp": (lambda y, z: y,),
    "exp2": (lambda y, z: y * math.log(2),),
    "expm1": (lambda y, z: np.exp(z),),
    "log": (lambda y, z: 1 / z,),
    "log2": (lambda y, z: math.log2(math.e) / z,),
    "log10": (lambda y, z: math.log10(math.e) / z,),
    "log1p": (lambda y, z: 1 / (z + 1),),
    "sin": (lambda y, z: np.cos(z),),
    "cos": (lambda y, z: -np.sin(z),),
    "tan": (lambda y, z: 1 + y * y,),
    "sinh": (lambda y, z: np.cosh(z),),
    "cosh": (lambda y, z: np.sinh(z),),
    "tanh": (lambda y, z: 1 - y * y,),
}


def with_meanings(
    name: str, operands: Sequence[Any], types: Sequence[DType], results: Sequence[Term]
) -> Sequence[Term]:
    name = name.removeprefix("float_")
    is_complex = types[0].kind == "c"
    is_composed = name in SLOPES and (name not in ELEMENTWISE or name in ("hypot", "nextafter", "power"))
    if not is_inexact(types[0]) or not (name in HOLOMORPHIC if is_complex else is_composed):
        return results
    terms = [term_of(x, kind).cast(widened(kind)) for x, kind in zip(operands, types, strict=False)]
    if name == "power" and not is_complex:  # its other literal exponents give formulas that are safe
        exponent = terms.pop().node
        if exponent.op != "constant" or float(exponent.attr) != 1.5:
            return results
        name = "three_halves"
    return [results[0].meaning(f"complex_{name}" if is_complex else name, terms)]


def _holomorphic(slopes: tuple[Callable[..., Any], ...], step: Step, position: int) -> Cotangent:
    """The cotangent times the derivative's conjugate."""
    slope = read(slopes[position](fresh(step.y), *map(fresh, step.operands)))
    turned = step.g.mapped(lambda term: term.imag.plus_imaginary(by_parts(Term.__neg__, term.real)))
    return step.g * slope.real + turned * slope.imag


RULES: dict[Any, Rule] = {
    f"complex_{name}": functools.partial(_holomorphic, slopes) for name, slopes in HOLOMORPHIC.items()
}
