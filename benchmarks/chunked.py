"""Times fused functions on Dask arrays against plain dask.array, and checks both against NumPy.

    python benchmarks/chunked.py [--scale 1] [--chunks 16] [--rounds 7]

The inputs are in memory, and Dask's threads do the work. Each time covers the call, which builds the
graph, and `dask.persist`, which leaves the result in chunks. The two sides take turns.
"""

import argparse
import time

import dask
import dask.array as da
import numpy as np
from scipy.special import erf

from fusedsl import fuse

ELEMENTS = 1 << 25


def layer_norm(x, gain, shift):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + shift


def normal_cdf(x):
    return 0.5 + 0.5 * erf(x * 0.5**0.5)


def black_scholes(spot, strike, years, rate=0.02, volatility=0.3):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


def column_statistics(x):
    return x.mean(0), x.var(0)


def workloads(rng, elements, chunks):
    """Each function with its arguments, and the least speed-up that is wanted."""

    def lazy(array):
        return da.from_array(array, (-(-len(array) // chunks), *array.shape[1:])).persist()

    def rows(columns):
        return lazy(rng.standard_normal((max(chunks, elements // columns), columns), np.float32))

    yield layer_norm, (rows(1024), *rng.standard_normal((2, 1024), np.float32)), 2
    ranges = (5, 30), (1, 100), (0.25, 10)
    yield black_scholes, [lazy(rng.uniform(*each, max(chunks, elements // 4))) for each in ranges], 2
    yield column_statistics, (rows(512),), 1


def timed(function, args):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*args)
    results = dask.persist(*(result if isinstance(result, tuple) else (result,)))
    return (time.perf_counter() - wall, time.process_time() - cpu), results


def check(function, args, results):
    wanted = function(*(np.asarray(arg, np.float64) for arg in args))
    for got, want in zip(results, wanted if isinstance(wanted, tuple) else (wanted,), strict=True):
        tolerance = 1e-4 if got.dtype == np.float32 else 1e-10
        if (
            got.shape != want.shape
            or not np.abs(got.compute() - want).max() <= tolerance * np.abs(want).max()
        ):
            raise SystemExit(f"{function.__name__} gave a wrong result")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of elements")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"dask {dask.__version__}, {dask.system.CPU_COUNT} threads, median of {options.rounds} rounds\n")
    print("| Workload | Input | dask.array, ms | fusedsl, ms | Speed-up | In CPU time | Target |")
    print("|---|---|---:|---:|---:|---:|---:|")
    elements = round(ELEMENTS * options.scale)
    for function, args, target in workloads(np.random.default_rng(0), elements, options.chunks):
        sides = function, fuse(function, strict=True)
        for side in sides:  # this compiles, too
            check(function, args, timed(side, args)[1])
        times = [[timed(side, args)[0] for side in sides] for _ in range(options.rounds)]
        (plain, plain_cpu), (fused, fused_cpu) = np.median(times, 0)
        size = " x ".join(map(str, args[0].shape))
        print(
            f"| {function.__name__} | {size} {args[0].dtype}, {args[0].npartitions} chunks "
            f"| {plain * 1e3:.1f} | {fused * 1e3:.1f} | {plain / fused:.2f} | {plain_cpu / fused_cpu:.2f} "
            f"| {target} |"
        )


if __name__ == "__main__":
    main()
