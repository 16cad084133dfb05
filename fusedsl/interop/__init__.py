"""Adapters over the driver, for libraries whose arrays need more than a view. Each loads on first use."""

from __future__ import annotations

from typing import Any

from fusedsl.driver.dry_run import DryRun
from fusedsl.driver.pipeline import KernelExecutor
from fusedsl.interop.dask.detection import is_dask_array


def executor_for(current: KernelExecutor, array: Any) -> KernelExecutor | None:
    if not is_dask_array(array):
        return None
    if isinstance(current, DryRun) and current.observe:
        raise TypeError("explore times one chunk's kernels: pass it a chunk, such as x.blocks[0].compute()")
    from fusedsl.interop.dask.executor import DaskDryRun, DaskExecutor

    assert current.driver
    return (DaskDryRun if isinstance(current, DryRun) else DaskExecutor)(current.driver)
