"""Every ufunc that fuses, on awkward values of every type. One fused function holds many calls."""

import math

import numpy as np
import pytest
import scipy.special
from support.compare import assert_same, check, fetched, normal, placed
from tracing.rules.samples import ALL_TYPES, BFLOAT16, COMPLEX, awkward, mismatches, pairs

import fusedsl
from fusedsl.support.trees import leaves_of
from fusedsl.tracing.rules import ufuncs

# test_special.py has the functions of SciPy's that are looser than 4 ULP, or where SciPy itself is.
FROM_SCIPY = ("erf", "erfc", "expit", "logit", "xlogy", "xlog1py", "log_expit", "entr")
UFUNCS = [getattr(np, n, None) for n in sorted(ufuncs.NAMES)] + [
    getattr(scipy.special, n) for n in FROM_SCIPY
]
UFUNCS = [ufunc for ufunc in UFUNCS if ufunc is not None]
ROUNDED_ONCE = (np.add, np.subtract, np.multiply, np.divide, np.sqrt, np.square, np.reciprocal, np.divmod)
EXACT = (*ROUNDED_ONCE, np.floor_divide, np.remainder, np.fmod, np.nextafter, np.spacing, np.ldexp)
# Which of two zeros these give depends on the processor.
ANY_ZERO = (np.maximum, np.minimum, np.fmax, np.fmin)
# These add a logarithm to an operand, so their error counts against that operand.
CANCELLING = (np.logaddexp, np.logaddexp2)
# NumPy may contract the first two, and C leaves open the signs that the others give beside a NaN.
LOOSE_ON_COMPLEX = (np.multiply, np.square, np.power, np.float_power, np.sin, np.cos, np.cosh)


@pytest.fixture(autouse=True)
def no_floating_point_warnings():
    with np.errstate(all="ignore"):
        yield


def types_and_devices(*on_the_gpu):
    """All types on the CPU, and enough of them on a GPU to reach every primitive."""
    on_gpu = [pytest.param(np.dtype(dtype), "cuda", marks=pytest.mark.gpu) for dtype in on_the_gpu]
    return [*((dtype, "cpu") for dtype in ALL_TYPES), *on_gpu]


def run(function, *args, device="cpu"):
    """Pairs of a fused result and NumPy's."""
    got = fetched(fusedsl.fuse(function, strict=True)(*placed(args, device)))
    results = list(zip(leaves_of(got), leaves_of(function(*args)), strict=True))
    assert [(x.dtype, x.shape) for x, _ in results] == [(x.dtype, x.shape) for _, x in results]
    return results


def is_covered(ufunc, dtype):
    try:
        loop = ufunc(*[np.ones(1, dtype)] * ufunc.nin)
    except TypeError:
        return False
    if dtype == BFLOAT16 and ufunc in (np.nextafter, np.spacing):
        return False
    kind = leaves_of(loop)[0].dtype.kind
    if kind == "f" and dtype.kind in "biu":  # a cast, and then a loop that a float type covers
        return ufunc in (np.divide, np.sqrt, np.ldexp)
    return kind != "c" or ufunc.__name__ in ufuncs.COMPLEX_NAMES


def check_ufuncs(chosen, a, b, device, slack=4):
    def calls(a, b):
        # A negative integer exponent raises, which another test covers.
        is_signed = a.dtype.kind == "i"
        return [u(a, b & 127) if u is np.power and is_signed else u(*(a, b)[: u.nin]) for u in chosen]

    wrong = {}
    names = [ufunc for ufunc in chosen for _ in range(ufunc.nout)]
    for ufunc, (got, want) in zip(names, run(calls, a, b, device=device), strict=True):
        if ufunc is scipy.special.erfc:  # SciPy's own is many ULP off in its tail
            want = np.array([math.erfc(value) for value in a.astype(float)], want.dtype)
        ulps = 0 if ufunc in EXACT and want.dtype.kind != "c" else slack
        differs = mismatches(got, want, ulps, signed_zeros=ufunc not in ANY_ZERO)
        if ufunc in CANCELLING:
            size = np.maximum(np.maximum(a, b).astype(float), -1)
            differs &= mismatches(got + 1, want + 1, ulps) | (abs(size) > 1)
        if differs.any():
            wrong[ufunc.__name__] = [each[differs][:3] for each in (a, b, got, want)]
    assert not wrong


