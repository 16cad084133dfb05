"""CuPy's arrays. Whoever has one has imported CuPy, so it is looked up and never imported."""

from __future__ import annotations

import sys
from typing import Any

from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.foreign import require_alignment
from fusedsl.runtime.cuda.keepalive import Loan
from fusedsl.runtime.cuda.streams import Stream
from fusedsl.runtime.kinds.kind import Kind, exportable, stream_from


class CupyArrays(Kind):
    def memory(self, array: Any) -> DeviceArray:
        # Not through its CUDA Array Interface, which names the stream of the current GPU, or none.
        index = array.device.id
        stream = self.stream(index)
        view = DeviceArray(
            array.shape,
            array.strides,
            array.dtype,
            f"cuda:{index}",
            array.data.ptr,
            stream.handle,
            Loan(array, stream),
        )
        require_alignment(view)
        return view

    def wrap(self, view: Any) -> Any:
        return sys.modules["cupy"].from_dlpack(exportable(view))

    def has_attribute(self, name: str) -> bool:
        return hasattr(sys.modules["cupy"].ndarray, name)

    def stream(self, index: int) -> Stream:
        return stream_from(sys.modules["cupy"].cuda.get_current_stream(index))


CUPY = CupyArrays()
