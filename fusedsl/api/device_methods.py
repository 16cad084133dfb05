"""Gives `DeviceArray` the methods that launch kernels, which the runtime cannot make for itself."""

from __future__ import annotations

from fusedsl.runtime.cuda.array import DeviceArray


def copy(array: DeviceArray) -> DeviceArray:
    """A new array in C order, on the same device."""
    from fusedsl.backends.cuda.copies import packed  # `import fusedsl` loads no scheduler.

    return packed(array)


DeviceArray.copy = copy  # type: ignore[method-assign,assignment]
