"""Fused functions, called through the array namespace, against the Array API standard's special cases."""

import itertools
import math
import warnings
from collections import defaultdict

import numpy as np
import pytest
from support.compare import fetched, placed
from support.marks import heavy_on_cuda
from tracing.rules import special_cases
from tracing.rules.samples import mismatches

from fusedsl import fuse

NAMED = {"pi": math.pi, "pi/2": math.pi / 2, "pi/4": math.pi / 4, "3pi/4": 3 * math.pi / 4}
NAMED |= {f"-{name}": -value for name, value in NAMED.items()} | {"True": 1, "False": 0}


@pytest.fixture(autouse=True)
def no_floating_point_warnings():
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def members(operand):
    for word in operand.split("|"):
        yield from members(special_cases.CLASSES[word]) if word in special_cases.CLASSES else [float(word)]


def cases_in(table):
    """(function, operands, the result's words or None where NumPy decides), for each member of each class."""
    for line in table.strip().splitlines():
        names, rows = line.removeprefix("!").split(":")
        for name, row in itertools.product(names.split(), rows.split(";")):
            operands, result = (side.split() for side in row.split("->"))
            for values in itertools.product(*map(members, operands)):
                yield name, values, None if line.startswith("!") else result


def demanded(words, values):
    """For each part of the result, its value and whether its sign counts."""
    if words[-1] == "cis":
        return [(math.copysign(float(words[0]), wave(values[1])), True) for wave in (math.cos, math.sin)]
    known = NAMED | dict(zip("xy", values, strict=False))
    bare = [word.lstrip("~") for word in words]
    return [(known[b] if b in known else float(b), b == word) for b, word in zip(bare, words, strict=True)]


def meets(part, value, has_sign):
    got = np.array([part if has_sign else abs(part)], part.dtype if part.dtype.kind == "f" else float)
    return not mismatches(got, np.array([value], got.dtype), ulps=4 * (value % 0.25 > 0)).any()


def results_of(names, operands, device):
    """Every function on all the operands, in one fused call."""

    def calls(*operands):
        xp = operands[0].__array_namespace__()
        return {name: getattr(xp, name)(*operands) for name in names}

    return fetched(fuse(calls, strict=True)(*placed(operands, device))), calls(*operands)


def check_table(cases, operands, device):
    got, numpys = results_of(sorted({name for name, _, _ in cases}), operands, device)
    wrong = defaultdict(list)
    for at, (name, values, parts) in enumerate(cases):
        ours = got[name][at]
        if parts is None:
            is_right = not mismatches(got[name][at : at + 1], numpys[name][at : at + 1], ulps=4).any()
        else:
            is_right = all(meets(p, *part) for p, part in zip((ours.real, ours.imag), parts, strict=False))
        if not is_right:
            wrong[name].append((values, ours, numpys[name][at]))
    assert not wrong


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("table", ["UNARY", "BINARY"])
def test_real_functions(table, dtype, device):
    rows = cases_in(getattr(special_cases, table))
    cases = [(name, values, words and demanded(words, values)) for name, values, words in rows]
    check_table(cases, list(np.array([values for _, values, _ in cases], dtype).T.copy()), device)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_functions(dtype, device):
    cases = []
    for name, (a, b), words in cases_in(special_cases.COMPLEX):
        parts = words and demanded(words, (a, b))
        is_real = name == "abs" or name.startswith("is")
        mirrored = parts and (parts[:1] if is_real else [parts[0], (-parts[1][0], parts[1][1])])
        if parts and not parts[1][1]:
            mirrored = parts
        cases += [(name, (a, b), parts), (name, (a, -b), mirrored)]
    check_table(cases, [np.array([complex(*values) for _, values, _ in cases], dtype)], device)


