"""Fuse some formulas, a whole program and a gradient on the best device present, and check and time them."""

import sys
import timeit

import numpy as np

import fusedsl
from fusedsl import fuse


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def layer_norm(x, gain, shift, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * gain + shift


def bias_gelu(x, bias):
    z = x + bias
    return 0.5 * z * (1 + np.tanh(0.7978845608 * (z + 0.044715 * z * z * z)))


def root_mean_square_error(x, y):
    return np.sqrt(np.mean((x - y) ** 2))


def smooth_out(heat):
    """A whole program: a loop that ends on a computed value, a helper, and updates in place."""
    heat = heat.copy()
    while heat.max() - heat.min() > 1:
        heat[1:-1, 1:-1] += 0.2 * laplacian(heat)
        heat[0] = heat[-1] = heat[:, 0] = heat[:, -1] = 0
    return heat


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def log_cosh_loss(gain, x, y):
    return np.log(np.cosh(x * gain - y)).sum(0).mean()


def its_gradient_by_hand(gain, x, y):
    return (np.tanh(x * gain - y) * x).sum(0) / len(gain)


def has_gpu():
    try:
        fusedsl.to_device(np.zeros(1))
    except (ImportError, RuntimeError):
        return False
    return True


def milliseconds(call):
    def run_to_the_end():
        result = call()
        result[(0,) * result.ndim].item()  # Reading one element waits for a GPU.

    return 1e3 * min(timeit.repeat(run_to_the_end, number=1, repeat=7))


def show(fused, function, host_args, on_gpu):
    """`function` is the NumPy code that `fused` must match."""
    args = [fusedsl.to_device(arg) for arg in host_args] if on_gpu else host_args
    agrees = np.allclose(np.asarray(fused(*args)), function(*host_args), rtol=1e-4, atol=1e-5)
    before, after = milliseconds(lambda: function(*host_args)), milliseconds(lambda: fused(*args))
    print(f"== {fused.__name__}: {'matches' if agrees else 'DIFFERS FROM'} NumPy")
    print(fused.plan(*args))
    print(f"NumPy {before:.2f} ms, fused {after:.2f} ms: {before / after:.1f} times as fast\n")
    return agrees


def main():
    on_gpu = has_gpu()
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 2048, 1024), np.float32)
    gain, shift = rng.standard_normal((2, 1024), np.float32)

    print("The numba.cuda kernel for softmax. Planning for a GPU does not need one.\n")
    print(fuse(softmax).plan(fusedsl.spec(x.shape, x.dtype, device="cuda")).kernels[0].source)

    print(f"\nRunning on the {'GPU' if on_gpu else 'CPU'}, with {x.dtype} arrays of up to {x.shape}.\n")
    jobs = {softmax: [x], layer_norm: [x, gain, shift], bias_gelu: [x, shift], root_mean_square_error: [x, y]}
    jobs[smooth_out] = [x[:1024]]
    results = [show(fuse(function), function, args, on_gpu) for function, args in jobs.items()]
    results.append(show(fusedsl.grad(log_cosh_loss), its_gradient_by_hand, [gain, x, y], on_gpu))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
