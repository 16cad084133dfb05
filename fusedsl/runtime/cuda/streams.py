"""Which stream a call runs on.

Each array has one stream, fixed for its life, that covers all pending work on it. A launch on any
other stream first waits for that one, and then holds it back until the launch has run.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from fusedsl.runtime.cuda.driver import LEGACY_STREAM, api, check, made_current

_PER_THREAD_STREAM = 2


class Stream(NamedTuple):
    handle: int
    owner: object  # the caller's stream object, which must outlive the arrays made on it


DEFAULT = Stream(LEGACY_STREAM, None)


class _Chosen(threading.local):
    by_device: Mapping[int, Stream] = {}


chosen = _Chosen()


def current_stream(index: int) -> Stream:
    return chosen.by_device.get(index, DEFAULT)


def shareable(handle: int | None) -> int:
    """A handle that is ordered with `handle` in both directions, and means the same in every thread.

    The legacy stream is that for the default streams. It also stands in for "no stream", which
    some libraries report while their work on a default stream is still pending.
    """
    return LEGACY_STREAM if handle is None or handle <= _PER_THREAD_STREAM else handle


@contextmanager
def stream(s: Any) -> Iterator[None]:
    """Queue this thread's fused calls on `s`, and give their results that stream.

    `s` is a stream of numba, cuda.core, CuPy or PyTorch, or a raw handle, which must then outlive
    the results. It applies to its own GPU only. None means the default stream, on every GPU.
    """
    handle, before = shareable(handle_of(s)), chosen.by_device
    inside = {} if handle == LEGACY_STREAM else {**before, _device_of(handle): Stream(handle, s)}
    try:
        chosen.by_device = inside
        yield
    finally:
        chosen.by_device = before


def handle_of(s: Any) -> int | None:
    if s is None:
        return None
    if hasattr(s, "__cuda_stream__"):
        return int(s.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):  # older PyTorch and CuPy
        if hasattr(s, attribute):
            return int(getattr(s, attribute))
    if type(s).__name__ in ("CUstream", "cudaStream_t") or (type(s) is int and s >= 0):
        return int(s)
    raise TypeError(f"expected a CUDA stream or its handle, not {s!r}")


def _device_of(handle: int) -> int:
    driver = api()
    with made_current(driver, check(driver.cuStreamGetCtx(handle))):
        return int(check(driver.cuCtxGetDevice()))
