"""Runs generated CUDA source: in Python on the simulator, or on a device.

In Python each CUDA thread is a generator that yields at barriers and shuffles. Warps run one after
another between barriers, in an order that changes, so a missing barrier gives a wrong result.
"""

import ast
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fusedsl.codegen.cuda import launches, simulator
from fusedsl.runtime.launching import CompileCounts
from fusedsl.schedule.cuda.device import nominal_device
from support.interpreter import span_of

# So small a chip is filled, and its rows split, by sizes that Python runs quickly.
SMALL_DEVICE = replace(nominal_device(), multiprocessors=2)
WARP = 32
BARRIERS = ("barrier", "cluster_barrier")
SOURCE_LANE = {
    "shuffle": lambda lane, argument: argument % WARP,
    "shuffle_xor": lambda lane, argument: lane ^ argument,
    "shuffle_up": lambda lane, argument: lane - argument if lane >= argument else lane,
}


class Yielding(ast.NodeTransformer):
    def visit_ImportFrom(self, node):
        assert node.module == "fusedsl.codegen.cuda.primitives"
        return ast.ImportFrom(simulator.__name__, node.names, 0)

    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        node.body += ast.parse("return; yield").body
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        if node.func.id in BARRIERS or node.func.id in SOURCE_LANE:
            return ast.Yield(ast.Tuple([ast.Constant((node.func.id, node.lineno)), *node.args], ast.Load()))
        return node


@lru_cache(64)
def as_generator_code(source):
    return compile(ast.fix_missing_locations(Yielding().visit(ast.parse(source))), "<kernel>", "exec")


def run_warp(threads, first, state):
    """Run to the next barrier, and return its line; or to the end, and return None."""
    replies = [None] * WARP
    while True:
        requests = []
        for lane, (thread, reply) in enumerate(zip(threads, replies, strict=True)):
            state["thread"] = first + lane
            try:
                requests.append(thread.send(reply))
            except StopIteration:
                requests.append((None,))
        (place,) = {request[0] for request in requests}  # or the warp has diverged
        if place is None or place[0] in BARRIERS:
            return place
        source = SOURCE_LANE[place[0]]
        replies = [requests[source(lane, request[2])][1] for lane, request in enumerate(requests)]


def run_launch(launch, arguments):
    namespace, state, rng = {}, {}, np.random.default_rng(0)
    exec(as_generator_code(launch.source), namespace)

    def shared_memory(dtype, offset):
        memory, itemsize = state["shared"][state["block"]], dtype.dtype.itemsize
        return simulator.Pointer(
            memory[: len(memory) // itemsize * itemsize].view(dtype.dtype), offset // itemsize
        )

    def in_block(array, rank):
        memory = state["shared"][state["block"] // launch.cluster * launch.cluster + rank]
        return simulator.Pointer(memory[: array.flat.nbytes].view(array.flat.dtype), array.first)

    def run_block(block, threads):
        """To the cluster's next barrier, or to the end."""
        state["block"] = block
        while True:
            firsts = (rng.permutation(len(threads) // WARP) * WARP).tolist()
            (place,) = {run_warp(threads[first : first + WARP], first, state) for first in firsts}
            if place is None or place[0] == "cluster_barrier":
                return place

    namespace.update(
        thread_index=lambda: state["thread"],
        block_index=lambda: state["block"],
        block_count=lambda: launch.grid[0],
        shared_memory=shared_memory,
        in_block=in_block,
        cluster_started=lambda: None,
        cluster_wait=lambda: None,
    )
    for cluster in rng.permutation(launch.grid[0] // launch.cluster).tolist():
        blocks = (cluster * launch.cluster + rng.permutation(launch.cluster)).tolist()
        state["shared"] = {block: np.full(launch.shared_bytes, 0xFF, np.uint8) for block in blocks}
        threads = {
            block: [namespace[launch.name](*arguments) for _ in range(launch.block[0])] for block in blocks
        }
        place = "start"
        while place is not None:
            (place,) = {run_block(block, threads[block]) for block in blocks}


def arguments_of(launch, arrays, scratch, scalars):
    def argument(kind, dtype, value):
        if kind == "scratch":
            return simulator.Pointer(scratch[value])
        if kind == "buffer":
            span, first = span_of(arrays[value])
            return simulator.Pointer(span.view(dtype), first // np.dtype(dtype).itemsize)
        number = np.dtype(dtype).type(scalars[value] if kind == "scalar" else value)
        is_multiplier = kind == "size" and dtype.startswith("u")
        return number if "float" in dtype or is_multiplier else int(number)

    return [argument(*parameter) for parameter in launch.parameters]


def run_in_python(nest, schedule, arrays, scalars, run_launch=run_launch):
    sequence = launches(nest, schedule, SMALL_DEVICE)
    scratch = [
        np.full(size, 0 if zeroed else -1 if "int" in dtype else np.nan).astype(dtype)
        for dtype, size, zeroed, _ in sequence.scratch
    ]
    with np.errstate(all="ignore"):
        for launch in sequence.launches:
            run_launch(launch, arguments_of(launch, arrays, scratch, scalars))
    assert not any(
        array.any() for array, each in zip(scratch, sequence.scratch, strict=True) if each.left_zeroed
    )


def run_on_device(nest, schedule, arrays, scalars):
    from fusedsl.backends.cuda.backend import CudaBackend

    backend = CudaBackend(0)
    backend.properties = replace(backend.properties, multiprocessors=SMALL_DEVICE.multiprocessors)
    copies, views = [], []
    for array in arrays:
        span, first = span_of(array)
        skip = span.ctypes.data % 16
        copies.append(backend.upload(np.concatenate([np.zeros(skip, np.uint8), span])))
        views.append(backend.view(copies[-1], array.shape, array.strides, skip + first, array.dtype))
    backend.prepare(nest, schedule, (), CompileCounts())(*views, *scalars)
    for array, copy in zip(arrays, copies, strict=True):
        span = span_of(array)[0]
        span[:] = backend.download(copy)[-len(span) :]
