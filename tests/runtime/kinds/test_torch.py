"""PyTorch's tensors. The `gpu` cases need its CUDA build and a real GPU."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import fusedsl
from fusedsl import FusionError, fuse

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close


@pytest.fixture
def place(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    return device


@pytest.fixture
def x(place):
    return torch.randn(6, 20, generator=torch.Generator().manual_seed(0)).to(place)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def double(x):
    return x + x


def test_tensors_come_back_as_tensors_from_one_kernel(x):
    f = fuse(softmax, strict=True)
    for each in (x, x, x, x[1:, ::3], x[:1].expand(4, 20), torch.nn.Parameter(x, requires_grad=False)):
        assert type(f(each)) is torch.Tensor
        assert_close(f(x=each), each.softmax(-1))
    assert len(f.plan(x.T).kernels) == 1
    assert_close(f(x.T), x.T.softmax(-1))


@pytest.mark.parametrize("name", ["bool", "int8", "int64", "float16", "bfloat16", "float64", "complex64"])
def test_types(x, name):
    x = (x * 9).to(getattr(torch, name))
    assert_close(fuse(double)(x), x + x, rtol=0, atol=0)


def test_scalars_and_empty_tensors(x):
    f = fuse(lambda x, s: (x.sum() * s, x[0, 1], np.median(x[0, :5]), x.ndim, x[:0] + s, s))
    scale = x[2, 2]
    for _ in range(2):
        assert_close(f(x, scale), (x.sum() * scale, x[0, 1], x[0, :5].median(), 2, x[:0], scale))
    assert_close(fuse(double)(x.new_empty(0, 3)), x.new_empty(0, 3))


def test_one_function_serves_each_kind_in_turn():
    f, host = fuse(double), np.ones(4, np.float32)
    for each in (host, host, torch.ones(4), torch.ones(4), host, torch.ones(4)):
        assert type(f(each)) is type(each)
    assert f.last_miss == "x is now another kind of array"


def test_with_numpy_arrays_new_results_are_tensors_and_views_keep_their_kind():
    host, tensor = np.ones(4, np.float32), torch.ones(4)
    total, view, same = fuse(lambda a, b: (a + b, a[1:], b))(host, tensor)
    assert_close(total, tensor * 2)
    assert type(view) is np.ndarray and np.shares_memory(view, host) and same is tensor


def test_returned_views_share_memory_and_version(x):
    f, z = fuse(lambda x, z: (x, x[1:, ::2].T, z[1:].imag, x[::-1], np.broadcast_to(x[0], (2, 20)))), x * 1j
    for _ in range(2):
        same, view, imaginary, backwards, repeated = f(x, z)
        assert same is x
        for got, want in (view, x[1:, ::2].T), (imaginary, z[1:].imag), (repeated, x[0].expand(2, 20)):
            assert (got.data_ptr(), got.shape, got.stride()) == (want.data_ptr(), want.shape, want.stride())
        assert_close(backwards, x.flip(0))
        version = x._version
        view += 1
        assert x._version > version


@pytest.mark.parametrize(
    "update",
    [
        lambda x, y: np.add(x[1:], y[1:], out=x[1:]),
        lambda x, y: np.add(x, y, out=x) if y.max() > 0 else None,
        lambda x, y: np.put(x, [0], y[0, :1]),
    ],
)
def test_an_update_is_made_in_place_and_autograd_notices(x, update):
    f, y = fuse(update), x + 1
    for _ in range(3):
        want, version = x.cpu().numpy().copy(), y._version
        update(want, y.cpu().numpy())
        loss = (torch.ones_like(x, requires_grad=True) * x).sum()
        before = x._version
        f.plan(x, y)
        assert x._version == before
        f(x, y)
        assert_close(x.cpu(), torch.from_numpy(want))
        assert y._version == version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_one_tensor_given_twice_keeps_its_trace(x):
    f = fuse(lambda a, b: np.add(a, 1, out=a) + b)
    for _ in range(3):
        want = (x + 1) * 2
        assert_close(f(x, x), want)
    assert f.cache_info().traces == 1


def test_conjugate_and_negative_bits(x):
    z, f = torch.complex(x, x + 1), fuse(double)
    for each in (z, z.conj(), z, z.imag, z.conj().imag):
        assert_close(f(each), each + each)
    add = fuse(lambda a, b: np.add(a, b, out=a) + b)
    other = z.clone()
    assert_close(add(other, z.conj()), z + 2 * z.conj())
    before = z.clone()
    for pair in (z.conj(), other), (z, z.conj()):
        with pytest.raises(ValueError, match="resolve_conj"):
            add(*pair)
    assert_close(z, before)


def test_a_dual_tensor_is_refused(x):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(FusionError, match="tangent"):
        fuse(double)(torch.autograd.forward_ad.make_dual(x, x))


def test_a_captured_parameter_is_updated_under_no_grad_and_followed_outside(x):
    model = SimpleNamespace(weight=torch.nn.Parameter(torch.zeros_like(x)))

    @fuse
    def step(gradient):
        model.weight -= gradient
        return model.weight

    with torch.no_grad():
        for count in (1, 2, 3):
            version = model.weight._version
            assert step(x) is model.weight and model.weight._version > version
            assert_close(model.weight, -count * x)
    assert step.cache_info().traces == 1
    scaled = fuse(lambda x: x * model.weight)
    with torch.no_grad():
        assert_close(scaled(x), x * model.weight)
    for f in (scaled, fuse(lambda x: model.weight * x)):
        assert_close(torch.autograd.grad(f(x).sum(), model.weight)[0], x)
    assert_close(fuse(lambda x: x * model.weight.detach())(x), x * model.weight.detach())


def test_a_method_of_a_module(x):
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(x + 1)

        @fuse
        def forward(self, x):
            return np.tanh(x * self.gain)

    with torch.no_grad():
        assert_close(Scale()(x), torch.tanh(x * (x + 1)))
    assert Scale()(x).requires_grad


def test_state_that_the_body_stores_is_a_tensor(x):
    state = {"total": x}
    fuse(lambda state: state.update(total=state["total"] * 2))(state)
    assert_close(state["total"], x * 2)


def test_pytorchs_own_calls_break_the_graph_and_get_tensors(x):
    f = fuse(lambda x: torch.erf(x * 2) * x + (x + 1).softmax(0) + np.sort(x))
    for _ in range(2):
        assert_close(f(x), torch.erf(x * 2) * x + (x + 1).softmax(0) + x.sort().values)


def test_a_numpy_call_may_use_pytorch_inside():
    weight = torch.eye(3, dtype=torch.float64) * 2
    f = fuse(lambda x: (torch.from_numpy(x + 1) @ weight).numpy() + x * weight.numpy()[0, 0])
    result = f(np.ones(3))
    assert type(result) is np.ndarray and result.tolist() == [6, 6, 6]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(3, device="meta"), "not on meta"),
        (lambda: torch.eye(3).to_sparse(), "dense"),
        (lambda: torch.eye(3).to_sparse_csr(), "dense"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.ones(3).to(torch.float8_e5m2), "float8"),
    ],
)
def test_what_is_refused(make, words):
    with pytest.raises(TypeError, match=words):
        fuse(double)(make())


def test_a_tensor_can_still_be_resized():
    tensor = torch.ones(3)
    fuse(double)(tensor)
    assert tensor.resize_(1000).shape == (1000,)


def test_with_fusion_off_the_body_still_gets_numpy_arrays(x, monkeypatch):
    monkeypatch.setenv("FUSEDSL_DISABLE", "1")
    assert_close(fuse(softmax)(x), x.softmax(-1))
    want, version = x * 2, x._version
    assert fuse(lambda x: np.add(x, x, out=x))(x) is x and x._version > version
    assert_close(x, want)


def test_no_array_library_is_imported_for_numpy_arrays():
    script = (
        "import sys, numpy, fusedsl; fusedsl.fuse(lambda x: x + 1).plan(numpy.ones(3));"
        "sys.exit(sorted({'torch', 'cupy', 'dask', 'xarray', 'ml_dtypes'} & set(sys.modules)) or None)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_work_is_ordered_with_pytorchs_current_stream():
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    f, side, other = fuse(double), torch.cuda.Stream(), torch.cuda.Stream()
    for chosen in (None, other, None):
        with torch.cuda.stream(side), fusedsl.stream(chosen):
            x = torch.zeros(1 << 20, device="cuda")
            torch.cuda._sleep(50_000_000)
            x += 1
            assert (f(x) + 1).min().item() == 3
    assert torch.as_tensor(fusedsl.to_device(np.ones(3)), device="cuda").sum().item() == 3


@pytest.mark.parametrize("make", [torch.inference_mode()(torch.clone), lambda x: x[0].expand(4, -1)])
def test_a_write_that_pytorch_would_refuse_is_refused(make):
    increment, x = fuse(lambda a: np.add(a, 1, out=a)), make(torch.zeros(4, 3))
    increment(torch.zeros(4, 3))
    with pytest.raises(ValueError, match="read-only"):
        increment(x)
    assert not x.any() and fuse(lambda a: a + 1)(x).all()


def test_an_inference_tensor_is_written_in_inference_mode():
    with torch.inference_mode():
        assert fuse(lambda a: np.add(a, 1, out=a))(torch.zeros(3)).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace_is_refused():
    affine = fuse(lambda a: 2 * a + 1)
    affine(torch.ones(3))
    with pytest.raises(FusionError, match="constant"):
        torch.jit.trace(lambda t: affine(t) + t, torch.ones(3))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: lambda t: f(t + 1, by=2.0) * 3], ids=["alone", "inside"]
)
def test_torch_compile_runs_a_fused_call_between_its_graphs(wrap):
    def centred(a, by=1.0):
        return (a - np.mean(np.asarray(a))) * by

    fused, x = fuse(centred), torch.arange(6.0)
    compiled = torch.compile(wrap(fused), backend="eager")
    for values in (x, x * x, x[:4]):
        torch.testing.assert_close(compiled(values), wrap(centred)(values))
    assert fused.cache_info().hits
