"""CuPy's arrays and functions, real where it is installed and a stand-in everywhere; and CUDA tensors."""

import gc
import importlib
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from support import cupy_stand_in

import fusedsl
from fusedsl import DeviceArray, fuse

pytestmark = pytest.mark.gpu

X = np.linspace(-2, 2, 48, dtype=np.float32).reshape(4, 12)


def test_arrays_come_back_as_cupys(cupy):
    @fuse(strict=True)
    def f(x):
        x += 1
        return x, x[::-1, 1:], x * 2, x.sum(), np.broadcast_to(x[0], (2, 12))

    x = cupy.asarray(X)
    for step in (1, 2, 3):
        same, view, doubled, total, repeated = results = f(x)
        gc.collect()
        assert same is x and {type(each) for each in results} == {cupy.ndarray}
        assert view.data.ptr == x.data.ptr + 3 * 48 + 4 and repeated.data.ptr == x.data.ptr
        assert_allclose(view.get(), (X + step)[::-1, 1:], atol=1e-6)
        assert_array_equal(doubled.get(), x.get() * 2)
        assert_allclose(total.get(), 48 * step, rtol=1e-5)
    assert f.cache_info().traces == 1


def test_results_and_intermediates_come_from_cupys_pool_and_go_back(cupy, driver):
    f, x, used = (
        fuse(lambda x: fusedsl.cut(x * 2) + X),
        cupy.asarray(X),
        cupy.get_default_memory_pool().used_bytes,
    )
    f(x), gc.collect(), driver.calls.clear()
    before, result = used(), f(x)
    assert X.nbytes <= used() - before <= 512 and not driver.calls["cuEventRecord"]
    assert_array_equal(result.get(), 3 * X)
    del result
    assert used() == before


def test_the_first_array_of_a_library_decides_the_kind(cupy):
    from numba import cuda

    add, ours, theirs = fuse(lambda a, b: a + b), fusedsl.to_device(X), cupy.asarray(X)
    assert type(add(ours, theirs)) is type(add(theirs, ours)) is cupy.ndarray
    assert type(add(ours, cuda.to_device(X))) is DeviceArray
    assert type(fuse(lambda x: x + theirs)(ours)) is DeviceArray
    assert type(fuse(lambda n: n * theirs)(2)) is cupy.ndarray
    with pytest.raises(fusedsl.DeviceMismatchError):
        add(X, theirs)


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: x + 1 if x.max() > 0 else x])
@pytest.mark.parametrize("is_chosen", [False, True])
def test_kernels_are_ordered_with_the_current_stream(cupy, function, is_chosen, gpu, new_stream, monkeypatch):
    current, chosen = new_stream(), new_stream() if is_chosen else None
    launch, seen = gpu.api.cuLaunchKernel, set()
    monkeypatch.setattr(gpu.api, "cuLaunchKernel", lambda *args: seen.add(args[8]) or launch(*args))
    f, x = fuse(function), cupy.asarray(np.zeros(64, np.int32))
    x.get()
    with (
        cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, current))),
        fusedsl.stream(chosen),
    ):
        for value in (5, 6, 7):
            with gpu.current():
                gpu.api.cuMemsetD32Async(x.data.ptr, value, 64, current)
            assert_array_equal(f(x).get(), value + 1)
    assert seen == {chosen or current}


def test_a_function_written_with_cupy_is_one_kernel(cupy):
    erf = importlib.import_module("cupyx.scipy.special").erf

    @fuse(strict=True)
    def f(x):
        import cupyx.scipy.special
        from cupy import tanh

        xp = cupy.get_array_module(x)
        assert isinstance(x, cupy.ndarray) and xp is cupy
        y = cupy.zeros(x.shape, cupy.float32)
        y += cupy.where(x > 0, xp.exp(x), tanh(x)) + erf(x) * cupyx.scipy.special.erf(x)
        return y / cupy.sum(y, axis=1, keepdims=True) + cupy.asarray([1, 2, 3, 4], cupy.float32)[:, None]

    y = np.where(X > 0, np.exp(X), np.tanh(X)) + special.erf(X) ** 2
    x = cupy.asarray(X)
    for _ in range(2):
        assert_allclose(f(x).get(), y / y.sum(1, keepdims=True) + [[1], [2], [3], [4]], rtol=1e-4)
    assert f.cache_info().traces == 1 and len(f.plan(x).kernels) == 1


