"""The functions that the benchmarks time, written once for any array module `xp`.

They keep to the calls that NumPy, CuPy, PyTorch and JAX spell alike. At `scale=1` the largest
argument has about 2**24 elements; `scale` multiplies that count by changing the number of rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ELEMENTS = 1 << 24


class Workload(NamedTuple):
    fn: Callable  # (xp, *arrays) -> an array or a tuple of them
    make_args: Callable  # (rng, scale) -> a tuple of NumPy arrays


def mean_and_variance(xp, x, axis, keepdims=True):
    divide_by_n = {"correction": 0} if xp.__name__ == "torch" else {}
    return xp.mean(x, axis=axis, keepdims=keepdims), xp.var(x, axis=axis, keepdims=keepdims, **divide_by_n)


def axpby(xp, x, y):
    return 1.5 * x - 0.25 * y


def bias_gelu(xp, x, bias):
    z = x + bias
    return 0.5 * z * (1 + xp.tanh(0.7978845608 * (z + 0.044715 * z * z * z)))


def adam_step(xp, weight, gradient, first, second):
    first = 0.9 * first + 0.1 * gradient
    second = 0.999 * xp.abs(second) + 0.001 * gradient * gradient
    return weight - 1e-3 * first / (xp.sqrt(second) + 1e-8), first, second


def softmax(xp, x):
    weights = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def logsumexp(xp, x):
    peak = xp.amax(x, axis=-1, keepdims=True)
    return xp.log(xp.sum(xp.exp(x - peak), axis=-1, keepdims=True)) + peak


def layer_norm(xp, x, gain, shift):
    mean, variance = mean_and_variance(xp, x, -1)
    return (x - mean) / xp.sqrt(variance + 1e-5) * gain + shift


def rms_norm(xp, x, gain):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain


def layer_norm_backward(xp, upstream, x, gain):
    mean, variance = mean_and_variance(xp, x, -1)
    scale = 1 / xp.sqrt(variance + 1e-5)
    unit, pulled = (x - mean) * scale, upstream * gain
    along = xp.mean(pulled * unit, axis=-1, keepdims=True)
    by_x = (pulled - xp.mean(pulled, axis=-1, keepdims=True) - unit * along) * scale
    return by_x, xp.sum(upstream * unit, axis=0), xp.sum(upstream, axis=0)


def batch_norm(xp, x):
    mean, variance = mean_and_variance(xp, x, (0, 2, 3))
    return (x - mean) / xp.sqrt(variance + 1e-5)


def column_statistics(xp, x):
    return mean_and_variance(xp, x, 0, keepdims=False)


def squared_distance(xp, x, y):
    difference = x - y
    return xp.sum(difference * difference)


def heat_step(xp, u):
    centre = u[1:-1, 1:-1]
    return centre + 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre)


def add_transposed(xp, x, y):
    return x + y.T


def normal(rng, shape, dtype="float32"):
    return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)


def rows_of(row_shape, matrices=1, vectors=0, dtype="float32"):
    """Arguments that stack rows of `row_shape`, then arguments that are one such row."""

    def make_args(rng, scale):
        rows = max(3, round(ELEMENTS * scale / np.prod(row_shape)))
        shapes = [(rows, *row_shape)] * matrices + [row_shape] * vectors
        return tuple(normal(rng, shape, dtype) for shape in shapes)

    return make_args


def two_squares(rng, scale):
    side = max(3, round((ELEMENTS * scale) ** 0.5))
    return normal(rng, (side, side)), normal(rng, (side, side))


WORKLOADS = {
    "axpby": Workload(axpby, rows_of((1024,), matrices=2)),
    "bias_gelu": Workload(bias_gelu, rows_of((4096,), vectors=1)),
    "bias_gelu_half": Workload(bias_gelu, rows_of((4096,), vectors=1, dtype="float16")),
    "adam_step": Workload(adam_step, rows_of((1024,), matrices=4)),
    "softmax": Workload(softmax, rows_of((4096,))),
    "softmax_short_rows": Workload(softmax, rows_of((20,))),
    "logsumexp_long_rows": Workload(logsumexp, rows_of((131072,))),
    "layer_norm": Workload(layer_norm, rows_of((1024,), vectors=2)),
    "rms_norm_half": Workload(rms_norm, rows_of((4096,), vectors=1, dtype="float16")),
    "layer_norm_backward": Workload(layer_norm_backward, rows_of((1024,), matrices=2, vectors=1)),
    "batch_norm": Workload(batch_norm, rows_of((64, 28, 28))),
    "column_statistics": Workload(column_statistics, rows_of((512,))),
    "squared_distance": Workload(squared_distance, rows_of((1024,), matrices=2)),
    "heat_step": Workload(heat_step, rows_of((4096,))),
    "add_transposed": Workload(add_transposed, two_squares),
}

_TOLERANCES = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-10}


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def reference(workload, args):
    """The results in float64."""
    return as_tuple(workload.fn(np, *(arg.astype(np.float64) for arg in args)))


def agrees(results, wanted, dtype):
    """Whether host arrays `results` match `reference` as closely as `dtype` allows."""
    tolerance = _TOLERANCES[np.dtype(dtype).name]
    return len(results) == len(wanted) and all(
        np.shape(got) == np.shape(want) and np.abs(got - want).max() <= tolerance * np.abs(want).max()
        for got, want in zip(results, wanted, strict=True)
    )
