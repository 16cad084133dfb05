"""What `grad`, `value_and_grad` and `vjp` take and give."""

import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.compare import fetched, normal, placed
from support.differences import check_gradient

import fusedsl
from fusedsl import fuse, grad, value_and_grad, vjp


@pytest.fixture
def x():
    return normal(4, 6, dtype=float)


def cubes(x, scale=1.0):
    return (x**3).sum() * scale


def test_a_gradient_is_a_fused_function_that_traces_once(x, device):
    gradient = grad(cubes)
    for each in (x, x + 1, x + 2, x[:3, ::2].copy()):
        assert_allclose(fetched(gradient(*placed([each], device), scale=2.0)), 6 * each**2)
    assert gradient.cache_info().traces == 1 and gradient.__name__ == "grad(cubes)"
    plan = gradient.plan(fusedsl.spec((50, 60), np.float32, device))
    assert [segment.kind for segment in plan.segments] == ["pointwise"]


def test_a_fused_function_gives_its_options_to_its_gradient(x):
    assert_allclose(grad(fuse(cubes))(x), 3 * x**2)
    with pytest.raises(fusedsl.FusionError, match="strict"):
        grad(fuse(lambda x: np.linalg.det(x @ x.T), strict=True))(x)


def test_argnums_and_aux(x):
    def f(a, n, b):
        return (a * b).sum() * n, {"top": a.max(), "n": n}

    (value, aux), (of_b, of_a) = value_and_grad(f, (-1, 0), has_aux=True)(x, 2, x[0])
    assert_allclose(value, 2 * (x * x[0]).sum())
    assert aux == {"top": x.max(), "n": 2} and grad(f, has_aux=True)(x, 2, x[0])[1] == aux
    assert_allclose(of_a, 2 * np.broadcast_to(x[0], x.shape))
    assert_allclose(of_b, 2 * x.sum(0))


def test_a_gradient_is_nested_as_its_argument_is(x):
    @dataclasses.dataclass
    class Layer:
        weights: np.ndarray
        unused: np.ndarray

    def f(p):
        return (p["layers"][0].weights * p["pair"][0]).sum() + p["pair"][1][0] * p["pair"][1][1]

    got = grad(f)({"layers": [Layer(x, x[0])], "pair": (2.0, [3.0, 4.0]), "none": None})
    assert_array_equal(got["layers"][0].weights, np.full_like(x, 2))
    assert_array_equal(got["layers"][0].unused, np.zeros(6))
    assert got["pair"] == (pytest.approx(x.sum()), [4.0, 3.0]) and got["none"] is None


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64])
def test_a_gradient_has_its_arguments_type_and_order(x, dtype):
    given = np.asfortranarray(x.astype(dtype))
    got = grad(lambda a: (a * x).real.sum())(given)
    assert got.flags.f_contiguous and got.dtype == dtype
    assert_array_equal(got, given)


def test_scalars_and_empty_arrays(x, device):
    assert type(grad(np.sin)(np.float32(0))) is np.float32 and grad(np.sin)(0.0) == 1
    assert type(grad(np.sin)(np.array(0.0))) is np.ndarray
    assert grad(cubes)(x[:0]).shape == (0, 6)
    of_scale = grad(cubes, 1)(*placed([x], device), 2.0)
    assert type(of_scale) is np.float64 and of_scale == pytest.approx(cubes(x))


def test_one_array_as_two_arguments_has_two_gradients(x):
    of_a, of_b = grad(lambda a, b: (a * a * b).sum(), (0, 1))(x, x)
    assert_allclose((of_a, of_b), (2 * x * x, x * x))
    assert_allclose(grad(lambda a: (a * x).sum())(x), x)


def test_gradients_share_no_memory(x):
    arrays = [x, *grad(lambda a, b, w: ((a + b) * w).sum(), (0, 1))(x, x, x)]
    assert not any(np.shares_memory(arrays[at], arrays[at - 1]) for at in range(3))


def test_higher_derivatives(x):
    assert grad(grad(grad(np.sin)))(0.5) == pytest.approx(-np.cos(0.5))
    # The inner gradient is in y alone, though y starts as x.
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(3.0) == 1
    assert grad(lambda x: grad(lambda y: x * y * y)(x))(3.0) == 12

    def loss(x):
        y = np.tanh(x) if x.max() > 0 else x
        return np.log(np.exp(y).sum(1)).prod() + y.std()

    direction, gradient = normal(4, 6, dtype=float, seed=1), grad(loss)
    want = (gradient(x + 1e-6 * direction) - gradient(x - 1e-6 * direction)) / 2e-6
    assert_allclose(grad(lambda x: (gradient(x) * direction).sum())(x), want, rtol=1e-6, atol=1e-7)


