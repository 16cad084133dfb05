"""Compiling, and what the assembler reports. None of it needs a GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import fusedsl
from fusedsl.backends.cuda import backend
from fusedsl.codegen.cuda.launch import KernelLaunch, LaunchSequence, Parameter
from fusedsl.codegen.cuda.matmul_kernel import Tiling, tiled_launch
from fusedsl.runtime.cuda.kernel import CudaKernel, occupancy
from fusedsl.runtime.launching import CompileCounts
from fusedsl.schedule.cuda.device import nominal_device

pytest.importorskip("numba_cuda")


def holding(count):
    """With 1024 threads to a block, each has 64 registers, so a larger `count` must spill."""
    lines = [
        *(f"v{i} = x[cuda.threadIdx.x + {1024 * i}]" for i in range(count)),
        "cuda.syncthreads()",
        *(f"x[cuda.threadIdx.x + {999 * i}] = v{i} * v{(i + 1) % count} + v0" for i in range(count)),
    ]
    source = "\n    ".join(["from numba import cuda\ndef holds_values(x):", *lines])
    pointer = Parameter("buffer", "float32", 0)
    return KernelLaunch("holds_values", source, (1, 1, 1), (1024, 1, 1), 0, 1024, (pointer,), lambda: source)


def backend_with_candidates(monkeypatch, counts):
    """Each schedule is the number of values that its kernel holds."""
    scheduler = SimpleNamespace(choose=lambda *_: counts[0], candidates=lambda *_: counts)
    monkeypatch.setattr(backend, "scheduler", scheduler)
    monkeypatch.setattr(
        backend, "launches", lambda nest, count, device: LaunchSequence((), (holding(count),))
    )
    return backend.CudaBackend(0, "sm_90"), SimpleNamespace(body=SimpleNamespace(fastmath=False))


def test_a_chosen_schedule_that_spills_gives_way_to_the_next(monkeypatch):
    cuda, nest = backend_with_candidates(monkeypatch, [70, 8, 4])
    assert cuda.kernels(nest, cuda.choose(nest))[0].resources().spill_bytes > 0
    sequence, _ = cuda.compile(nest, 70, CompileCounts())
    assert sequence.launches == (holding(8),)
    assert (cuda.choose(nest), cuda.candidates(nest)) == (8, [8, 4])
    assert cuda.kernels(nest, 70)[0].resources().spill_bytes == 0


def test_the_users_own_schedule_is_kept_though_it_spills(monkeypatch):
    cuda, nest = backend_with_candidates(monkeypatch, [8, 70])
    assert cuda.compile(nest, 70, CompileCounts())[0].launches == (holding(70),)


def test_where_all_spill_the_least_is_taken(monkeypatch):
    cuda, nest = backend_with_candidates(monkeypatch, [80, 70])
    assert cuda.compile(nest, 80, CompileCounts())[0].launches == (holding(70),)
    assert cuda.choose(nest) == 70


@pytest.mark.parametrize("fastmath", [False, True])
def test_only_fastmath_contracts(fastmath):
    assert ("fma.rn" in CudaKernel(holding(4), nominal_device(), fastmath).assembly()) == fastmath


@pytest.mark.parametrize(("arch", "side"), [("sm_75", 4), ("sm_90", 8), ("sm_120", 4)])
def test_the_matrix_product_stays_in_registers(arch, side):
    launch = tiled_launch(Tiling("float32", side, 0, True, False), 1, 1, 1, [1] * 8)
    used = CudaKernel(launch, nominal_device(), False).resources(arch)
    assert (used.arch, used.spill_bytes, used.stack_bytes) == (arch, 0, 0)
    assert used.shared_bytes == 2 * 16 * (16 * side + 2) * 4
    assert side * side < used.registers <= 255
    assert 0 < used.occupancy <= 1


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "share"),
    [(256, 32, 0, 1), (256, 33, 0, 0.75), (32, 16, 0, 0.5), (128, 32, 100 << 10, 0.125), (1024, 64, 0, 0.5)],
)
def test_occupancy_of_an_h100(threads, registers, shared_bytes, share):
    assert occupancy(nominal_device(), threads, registers, shared_bytes) == share


def test_compiling_leaves_numpy_as_it_was():
    before = "row_stack" in vars(np)
    plan = fusedsl.fuse(np.negative).plan(fusedsl.spec((100,), "float32", device="cuda"))
    assert plan.kernels[0].resources(arch="sm_80").registers > 0
    assert ("row_stack" in vars(np)) == before == (np.lib.NumpyVersion(np.__version__) < "2.5.0")


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_importing_needs_no_cuda():
    code = (
        "import sys, fusedsl; print([m for m in ('numba', 'llvmlite', 'cuda.bindings') if m in sys.modules])"
    )
    assert run_python(code) == "[]"


def test_a_device_array_without_numba_cuda_gets_the_install_command():
    code = """
import sys, types, fusedsl
sys.modules["numba_cuda"] = None
interface = {"shape": (4,), "typestr": "<f4", "data": (4096, False), "version": 3}
try:
    fusedsl.fuse(lambda x: x + 1)(types.SimpleNamespace(__cuda_array_interface__=interface))
except ImportError as error:
    print(error)
"""
    assert "pip install '.[cu13]'" in run_python(code)


@pytest.mark.gpu
def test_a_warm_disk_cache_spares_the_compiler(tmp_path):
    code = """
import sys, fusedsl
f = fusedsl.fuse(lambda x: x * 2)
print(f(fusedsl.to_device([1, 2]))[1].item(), f.cache_info().compiles, "numba" in sys.modules)
"""
    assert [run_python(code, FUSEDSL_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["4 1 True", "4 0 False"]
