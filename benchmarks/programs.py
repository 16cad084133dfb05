"""Time whole NumPy programs, with state, branches and loops, with and without `fuse`.

Each gets fresh copies of its arguments for every call. Its results, and its arguments after the call,
must be NumPy's. A time is the best of the calls after the third, and the first starts from empty caches.
"""

import argparse
import copy
import math
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field

import numpy as np
from cpu import print_heading, print_row

import fusedsl
from fusedsl.support.trees import leaves_of

WARMING_CALLS = 3


@dataclass
class Optimiser:
    weights: dict
    momenta: dict
    steps: int = 0
    norms: list = field(default_factory=list)


def clipped_momentum_step(state, gradients):
    norm = np.sqrt(sum((each * each).sum() for each in gradients.values()))
    state.steps += 1
    state.norms.append(float(norm))
    shrink = 1 / norm if norm > 1 else 1
    for name, gradient in gradients.items():
        state.momenta[name] = 0.9 * state.momenta[name] + shrink * gradient
        state.weights[name] -= 0.1 / math.sqrt(state.steps) * state.momenta[name]


def screened_laplacian(u):
    ring = np.pad(u, 1)
    return 4.2 * u - ring[:-2, 1:-1] - ring[2:, 1:-1] - ring[1:-1, :-2] - ring[1:-1, 2:]


def conjugate_gradients(source):
    u, residual, direction = np.zeros_like(source), source.copy(), source.copy()
    square = (residual * residual).sum()
    while square > 1e-8 * source.size:
        image = screened_laplacian(direction)
        length = square / (direction * image).sum()
        u += length * direction
        residual -= length * image
        square, before = (residual * residual).sum(), square
        direction = residual + square / before * direction
    return u


def k_means(points, centres):
    for _ in range(10):
        nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        counts = np.maximum(np.bincount(nearest, minlength=len(centres)), 1)
        moved = np.stack([np.bincount(nearest, column, len(centres)) / counts for column in points.T], 1)
        if np.abs(moved - centres).max() < 1e-6:
            break
        centres = moved
    return centres


def gravity(positions, velocities):
    for _ in range(5):
        apart = positions - positions[:, None]
        velocities += 1e-3 * (apart / ((apart * apart).sum(-1, keepdims=True) + 0.01) ** 1.5).sum(1)
        positions += 1e-3 * velocities


def reaction_diffusion(u, v):
    def spread(a):
        return np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1) - 4 * a

    totals = []
    for turn in range(40):
        reacted = u * v * v
        u += 0.16 * spread(u) - reacted + 0.035 * (1 - u)
        v += 0.08 * spread(v) + reacted - 0.1 * v
        if turn % 10 == 0:
            totals.append(v.sum())
    return totals


def escape_times(c):
    z, times = np.zeros_like(c), np.zeros(c.shape, int)
    for _ in range(30):
        inside = z.real**2 + z.imag**2 < 4
        if not inside.any():
            break
        z[inside] = z[inside] ** 2 + c[inside]
        times += inside
    return times


def pendulum(state):
    def slope(s):
        return np.array([s[1], -np.sin(s[0]) - 0.1 * s[1]])

    for _ in range(200):
        state = state + 0.01 * slope(state + 0.005 * slope(state))
    return state


def train_two_layers(x, target, first, second):
    hidden = np.tanh(x @ first)
    error = (hidden @ second - target) / len(x)
    first -= 0.1 * x.T @ (error @ second.T * (1 - hidden**2))
    second -= 0.1 * hidden.T @ error
    return (error**2).sum()


def trimmed_deciles(values):
    low, high = np.percentile(values, [1, 99])
    kept = np.sort(values[(values > low) & (values < high)])
    return kept[:: len(kept) // 10] - kept.mean()


def programs(rng, scale):
    """Each function, with its arguments."""
    side, many = max(8, round(512 * math.sqrt(scale))), max(100, round(200_000 * scale))

    def normal(*shape):
        return rng.standard_normal(shape)

    def layers():
        return {f"layer{at}": normal(side, side) for at in range(6)}

    return {
        clipped_momentum_step: (Optimiser(layers(), layers()), layers()),
        conjugate_gradients: (normal(side, side),),
        k_means: (normal(many // 2, 3), normal(8, 3)),
        gravity: (normal(side, 3), normal(side, 3)),
        reaction_diffusion: (rng.uniform(0.5, 1, (side, side)), rng.uniform(0, 0.3, (side, side))),
        escape_times: (normal(side, side) + 1j * normal(side, side),),
        pendulum: (np.array([1.0, 0.0]),),
        train_two_layers: (
            normal(4 * side, side),
            normal(4 * side, 16),
            normal(side, side) / side,
            normal(side, 16),
        ),
        trimmed_deciles: (normal(5 * many),),
    }


def timed(function, args):
    """The seconds of one call, and all that it leaves."""
    args = copy.deepcopy(args)
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, leaves_of((result, args))


def is_same(got, want):
    return got is want is None or (np.shape(got) == np.shape(want) and np.allclose(got, want, 1e-7, 1e-9))


def measure(function, args, rounds):
    """The seconds of NumPy's call, of a warm fused one and of the first."""
    fused, theirs, ours = fusedsl.fuse(function), [], []
    for _ in range(WARMING_CALLS + rounds):
        (plain_seconds, wanted), (seconds, left) = timed(function, args), timed(fused, args)
        if len(left) != len(wanted) or not all(map(is_same, left, wanted)):
            sys.exit(f"fusedsl's result for {function.__name__} is wrong")
        theirs.append(plain_seconds)
        ours.append(seconds)
    return min(theirs[WARMING_CALLS:]), min(ours[WARMING_CALLS:]), ours[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these programs")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes of the arrays")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.scale < math.inf:
        parser.error("--rounds and --scale must be positive")
    known = {each[0].__name__: each for each in programs(np.random.default_rng(0), options.scale).items()}
    if not known.keys() >= set(options.names):
        parser.error(f"the programs are {', '.join(known)}")

    gains = {}
    print_heading("program", "NumPy, ms", "fusedsl, ms", "speed-up", "first call, s")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUSEDSL_CACHE_DIR"] = folder
        for name in options.names or known:
            plain, warm, first = measure(*known[name], options.rounds)
            gains[name] = plain / warm
            print_row(name, f"{plain * 1e3:.2f}", f"{warm * 1e3:.2f}", f"{gains[name]:.2f}x", f"{first:.2f}")
    mean, least = statistics.geometric_mean(gains.values()), min(gains, key=gains.get)
    print(f"\nOver NumPy: {mean:.2f}x in geometric mean; {gains[least]:.2f}x at least, in {least}.")


if __name__ == "__main__":
    main()
