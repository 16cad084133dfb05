"""Whole functions through `fuse`, on shapes that take each kind of schedule."""

import numpy as np
import pytest
from codegen.cpu.nests import sample

from fusedsl import fuse


def standardize(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((700, 3), 1), ((130, 4099), 1), ((4099, 130), 0), ((3, 70001), 1), ((30, 20, 7, 7), (0, 2, 3))],
)
def test_standardizing_is_one_kernel_over_any_axes(shape, axis):
    x, fused = sample(shape) + 5, fuse(lambda x: standardize(x, axis))
    assert len(fused.plan(x).kernels) == 1
    np.testing.assert_allclose(fused(x), standardize(x.astype(np.float64), axis), atol=2e-5)


def test_adding_a_transpose_is_planned_as_one():
    x, y, fused = sample((200, 333)), sample((333, 200), seed=1), fuse(lambda x, y: x + y.T)
    assert [segment.kind for segment in fused.plan(x, y).segments] == ["transpose"]
    np.testing.assert_array_equal(fused(x, y), x + y.T)


def test_a_reduction_over_inputs_in_two_orders():
    x, y = sample((300, 333), "int64"), sample((333, 300), "int64", seed=1)
    assert fuse(lambda x, y: (x * y.T).sum())(x, y) == (x * y.T).sum()


def test_nearest_centroids_are_numpys():
    def nearest(points, centres):
        return ((points[:, None] - centres) ** 2).sum(-1).argmin(-1)

    points, centres = np.round(4 * sample((1003, 16))), np.round(4 * sample((32, 16), seed=1))
    np.testing.assert_array_equal(fuse(nearest)(points, centres), nearest(points, centres))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_split_running_sum_never_falls_and_beats_numpys(dtype):
    x, fused = np.maximum(sample(1_000_003, dtype), 0) / 3, fuse(np.cumsum)
    assert fused.plan(x).segments[0].schedule.split
    totals, exact = fused(x), x.cumsum(dtype=np.longdouble)
    rises = np.diff(totals)
    assert (rises >= 0).all() and not rises[x[1:] == 0].any()
    assert abs(totals - exact).max() <= abs(x.cumsum() - exact).max() or exact.dtype == dtype


def test_special_values_pass_from_chunk_to_chunk():
    x = np.ones(400_000)
    x[[100_000, 300_000]] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(fuse(np.cumsum)(x), x.cumsum())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_kernel_raises_to_any_exponent_that_is_an_argument(dtype):
    limits, fused = np.finfo(dtype), fuse(lambda x, y: x**y)
    edges = [0, 1, np.inf, np.nan, limits.max, limits.smallest_normal, limits.smallest_subnormal]
    sizes = np.concatenate([edges, np.exp(sample(999, "float64")), np.geomspace(1e-37, 1e37, 999)])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    for exponent in (*range(-66, 67), 0.5, -0.5, 2.5, np.inf, np.nan):
        got = fused(x, np.dtype(dtype).type(exponent))
        with np.errstate(all="ignore"):
            wanted = np.power(x.astype(np.longdouble), np.full(x.shape, exponent, np.longdouble)).astype(
                dtype
            )
        known = ~np.isnan(wanted)
        np.testing.assert_array_equal(np.isnan(got), ~known)
        np.testing.assert_array_equal(np.signbit(got[known]), np.signbit(wanted[known]))
        np.testing.assert_array_max_ulp(got[known], wanted[known], 2)
    assert fused.cache_info().compiles <= 1
