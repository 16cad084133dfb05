"""Adapters over the driver, for libraries whose arrays need more than a view. Each loads on first use."""

from __future__ import annotations

from fusedsl.driver.calls import Call
from fusedsl.driver.dry_run import DryRun, Observer
from fusedsl.driver.pipeline import Driver, KernelExecutor
from fusedsl.interop.dask.detection import meets_dask_arrays


def executor_for(driver: Driver, call: Call) -> KernelExecutor | None:
    if not meets_dask_arrays(driver.function, call.leaves):
        return None
    from fusedsl.interop.dask.executor import DaskExecutor

    return DaskExecutor(driver)


def dry_run_for(driver: Driver, call: Call, observe: Observer | None) -> DryRun:
    if not meets_dask_arrays(driver.function, call.leaves):
        return DryRun(driver.options, driver.caches, call.leaves, observe)
    if observe:
        raise TypeError("explore times one chunk's kernels: pass it a chunk, such as x.blocks[0].compute()")
    from fusedsl.interop.dask.executor import DaskDryRun

    return DaskDryRun(driver)
