"""PyTorch's CUDA build and JAX themselves. Each test skips without its library and a real GPU."""

import gc
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusedsl
from fusedsl import DeviceArray, cut, fuse

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fusedsl.errors.FusionWarning")]

X = np.random.default_rng(0).standard_normal((32, 48), np.float32)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    return module if module.cuda.is_available() else pytest.skip("needs PyTorch's CUDA build")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip("jax")
    return module if module.default_backend() == "gpu" else pytest.skip("needs JAX's CUDA build")


@fuse
def two_kernels(x):
    return cut(2 * x) + 1


def test_all_memory_is_pytorchs(torch, driver):
    x = torch.tensor(X, device="cuda")
    two_kernels(x), gc.collect(), driver.calls.clear()
    before, y = torch.cuda.memory_allocated(), two_kernels(x)
    assert torch.cuda.memory_allocated() - before == X.nbytes
    assert set(driver.calls) <= {"cuLaunchKernel", "cuCtxGetCurrent", "cuEventQuery", "cuEventRecord"}
    del y
    assert torch.cuda.memory_allocated() == before


def test_views_of_results_are_tensors_of_the_same_memory(torch):
    def views(x):
        y = x + 1j
        return y, y[1:, ::2].T, y.imag, y[::-1]

    whole, *others = fuse(views)(torch.tensor(X, device="cuda"))
    assert {each.untyped_storage().data_ptr() for each in (whole, *others[:2])} == {whole.data_ptr()}
    for got, want in zip((whole, *others), views(X), strict=True):
        assert_array_equal(got.cpu().numpy(), want, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.tanh(a @ a.T / 9),
        lambda a: np.sort(a[::-1].T),
        lambda a: np.argsort(a),
        lambda a: np.fft.rfft2(a),
    ],
)
def test_library_calls_run_in_pytorch(torch, function, monkeypatch):
    monkeypatch.setattr("fusedsl.backends.cuda.cupy_calls.run", None)
    with torch.autocast("cuda"):
        got = fuse(function)(torch.tensor(X, device="cuda"))
    assert_allclose(got.cpu().numpy(), function(X), atol=1e-4, strict=True)


def test_a_graph_replays_kernels_products_and_constants(torch):
    def layer(x):
        y = x @ x.T * np.linspace(0, 1, 32, dtype=np.float32) + X[:, 0]
        return y - y.mean()

    fused, x, graph = fuse(layer), torch.tensor(X, device="cuda"), torch.cuda.CUDAGraph()
    fused(x)
    with torch.cuda.graph(graph):
        y = fused(x)
    for scale in (2, 4):
        x *= 2
        later, _ = [two_kernels(x) for _ in range(4)], graph.replay()
        assert_allclose(y.cpu().numpy(), layer(scale * X), atol=1e-3)
        assert_array_equal(torch.stack(later).cpu().numpy(), [2 * scale * X + 1] * 4)


def test_a_destroyed_graph_lets_go_of_its_inputs(torch, foreign):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    two_kernels(x := foreign(stream.cuda_stream)).copy_to_host()
    with torch.cuda.graph(graph, stream=stream), fusedsl.stream(stream):
        two_kernels(x)
    x = weakref.ref(x)
    fusedsl.empty_pools()
    assert x() is not None
    del graph
    for _ in range(500):  # The driver says so from a thread of its own.
        if fusedsl.empty_pools() or x() is None:
            break
        time.sleep(0.01)
    assert x() is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_are_read_and_never_written(jax, dtype):
    x = jax.numpy.ones(8, dtype)
    with pytest.raises(ValueError, match="read-only"):
        fuse(lambda a: a.fill(0))(x)
    y = two_kernels(x)
    assert type(y) is DeviceArray
    assert_array_equal(np.asarray(jax.numpy.add(x, y), np.float32), 4)
