"""Constant powers and half-precision arithmetic take short cuts, which must not show in the results."""

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import pytest

import fusedsl

EXPONENTS = [
    5,
    6,
    7,
    12,
    63,
    1000,
    -3,
    -6,
    -12,
    2.5,
    -3.5,
    2.4,
    1 / 2.4,
    1 / 3,
    -0.7,
    3.99,
    -3.99,
    7.3,
    -20.2,
    1e-8,
]


def source_of(function, dtype):
    return fusedsl.fuse(function).plan(fusedsl.spec(64, dtype, "cuda")).kernels[0].source


def bases(dtype, exponent, count):
    """Special values, numbers near 1, and those whose powers cover the type's range and pass its ends."""
    info, rng = np.finfo(dtype), np.random.default_rng(1)
    least = info.minexp - info.nmant
    powers = np.clip(rng.uniform(least - 3, info.maxexp + 2, count) / exponent, least, info.maxexp - 1e-3)
    special = [0, 1, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal, 0.3, 2]
    spread = np.exp2(np.concatenate([powers, rng.uniform(least, info.maxexp - 1e-3, count)]))
    return np.concatenate(
        [special, np.negative(special), spread, -spread[:99], rng.uniform(0.5, 2, count)]
    ).astype(dtype)


def assert_within_4_ulp(got, exact):
    rounded = exact.astype(got.dtype)
    ordinary = np.isfinite(rounded) & (exact != 0)
    np.testing.assert_array_equal(got[~ordinary], rounded[~ordinary])
    np.testing.assert_array_equal(np.signbit(got[~np.isnan(got)]), np.signbit(rounded[~np.isnan(got)]))
    assert (np.abs(got - exact)[ordinary] / np.spacing(np.abs(rounded[ordinary]))).max() <= 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [4000, pytest.param(2_000_000, marks=pytest.mark.heavy)])
def test_constant_powers_are_within_4_ulp(dtype, count):
    exponents = [float(np.dtype(dtype).type(each)) for each in EXPONENTS]
    # Each is written out, for a number that changes at one place in the code becomes a parameter.
    powers = eval(f"lambda xs: [{', '.join(f'xs[{at}] ** {each!r}' for at, each in enumerate(exponents))}]")
    xs = [bases(dtype, each, count) for each in exponents]
    fused, on_device = fusedsl.fuse(powers), [fusedsl.to_device(x) for x in xs]
    assert not any("power(" in kernel.source for kernel in fused.plan(on_device).kernels)
    with np.errstate(all="ignore"):
        for x, exponent, got in zip(xs, exponents, fused(on_device), strict=True):
            assert_within_4_ulp(
                got.copy_to_host(), np.power(x.astype(np.longdouble), np.longdouble(exponent))
            )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_of_2_and_10_are_within_4_ulp(dtype):
    x = np.concatenate([np.linspace(-1100, 1100, 9001), [np.inf, -np.inf, np.nan, -0.0]]).astype(dtype)
    results = fusedsl.fuse(lambda x: (2**x, 10**x))(fusedsl.to_device(x))
    with np.errstate(all="ignore"):
        for base, got in zip((2, 10), results, strict=True):
            assert_within_4_ulp(got.copy_to_host(), np.longdouble(base) ** x.astype(np.longdouble))


def test_only_a_huge_or_varying_exponent_takes_the_general_power():
    assert "power(" not in source_of(lambda x: x**2.4 + x**-7 + 10**x, "float32")
    assert "power(" in source_of(lambda x: x**1e9, "float32")
    assert "power(" in source_of(lambda x: x**x, "float32")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("partners", [6, pytest.param(1024, marks=pytest.mark.heavy)])
def test_half_precision_arithmetic_is_numpys_to_the_bit(dtype, partners):
    def arithmetic(x, y):
        return x + y, x - y, x * y, x / y, y / x, (x * 0.3 + y) * x - 2

    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    special = np.array([0.0, -0.0, np.inf, 6, -3], dtype)
    y = np.concatenate([special, np.random.default_rng(0).choice(x, partners)])[:, None]
    with np.errstate(all="ignore"):
        for got, want in zip(
            fusedsl.fuse(arithmetic)(*map(fusedsl.to_device, (x, y))), arithmetic(x, y), strict=True
        ):
            is_number = want == want
            np.testing.assert_array_equal(got.copy_to_host() == got.copy_to_host(), is_number)
            assert (got.copy_to_host()[is_number].view(np.uint8) == want[is_number].view(np.uint8)).all()


def test_halves_are_not_widened_for_arithmetic():
    assert "from_float16" not in source_of(lambda x: (x * 0.5 + x) * x, "float16")