@heavy_on_cuda
def test_complex_arithmetic_goes_part_by_part(device):
    parts = [0.0, -0.0, 3.0, -1.5, math.inf, -math.inf, math.nan]
    numbers = np.array([complex(*pair) for pair in itertools.product(parts, parts)])
    a, b = np.repeat(numbers, len(numbers)), np.tile(numbers, len(numbers))
    got, numpys = results_of(["add", "subtract", "multiply", "divide", "equal", "not_equal"], [a, b], device)
    for name in ("add", "subtract"):
        assert not mismatches(got[name].real, getattr(np, name)(a.real, b.real)).any()
        assert not mismatches(got[name].imag, getattr(np, name)(a.imag, b.imag)).any()
    assert (got["equal"] == (a.real == b.real) & (a.imag == b.imag)).all()
    assert (got["not_equal"] == ~got["equal"]).all()
    for name in ("multiply", "divide"):  # The standard leaves their infinities open.
        assert not mismatches(got[name], numpys[name], ulps=2).any(), name


def test_the_sign_of_a_nan_is_copied_and_clip_passes_nans_on(device):
    def calls(x, y):
        xp = x.__array_namespace__()
        return xp.copysign(x, y), [xp.clip(x, y, y), xp.clip(y, x, y), xp.clip(y, y, x), xp.clip(y, None, x)]

    signs = np.array([*members("any|-nan")] * 2)
    nans = np.repeat([math.nan, -math.nan], len(signs) // 2)
    copied, clipped = fetched(fuse(calls, strict=True)(*placed((nans, signs), device)))
    assert np.isnan([copied, *clipped]).all() and (np.signbit(copied) == np.signbit(signs)).all()


def test_a_literal_nan_has_a_sign_too(device):
    f = fuse(lambda x: (np.copysign(x, math.nan), np.copysign(x, -math.nan)))
    assert np.ravel(fetched(f(placed(np.ones(1, "f4"), device)))).tolist() == [1, -1]


STATISTICS = ("sum", "prod", "mean", "var", "std", "max", "min")


def statistics(x, names, **keywords):
    xp = x.__array_namespace__()
    return {name: getattr(xp, name)(x, axis=-1, **keywords) for name in names}


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_statistics_of_special_values_follow_from_the_arithmetic(dtype, device):
    """The standard defines them by repeated `add` and `multiply`, and has every NaN spread."""
    x = np.array([*itertools.product(members("zero|2|-3|infinite|nan"), repeat=3)], dtype)
    names = STATISTICS if dtype == "float32" else ("sum", "mean", "var")
    names += ("cumsum", "cumprod") if dtype == "float32" else ("cumsum",)
    got = fetched(fuse(statistics, strict=True)(placed(x, device), names))
    for name, want in statistics(x, names).items():
        assert not mismatches(got[name], want, ulps=4, signed_zeros=name not in ("max", "min")).any(), name
        assert np.isnan(got[name].reshape(len(x), -1)[np.isnan(x).any(-1), -1]).all(), name


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@heavy_on_cuda
def test_statistics_of_no_elements(dtype, device):
    wanted = {"sum": 0, "prod": 1, "mean": math.nan, "var": math.nan, "std": math.nan, "all": 1, "any": 0}
    got = fetched(fuse(statistics)(placed(np.empty((2, 0), dtype), device), tuple(wanted)))
    for name, value in wanted.items():
        np.testing.assert_array_equal(got[name], [value] * 2, name)


def test_a_variance_with_no_degrees_of_freedom(device):
    """The standard says NaN. NumPy gives infinity unless the values are all equal, and NumPy wins."""
    x = placed(np.array([[1.0, 1.0], [1.0, 2.0]]), device)
    for correction in (2, 2.5):
        for got in fetched(fuse(statistics, strict=True)(x, ("var", "std"), correction=correction)).values():
            np.testing.assert_array_equal(got, [math.nan, math.inf])


def test_infinities_and_nans_are_true(device):
    x = np.array([[math.nan], [math.inf], [-math.inf], [-0.0]])
    for got in fetched(fuse(statistics, strict=True)(placed(x, device), ("all", "any"))).values():
        assert got.tolist() == [True, True, True, False]
