"""`python -m fusedsl` reports on this installation, and can clear the kernel cache."""

from __future__ import annotations

import argparse
import ctypes
import platform
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np

import fusedsl
from fusedsl.backends.cuda.backend import properties_of
from fusedsl.driver.tuning import winners
from fusedsl.runtime import disk_cache
from fusedsl.runtime.cpu import compiler, limits
from fusedsl.runtime.cuda import driver

_PACKAGES = """
    numpy numba llvmlite numba-cuda cuda-bindings cuda-core
    cupy cupy-cuda12x cupy-cuda13x torch dask xarray scipy ml_dtypes
"""
_CUDA_MAJORS = (12, 13)
_LEAST_CUDA_CORE = "1.3.1"  # older ones pass NVVM an option that it refuses


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m fusedsl", description="Report versions, devices, the cache, and what a GPU still needs."
    )
    parser.add_argument("--version", action="version", version=f"fusedsl {fusedsl.__version__}")
    parser.add_argument(
        "--clear-cache", action="store_true", help="remove the compiled kernels; tuning results stay"
    )
    if parser.parse_args(arguments).clear_cache:
        try:
            print(f"Removed {_amount(disk_cache.clear())} from {disk_cache.folder()}")
        except OSError as error:
            sys.exit(f"Cannot clear {disk_cache.folder()}: {error.strerror or error}")
        return
    for label, text in _report():
        print(f"{label:<9}{text}", flush=True)


def _report() -> Iterator[tuple[str, str]]:
    yield "fusedsl", f"{fusedsl.__version__} in {Path(fusedsl.__file__).parent}"
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "Packages", ", ".join(f"{name} {found}" for name in _PACKAGES.split() if (found := _version(name)))
    yield "CPU", _cpu()
    yield "Cache", f"{disk_cache.folder()}: {_cache()}"
    yield "Tuning", f"{winners.folder()}: {len(list(winners.folder().glob('*.json')))} results"
    yield from _gpus()


def _version(package: str) -> str | None:
    """From its metadata, so that nothing is imported."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _numbers(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", version)]


def _cpu() -> str:
    target = compiler.host_target()
    try:
        threads = f"{limits.thread_count()} threads"
    except ValueError as error:
        threads = f"but {error}"
    return f"{target.cpu}, {8 * target.vector_bytes}-bit vectors, {threads}"


def _cache() -> str:
    try:
        return _amount(disk_cache.sizes())
    except OSError as error:
        advice = "Set FUSEDSL_CACHE_DIR to a folder that only you can write"
        return f"not in use ({error.strerror or error}). {advice}"


def _amount(sizes: Sequence[int]) -> str:
    return f"{len(sizes)} kernel{'s' * (len(sizes) != 1)}, {sum(sizes) / 2**20:.2f} MiB"


def _gpus() -> Iterator[tuple[str, str]]:
    cuda = _driver_version()
    major = min(max(cuda[0], _CUDA_MAJORS[0]), _CUDA_MAJORS[-1]) if cuda else _CUDA_MAJORS[-1]
    faults = []
    if cuda is None:
        faults.append(
            "NVIDIA's driver. Install it from https://www.nvidia.com/drivers, then check: nvidia-smi"
        )
    else:
        yield "Driver", f"CUDA {cuda[0]}.{cuda[1]}"
        if cuda[0] < major:
            faults.append(f"a driver for CUDA {major} or later, from https://www.nvidia.com/drivers")
    if fault := _compiler_fault(major if cuda else None):
        packages = f"'numba-cuda[cu{major}]' 'cuda-core>={_LEAST_CUDA_CORE}'"
        faults.append(f"{fault}. Run: {shlex.quote(sys.executable)} -m pip install -U {packages}")
    else:
        yield "Compiler", "CUDA kernels compile"
    if not faults:
        yield from _devices(faults)
    yield "GPU use", "not ready" if faults else "ready"
    yield from (("Missing", fault) for fault in faults)


def _driver_version() -> tuple[int, int] | None:
    """Asked directly, for the answer decides which build of numba-cuda to advise."""
    version = ctypes.c_int()
    with suppress(OSError):
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return version.value // 1000, version.value % 1000 // 10
    return None


def _compiler_fault(driver_major: int | None) -> str | None:
    if not _version("numba-cuda"):
        return "numba-cuda"
    if (core := _version("cuda-core")) and _numbers(core) < _numbers(_LEAST_CUDA_CORE):
        return f"cuda-core {_LEAST_CUDA_CORE} or later: with {core}, no kernel compiles"
    built_for = _numbers(_version("cuda-bindings") or "0")[0]
    if driver_major is not None and built_for > driver_major:
        return f"numba-cuda for this driver: the one here is for CUDA {built_for}"
    try:
        fusedsl.fuse(np.negative).plan(fusedsl.spec(8, "float32", "cuda", arch="sm_80")).kernels[0].assembly()
    except Exception as error:  # noqa: BLE001  NVIDIA's packages share no base class, and the error is shown.
        return f"a CUDA compiler that works ({type(error).__name__}: {error})"
    return None


def _devices(faults: list[str]) -> Iterator[tuple[str, str]]:
    try:
        api = driver.api()
    except driver.CudaError as error:
        faults.append(f"a GPU: {error}. Check CUDA_VISIBLE_DEVICES, and run: nvidia-smi")
        return
    usable = 0
    for index in range(driver.device_count()):
        handle = driver.check(api.cuDeviceGet(index))
        name = driver.check(api.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
        try:
            arch, usable = properties_of(index).arch, usable + 1
        except ValueError:
            arch = "too old"
        yield f"cuda:{index}", f"{name}, {arch}, {driver.check(api.cuDeviceTotalMem(handle)) / 2**30:.0f} GiB"
    if not usable:
        faults.append("a GPU of compute capability 7.5 or later")


if __name__ == "__main__":
    main()
