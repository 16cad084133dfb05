"""Fused functions of tensors that require grad."""

import copy
import gc
import weakref

import numpy as np
import pytest

import fusedsl
from fusedsl import FusionError, fuse

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close


def leaf(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def layer_norm(x, gain):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def several_results(x, gain):
    y = np.exp(x * gain)
    return y, y.sum(0), y[1:], x[:, ::2], x


def branches(x, gain):
    y = np.tanh(x) * gain
    return y / y.max() if y.max() > 0.1 else y


def solves(x, gain):
    return np.linalg.solve(x.T @ x + np.eye(4), gain)[np.array([0, 0, 3])]


def complex_result(x, gain):
    return np.exp(x * 1j) * gain


def loops(x, gain):
    for _ in range(3):
        x = x + 0.05 * np.sin(x * gain)
    return x


@pytest.mark.parametrize("function", [layer_norm, several_results, branches, solves, complex_result, loops])
def test_first_and_second_derivatives(function):
    args, fused = (leaf(3, 4), leaf(4, seed=1)), fuse(function)
    assert torch.autograd.gradcheck(fused, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(fused, args, fast_mode=True)


def test_a_call_is_one_node_and_warm_calls_trace_nothing():
    x, gain, fused = leaf(3, 4), leaf(4), fuse(layer_norm)
    for _ in range(3):
        y = fused(x, gain)
        assert [node.variable for node, _ in y.grad_fn.next_functions] == [x, gain]
        want = torch.autograd.grad(torch.nn.functional.layer_norm(x, (4,), gain), (x, gain), x)
        assert_close(torch.autograd.grad(y, (x, gain), x), want)
    assert fused.cache_info().traces == fused._driver.caches.attach.backward.cache_info().traces == 1


def test_each_call_follows_the_grad_mode_and_its_arguments():
    x, fused = leaf(4), fuse(lambda a, b: (a * a, b * 2, a.argmax()))
    for _ in range(3):
        assert [each.requires_grad for each in fused(x, x.detach())] == [True, False, False]
        assert [each.requires_grad for each in fused(x.detach(), b=x)] == [False, True, False]
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert not any(each.requires_grad for each in fused(x, x))


def test_an_unused_result_gives_no_gradient():
    a, b = leaf(4), leaf(4)
    fuse(lambda a, b: (a * a, np.log(b * 0)))(a, b)[0].sum().backward()
    assert_close(a.grad, 2 * a)
    assert b.grad is None


def test_one_tensor_as_two_arguments():
    x = leaf(4)
    fuse(lambda a, b, c: a * b * c[0])(x, x, x[1:]).sum().backward()
    assert_close(x.grad, torch.autograd.grad((x * x * x[1]).sum(), x)[0])


def test_a_saved_tensor_must_not_change():
    x, factor = leaf(4), leaf(4).detach()
    y = fuse(lambda a, b: np.sin(a * b))(x, factor)
    factor += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_may_be_changed_in_place():
    x = leaf(4)
    y = fuse(np.exp)(x)
    y *= 2
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x.exp())


def test_results_that_share_memory_may_not_be_changed_in_place():
    whole, part = fuse(lambda x: (y := x * x, y[1:]))(leaf(4))
    assert part.data_ptr() == whole[1:].data_ptr()
    with pytest.raises(RuntimeError, match="modified inplace"):
        whole.mul_(2)


def test_a_write_in_place_is_followed_but_not_to_a_leaf():
    @fuse
    def scale(target, factor):
        target[1:] *= factor[1:]

    x, y = leaf(4), leaf(4, seed=1).clone()
    before = y.detach().clone()
    scale(y, x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], before * torch.tensor([0, 1, 1, 1]))
    with pytest.raises(RuntimeError, match="leaf"):
        scale(x, y)


def detaches(x):
    return x * x.detach() + (x * x).detach() * x.numel()


def first_reads_with_grad_off(x):
    with torch.no_grad():
        scale = abs(x).max()
    return x * x / scale


def repeats_with_grad_off(x):
    y = x * x
    with torch.no_grad():
        z = x * x + y
        if z.sum() > 0:
            z += 1
    return y * z


def writes_with_grad_off(x):
    y = x * 2
    with torch.no_grad():
        y[1:] -= x[1:] * x[1:]
        x *= 0.5
    return y * y * x


@pytest.mark.parametrize(
    "function", [detaches, first_reads_with_grad_off, repeats_with_grad_off, writes_with_grad_off]
)
def test_the_body_may_stop_a_gradient(function):
    fused, ours, theirs = fuse(function), leaf(4), leaf(4)
    for _ in range(3):
        got, want = fused(ours), function(theirs)
        assert_close((got, ours), (want, theirs))
        assert_close(torch.autograd.grad(got.sum(), ours), torch.autograd.grad(want.sum(), theirs))


def test_a_function_of_torchs_in_the_body_is_an_error():
    with pytest.raises(FusionError, match=r"test_autograd.py:\d+"):
        fuse(lambda x: torch.erf(x * 2) + 1)(leaf(4))


def test_the_graph_is_freed_with_its_result():
    x, fused = leaf(4), fuse(lambda x: np.exp(x) / np.exp(x).sum())
    fused(x)
    gc.disable()
    try:
        result = weakref.ref(fused(x))
        assert result() is None
    finally:
        gc.enable()


def test_grad_gives_tensors_for_tensors():
    x = leaf(4)
    assert_close(fusedsl.grad(lambda x: (x**3).sum())(x.detach()), 3 * x.detach() ** 2)
    assert_close(torch.autograd.grad(fusedsl.grad(lambda x: (x**3).sum())(x).sum(), x)[0], 6 * x)


class FusedNorm(torch.nn.LayerNorm):
    @fuse
    def forward(self, x):
        return layer_norm(x, self.weight) + self.bias


def test_a_module_trains_as_torchs_own_does():
    torch.manual_seed(0)
    first, last, x = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1), torch.randn(16, 4)

    def losses(norm):
        model = copy.deepcopy(torch.nn.Sequential(first, norm, torch.nn.Tanh(), last))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            optimizer.zero_grad()
            (loss := (model(x) - x[:, :1]).square().mean()).backward()
            optimizer.step()
            yield loss.item()

    ours, theirs = list(losses(FusedNorm(8))), list(losses(torch.nn.LayerNorm(8)))
    assert ours == pytest.approx(theirs, rel=1e-4) and ours[-1] < ours[0] / 2
