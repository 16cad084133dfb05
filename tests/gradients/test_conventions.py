"""Gradients at ties, kinks and the edges of domains, where finite differences say nothing."""

import numpy as np
import pytest
from numpy import inf, nan
from support.compare import fetched, placed
from support.marks import heavy_on_cuda

from fusedsl import grad


def masked_assignment(x):
    y = np.log(x)
    y[x <= 0] = 0
    return y


def masked_update(x):
    y = np.zeros_like(x)
    y[x > 0] = np.sqrt(x[x > 0])
    return y


CASES = {
    "max": (np.max, [3, 1, 3, 3], [1 / 3, 0, 1 / 3, 1 / 3]),
    "min": (np.min, [1, 1, 3], [0.5, 0.5, 0]),
    "maximum": (lambda x: np.maximum(x, 0), [-1, 0, 1], [0, 0.5, 1]),
    "maximum of itself": (lambda x: np.maximum(x, x), [2], [1]),
    "fmax": (lambda x: np.fmax(x, np.array([nan, 0, 5])), [1, 0, 1], [1, 0.5, 0]),
    "nanmax": (np.nanmax, [nan, 2, 2], [0, 0.5, 0.5]),
    "clip": (lambda x: np.clip(x, 0, 1), [-1, 0, 0.5, 1, 2], [0, 0.5, 1, 0.5, 0]),
    "where": (lambda x: np.where(x > 0, np.sqrt(x), 0), [-1, 0, 4], [0, 0, 0.25]),
    "where, a chain": (lambda x: np.where(x > 0, x * np.log(x) / x, x), [-1, 0, 2], [1, 1, 0.5]),
    "where, overflow": (lambda x: np.where(x < 30, np.log1p(np.exp(x)), x), [0, 1000], [0.5, 1]),
    "where, broadcast": (lambda x: np.where([False, True], np.array([inf, 2]) * x, 0), [1], [2]),
    "where, selected": (lambda x: np.where(x >= 0, np.sqrt(x), 0), [0], [inf]),
    "where=": (lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0), [0, 2], [0, -0.25]),
    "select": (lambda x: np.select([x > 0], [np.log(x)], 1), [0, 2], [0, 0.5]),
    "masked assignment": (masked_assignment, [-1, 0, 2], [0, 0, 0.5]),
    "masked update": (masked_update, [-1, 0, 4], [0, 0, 0.25]),
    "mask": (lambda x: np.log(x)[x > 0], [0, 2], [0, 0.5]),
    "slice": (lambda x: np.log(x)[1:], [0, 2], [0, 0.5]),
    "nansum": (lambda x: np.nansum(x * np.array([nan, 3])), [1, 1], [0, 3]),
    "abs": (np.abs, [-2, 0, 2], [-1, 0, 1]),
    "complex abs": (lambda x: np.abs(x * (1 + 1j)), [0], [0]),
    "norm": (np.linalg.norm, [0, 0], [0, 0]),
    "norm squared": (lambda x: np.linalg.norm(x) ** 2, [0, 0], [0, 0]),
    "norm of rows": (lambda x: np.linalg.norm(x, axis=1), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "1-norm": (lambda x: np.linalg.norm(x, 1), [0, 0], [0, 0]),
    "3-norm": (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
    "complex norm": (lambda x: np.linalg.norm(x * 1j), [0, 0], [0, 0]),
    "std": (np.std, [2, 2, 2], [0, 0, 0]),
    "nanstd": (np.nanstd, [2, nan, 2], [0, 0, 0]),
    "hypot": (lambda x: np.hypot(x, x), [0], [0]),
    "x**0": (lambda x: x**0 + x**0.0, [0, 2], [0, 0]),
    "x**array": (lambda x: x ** np.array([0.0, 1, 2]), [0, 0, 0], [0, 1, 0]),
    "0**y": (lambda y: 0.0**y + np.zeros(2) ** y, [0.5, 2], [0, 0]),
    "prod": (np.prod, [2, 0, 3], [0, 6, 0]),
    "prod, two zeros": (np.prod, [0, 0, 3], [0, 0, 0]),
    "cumprod": (np.cumprod, [2, 0, 3, 0], [1, 8, 0, 0]),
    "logaddexp": (lambda x: np.logaddexp(x, 0), [-inf, 0, 1000], [0, 0.5, 1]),
    "sinc": (np.sinc, [0], [0]),
    "steps": (lambda x: np.floor(x) + np.sign(x) + x.astype(int) + (x > 0), [0, 1.5], [0, 0]),
    "det, singular": (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
}


@heavy_on_cuda
@pytest.mark.parametrize("name", CASES)
def test_the_gradient_at_a_special_point(name, device):
    function, point, want = CASES[name]
    with np.errstate(all="ignore"):
        got = grad(lambda x: np.sum(function(x)))(*placed([np.array(point, float)], device))
    np.testing.assert_allclose(fetched(got), want, rtol=1e-13, atol=0, equal_nan=False)
