"""Holds a random program's gradient to finite differences."""

import re

import numpy as np
from fuzz.cases import arguments_of
from fuzz.oracle import ERRORS, quietly
from fuzz.tolerances import is_inexact
from support.arguments import jittered
from support.differences import check_gradient

from fusedsl import FusionError, fuse, spec

# Rounding to these makes steps that are wider than a difference's.
_NARROW = re.compile(r"\b(b?float16|float32|complex64)\b")


def _in_double_precision(argument):
    dtype = np.dtype(argument.dtype)
    return argument._replace(
        dtype="complex128" if dtype.kind == "c" else "float64" if is_inexact(dtype) else dtype.name
    )


def _agree(first, *others):
    """Differences say nothing of a result that jumps as the arguments' last bits move."""
    with quietly():
        return all(
            np.shape(first) == np.shape(each) and np.allclose(first, each, 1e-10, 1e-10, equal_nan=True)
            for each in others
        )


def _may_be_refused(case, function, arrays):
    """If it breaks the graph, or computes with a float's bits."""
    with quietly():
        return (
            ".view(" in case.source
            or not fuse(function).plan(*(spec(x.shape, x.dtype) for x in arrays)).complete
        )


def check_case_gradient(case, device="cpu"):
    """In double precision, and at ordinary values. Gives the number of slopes that could be compared."""
    statements = [
        each._replace(
            code=_NARROW.sub(lambda m: "complex128" if m[0][0] == "c" else "float64", each.code), family=None
        )
        for each in case.statements
    ]
    case = case._replace(arguments=tuple(map(_in_double_precision, case.arguments)), statements=statements)
    call = case.calls[0]._replace(fill="normal", r="0.5", layouts=("C",) * 3)
    *arrays, n, r, k = arguments_of(case.arguments, call)[0].values()
    program = case.function()

    def results(*arrays):
        return program(*arrays, n, r, float(k))[0]

    with quietly():
        try:
            runs = [results(*jittered(arrays, seed)) for seed in range(3)]
        except (*ERRORS, AttributeError):
            return 0
    if not any(is_inexact(each.dtype) for each in arrays) or not all(map(_agree, *runs)):
        return 0
    try:
        return check_gradient(results, *arrays, device=device)
    except Exception as error:
        if isinstance(error, FusionError) and _may_be_refused(case, results, arrays):
            return 0
        error.add_note(f"{case.source}\n{case.arguments}\n{call}")
        raise