def test_get_array_module_gives_numpy_on_the_host(cupy):
    f = fuse(lambda x: (cupy.get_array_module(x).exp(x), isinstance(x, cupy.ndarray)), strict=True)
    for _ in range(2):
        result, is_cupys = f(X)
        assert type(result) is np.ndarray and not is_cupys
        assert_allclose(result, np.exp(X), rtol=1e-6)
    assert f.cache_info().traces == 1


def test_what_cupy_makes_is_on_the_gpu(cupy):
    table = X.copy()

    def f(n, host):
        copy = cupy.asarray(table)
        copy += 1
        return cupy.arange(n) * 2, cupy.hanning(5), copy, cupy.asarray(host) + 1

    wanted = np.arange(5) * 2, np.hanning(5), X + 1, X + 1
    for got, want in zip(fuse(f)(5, X), wanted, strict=True):
        assert type(got) is cupy.ndarray
        assert_allclose(got.get(), want, atol=1e-12)
    assert_array_equal(table, X)


def test_calls_that_numpy_lacks_get_cupy_arrays(cupy):
    shift = importlib.import_module("cupyx.scipy.ndimage").shift

    @fuse
    def f(x):
        moved = shift(x * 2, 1, order=0, mode="grid-wrap")
        return x + moved + cupy.asarray(moved), cupy.asnumpy(x + 1), (x + 2).get()

    for _ in range(2):
        total, first, second = f(cupy.asarray(X[0]))
        assert_allclose(total.get(), X[0] + 4 * np.roll(X[0], 1), rtol=1e-6)
        assert_array_equal([first, second], [X[0] + 1, X[0] + 2])


def test_code_that_cannot_be_watched_calls_cupy_itself(cupy):
    calls = 0

    @fuse
    def f(x):
        nonlocal calls
        calls += 1
        return x + cupy.exp(x * 2)

    assert_allclose(f(cupy.asarray(X)).get(), X + np.exp(X * 2), rtol=1e-5)


def test_a_cuda_tensor_by_way_of_a_stand_in(monkeypatch, gpu, new_stream):
    """`test_real_libraries.py` has the real ones."""
    torch = pytest.importorskip("torch")

    class Tensor:
        __module__ = "torch"
        is_cuda, is_nested, requires_grad, layout, dtype = True, False, False, torch.strided, torch.int32
        is_conj = is_neg = is_inference = staticmethod(lambda: False)

        def __init__(self, shape, steps, memory):
            self.array = cupy_stand_in.ndarray(
                shape, np.dtype(np.int32), memory, tuple(4 * step for step in steps)
            )
            self.shape, self.stride, self.data_ptr, self.get_device = (
                shape,
                lambda: steps,
                lambda: memory.ptr,
                int,
            )

    def empty_strided(shape, steps, dtype, device):
        made.append(Tensor(shape, steps, cupy_stand_in.alloc(4 * int(np.prod(shape)))))
        return made[-1]

    current, written, made = new_stream(), [], []
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: current, raising=False)
    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    monkeypatch.setattr(torch.autograd.graph, "increment_version", written.append)
    with cupy_stand_in.Stream(current):
        f, x = fuse(lambda x: np.add(x, 1, out=x) * 2), Tensor((8, 4), (8, 2), cupy_stand_in.alloc(256))
        for value in (5, 6, 7):
            with gpu.current():
                gpu.api.cuMemsetD32Async(x.data_ptr(), value, 64, current)
            result = f(x)
            assert result is made[-1] and written.pop() is x
            assert_array_equal(result.array.get(), np.full((8, 4), 2 * value + 2))
            assert_array_equal(x.array.get(), value + 1)