@pytest.mark.parametrize(
    ("dtype", "device"), types_and_devices("int8", "uint64", "float32", "float64"), ids=str
)
def test_every_ufunc_on_awkward_values(dtype, device):
    chosen = [u for u in UFUNCS if is_covered(u, dtype)]
    chosen = [u for u in chosen if dtype.kind != "c" or u not in LOOSE_ON_COMPLEX]
    # One GPU kernel of all the float ufuncs takes minutes to compile.
    groups = 8 if device == "cuda" and dtype.kind in "fc" else 1
    for first in range(groups):
        check_ufuncs(chosen[first::groups], *pairs(dtype, dtype), device, slack=8 if dtype.kind == "c" else 4)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_complex_products_powers_and_waves(dtype):
    a, b = (normal(200, seed=seed) + 1j * normal(200, seed=seed + 1) for seed in (0, 2))
    check_ufuncs(LOOSE_ON_COMPLEX, a.astype(dtype), b.astype(dtype), "cpu", slack=16)


def test_whole_powers_of_complex_numbers_are_exact():
    ((got, want),) = run(lambda z, n: z**n, np.array([[1j], [1 + 1j], [0]]), np.arange(-9, 40))
    assert not mismatches(got, want).any()


@pytest.mark.parametrize(("source", "device"), types_and_devices("int64", "float64", BFLOAT16), ids=str)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_every_cast(source, device):
    values = awkward(source)
    results = run(lambda x: [x.astype(target) for target in ALL_TYPES], values, device=device)
    for got, want in results:
        defined = np.ones(len(values), bool)
        if want.dtype.kind in "iu" and source.kind not in "biu":  # C does not define the rest
            whole, limits = np.trunc(values.real.astype(float)), np.iinfo(want.dtype)
            defined = (whole >= limits.min) & (whole < limits.max + 1.0)
        assert not mismatches(got, want)[defined].any(), want.dtype


MIXED = (np.add, np.multiply, np.divide, np.less, np.equal, np.maximum, np.logical_and)


@pytest.mark.parametrize(
    ("first", "second"),
    [("?", "b"), ("b", "B"), ("l", "L"), ("L", "b"), ("h", "e"), ("i", "f"), ("e", "d"), (BFLOAT16, "f")],
)
def test_mixed_types_promote_as_in_numpy(first, second):
    for got, want in run(lambda a, b: [ufunc(a, b) for ufunc in MIXED], *pairs(first, second)):
        assert not mismatches(got, want, signed_zeros=False).any()


SCALARS = (True, 3, 0.1, 1e300, np.uint64(3), np.float32(0.1), np.float64(-1.5))


@pytest.mark.parametrize("dtype", ["?", "b", "L", "e", "f", BFLOAT16], ids=str)
@pytest.mark.parametrize("as_arguments", [False, True])
def test_scalars_promote_as_in_numpy(dtype, as_arguments):
    def calls(x, *scalars):
        return [(x + s, s * x, x < s) for s in scalars or SCALARS]

    for got, want in run(calls, awkward(dtype), *SCALARS * as_arguments):
        assert not mismatches(got, want).any()


@pytest.mark.parametrize("dtype", ["e", "f", "d", BFLOAT16], ids=str)
def test_literal_powers_keep_special_values(dtype):
    exponents = (0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5, -1.5)
    for exponent, (got, want) in zip(
        exponents, run(lambda x: [x**e for e in exponents], awkward(dtype)), strict=True
    ):
        assert not mismatches(got, want, 4).any(), exponent


@pytest.mark.parametrize("number", [2**63, -(2**70)])
def test_an_integer_past_int64_raises_where_numpy_does(number):
    for function in (lambda x, n: x < n, np.logical_and):
        try:
            want = function(np.array([True]), number)  # NumPy 2.0 lets logical_and take any integer
        except OverflowError:
            with pytest.raises(OverflowError):
                fusedsl.fuse(function)(np.array([True]), number)
        else:
            assert fusedsl.fuse(function)(np.array([True]), number) == want


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integers_divide_exactly_by_constants_and_by_parameters(dtype, device):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    divisors = [1, 2, 3, 7, 64, 127, limits.max]
    near = [limits.max // d * d + gap for d in divisors for gap in (-1, 0)] + [limits.min, limits.min + 1, 0]
    x = np.concatenate([np.array(near, dtype), rng.integers(limits.min, limits.max, 500, dtype, True)])
    check(lambda x: [divmod(x, d) for d in divisors], x, device=device, exact=True)
    by_parameter, there = fusedsl.fuse(divmod), placed(x, device)
    for divisor in [*divisors, 49, 0, *[-1, -3, -49, limits.min] * (limits.min < 0)]:
        with np.errstate(all="ignore"):
            assert_same(fetched(by_parameter(there, divisor)), divmod(x, divisor), exact=True)


@pytest.mark.parametrize("dtype", ["i2", "u2"])
def test_every_short_integer_divides_exactly_by_a_parameter(dtype):
    x, quotient = np.arange(1 << 16).astype(dtype), fusedsl.fuse(np.floor_divide)
    for divisor in [*range(1, 300), *range(300, np.iinfo(dtype).max, 97)]:
        assert (quotient(x, divisor) == x // divisor).all(), divisor
