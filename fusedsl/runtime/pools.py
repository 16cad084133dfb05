"""The memory pools of all devices, taken together."""

from fusedsl.runtime.cuda import pool as device_pool


def empty_pools() -> None:
    """Give back the host and device memory that is pooled and not in use."""
    from fusedsl.runtime.cpu import native  # It imports LLVM.

    native.empty_pool()
    device_pool.empty_pool()
