"""Time fusedsl on a GPU beside CuPy, cupy.fuse, torch.compile and JAX, whichever are installed.

GB/s counts each argument and result once. The roof is a copy on the device. A ratio is the peer's
time over fusedsl's, so above 1 fusedsl is the faster. Each result is checked against NumPy.
"""

import argparse
import functools
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import workloads
from shapes import SHAPES
from workloads import agrees, as_tuple, reference

import fusedsl
from fusedsl.runtime.cuda.driver import LEGACY_STREAM, CudaError, check, device_attribute, gpu_at

WORKLOADS = workloads.WORKLOADS | SHAPES
# Peers' compiles take most of the time. None starts after this, so that a run ends within 8 minutes.
PEER_DEADLINE_SECONDS = 330


class Library(NamedTuple):
    upload: Callable
    compile: Callable  # a workload's fn -> a function of device arrays
    download: Callable
    # For a library with a stream of its own: waits for a result, inside the timed span.
    finish: Callable | None = None


def ours():
    return Library(
        fusedsl.to_device,
        lambda fn: fusedsl.fuse(functools.partial(fn, np)),
        fusedsl.DeviceArray.copy_to_host,
    )


def cupy_eager():
    cupy = importlib.import_module("cupy")
    return Library(cupy.asarray, lambda fn: functools.partial(fn, cupy), cupy.asnumpy)


def cupy_fused():
    cupy = importlib.import_module("cupy")
    return cupy_eager()._replace(compile=lambda fn: cupy.fuse(lambda *arrays: fn(cupy, *arrays)))


def torch_compiled():
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise ImportError("this PyTorch has no CUDA")

    def compile_afresh(fn):
        torch.compiler.reset()  # or the workloads would share one limit on recompiles
        return torch.compile(lambda *arrays: fn(torch, *arrays), dynamic=False, fullgraph=True)

    return Library(lambda array: torch.from_numpy(array).cuda(), compile_afresh, lambda t: t.cpu().numpy())


def jax_jitted():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = importlib.import_module("jax")
    if jax.default_backend() != "gpu":
        raise ImportError("this JAX has no CUDA")
    return Library(
        jax.device_put,
        lambda fn: jax.jit(functools.partial(fn, jax.numpy)),
        np.asarray,
        jax.block_until_ready,
    )


PEERS = {"cupy": cupy_eager, "cupy.fuse": cupy_fused, "torch.compile": torch_compiled, "jax": jax_jitted}


class Stopwatch:
    """Times work with CUDA events, after pushing its data out of the L2 cache."""

    def __init__(self, gpu, flush_bytes, repeats):
        self.api, self.repeats = gpu.api, repeats
        self.start, self.stop = (check(self.api.cuEventCreate(0)) for _ in range(2))
        self.flushed = fusedsl.to_device(np.zeros(flush_bytes, np.uint8))

    def seconds(self, work, finish=None):
        return statistics.median([self._once(work, finish) for _ in range(self.repeats + 1)][1:])

    def _once(self, work, finish):
        api = self.api
        # The device is busy with this while the host queues the work, so host cost is not counted.
        check(api.cuMemsetD8Async(self.flushed.pointer, 0, self.flushed.nbytes, LEGACY_STREAM))
        if finish:  # Work on another stream would overlap the flush.
            check(api.cuCtxSynchronize())
        check(api.cuEventRecord(self.start, LEGACY_STREAM))
        result = work()
        if finish:
            finish(result)
        check(api.cuEventRecord(self.stop, LEGACY_STREAM))
        check(api.cuEventSynchronize(self.stop))
        return check(api.cuEventElapsedTime(self.start, self.stop)) / 1e3


def copy_bandwidth(stopwatch, nbytes):
    source, target = (fusedsl.to_device(np.ones(nbytes, np.uint8)) for _ in range(2))
    copy = stopwatch.api.cuMemcpyDtoDAsync
    return (
        2
        * nbytes
        / stopwatch.seconds(lambda: check(copy(target.pointer, source.pointer, nbytes, LEGACY_STREAM)))
    )


def measure(library, workload, args, wanted, stopwatch):
    """Seconds for a call, or None if its result is wrong."""
    call = functools.partial(library.compile(workload.fn), *map(library.upload, args))
    if not agrees([library.download(result) for result in as_tuple(call())], wanted, args[0].dtype):
        return None
    return stopwatch.seconds(call, library.finish)


def peer_cell(library, our_seconds, *task):
    try:
        seconds = measure(library, *task)
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ):
        return "cannot"  # cupy.fuse, for one, takes few reductions
    return "wrong" if seconds is None else f"{seconds / our_seconds:.2f}x"


def installed_peers():
    peers = {}
    for name, load in PEERS.items():
        try:
            peers[name] = load()
        except (ImportError, RuntimeError) as reason:
            print(f"{name} is left out: {reason}")
    return peers


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--scale", type=float, default=4, help="the largest argument, in 2**24 elements")
    parser.add_argument(
        "--small", action="store_true", help="tiny arrays: checks the script, and times nothing useful"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    return options


def report(gpu, options):
    deadline = time.monotonic() + PEER_DEADLINE_SECONDS
    peers = installed_peers()
    scale = 1 / 512 if options.small else options.scale
    flush_bytes = (
        1 << 20 if options.small else max(512 << 20, 4 * device_attribute(gpu.index, "L2_CACHE_SIZE"))
    )
    stopwatch = Stopwatch(gpu, flush_bytes, repeats=1 if options.small else 25)
    roof = copy_bandwidth(stopwatch, flush_bytes)
    card = check(gpu.api.cuDeviceGetName(128, gpu.handle)).split(b"\0")[0].decode()
    print(f"{card}: a copy on the device moves {roof / 1e9:,.1f} GB/s")
    print(f"{'workload':22}{'us':>10}{'GB/s':>9}{'of roof':>9}" + "".join(f"{name:>15}" for name in peers))
    all_right = True
    for name in options.names or WORKLOADS:
        workload = WORKLOADS[name]
        args = workload.make_args(np.random.default_rng(0), scale)
        wanted = reference(workload, args)
        task = (workload, args, wanted, stopwatch)
        if (seconds := measure(ours(), *task)) is None:
            print(f"{name:22}{'WRONG':>10}")
            all_right = False
            continue
        speed = (sum(arg.nbytes for arg in args) + args[0].itemsize * sum(map(np.size, wanted))) / seconds
        cells = [
            peer_cell(peer, seconds, *task) if time.monotonic() < deadline else "no time"
            for peer in peers.values()
        ]
        figures = f"{name:22}{seconds * 1e6:10.1f}{speed / 1e9:9.1f}{speed / roof:9.0%}"
        print(figures + "".join(f"{cell:>15}" for cell in cells), flush=True)
    if "jax" in peers:
        print("JAX runs on a stream of its own, so its times include its host cost; the others' do not.")
    return all_right


def main():
    options = parse_options()
    try:
        gpu = gpu_at(0)
    except (CudaError, ImportError) as reason:
        sys.exit(f"This benchmark needs a GPU: {reason}")
    with gpu.current():
        sys.exit(not report(gpu, options))


if __name__ == "__main__":
    main()
