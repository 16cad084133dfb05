"""Time fusedsl on the CPU beside NumPy, numexpr, JAX and torch.compile, whichever are installed.

    peers   each workload at full size, with output allocation, and its first call from empty caches
    sizes   four workloads from 16 to 16M elements, beside NumPy

A ratio is the other library's time over fusedsl's, so above 1 fusedsl is the faster. The libraries
take turns, each keeps its best time, and each result is checked against NumPy in float64.
"""

import argparse
import importlib.util
import math
import os
import statistics
import sys
import tempfile
import time
import timeit
from functools import partial

import numpy as np
import workloads
from shapes import SHAPES
from workloads import ELEMENTS, Workload, agrees, as_tuple, normal, reference

import fusedsl
from fusedsl.runtime.cpu.compiler import host_target
from fusedsl.runtime.cpu.limits import thread_count


def great_circle(xp, north, east, other_north, other_east):
    up, across = xp.sin(0.5 * (other_north - north)), xp.sin(0.5 * (other_east - east))
    return 2 * xp.arcsin(xp.sqrt(up * up + xp.cos(north) * xp.cos(other_north) * across * across))


def logistic_loss(xp, margin, label):
    return xp.log1p(xp.exp(-xp.abs(margin))) + xp.where(margin > 0, margin, 0.0) - margin * label


def coordinates(rng, scale):
    return tuple(rng.uniform(-0.75, 0.75, (4, max(1, round(ELEMENTS * scale)))).astype("float32"))


# NumPy computes half types element by element, so those workloads would flatter every compiler.
WORKLOADS = {name: workload for name, workload in workloads.WORKLOADS.items() if "half" not in name} | {
    "great_circle": Workload(great_circle, coordinates),
    "logistic_loss_double": Workload(logistic_loss, workloads.rows_of((1024,), matrices=2, dtype="float64")),
    **{name: SHAPES[name] for name in ("powers_double", "unit_vectors")},
}

# numexpr takes text. These are the workloads that are one elementwise formula in a, b, c and d.
# Upper-case names stand for constants, which as literals would turn float32 into float64.
FORMULAS = {
    "axpby": ("P * a - Q * b", {"P": 1.5, "Q": 0.25}),
    "bias_gelu": (
        "H * (a + b) * (1 + tanh(P * (a + b + Q * (a + b) ** 3)))",
        {"H": 0.5, "P": 0.7978845608, "Q": 0.044715},
    ),
    "great_circle": (
        "2 * arcsin(sqrt(sin(H * (c - a)) ** 2 + cos(a) * cos(c) * sin(H * (d - b)) ** 2))",
        {"H": 0.5},
    ),
    "logistic_loss_double": ("log1p(exp(-abs(a))) + where(a > 0, a, 0) - a * b", {}),
}

SWEPT = {
    "axpby": lambda shape: (shape, shape),
    "bias_gelu": lambda shape: (shape, shape[1:]),
    "softmax": lambda shape: (shape,),
    "squared_distance": lambda shape: (shape, shape),
}


def with_fusedsl(name, args):
    return partial(fusedsl.fuse(partial(WORKLOADS[name].fn, np)), *args)


def with_numpy(name, args):
    return partial(WORKLOADS[name].fn, np, *args)


def with_numexpr(name, args):
    import numexpr

    if name not in FORMULAS:
        return None
    text, constants = FORMULAS[name]
    names = {key: args[0].dtype.type(value) for key, value in constants.items()}
    return partial(numexpr.evaluate, text, names | dict(zip("abcd", args, strict=False)))


def with_jax(name, args):
    import jax

    jax.config.update("jax_enable_x64", True)
    compiled = jax.jit(partial(WORKLOADS[name].fn, jax.numpy))
    arrays = jax.block_until_ready(jax.device_put(args, jax.devices("cpu")[0]))
    return lambda: jax.block_until_ready(compiled(*arrays))


def with_torch(name, args):
    import torch

    torch.compiler.reset()  # or the workloads would share one limit on recompiles
    fn = WORKLOADS[name].fn
    compiled = torch.compile(lambda *tensors: fn(torch, *tensors), dynamic=False, fullgraph=True)
    return partial(compiled, *map(torch.from_numpy, args))


