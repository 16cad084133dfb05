"""Errors against mpmath. `pytest -s` prints them, and ACCURACY_SAMPLES sets the search's size."""

import os
from functools import cache

import numpy as np
import pytest
from mpmath import mp, mpf
from scipy import special

SAMPLES = int(os.environ.get("ACCURACY_SAMPLES", 60_000))
BOUND, FASTMATH_BOUND = 4, 64

# Each function's exact form, and the ranges where its method changes or its result leaves the type.
CASES = {
    "exp": (mp.exp, [(-2, 2), (-105, 90), (-750, 712)]),
    "exp2": (lambda x: 2**x, [(-2, 2), (-152, 130), (-1080, 1026)]),
    "expm1": (mp.expm1, [(-1.2, 1.2), (-45, 90), (700, 712)]),
    "sinh": (mp.sinh, [(-2, 2), (-91, 91), (700, 712)]),
    "cosh": (mp.cosh, [(-2, 2), (-91, 91), (700, 712)]),
    "tanh": (mp.tanh, [(-0.6, 0.6), (-3, 3), (-22, 22)]),
    "erf": (mp.erf, [(-1.5, 1.5), (-7, 7)]),
    "log": (mp.log, [(0.5, 2), (0.999, 1.001), (0, 100)]),
    "log2": (lambda x: mp.log(x, 2), [(0.5, 2), (0.999, 1.001), (0, 100)]),
    "log10": (mp.log10, [(0.5, 2), (0.999, 1.001), (0, 100)]),
    "log1p": (mp.log1p, [(-1, 2), (-1e-7, 1e-7), (-1e-15, 1e-15)]),
    "arcsinh": (mp.asinh, [(-1, 1), (-20, 20)]),
    "arccosh": (mp.acosh, [(1, 1.01), (1, 20)]),
    "arctanh": (mp.atanh, [(-1, 1), (0.999, 1)]),
    "sin": (mp.sin, [(-7, 7), (-2e5, 2e5), (-2e6, 2e6), (-2e12, 2e12)]),
    "cos": (mp.cos, [(-7, 7), (-2e5, 2e5), (-2e6, 2e6), (-2e12, 2e12)]),
    "tan": (mp.tan, [(-7, 7), (-2e5, 2e5), (-2e6, 2e6), (-2e12, 2e12)]),
    "arcsin": (mp.asin, [(-1, 1), (0.45, 0.6), (0.999, 1)]),
    "arccos": (mp.acos, [(-1, 1), (0.45, 0.6), (0.999, 1)]),
    "arctan": (mp.atan, [(-1, 1), (-5, 5)]),
    "arctan2": (mp.atan2, [(-1, 1)]),
    "power": (mp.power, [(0, 3), (0, 30), (0, 160)]),
    "cbrt": (lambda x: mp.sign(x) * mp.cbrt(abs(x)), [(-10, 10)]),
    "hypot": (mp.hypot, [(-10, 10)]),
}
BINARY = ("arctan2", "power", "hypot")


@cache
def arguments(name, dtype):
    """The listed ranges, random bit patterns, and the arguments that are hard for one method."""
    rng = np.random.default_rng(0)
    ranges, arity = CASES[name][1], 1 + (name in BINARY)
    count = SAMPLES // (len(ranges) + 2)
    parts = [rng.uniform(low, high, (arity, count)) for low, high in ranges]
    patterns = np.frombuffer(rng.bytes(arity * count * np.dtype(dtype).itemsize), dtype)
    parts.append(np.where(np.isfinite(patterns), patterns, 1).reshape(arity, count))
    if name in ("sin", "cos", "tan"):
        parts.append(np.rint(np.geomspace(1, 2.0**41, count) + np.arange(count))[None] * (np.pi / 2))
    elif name == "power":
        base = np.exp(rng.uniform(-1, 1, count) * rng.choice([1e-3, 0.4, 80], count)).astype(dtype)
        base[base == 1] = 2
        logarithm = rng.uniform(-1.06, 1.01, count) * np.log(np.finfo(dtype).max)
        parts.append(np.array([base, logarithm / np.log(base)]))
    else:
        parts.append(rng.uniform(-1, 1, (arity, count)) * np.finfo(dtype).smallest_normal * 4)
    return np.concatenate(parts, axis=1).astype(dtype)


@cache
def screening_values(name, dtype):
    """In the widest type that NumPy has. They only choose which arguments mpmath sees."""
    if name == "erf":
        return special.erf(arguments(name, dtype).astype("float64")[0])
    return getattr(np, name)(
        *arguments(name, dtype).astype("float64" if dtype == "float32" else np.longdouble)
    )


def ulp_error(result, exact, dtype):
    info = np.finfo(dtype)
    exponent = max(mp.frexp(exact)[1] - 1, info.minexp) if exact else info.minexp
    return float(abs(mpf(float(result)) - exact) / mp.ldexp(1, exponent - info.nmant))


@np.errstate(all="ignore")
def worst_error(name, dtype, results):
    operands, screening = arguments(name, dtype), screening_values(name, dtype)
    rounded = screening.astype(dtype)
    np.testing.assert_array_equal(results[~np.isfinite(rounded)], rounded[~np.isfinite(rounded)])
    (finite,) = np.nonzero(np.isfinite(rounded))
    assert np.isfinite(results[finite]).all()
    rough = (abs(results - screening) / np.spacing(abs(rounded)))[finite].astype("float64")
    chosen = {*finite[np.argsort(rough)[-150:]], *finite[:: len(finite) // 150]}
    with mp.workdps(40):
        exact = {index: CASES[name][0](*map(mpf, operands[:, index].tolist())) for index in chosen}
        return max((ulp_error(results[i], exact[i], dtype), operands[:, i].tolist()) for i in chosen)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_error_is_within_the_bound(apply, name, dtype):
    modes = {"fma": {}, "no fma": {"fma": False}, "fastmath": {"fastmath": True}}
    errors = {
        mode: worst_error(name, dtype, apply(name, *arguments(name, dtype), **options))
        for mode, options in modes.items()
    }
    arguments.cache_clear()
    screening_values.cache_clear()
    print(f"\n{name} {dtype}:", ", ".join(f"{mode} {error:.2f}" for mode, (error, _) in errors.items()))
    for mode, (error, operands) in errors.items():
        assert error <= (FASTMATH_BOUND if mode == "fastmath" else BOUND), (mode, operands)
