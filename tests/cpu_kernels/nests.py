"""Builds nests by hand over NumPy views, and checks CPU kernels against the interpreter."""

import numpy as np
from support.interpreter import interpret

from fusedsl.graph.primitives import COMPARISONS
from fusedsl.runtime.backend import CompileCounts
from fusedsl.runtime.cpu.backend import CpuBackend
from fusedsl.runtime.cpu.compiler import host_target
from fusedsl.schedule.cpu.target import CpuTarget
from fusedsl.schedule.nest import Access, Body, Buffer, Geometry, Nest, Store, Value

X86 = "x86_64-unknown-linux-gnu"
AVX2 = "+sse4.1,+avx,+avx2,+fma,+f16c"
TARGETS = {
    "x86-64": CpuTarget(X86, "x86-64", "+sse2"),
    "avx2": CpuTarget(X86, "x86-64-v3", AVX2),
    "avx512": CpuTarget(X86, "x86-64-v4", f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"),
    "neon": CpuTarget("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
GUARD = 3  # elements around each output, which no kernel may change


def runs_here(target):
    return target.is_x86 == host_target().is_x86 and target.enabled <= host_target().enabled


def sample(shape, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iub":
        return rng.integers(-100, 100, shape).astype(dtype) if dtype != "bool" else rng.random(shape) < 0.5
    return rng.standard_normal(shape).astype(dtype)


class Sketch:
    """A nest in the making. Its methods return the positions of values."""

    def __init__(self, extents, reduced=(), reach=1 << 29):
        self.reach = reach
        self.extents = tuple(extents)
        self.reduced = tuple(axis in reduced for axis in range(len(extents)))
        self.arrays, self.accesses, self.owners, self.values, self.stores = [], [], [], [], []
        self.scalars, self.outputs = [], []

    def value(self, op, dtype, *args, attr=None):
        self.values.append(Value(op, str(dtype), args, attr))
        return len(self.values) - 1

    def op(self, op, *args, dtype=None):
        return self.value(op, dtype or ("bool" if op in COMPARISONS else self.values[args[-1]].dtype), *args)

    def constant(self, number, dtype="float32"):
        return self.value("constant", dtype, attr=repr(number))

    def scalar(self, number, dtype):
        self.scalars.append((number, dtype))
        return self.value("scalar", dtype, attr=len(self.scalars) - 1)

    def access(self, array, offset=0, strides=None):
        """An access to `array`, which by default is broadcast to the extents."""
        if array is not None and not any(array is known for known in self.arrays):
            self.arrays.append(array)
        if strides is None:
            strides = [stride // array.itemsize for stride in np.broadcast_to(array, self.extents).strides]
        self.owners.append(next((at for at, known in enumerate(self.arrays) if known is array), None))
        self.accesses.append(Access(offset, tuple(strides)))
        return len(self.accesses) - 1

    def load(self, array, *args, op="load", **place):
        return self.value(op, array.dtype, *args, attr=self.access(array, **place))

    def index(self, strides, offset=0, dtype="int64"):
        return self.value("index", dtype, attr=self.access(None, offset, strides))

    def store(self, value, level="point", into=None, **place):
        if into is None:
            kept = {"point": (False, True), "row": (False,), "column": (True,), "flag": ()}[level]
            shape = [n if folded in kept else 1 for n, folded in zip(self.extents, self.reduced, strict=True)]
            dtype = "int32" if level == "flag" else self.values[value].dtype
            into = np.zeros(np.prod(shape) + 2 * GUARD, dtype)[GUARD:-GUARD].reshape(shape)
        self.outputs.append(into)
        self.stores.append(Store(self.access(into, **place), value, level))
        return into

    @property
    def nest(self):
        buffers = tuple(Buffer(array.dtype.name) for array in self.arrays)
        scalars = tuple(dtype for _, dtype in self.scalars)
        body = Body(buffers, tuple(self.owners), scalars, tuple(self.values), tuple(self.stores))
        alignments = (1,) * len(buffers)
        return Nest(body, Geometry(self.extents, self.reduced, tuple(self.accesses), alignments, self.reach))

    def run(self, schedule=None, target=None):
        backend, nest = CpuBackend(target), self.nest
        launch = backend.prepare(nest, schedule or backend.choose(nest), (), CompileCounts())
        launch(*self.arrays, *(number for number, _ in self.scalars))

    def check(self, schedules=None, target=None, tolerance=0.0):
        """Runs each schedule, by default each candidate, and compares all the memory of the outputs."""
        memory = [output.base if isinstance(output.base, np.ndarray) else output for output in self.outputs]
        initial = [array.copy() for array in memory]
        interpret(self.nest, self.arrays, [number for number, _ in self.scalars])
        expected = [array.copy() for array in memory]
        for schedule in schedules or CpuBackend(target).candidates(self.nest):
            for array, before in zip(memory, initial, strict=True):
                array[...] = before
            self.run(schedule, target)
            for array, wanted in zip(memory, expected, strict=True):
                assert_same(array, wanted, tolerance, f"{schedule}")


def assert_same(actual, expected, tolerance, context):
    if actual.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected, context)
        return
    with np.errstate(invalid="ignore"):  # signalling NaNs
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=context)
    if not tolerance:
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]), context)
