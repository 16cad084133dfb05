"""Time `fusedsl.grad` on the CPU beside JAX and torch.compile, whichever are installed.

Each gradient is that of sum(result * weights), in every argument of a workload. A ratio is the other
library's time over fusedsl's, and the other library's gradient must agree with fusedsl's.
"""

import argparse
import importlib.util
import math
import os
import statistics
import sys
from functools import partial

import numpy as np
from cpu import WORKLOADS, best_seconds, print_heading, print_row
from workloads import agrees, normal

import fusedsl

NAMES = ["bias_gelu", "softmax", "layer_norm", "batch_norm", "heat_step", "unit_vectors"]


def loss(fn, xp, *arrays):
    return (fn(xp, *arrays[:-1]) * arrays[-1]).sum()


def with_fusedsl(fn, args):
    return partial(fusedsl.grad(partial(loss, fn, np), tuple(range(len(args) - 1))), *args)


def with_jax(fn, args):
    import jax

    compiled = jax.jit(jax.grad(partial(loss, fn, jax.numpy), tuple(range(len(args) - 1))))
    arrays = jax.block_until_ready(jax.device_put(args, jax.devices("cpu")[0]))
    return lambda: jax.block_until_ready(compiled(*arrays))


def with_torch(fn, args):
    import torch

    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: loss(fn, torch, *tensors), dynamic=False, fullgraph=True)
    *leaves, weights = map(torch.from_numpy, args)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    return lambda: torch.autograd.grad(compiled(*leaves, weights), leaves)


PEERS = {"jax": with_jax, "torch": with_torch}


def measure(name, peers, options):
    """Seconds, by library."""
    rng, (fn, make_args) = np.random.default_rng(0), WORKLOADS[name]
    args = make_args(rng, options.scale)
    args = *args, normal(rng, fn(np, *args).shape)
    calls = {
        library: make_call(fn, args) for library, make_call in ({"fusedsl": with_fusedsl} | peers).items()
    }
    ours = calls["fusedsl"]()
    for library in peers:
        if not agrees([np.asarray(each) for each in calls[library]()], ours, args[0].dtype):
            sys.exit(f"{library} and fusedsl differ on {name}")
    return best_seconds(calls, options.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    parser.add_argument("--scale", type=float, default=1, help="the largest argument, in 2**24 elements")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.scale < math.inf:
        parser.error("--rounds and --scale must be positive")
    peers = {name: peer for name, peer in PEERS.items() if importlib.util.find_spec(name)}
    if not peers:
        sys.exit("there is nothing to compare with: install jax or torch")

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then gets huge pages, as NumPy does
    print_heading("workload", "fusedsl, ms", *(name.replace("torch", "torch.compile") for name in peers))
    leads = {}
    for name in options.workloads:
        seconds = measure(name, peers, options)
        ratios = [seconds[peer] / seconds["fusedsl"] for peer in peers]
        leads[name] = min(ratios)
        print_row(name, f"{seconds['fusedsl'] * 1e3:.2f}", *(f"{ratio:.2f}x" for ratio in ratios))
    mean, least = statistics.geometric_mean(leads.values()), min(leads, key=leads.get)
    print(f"\nOver the better peer: {mean:.2f}x in geometric mean; {leads[least]:.2f}x at least, in {least}.")


if __name__ == "__main__":
    main()
