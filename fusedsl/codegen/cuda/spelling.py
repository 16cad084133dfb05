"""How each primitive is written in numba.cuda Python.

numba widens integer arithmetic to 64 bits, and takes a bare literal for a float64, so integer
results and all constants are wrapped in their type.
"""

from __future__ import annotations

from math import isfinite
from typing import NamedTuple

import numpy as np

from fusedsl.graph.primitives import FLOATS, HALVES, INTEGERS, ITEMSIZE, UNSIGNED

# How tightly an expression binds, as in Python's grammar.
NOT, COMPARISON, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(10)

_OPERATORS = {
    "add": ("+", SUM),
    "subtract": ("-", SUM),
    "multiply": ("*", PRODUCT),
    "divide": ("/", PRODUCT),
    "bitwise_and": ("&", AND),
    "bitwise_or": ("|", OR),
    "bitwise_xor": ("^", XOR),
    "left_shift": ("<<", SHIFT),
    "right_shift": (">>", SHIFT),
}
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_FAST = ("exp", "log", "divide")


class Spelling(NamedTuple):
    template: str  # operands are {0}, {1} and {2}
    binds: int = ATOM
    needs: tuple[int, ...] = ()  # operands that bind less tightly than this get brackets


def storage_type(dtype: str) -> str:
    return "uint16" if dtype in HALVES else "uint8" if dtype == "bool" else dtype


def literal(number: bool | int | float, dtype: str) -> str:
    if dtype == "bool":
        return str(bool(number))
    if dtype in HALVES:
        return f"to_{dtype}({literal(number, 'float32')})"
    if dtype not in FLOATS:
        return f"{dtype}({int(number)})"
    text = repr(float(number))
    if dtype == "float32" and isfinite(number) and abs(number) <= float(np.finfo(np.float32).max):
        shortest = str(np.float32(number))
        if np.float32(float(shortest)) == np.float32(number):  # Python reads it as a float64 first
            text = shortest
    return f"{dtype}({text})"


def spell(op: str, dtype: str, operand: str, arity: int, fastmath: bool) -> Spelling:
    """`op` with a result of type `dtype`, whose first operand has type `operand`."""
    if fastmath and op in _FAST and dtype == "float32":
        op = f"fast_{op}"
    if op in _COMPARISONS:
        return Spelling(f"{{0}} {_COMPARISONS[op]} {{1}}", COMPARISON, (SHIFT, SHIFT))
    if op in _OPERATORS:
        symbol, level = _OPERATORS[op]
        if dtype == "int64" and level in (SUM, PRODUCT):  # numba lets LLVM assume no signed overflow
            return Spelling(f"int64(uint64({{0}}) {symbol} uint64({{1}}))")
        return _wrapped(Spelling(f"{{0}} {symbol} {{1}}", level, (level, level + 1)), dtype)
    if op == "invert" and dtype == "bool":
        return Spelling("not {0}", NOT, (ATOM,))
    if op in ("negative", "invert"):
        return _wrapped(Spelling("-{0}" if op == "negative" else "~{0}", UNARY, (ATOM,)), dtype)
    if op == "cast":
        return _cast(operand, dtype)
    if op == "bitcast" and ITEMSIZE[dtype] == 2:  # a half is held as its bits
        return Spelling("uint16({0})")
    if op == "bitcast":
        return Spelling(f"bitcast({dtype}, {{0}})")
    if op == "absolute" and dtype in UNSIGNED:
        return Spelling("{0}", ATOM, (ATOM,))
    call = Spelling(f"{op}({', '.join(f'{{{at}}}' for at in range(arity))})")
    return _wrapped(call, dtype) if op in ("absolute", "integer_power") else call


def _wrapped(spelling: Spelling, dtype: str) -> Spelling:
    return Spelling(f"{dtype}({spelling.template})", ATOM, spelling.needs) if dtype in INTEGERS else spelling


def _cast(source: str, target: str) -> Spelling:
    if source == target:
        return Spelling("{0}", ATOM, (ATOM,))
    if source in HALVES:
        return Spelling(f"from_{source}({{0}})")
    if target in HALVES:
        return Spelling(f"to_{target}({{0}})")
    if target == "bool":
        return Spelling(f"{{0}} != {literal(0, source)}", COMPARISON, (SHIFT,))
    if source in FLOATS and target not in FLOATS:
        limit = 1 << 8 * ITEMSIZE[target] - 1
        return Spelling(f"where(absolute({{0}}) < {source}({limit}.0), {target}({{0}}), {target}(-{limit}))")
    return Spelling(f"{target}({{0}})")
