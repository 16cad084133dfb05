"""What fusedsl asks of a library whose arrays come back as their own kind."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusedsl.runtime.cuda.array import DeviceArray, view_of
from fusedsl.runtime.cuda.streams import DEFAULT, Stream

GPU_NAMES = [f"cuda:{index}" for index in range(256)]  # to format one would be a tenth of a view's cost


class Kind:
    """In these methods `array` is the library's, and `view` is an ndarray or a DeviceArray."""

    acts_as_ndarray = True  # whether a function that is written for NumPy can take it as it is

    def refusal(self, array: Any) -> Exception | None:
        """Why the array cannot be used at this moment."""
        return None

    def memory(self, array: Any) -> Any:
        """A view of the array's memory."""
        raise NotImplementedError

    def is_lazy(self, array: Any) -> bool:
        """Whether its values differ from what its memory holds."""
        return False

    def requires_gradient(self, array: Any) -> bool:
        """Whether the library wants the gradient of what is computed from it, while it records any."""
        return False

    def cuts_gradient(self, attribute: str) -> bool:
        """Whether no gradient is meant to flow through this attribute of an array."""
        return False

    def traits(self, array: Any) -> tuple[bool, ...]:
        """What a trace depends on, beyond what the array's view shows."""
        return ()

    def require_changeable(self, array: Any) -> None:
        """Raises if the library would not let the array be written at this moment."""

    def view(self, array: Any) -> Any:
        """The array's values, which are its memory unless it is lazy. Each warm call asks for this."""
        return self.memory(array)

    def wrap(self, view: Any) -> Any:
        """The library's array for a result, ready for use on its current stream."""
        raise NotImplementedError

    def wrap_view(self, view: Any, array: Any) -> Any:
        """As `wrap`, for a view that was taken of `array`."""
        return self.wrap(view)

    def has_attribute(self, name: str) -> bool:
        raise NotImplementedError

    def note_write(self, array: Any) -> None:
        """Tell the library that a kernel has changed the array."""

    def stream(self, index: int) -> Stream:
        """The library's current stream on a GPU, with its allocator."""
        return DEFAULT


def exportable(view: DeviceArray) -> DeviceArray:
    """Neither CuPy nor PyTorch has read-only arrays, and DLPack before 1.0 refuses to carry one."""
    if not view.writeable:
        view = view_of(view, view.shape, view.strides, 0, view.dtype)
        view.writeable = True
    return view


class MemoryMaps(Kind):
    """As in NumPy, views of a map are maps, and what is computed from one is an ndarray."""

    def memory(self, array: Any) -> Any:
        return array.view(np.ndarray)

    def wrap(self, view: Any) -> Any:
        return view

    def wrap_view(self, view: Any, array: Any) -> Any:
        mapped = view.view(np.memmap)
        mapped.__array_finalize__(array)  # which gives it the file, so that `flush` works
        return mapped

    def has_attribute(self, name: str) -> bool:
        return name in ("filename", "flush", "mode", "offset")


MEMORY_MAPS = MemoryMaps()
