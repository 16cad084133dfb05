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
