"""Fuse ordinary NumPy functions into GPU and CPU kernels."""

from fusedsl import moved as _moved
from fusedsl import random
from fusedsl.api import device_methods as _device_methods
from fusedsl.api import pickling as _pickling  # noqa: F401
from fusedsl.api.function import fuse
from fusedsl.api.gradients import grad, value_and_grad, vjp
from fusedsl.errors import DeviceMismatchError, FusionError, FusionWarning
from fusedsl.exploring import methods as _methods  # noqa: F401
from fusedsl.exploring.search import explore
from fusedsl.runtime.arrays import spec
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.foreign import to_device
from fusedsl.runtime.cuda.streams import stream
from fusedsl.runtime.pools import empty_pools
from fusedsl.tracing.cut import cut

_device_methods.install()
_moved.forward_old_names()

__version__ = "0.1.0"

__all__ = [
    "DeviceArray",
    "DeviceMismatchError",
    "FusionError",
    "FusionWarning",
    "cut",
    "empty_pools",
    "explore",
    "fuse",
    "grad",
    "random",
    "spec",
    "stream",
    "to_device",
    "value_and_grad",
    "vjp",
]
