"""The smallest example of each fault that random programs, or a search for their like, have found."""

import ml_dtypes
import numpy as np
import pytest
from support.compare import check, normal

from fusedsl import fuse

pytestmark = pytest.mark.filterwarnings("ignore::fusedsl.FusionWarning")


def test_nanstd_takes_an_axis_of_a_scalar():
    check(lambda x: np.nanstd(x.sum(), -1), normal(3))


def test_padding_a_scalar_checks_the_width():
    with pytest.raises(ValueError, match="negative"):
        check(lambda x: np.pad(x.sum(), -1), normal(3))


def test_copying_an_array_to_itself_checks_nothing():
    read_only = np.broadcast_to(normal(1), 3)
    check(lambda x: np.copyto(x, x), read_only)
    check(lambda x: np.copyto(x.reshape(3), x), read_only)


def test_an_excluded_ufunc_fills_a_larger_out(device):
    def fill(x, row):
        np.negative(row, out=x)

    plan = check(fill, normal(4, 3), normal(3), device=device, options={"blocklist": ["negative"]})
    assert [segment.ops for segment in plan.fallbacks] == [("negative",)]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float64"])
def test_a_cast_to_bfloat16_rounds_as_ml_dtypes_does(dtype, device):
    top = 8 * np.dtype(dtype).itemsize - 2
    ties = [2**e + odd * 2 ** (e - 8) for e in (top, top - 9, 27) for odd in (1, 3)]
    x = np.array([tie + step for tie in ties for step in (-2048, -1, 0, 1, 2048)], dtype)
    x = np.concatenate([x, -x, np.array([np.nan, np.inf, 1e39, 1e-42, -0.0]) if dtype == "float64" else x])
    check(lambda x: x.astype(ml_dtypes.bfloat16), x, device=device, kernels=1, exact=True)


def test_the_average_of_no_rows_divides_by_zero():
    with pytest.raises(ZeroDivisionError):
        fuse(lambda x: np.average(x, -1))(normal(0, 3))


def test_a_view_of_a_scalar_is_a_scalar():
    check(lambda x: x.sum().view(), normal(3), kernels=1)


def test_a_scalar_has_no_indices():
    check(lambda x: np.indices(x.sum().shape), normal(3))


def test_booleans_squared_by_an_argument_have_numpys_type():
    power = fuse(lambda x, n: ((x > 0) ** n, (x.sum() > 0) ** n))
    for n in (3, 2, 3):
        check(power, normal(5), n, kernels=2)


@pytest.mark.parametrize("length", [6, 700, 70_000])
def test_a_gather_follows_the_scan_that_gives_its_indices(length, device):
    check(lambda x: x[np.cumsum(x > 0) - 1], normal(length), device=device, exact=True)


def test_a_long_running_sum_keeps_negative_zeros(device):
    check(np.cumsum, np.full(70_000, -0.0, np.float32), device=device, exact=True)


def test_a_computed_index_is_checked_after_a_reduction_of_what_it_picks(device):
    def centred(x):
        picked = x[np.arange(len(x))[::-1]]
        return picked - picked.max()

    check(centred, normal(16), device=device, kernels=1, exact=True)


def test_taking_from_no_rows_checks_no_index():
    check(lambda x, i: np.take(x, i, 1), normal(0, 0), np.array([3]))


def test_a_complex_infinity_beside_a_nan_has_numpys_powers(device):
    base = np.array([complex(np.inf, np.nan), complex(np.nan, -np.inf)])
    check(lambda z, w: abs(z[:, None] ** w), base, np.array([-1.5 + 2j, 1.5 - 1j, -0.5]), device=device)
