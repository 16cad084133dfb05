"""Stream capture: work that is recorded into a CUDA graph, to be replayed when we are not looking."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.runtime.cuda.driver import LEGACY_STREAM, Gpu, check


class Capture:
    """Keeps what a graph's kernels use for as long as the graph, or an instance of it, lives."""

    def __init__(self, gpu: Gpu, graph: Any) -> None:
        self.held: dict[int, object] = {}
        # The driver tells of the graph's end from a thread of its own, perhaps as Python exits. So it
        # is given C's `time` to call, which only writes to a word that is never freed.
        libc, api = _libc(), gpu.api
        self._end = ctypes.c_int64.from_address(libc.calloc(1, 8))
        notify = api.CUhostFn(ctypes.cast(libc.time, ctypes.c_void_p).value)
        flags = api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        with gpu.current():
            token = check(api.cuUserObjectCreate(ctypes.addressof(self._end), notify, 1, flags))
            check(
                api.cuGraphRetainUserObject(
                    graph, token, 1, api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
                )
            )

    @property
    def has_ended(self) -> bool:
        return bool(self._end.value)

    def end(self) -> None:
        """For a graph of our own, whose end we know without being told."""
        self._end.value = 1
        forget_ended()

    def hold(self, thing: object) -> None:
        self.held[id(thing)] = thing


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    return libc


_captures: dict[int, Capture] = {}  # by the driver's number


def is_capturing(gpu: Gpu, stream: int) -> bool:
    return stream != LEGACY_STREAM and bool(check(gpu.api.cuStreamIsCapturing(stream)))


def capture_on(gpu: Gpu, stream: int) -> Capture | None:
    if not is_capturing(gpu, stream):
        return None
    status, state, number, graph, *_ = gpu.api.cuStreamGetCaptureInfo(stream)
    check((status,))
    if state != gpu.api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise FusionError("an earlier error has spoilt the CUDA graph that this stream is capturing")
    forget_ended()
    return _captures.get(int(number)) or _captures.setdefault(int(number), Capture(gpu, graph))


def forget_ended() -> None:
    for number, capture in _captures.copy().items():
        if capture.has_ended:
            _captures.pop(number, None)
            capture.held.clear()


def refuse_capture(gpu: Gpu, stream: int, what: str) -> None:
    if is_capturing(gpu, stream):
        raise FusionError(f"a CUDA graph is being captured, and cannot hold {what}")


@contextmanager
def beside_captures(gpu: Gpu) -> Iterator[None]:
    """Lets this thread make calls that belong to no graph, such as allocations, while one is captured."""
    api = gpu.api
    mode = check(
        api.cuThreadExchangeStreamCaptureMode(api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    )
    try:
        with gpu.current():
            yield
    finally:
        api.cuThreadExchangeStreamCaptureMode(mode)