def test_a_training_step_takes_a_gradient_inside_a_fused_function(x):
    @fuse(strict=True)
    def step(weights, rate):
        value, slope = value_and_grad(cubes)(weights)
        weights -= rate * slope
        return value

    want = x.copy()
    for _ in range(3):
        assert_allclose(step(x, 0.01), cubes(want))
        want -= 0.03 * want**2
    assert_allclose(x, want)
    assert step.cache_info().traces == 1


def test_a_pullback_serves_many_cotangents(x, device):
    def f(a, p):
        return {"y": np.sin(a) * p[0], "top": a.argmax()}

    result, pullback = vjp(f, *placed((x, [x[0]]), device))
    assert_allclose(fetched(result)["y"], np.sin(x) * x[0])
    for g in (np.ones_like(x), x):
        of_a, (of_p,) = fetched(pullback(placed({"y": g, "top": None}, device)))
        assert_allclose(of_a, g * np.cos(x) * x[0])
        assert_allclose(of_p, (g * np.sin(x)).sum(0))


def test_a_pullback_is_right_after_its_inputs_and_results_are_overwritten(x):
    factor, before = x + 1, x.copy()
    result, pullback = vjp(lambda a: np.exp(a * factor).cumsum(1), x)
    x[...] = factor[...] = result[...] = 0
    want = np.arange(6, 0, -1) * np.exp(before * (before + 1)) * (before + 1)
    assert_allclose(pullback(np.ones_like(x))[0], want)


def test_a_pullback_has_a_gradient(x):
    def f(a):
        return vjp(np.sin, a)[1](a)[0].sum()

    assert_allclose(grad(f)(x), np.cos(x) - x * np.sin(x))


def test_a_gradient_has_a_profile_but_no_plain_time(x):
    profile = grad(cubes).profile(x)
    assert len(profile.rows) == 1 and profile.plain_seconds is None


def test_a_gradient_of_lazy_arrays_is_lazy(x):
    dask_array = pytest.importorskip("dask.array")
    assert_allclose(grad(cubes)(dask_array.from_array(x, 3)).compute(scheduler="sync"), 3 * x**2)


def test_a_gradient_pickles(x):
    assert_allclose(pickle.loads(pickle.dumps(value_and_grad(cubes)))(x)[1], 3 * x**2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: grad(cubes)(x.astype(int)), "argument 0 holds int64 with shape"),
        (lambda x: grad(cubes, 1)(x, 2), "argument 1 holds a value of type int"),
        (lambda x: grad(np.sin)(x), r"real scalar, but the function gave float64 with shape \(4, 6\)"),
        (lambda x: grad(lambda a: a.sum() * 1j)(x), "real scalar"),
        (lambda x: grad(lambda a: (a.sum(), a))(x), "has_aux=True"),
        (lambda x: grad(cubes, has_aux=True)(x), "must give a pair"),
        (lambda x: grad(cubes, 1)(x), "needs more than the 1 positional"),
        (lambda x: grad(cubes, "x"), "argnums must be"),
        (lambda x: grad(x), "takes a function"),
        (lambda x: vjp(np.sin, x)[1](x[0]), "must be like its result"),
        (lambda x: vjp(np.sin, x)[1]((x, x)), "must be nested as"),
    ],
)
def test_a_misuse_is_named(x, call, message):
    with pytest.raises(TypeError, match=message):
        call(x)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, gain, shift):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + shift


@pytest.mark.parametrize(("layer", "count", "segments"), [(softmax, 1, 1), (layer_norm, 3, 2)])
def test_forward_and_backward_share_segments(layer, count, segments, device):
    args = [normal(*shape, dtype=float, seed=at) for at, shape in enumerate([(8, 64), (64,), (64,)][:count])]
    assert check_gradient(layer, *args, device=device, strict=True)
    gradient = grad(lambda w, *args: (layer(*args) * w).sum(), tuple(range(1, count + 1)))
    assert len(gradient.plan(*placed([args[0], *args], device)).segments) <= segments
