"""Gradients through branches, loops, effects and Python's numbers, and errors where one would be lost."""

import collections
import logging
import math
import pickle
import random
import re
import struct

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.ndimage
from numpy.testing import assert_allclose, assert_array_equal
from support.compare import normal
from support.differences import check_gradient

import fusedsl
from fusedsl import FusionError, grad, value_and_grad


@pytest.fixture
def x():
    return normal(6, dtype=float)


def clipped(x):
    norm = np.linalg.norm(x)
    return np.sin(x) / norm if norm > 1 else np.sin(x)


def newton(x):
    root = np.ones_like(x)
    while np.abs(root * root - np.exp(x)).max() > 1e-13:
        root = (root + np.exp(x) / root) / 2
    return root


def recurrence(x):
    y = np.zeros(len(x))
    for t in range(1, len(x)):
        y[t] = np.tanh(y[t - 1]) * 0.9 + x[t]
    return y


def writes_around_a_break(x):
    y = x * 2
    view = y[1:]
    if y.sum() > -100:
        view *= x[:-1]
    y[y.argmax()] = y.min()
    return y * y if y[0] < 100 else y


def row_picked_by_data(x):
    table = x.reshape(3, 2) * 1
    row, head = table[np.argmax(x[:3])], x[: (x > 0).sum()]
    row *= 3
    table += row
    return row * row, table, head * head


def through_numbers(x):
    return x * float(x[0]) + math.exp(x[1]) * x[2].item() + max(x[3], x[4]) + sum(x.tolist())


def through_objects(x):
    parts = {"a": [], "b": x[::2]}
    for each in x:
        parts["a"].append(each * each)
    return np.array(parts["a"])[1::2] * parts["b"], np.array([[x[0], 1], [2, x[1] * x[2]]])


def through_a_mask(x):
    return np.cumsum(x[x > 0] ** 2)


@pytest.mark.parametrize(
    "function",
    [
        *(clipped, newton, recurrence, writes_around_a_break, row_picked_by_data),
        *(through_numbers, through_objects, through_a_mask),
    ],
)
def test_python_is_followed(x, function):
    assert check_gradient(function, x) == 6


def test_each_call_takes_its_own_branch(x, device):
    gradient = grad(lambda x: (x * x).sum() if x.sum() > 0 else (3 * x).sum())
    place = fusedsl.to_device if device == "cuda" else np.copy
    for each in (abs(x), -abs(x), 2 * abs(x), -abs(x)):
        assert_allclose(np.asarray(gradient(place(each))), 2 * each if each.sum() > 0 else 3)


def test_effects_happen_once_a_call(x, capsys):
    log, count = [], np.zeros(1)

    def f(x):
        loss = (x * x).sum()
        log.append(loss)
        count[...] += 1
        print(f"{loss:.3f}")
        return loss * 2

    gradient = grad(f)
    for _ in range(3):
        assert_allclose(gradient(x), 4 * x)
    assert log == [pytest.approx(x @ x)] * 3 and type(log[0]) is np.float64 and count == 3
    assert capsys.readouterr().out == f"{x @ x:.3f}\n" * 3


def test_a_captured_array_may_change_after_it_is_read(x):
    factor = x + 1

    def f(x):
        y = x * factor
        if y.sum() < 100:
            factor[...] += 1
        return (y * factor).sum()

    assert_allclose(grad(f)(x), (x + 1) * (x + 2))


def test_a_write_to_a_differentiated_argument_goes_to_a_copy(x):
    def f(x):
        x *= x
        return x.sum()

    before = x.copy()
    assert_allclose(grad(f)(x), 2 * before)
    assert_array_equal(x, before)


@pytest.mark.parametrize("default_rng", [np.random.default_rng, fusedsl.random.default_rng])
def test_forward_and_backward_see_the_same_draws(x, default_rng):
    def f(x, rng):
        return (x * x * (rng.random(x.shape) > 0.5) + rng.standard_normal(x.shape) * x).sum()

    both, ours, theirs = value_and_grad(f), default_rng(1), default_rng(1)
    for _ in range(3):
        mask, noise = theirs.random(6) > 0.5, theirs.standard_normal(6)
        value, gradient = both(x, ours)
        assert_allclose(value, (x * x * mask + noise * x).sum())
        assert_allclose(gradient, 2 * x * mask + noise)


