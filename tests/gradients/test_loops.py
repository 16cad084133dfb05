"""Long loops run in stretches, of which few keep their inputs."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.compare import normal
from support.differences import check_gradient
from support.marks import heavy_on_cuda

import fusedsl
from fusedsl import grad, vjp
from fusedsl.tracing.gradients import checkpoints


@pytest.fixture
def short_stretches(monkeypatch):
    """So that a loop of a few dozen turns has to compute some again."""
    monkeypatch.setattr(checkpoints, "OPS_IN_A_STRETCH", 4)


def diffuse(u, rate, steps=60):
    for _ in range(steps):
        u = u + rate * (u[::-1] - u) - 0.01 * np.sin(u)
    return u


def in_place(u, rate):
    u, forcing = u.copy(), np.ones_like(u)
    for turn in range(50):
        forcing *= 0.99  # it has no gradient, and is carried all the same
        u[1:] += rate * np.cos(u[:-1] + turn) * forcing[1:]
    return u


def trajectory(u, rate):
    y = np.zeros((70, len(u)))
    y[0] = u
    for t in range(1, 30):
        y[t] = y[t - 1] + rate * np.sin(y[t - 1])
    return y


def until_it_settles(u, rate):
    older, state = u, u * 2
    while np.abs(state).max() > 0.1:
        older, state = state, np.tanh(state) * (0.9 - rate) + older * 0.02
    return state * 100


def with_a_library_call(u, rate):
    matrix = np.eye(len(u)) + rate * np.outer(u, u) / 9
    for _ in range(40):
        u = np.linalg.solve(matrix, u) + 0.1 / (1 + u.var())
    return u


def with_draws(u, rate):
    rng = fusedsl.random.default_rng(0)
    for _ in range(40):
        u = u + rate * np.sin(u) * rng.random(u.shape)
    return u


@heavy_on_cuda
@pytest.mark.parametrize(
    "function", [diffuse, in_place, trajectory, until_it_settles, with_a_library_call, with_draws]
)
def test_a_loop_is_computed_again_from_its_checkpoints(function, short_stretches, device):
    assert check_gradient(function, normal(5, dtype=float), 0.05, device=device) == 6


def test_a_loop_has_a_pullback_and_a_second_derivative(short_stretches):
    u, gradient = normal(5, dtype=float), grad(lambda u: (diffuse(u, 0.05, 30) ** 2).sum())
    result, pullback = vjp(lambda u: diffuse(u, 0.05, 30), u)
    for _ in range(2):
        assert_allclose(pullback(2 * result)[0], gradient(u))
    want = (gradient(u + 1e-6) - gradient(u - 1e-6)) / 2e-6
    assert_allclose(grad(lambda u: gradient(u).sum())(u), want, rtol=1e-6)


def test_a_loop_of_tensors(short_stretches):
    torch = pytest.importorskip("torch")
    u, fused = torch.tensor(normal(5, dtype=float), requires_grad=True), fusedsl.fuse(diffuse)
    (got,) = torch.autograd.grad((fused(u, 0.05, 30) ** 2).sum(), u, create_graph=True)
    gradient, values = grad(lambda u: (diffuse(u, 0.05, 30) ** 2).sum()), u.detach().numpy()
    assert_allclose(got.detach(), gradient(values))
    want = (gradient(values + 1e-6) - gradient(values - 1e-6)) / 2e-6
    assert_allclose(torch.autograd.grad(got.sum(), u)[0], want, rtol=1e-6)


def test_more_turns_compile_nothing_more_and_keep_few_states(short_stretches):
    u, gradient = normal(100_000, dtype=float), grad(lambda u, steps: diffuse(u, 0.05, steps).sum())
    gradient(u, 60)
    compiled = gradient.cache_info().compiles
    tracemalloc.start()
    try:
        gradient(u, 300)
        assert tracemalloc.get_traced_memory()[1] < 300 * u.nbytes / 4
    finally:
        tracemalloc.stop()
    assert gradient.cache_info().compiles == compiled
