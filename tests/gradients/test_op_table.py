"""Each entry of the op table that has a gradient, against finite differences."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from support.differences import check_gradient
from support.marks import heavy_on_cuda
from tracing.rules.snippets import function_of, variables

from fusedsl.random import default_rng
from fusedsl.tracing.rules import name_of, special, ufuncs
from fusedsl.tracing.rules.table import RULES, STEERED_RULES

LINES = [
    line for line in Path(__file__).with_name("functions.txt").read_text().splitlines() if line[0] != "#"
]
LINES += ["np.cumulative_sum(x, axis=0), np.cumulative_prod(v), np.unstack(x)"] * hasattr(np, "unstack")
# These give no floats, or none that depend on an array's values.
WITHOUT_GRADIENT = """
    all allclose any arange argmax argmin argsort array_equal can_cast common_type count_nonzero digitize
    empty empty_like eye identity indices isclose iscomplex iscomplexobj isin isneginf isposinf isreal
    isrealobj nanargmax nanargmin ndim ones ones_like result_type searchsorted shape size strides tri
    zeros zeros_like integers random standard_normal
"""
DRAWS = {"exponential": 1, "normal": 2, "uniform": 2}


def _ufuncs(code):
    found = [getattr(np, name) for name in sorted(ufuncs.COMPLEX_NAMES if code == "D" else ufuncs.NAMES)]
    found += [getattr(scipy.special, name) for name in special.UFUNCS if code == "d"]
    return [f for f in found if any(t.startswith(code) and t[-1] in "dD" for t in f.types) or f is np.frexp]


UFUNCS = [(ufunc, np.dtype(code)) for code in "dD" for ufunc in _ufuncs(code)]
POINTS = np.array([-30, -7.3, -2.1, -0.9, -0.3, 1e-3, 0.02, 0.4, 0.5, 0.7, 0.95, 1.3, 2.6, 5.2, 9.1, 40])


@heavy_on_cuda
@pytest.mark.parametrize(("ufunc", "dtype"), UFUNCS, ids=lambda each: getattr(each, "__name__", str(each)))
def test_a_ufunc(ufunc, dtype, device):
    points = POINTS + 0.3j * np.roll(POINTS, 7) if dtype.kind == "c" else POINTS
    others = np.arange(-8, 8) if ufunc is np.ldexp else np.roll(points, 3) * 0.77
    args = (points, others)[: ufunc.nin]
    assert check_gradient(ufunc, *args, device=device, strict=True) >= 4


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 2.7])
def test_a_power_with_a_literal_exponent(exponent):
    assert check_gradient(lambda x: x**exponent, POINTS[7:], strict=True) >= 8


@pytest.mark.parametrize("name", special.FUNCTIONS)
def test_a_function_of_scipy_special(name):
    assert check_gradient(lambda x: getattr(scipy.special, name)(x, axis=1), POINTS.reshape(4, 4) / 9) == 16


@heavy_on_cuda
@pytest.mark.parametrize("line", LINES, ids=lambda line: line[:40])
def test_a_function(line, device):
    known = variables()
    function, names = function_of(line, known)
    assert check_gradient(function, *(known[name] for name in names), device=device) >= 20


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_in_its_parameters(name):
    def draw(first, second):
        return getattr(default_rng(0), name)(*(first, first + second)[: DRAWS[name]])

    assert check_gradient(draw, POINTS[7:], POINTS[7:] / 2) == 18


def test_no_function_is_left_out():
    used = set(re.findall(r"\w+", " ".join([*LINES, *DRAWS, WITHOUT_GRADIENT, "getitem setitem"])))
    assert {name_of(function) for function in RULES | STEERED_RULES} - used == set()
