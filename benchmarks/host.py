"""What fusedsl costs on the host: new shapes, new numbers, a warm start and long graphs.

python benchmarks/host.py [--device cuda]
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import fusedsl
from fusedsl.driver.templates import SizedPlan

WARM_START = """
import time, numpy as np
start = time.perf_counter()
import fusedsl
f = fusedsl.fuse(lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True))
x = np.random.default_rng(0).random((200, 520), np.float32)
float(f({argument})[0, 0])
print(time.perf_counter() - start, f.cache_info().compiles)
"""


def layer_norm(x: Any, gain: Any, shift: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + shift


def seconds(call: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def new_shapes(place: Callable[[Any], Any]) -> str:
    """A new shape's cost is the time from the call to the start of its first launch."""
    rng = np.random.default_rng(0)
    shapes = zip(rng.integers(200, 5001, 50), rng.integers(65, 126, 50) * 8, strict=True)
    calls = [[place(rng.random(shape, np.float32)) for shape in ((m, n), n, n)] for m, n in shapes]
    compile_plan, launched = SizedPlan.compile, []

    def median_ms(fused: Any, *, runs_kernels: bool) -> float:
        def noting_compile(*args: Any) -> Any:
            run = compile_plan(*args)
            return lambda inputs: (
                launched.append(time.perf_counter()) or (run(inputs) if runs_kernels else inputs[:1])
            )

        costs = []
        with mock.patch.object(SizedPlan, "compile", noting_compile):
            for args in calls:
                start = time.perf_counter()
                fused(*args)
                costs.append(launched[-1] - start)
        return statistics.median(costs) * 1e3

    # On the CPU, each call's kernel pushes the interpreter out of the processor's caches.
    fused = fusedsl.fuse(layer_norm)
    between_kernels, alone = (
        median_ms(fused, runs_kernels=True),
        median_ms(fused.with_options(), runs_kernels=False),
    )
    counts = f"{fused.cache_info().traces} traces, {fused.cache_info().compiles} compiles"
    return f"{counts}; a new shape takes {alone:.2f} ms alone, {between_kernels:.2f} ms between kernels"


def new_numbers(place: Callable[[Any], Any]) -> str:
    fused = fusedsl.fuse(lambda w, g, lr, step: w - lr / (1 - 0.9**step) * g)
    w, g = place(np.ones(1000, np.float32)), place(np.ones(1000, np.float32))
    for step in range(1, 101):
        fused(w, g, 0.1 / step, step)
    return f"{fused.cache_info().traces} traces, {fused.cache_info().compiles} compiles"


def warm_start(device: str, folder: str) -> str:
    script = WARM_START.format(argument="x" if device == "cpu" else "fusedsl.to_device(x)")
    # An installed package has its bytecode compiled.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
    runs = [
        subprocess.check_output([sys.executable, "-c", script], env=environment).split() for _ in range(6)
    ]
    median = statistics.median(float(elapsed) for elapsed, _ in runs[1:])
    return f"{median:.2f} s, {sum(int(compiles) for _, compiles in runs[1:])} compiles"


def long_graphs(device: str) -> str:
    def chain(x: Any, ops: int) -> Any:
        """It recurses, for a loop would be traced only once."""
        if ops > 8:
            half = ops // 16 * 8
            return chain(chain(x, half), ops - half)
        y = np.tanh(x * 0.5 + 1)
        return x + (y - y.mean(-1, keepdims=True)) * y * 0.1

    x = fusedsl.spec((512, 256), np.float32, device)
    times = {
        ops: min(seconds(fusedsl.fuse(functools.partial(chain, ops=ops)).plan, x) for _ in range(2))
        for ops in (200, 2000, 20000)
    }
    return ", ".join(f"{ops:,} ops in {elapsed:.2f} s" for ops, elapsed in times.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    place: Callable[[Any], Any] = np.asarray if device == "cpu" else fusedsl.to_device
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUSEDSL_CACHE_DIR"] = f"{folder}/kernels"
        print("layer norm over 50 shapes:", new_shapes(place), flush=True)
        print("100 values of two numbers:", new_numbers(place), flush=True)
        print("import to first result, warm disk cache:", warm_start(device, folder), flush=True)
        print("tracing and planning:", long_graphs(device))


if __name__ == "__main__":
    main()
