"""Stand-ins that leave their trace, their thread or their function act as the real things."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.compare import assert_same, check, normal
from support.marks import heavy_on_cuda

from fusedsl import fuse

X = normal(6)


def smuggled(function, *args):
    """What `function` returns inside a trace, passed out where no tracer can see it."""
    box = queue.SimpleQueue()
    fuse(lambda *args: box.put(function(*args)))(*args)
    return box.get()


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x[1:], lambda x: x * 2, np.sum, lambda x: x[x > 0]])
def test_an_array_that_outlives_its_call_is_a_real_one(make):
    kept = smuggled(make, X)
    assert type(kept) is type(make(X))
    assert_same(kept, make(X))


def test_a_number_that_outlived_its_call_is_its_value():
    gain, size = smuggled(lambda x, gain: (gain * 2, x.shape[0]), X, 1.5)
    assert_same([gain + 1, X * gain, np.linspace(0, gain, size)], [4.0, X * 3.0, np.linspace(0, 3.0, 6)])
    assert_same(fuse(lambda x, k: x[: size - 2] * gain + k)(X, size), X[:4] * 3.0 + 6)


def test_a_function_that_outlived_its_call_can_be_fused():
    check(fuse(lambda x: lambda y: np.sin(y) * len(X))(X), X, kernels=1)


@heavy_on_cuda
def test_a_function_fused_inside_a_trace_joins_it(device):
    def outer(x, gain):
        y = x * 2
        return fuse(lambda shift: np.sin(y) * gain * len(x) + shift)(3.0)

    f = fuse(outer)
    check(f, X, 2.0, device=device, kernels=1), check(f, X[:4], 3.0, device=device, kernels=1)


def across_traces(give, use):
    box = queue.SimpleQueue()
    box.put(fuse(lambda y: use(y, box.get())))

    def outer(x):
        inner = box.get()
        box.put(give(x))
        return inner(normal(6, seed=1))

    return fuse(outer)(X)


@pytest.mark.parametrize("use", [np.add, lambda own, other: other + own, lambda own, other: other])
def test_an_array_of_another_trace_is_its_value(use):
    assert_same(across_traces(np.exp, use), use(normal(6, seed=1), np.exp(X)))


def test_a_number_of_another_trace_is_its_value():
    got = across_traces(lambda x: x[1:].shape[0], lambda own, n: n * own[:n] + (n + own.shape[0]))
    assert_same(got, 5 * normal(6, seed=1)[:5] + 11)


def test_threads_that_the_body_starts_get_real_arrays():
    weights = normal(6, seed=2)

    def threaded(x):
        def work(seed):
            y = x + seed
            for turn in range(20):
                y = y * 0.5 + weights * y.shape[0]
                y = y[y > -1e9] if turn == seed else y
            return y

        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(work, range(8)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        check(threaded, X, exact=True)
    finally:
        sys.setswitchinterval(interval)


def test_a_callback_of_numpy_may_wait_for_a_thread():
    def nested(x):
        def in_a_thread(row):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(lambda: float((x * 2).max()) + row.sum()).result(timeout=60)

        return np.apply_along_axis(in_a_thread, 0, x.reshape(2, 3))

    check(nested, X)
