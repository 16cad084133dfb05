"""For each device, the way from a nest to a launch: schedule, print, and hand kernels to the runtime."""

from __future__ import annotations

from functools import cache

from fusedsl.backends.interface import Backend


@cache
def backend_for(device: str, arch: str | None = None) -> Backend:
    """`arch`, such as "sm_80", plans for a GPU other than the one present."""
    if device == "cpu":
        from fusedsl.backends.cpu import CpuBackend

        return CpuBackend()
    from fusedsl.backends.cuda.backend import CudaBackend

    return CudaBackend(int(device.removeprefix("cuda:")), arch)
