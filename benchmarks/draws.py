"""Time dropout and a Monte Carlo mean on the CPU, each library with its own random generator.

A ratio is the other library's time over fusedsl's. The streams differ, so each result is checked against
what it should be on average.
"""

import argparse
import importlib.util
import math
from functools import partial

import numpy as np
from cpu import best_seconds, print_heading, print_row

import fusedsl

RATE = 0.1


def dropout(xp, x, uniform, normal):
    return xp.where(uniform(x) < RATE, 0, x / (1 - RATE))


def monte_carlo_mean(xp, x, uniform, normal):
    """The price of an option that pays whatever a log-normal exceeds 1 by. Only the size of `x` counts."""
    gain = xp.exp(0.2 * normal(x) - 0.02) - 1
    return xp.mean(xp.where(gain > 0, gain, 0))


# The mean of each result when `x` is all ones, and more than the deviation of one element.
EXPECTED = {dropout: (1, 0.4), monte_carlo_mean: (math.erf(0.1 / math.sqrt(2)), 0.2)}


def by_generator(fn, x, rng):
    return fn(np, x, lambda x: rng.random(x.shape, x.dtype), lambda x: rng.standard_normal(x.shape, x.dtype))


def with_fusedsl(fn, x):
    return partial(fusedsl.fuse(partial(by_generator, fn)), x, fusedsl.random.default_rng(0))


def with_numpy(fn, x):
    return partial(by_generator, fn, x, np.random.default_rng(0))


def with_jax(fn, x):
    import jax

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    def step(x, key):
        draws = (jax.random.uniform, jax.random.normal)
        return fn(jax.numpy, x, *(lambda x, draw=draw: draw(key, x.shape, x.dtype) for draw in draws))

    array, key = jax.device_put((x, jax.random.key(0)), jax.devices("cpu")[0])
    return lambda: step(array, key).block_until_ready()


def with_torch(fn, x):
    import torch

    torch.compiler.reset()
    step = torch.compile(lambda x: fn(torch, x, torch.rand_like, torch.randn_like), dynamic=False)
    return partial(step, torch.from_numpy(x))


PEERS = {"numpy": with_numpy, "jax": with_jax, "torch": with_torch}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--elements", type=int, default=1 << 24)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    if options.rounds < 1 or options.elements < 1:
        parser.error("--rounds and --elements must be positive")

    peers = {name: PEERS[name] for name in options.peers if importlib.util.find_spec(name)}
    print_heading("workload", "fusedsl, ms", *(name.replace("torch", "torch.compile") for name in peers))
    for fn, (mean, deviation) in EXPECTED.items():
        for dtype in ("float32", "float64"):
            x = np.ones(options.elements, dtype)
            calls = {name: make(fn, x) for name, make in ({"fusedsl": with_fusedsl} | peers).items()}
            for name, call in calls.items():
                if abs(np.asarray(call()).mean(dtype=float) - mean) > 6 * deviation / math.sqrt(x.size):
                    raise SystemExit(f"{name}'s result for {fn.__name__} is wrong")
            seconds = best_seconds(calls, options.rounds)
            ours = seconds.pop("fusedsl")
            ratios = (f"{theirs / ours:.1f}x" for theirs in seconds.values())
            print_row(f"{fn.__name__}, {dtype}", f"{ours * 1e3:.1f}", *ratios)


if __name__ == "__main__":
    main()