def into_a_real_array(x):
    held = np.frombuffer(bytearray(48))
    held[:] = x
    return np.frombuffer(held.base).sum()


class Decay:
    def slope(self, y, t):
        return -self.rate * y


DECAY, WEIGHTS, TERMS = Decay(), np.zeros(6), [0.0, 1.0]


def by_way_of_an_attribute(x):
    DECAY.rate = x[0] ** 2
    return scipy.integrate.odeint(DECAY.slope, 1.0, [0, 1])[1, 0]


def weighted(t):
    return WEIGHTS[1] * t


def by_way_of_a_global_array(x):
    WEIGHTS[:] = x
    return scipy.integrate.quad(weighted, 0, 1)[0]


def by_way_of_a_list(x):
    TERMS[0] = x.sum()
    return math.fsum(TERMS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: scipy.ndimage.gaussian_filter1d(x, 1).sum(),
        lambda x: scipy.linalg.expm(x[:4].reshape(2, 2)).sum(),
        lambda x: np.unwrap(x).sum() + x.sum(),
        lambda x: math.gamma(x[0] ** 2) + x.sum(),
        lambda x: np.fromiter(x, float).sum(),
        lambda x: np.frombuffer(x.tobytes()).sum(),
        lambda x: pickle.loads(pickle.dumps(x)).sum(),
        lambda x: np.vectorize(math.gamma)(x * x).sum(),
        lambda x: (x.view(np.int64) | 1).view(float).sum(),
        lambda x: np.random.default_rng(0).normal(x, 1).sum(),
        lambda x: random.Random(0).gauss(x[0], 1),
        lambda x: struct.unpack("d", struct.pack("d", x[0]))[0],
        into_a_real_array,
        by_way_of_an_attribute,
        by_way_of_a_global_array,
        by_way_of_a_list,
    ],
)
def test_a_gradient_that_cannot_be_followed_is_an_error_that_names_the_line(x, function):
    with pytest.raises(FusionError) as caught:
        grad(function)(x)
    lines = {line for *_, line in function.__code__.co_lines()}
    assert int(re.search(r"test_python.py:(\d+)", str(caught.value))[1]) in lines


@pytest.mark.parametrize(
    "read", [sum, max, np.sum, lambda items: np.array(items)[3], lambda items: [*items][3]]
)
def test_a_gradient_is_followed_through_a_long_list_of_the_callers(x, read):
    items = [0.0] * 100

    def f(x):
        items[3] = (x * x).sum()
        return read(items)

    gradient = grad(f)
    for _ in range(2):
        assert_allclose(gradient(x), 2 * x)


def test_a_differentiated_value_may_be_kept_and_logged(x):
    recent, model = collections.deque(), Decay()

    def f(x):
        model.loss = (x * x).sum()
        recent.append(model.loss)
        logging.getLogger(__name__).debug("%s", model.loss)
        return recent.popleft() * scipy.integrate.quad(math.exp, 0, 1)[0]

    assert_allclose(grad(f)(x), 2 * x * (math.e - 1))


def test_compiled_code_may_have_what_is_not_differentiated(x):
    def f(x, data):
        return (x * scipy.ndimage.gaussian_filter1d(data * 2, 1)).sum() + np.unwrap(x).argmax()

    assert_allclose(grad(f)(x, x), scipy.ndimage.gaussian_filter1d(x * 2, 1))


def test_scipy_minimises_its_own_rosenbrock_function():
    optimize = pytest.importorskip("scipy.optimize")
    both, start = fusedsl.value_and_grad(optimize.rosen), np.array([1.3, 0.7, 0.8, 1.9, 1.2])
    assert_allclose(both(start)[1], optimize.rosen_der(start))
    fit = optimize.minimize(both, start, jac=True)
    assert fit.success
    assert_allclose(fit.x, 1, atol=1e-4)
    assert not both.plan(start).fallbacks
