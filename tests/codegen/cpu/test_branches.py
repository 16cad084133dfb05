"""A vector skips a costly choice that none of its lanes takes."""

import numpy as np
import pytest
from support.compare import check, normal

from fusedsl import fuse


def costly(x):
    return np.arctan2(x, 2) + np.sin(x)


def rare(x, limit):
    return np.where(x > limit, costly(x), x)


def both(x, limit):
    shared = np.exp(x)
    return np.where(x > limit, costly(shared), costly(x + 1) * shared) + shared


def nested(x, limit):
    return np.where(x < limit, x, np.where(x < limit + 0.5, costly(x), costly(2 * x)))


def selected(x, limit):
    return costly(x[x > limit]).sum()


def normalised(x, limit):
    kept = np.where(x > limit, np.exp(costly(x)), 1)
    return kept / kept.sum(-1, keepdims=True)


def by_rows(x, limit):
    return np.exp(x[x[:, 0] > limit]).sum(0)


@pytest.mark.parametrize("function", [rare, both, nested, selected, normalised, by_rows])
def test_values_are_the_same_however_many_lanes_choose(function):
    x, fused = normal(37, 211, dtype=float), fuse(function)
    for limit in (-9.0, 0.0, 1.5, 2.5, 9.0):
        plan = check(fused, x, limit, kernels=1, again=False)
    assert "vector.reduce.or" in plan.kernels[0].source


def test_a_cheap_choice_has_no_branch():
    plan = check(lambda x: np.where(x > 0, x, 0.1 * x), normal(1000))
    assert "vector.reduce.or" not in plan.kernels[0].source


@pytest.mark.parametrize("chosen", [0, 1, 7])
def test_long_rows_that_are_not_selected_are_not_loaded(chosen):
    labels = np.arange(300) % 7 // 6
    plan = check(
        lambda x, labels: x[labels == chosen].sum(0), normal(300, 200, dtype=float), labels, kernels=1
    )
    assert "vector.reduce.or.v1i1" in plan.kernels[0].source


@pytest.mark.parametrize("reduce", [np.sum, np.mean, np.var, np.max, np.prod])
@pytest.mark.parametrize(("length", "kernels"), [(100, 3), (5, 1)])
def test_each_class_of_long_rows_skips_the_rows_of_the_others(reduce, length, kernels):
    def by_class(x, labels):
        return [reduce(x[labels == k], axis=0) for k in (1, 2, 3)]

    labels = np.zeros(3000, int)
    labels[[0, 500, 2999]], labels[1501], labels[8:16] = 1, 2, 3
    plan = check(by_class, normal(3000, length, dtype=float), labels, again=False)
    sweeps = [kernel for each in plan.segments if each.shape == (3000, length) for kernel in each.kernels]
    assert len(sweeps) == kernels and ("test:" in sweeps[0].source) == (kernels == 3)


@pytest.mark.parametrize("limit", [-9, 0, 2, 9])
def test_rows_that_an_update_leaves_as_they_are_are_passed_over(limit):
    def update(x, y, v):
        x[v > limit] = 0
        y[v > limit] *= 2

    def others(x, y, v):
        x[v > limit] = 0
        y += 1

    arguments = normal(100, 300), normal(100, 300, seed=1), normal(100)
    assert "reduce.or.v1i1" in check(update, *arguments, kernels=1, exact=True).kernels[0].source
    check(others, *arguments, kernels=1, exact=True)
