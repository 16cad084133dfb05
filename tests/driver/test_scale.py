"""Huge arrays, many axes, many arguments and long chains. `pytest --heavy` runs the largest too."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.compare import check, fetched, normal, placed
from support.marks import heavy_on_cuda

import fusedsl
from fusedsl import fuse
from fusedsl.backends import backend_for
from fusedsl.runtime.launching import Allocation
from fusedsl.tracing import arrays

TOP = 2**31


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    fusedsl.empty_pools()


@heavy_on_cuda
def test_a_view_whose_offsets_pass_2_to_the_31(device):
    """Only the pages under the view are ever touched."""
    values = np.random.default_rng(0).integers(-100, 100, (40, 70), np.int8)
    step = TOP // 32 + 16
    shape = (len(values) * step,)
    if device == "cpu":
        x = as_strided(np.empty(shape, np.int8), values.shape, (step, 1))
    else:
        backend = backend_for("cuda:0")
        memory = backend.empty(Allocation(shape, (1,), values.dtype))
        x = backend.view(memory, values.shape, (step, 1), 0, values.dtype)
    fuse(np.copyto)(x, placed(values, device))

    def uses(x, rows):
        sweeps = x.sum(0), x.argmax(), x.cumsum(0), x - x.max(1, keepdims=True)
        return *sweeps, x[::-1] * 2, x[-3:] + 1, x[rows], np.ascontiguousarray(x.T)

    rows = np.array([39, -2, 0, 33], np.int32)
    got = fetched(fuse(uses, strict=True)(x, placed(rows, device)))
    for ours, numpys in zip(got, uses(values, rows), strict=True):
        np.testing.assert_array_equal(ours, numpys, strict=True)


@pytest.mark.heavy
def test_more_than_2_to_the_31_elements():
    x = np.zeros(TOP + 2**16, np.int8)
    marks, values = np.array([3, TOP - 1, TOP, TOP + 70]), np.array([1, 2, 3, 9])
    x[marks] = values
    table, columns = x.reshape(-1, 2**16), marks % 2**16

    def run(function, *args):
        return fuse(function, strict=True)(*args)

    assert (run(lambda x: x[::-1] * 2, x)[::-1][marks] == 2 * values).all()
    assert run(lambda x: (x.sum(), (x == 0).sum(), x.argmax()), x) == (15, len(x) - 4, TOP + 70)
    assert run(lambda x: x.astype("f4").var(), x) == pytest.approx(95 / len(x), rel=1e-6)
    assert run(lambda x: (np.arange(len(x)) * x).sum(), x) == marks @ values
    assert (run(lambda x: x.cumsum(dtype="i1"), x)[marks] == values.cumsum()).all()
    assert (run(lambda x, at: x[at], x, marks - len(x)) == values).all()
    assert run(lambda t: (t.sum(1)[-1], t.argmax(1)[-1]), table) == (12, 70)
    sums, rows = run(lambda t: (t.sum(0), t.argmax(0)), table)
    assert (sums[columns] == values).all() and (rows[columns] == marks >> 16).all()
    assert (run(lambda t: t.cumsum(0, "i1"), table)[-1] == sums).all()
    assert (run(lambda t: np.ascontiguousarray(t.T), table)[columns, marks >> 16] == values).all()
    assert (run(lambda t: t - t.max(1, keepdims=True), table)[-1] == table[-1] - 9).all()


@pytest.mark.heavy
def test_sums_of_a_hundred_million_floats(device):
    """They lie far from zero, where a running float32 sum stalls and E[x²] - E[x]² has no digit left."""
    piece = np.random.default_rng(0).random(10**6, np.float32) + 1000
    x = fuse(lambda piece: np.tile(piece, 100))(placed(piece, device))
    exact = piece.astype(float)
    total, variance = fetched(fuse(lambda x: (x.sum(), x.var()))(x))
    np.testing.assert_allclose([total, variance], [100 * exact.sum(), exact.var()], rtol=1e-6)
    if device == "cpu":
        totals, variances = fuse(lambda x: (x.sum(0), x.var(0)))(x.reshape(-1, 2))
        np.testing.assert_allclose(totals, 100 * exact.reshape(-1, 2).sum(0), rtol=1e-6)
        np.testing.assert_allclose(variances, exact.reshape(-1, 2).var(0), rtol=1e-6)


@pytest.mark.parametrize("rank", [32, 64])
@heavy_on_cuda
def test_many_axes(rank, device):
    x = normal(*[2, *[1] * (rank // 4 - 1)] * 4)
    check(lambda x: (x * x.T - x.mean(0)).sum(tuple(range(0, rank, 16))), x, device=device, kernels=3)


@heavy_on_cuda
def test_many_axes_that_cannot_be_merged(device):
    order = tuple(np.random.default_rng(0).permutation(12).tolist())
    check(lambda x: (x + x.transpose(order)).max((0, 3, 4, 9)), normal(*[2] * 12), device=device, kernels=2)


@heavy_on_cuda
def test_two_hundred_arguments(device):
    arrays, numbers = [normal(9, seed=seed) for seed in range(100)], [n / 7 for n in range(100)]

    def dot(*args):
        return sum(x * n for x, n in zip(args[:100], args[100:], strict=True))

    check(dot, *arrays, *numbers, device=device, kernels=1, exact=True)


@heavy_on_cuda
def test_updates_of_many_arrays_notice_when_two_share_memory(device):
    def step(weights, rate):
        for each in weights:
            each -= rate * each

    f, whole = fuse(step), normal(41, 6)
    apart = [*whole[:40]]
    for weights in (apart, apart[::-1], [*apart[:39], whole.ravel()[3:9]], apart):
        check(f, weights, 0.5, device=device, exact=True)
    assert f.cache_info().traces == 2


def unrolled(turns):
    """A loop over the body's own generator is never rolled."""
    yield from range(turns)


def of_arrays(x, s, turns):
    for _ in unrolled(turns):
        x = x * 0.999 + s
    return x


def of_numbers(x, s, turns):
    for _ in unrolled(turns):
        s = s * 0.999 + 0.5
    return x * s


def of_updates(x, s, turns):
    for _ in unrolled(turns):
        x *= 0.999
        x += s


def of_reshapes(x, s, turns):
    for _ in unrolled(turns):
        x = x.reshape(3, 4).reshape(2, -1)
    return x + s


@pytest.mark.parametrize("ops", [1200, pytest.param(6_000, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("chain", [of_arrays, of_numbers, of_updates, of_reshapes])
@heavy_on_cuda
def test_a_chain_longer_than_the_recursion_limit(chain, ops, device):
    f = fuse(chain)
    check(f, normal(12), 0.25, ops // 2, device=device, kernels=ops // 400 + 1, exact=True)
    assert f.cache_info().traces == 1 and f.cache_info().compiles <= 3


def test_reshapes_do_not_pile_up(monkeypatch):
    """Each op looks through its operand's views, so a pile would make tracing quadratic."""
    depths, extend = [], arrays.extended
    monkeypatch.setattr(
        arrays, "extended", lambda a, steps, *rest: depths.append(len(steps)) or extend(a, steps, *rest)
    )
    fuse(lambda x: x.reshape(3, 4).reshape(2, 6).reshape(-1))(normal(12))
    assert depths == [0, 0, 0]
