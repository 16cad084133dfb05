"""Cheaper spellings for values whose operands say more than their types do."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fusedsl.codegen.cuda.kernel import Kernel
from fusedsl.codegen.cuda.printer import Term
from fusedsl.codegen.cuda.spelling import Spelling
from fusedsl.codegen.powers import ConstantPower
from fusedsl.graph.primitives import HALVES
from fusedsl.schedule.loops.nest import Value

_EXPONENTIALS = {2.0: "exp2", 10.0: "exp10"}


def cheaper_term(kernel: Kernel, value: Value, terms: Mapping[int, Term]) -> Term | None:
    """`terms` has the value's operands, and those of theirs that were computed with it."""
    values = kernel.body.values
    if value.op == "cast" and value.dtype in HALVES:
        return _in_half_precision(kernel, values[value.args[0]], value.dtype, terms)
    if value.op != "power":
        return None
    base, exponent = (values[arg] for arg in value.args)
    if exponent.op == "constant":
        return ConstantPower(kernel, value.dtype).of(terms[value.args[0]], exponent.number)
    if base.op == "constant" and base.number in _EXPONENTIALS:
        return kernel.apply(_EXPONENTIALS[base.number], value.dtype, terms[value.args[1]])
    return None


def _in_half_precision(kernel: Kernel, wide: Value, half: str, terms: Mapping[int, Term]) -> Term | None:
    """NumPy rounds to float32 and then to the half type, which for two halves equals rounding once."""
    values = kernel.body.values
    if wide.dtype != "float32" or not all(
        arg in terms and _holds_half(kernel, values[arg], half) for arg in wide.args
    ):
        return None
    if (wide.op, half) == ("divide", "float16"):
        quotient = kernel.term(
            Spelling("divide_float16({0}, {1})"), wide.dtype, *(terms[arg] for arg in wide.args)
        )
        return kernel.apply("cast", half, quotient)
    if wide.op not in ("add", "subtract", "multiply"):
        return None
    # A widened term has its half as its operand, unless it was kept from an earlier pass.
    operands = (
        terms[arg].operands[0] if terms[arg].operands else kernel.apply("cast", half, terms[arg])
        for arg in wide.args
    )
    return kernel.term(Spelling(f"{wide.op}_{half}({{0}}, {{1}})"), half, *operands)


def _holds_half(kernel: Kernel, value: Value, half: str) -> bool:
    if value.op == "constant":
        with np.errstate(over="ignore"):
            return bool(float(np.dtype(half).type(value.number)) == value.number)
    return value.op == "cast" and kernel.body.values[value.args[0]].dtype == half
