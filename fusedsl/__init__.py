"""Fuse ordinary NumPy functions into GPU and CPU kernels."""

from fusedsl.errors import DeviceMismatchError, FusionError, FusionWarning
from fusedsl.function import fuse
from fusedsl.runtime.arrays import spec
from fusedsl.runtime.cuda.array import DeviceArray, to_device
from fusedsl.runtime.cuda.streams import stream
from fusedsl.runtime.pools import empty_pools

__all__ = [
    "DeviceArray",
    "DeviceMismatchError",
    "FusionError",
    "FusionWarning",
    "empty_pools",
    "fuse",
    "spec",
    "stream",
    "to_device",
]