PEERS = {"numpy": with_numpy, "numexpr": with_numexpr, "jax": with_jax, "torch": with_torch}


def best_seconds(calls, rounds, repeats=1, pause=0.02):
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for library, call in calls.items():
            time.sleep(pause)  # for the last library's threads to stop spinning
            best[library] = min(best[library], min(timeit.repeat(call, number=repeats, repeat=2)) / repeats)
    return best


def first_calls(name, args, libraries):
    """The calls that give the right result, the seconds that each first took, and the wrong ones."""
    wanted = reference(WORKLOADS[name], args)
    calls, seconds, wrong = {}, {}, set()
    for library, make_call in libraries.items():
        if (call := make_call(name, args)) is None:
            continue
        start = time.perf_counter()
        results = as_tuple(call())
        seconds[library] = time.perf_counter() - start
        if agrees([np.asarray(result) for result in results], wanted, args[0].dtype):
            calls[library] = call
        else:
            wrong.add(library)
    if "fusedsl" in wrong:
        sys.exit(f"fusedsl's result for {name} is wrong")
    return calls, seconds, wrong


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_heading(*titles):
    print()
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))


def compare_peers(options):
    peers = {name: peer for name, peer in PEERS.items() if importlib.util.find_spec(name)}
    titles = [name.replace("torch", "torch.compile") for name in peers]
    print_heading("workload", "fusedsl, ms", *titles, "best peer", "first call, s")
    leads = {}
    for name in options.workloads:
        args = WORKLOADS[name].make_args(np.random.default_rng(0), options.scale)
        calls, first, wrong = first_calls(name, args, {"fusedsl": with_fusedsl} | peers)
        seconds = best_seconds(calls, options.rounds)
        ours = seconds.pop("fusedsl")
        ratios = {peer: theirs / ours for peer, theirs in seconds.items()}
        cells = [
            f"{ratios[peer]:.2f}x" if peer in ratios else "wrong" if peer in wrong else "-" for peer in peers
        ]
        if ratios:
            leads[name] = min(ratios.values())
        lead = f"{leads[name]:.2f}x" if ratios else "-"
        print_row(name, f"{ours * 1e3:.2f}", *cells, lead, f"{first['fusedsl']:.2f}")
    if leads:
        mean, least = statistics.geometric_mean(leads.values()), min(leads, key=leads.get)
        print(
            f"\nOver the best peer: {mean:.2f}x in geometric mean; {leads[least]:.2f}x at least, in {least}."
        )


def sweep_sizes(options):
    print_heading("elements", *(f"{name}, us (NumPy)" for name in SWEPT))
    rng = np.random.default_rng(0)
    for elements in (4**power for power in range(2, 13) if 4**power <= ELEMENTS * options.scale):
        row = min(elements, 1024)
        cells = []
        for name, shapes in SWEPT.items():
            args = [normal(rng, shape) for shape in shapes((elements // row, row))]
            calls, _, _ = first_calls(name, args, {"fusedsl": with_fusedsl})
            calls["numpy"] = with_numpy(name, args)
            seconds = best_seconds(calls, options.rounds, repeats=min(1000, max(1, 2**20 // elements)))
            cells.append(f"{seconds['fusedsl'] * 1e6:,.1f} ({seconds['numpy'] / seconds['fusedsl']:.1f}x)")
        print_row(f"{elements:,}", *cells)


TABLES = {"peers": compare_peers, "sizes": sweep_sizes}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=TABLES, help="print one of the two tables")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--scale", type=float, default=1, help="the largest argument, in 2**24 elements")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.scale < math.inf:
        parser.error("--rounds and --scale must be positive")

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then gets huge pages, as NumPy does
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUSEDSL_CACHE_DIR"] = os.path.join(folder, "fusedsl")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "torch")
        print(f"{host_target().cpu}, {thread_count()} threads, NumPy {np.__version__}")
        for name, table in TABLES.items():
            if options.only in (None, name):
                table(options)


if __name__ == "__main__":
    main()
