"""Checks the CPU kernels of nests built by hand against the interpreter."""

import numpy as np
from support.interpreter import interpret
from support.nests import NestBuilder

from fusedsl.backends.cpu import CpuBackend
from fusedsl.runtime.cpu.compiler import host_target
from fusedsl.runtime.launching import CompileCounts
from fusedsl.schedule.cpu.target import CpuTarget
from fusedsl.schedule.loops.nest import Nest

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


class Sketch(NestBuilder):
    """A nest that runs on the CPU."""

    def __init__(self, extents, reduced=(), reach=1 << 29):
        super().__init__(extents, reduced)
        self.reach = reach

    def new_output(self, shape, dtype):
        return np.zeros(np.prod(shape) + 2 * GUARD, dtype)[GUARD:-GUARD].reshape(shape)

    @property
    def outputs(self):
        return [self.arrays[self.accesses[store.access]] for store in self.stores]

    def nest(self):
        body, geometry = super().nest()
        return Nest(body, geometry._replace(alignments=(1,) * len(body.buffers), reach=self.reach))

    def run(self, schedule=None, target=None):
        backend, nest = CpuBackend(target), self.nest()
        launch = backend.prepare(nest, schedule or backend.choose(nest), (), CompileCounts())
        launch(*self.arrays, *self.scalars)

    def check(self, schedules=None, target=None, tolerance=0.0):
        """Runs each schedule, by default each candidate, and compares all the memory of the outputs."""
        memory = [output.base if isinstance(output.base, np.ndarray) else output for output in self.outputs]
        initial = [array.copy() for array in memory]
        interpret(self.nest(), self.arrays, self.scalars)
        expected = [array.copy() for array in memory]
        for schedule in schedules or CpuBackend(target).candidates(self.nest()):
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
