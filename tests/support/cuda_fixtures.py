"""Streams, another library's arrays, and a record of driver calls."""

from collections import Counter

import numpy as np
import pytest

import fusedsl
from fusedsl.backends.cuda import cupy_calls
from fusedsl.runtime.cuda.driver import check, device_count, gpu_at
from support import cupy_stand_in


@pytest.fixture
def gpu():
    return gpu_at(0)


@pytest.fixture
def second_gpu():
    if device_count() < 2:
        pytest.skip("needs two GPUs")
    return gpu_at(1)


@pytest.fixture
def new_stream(gpu):
    """Makes streams that nothing orders with the default one."""

    def make(on=gpu):
        with on.current():
            return int(check(on.api.cuStreamCreate(on.api.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    return make


@pytest.fixture(params=["stand-in", "real"])
def cupy(request, monkeypatch):
    monkeypatch.setattr(cupy_calls, "module", cupy_calls.module.__wrapped__)
    return pytest.importorskip("cupy") if request.param == "real" else cupy_stand_in.install(monkeypatch)


class Foreign:
    """Another library's array of int32 zeros, whose work is all on one stream."""

    def __init__(self, gpu, stream, size=64):
        self._gpu, self._stream, self._size = gpu, stream, size
        self._memory = fusedsl.to_device(np.zeros(size, np.int32))
        self._memory.copy_to_host()
        self.__cuda_array_interface__ = self._memory.__cuda_array_interface__ | {"stream": stream}

    def fill(self, value):
        with self._gpu.current():
            check(self._gpu.api.cuMemsetD32Async(self._memory.pointer, value, self._size, self._stream))

    def read(self):
        host = np.empty(self._size, np.int32)
        with self._gpu.current():
            check(
                self._gpu.api.cuMemcpyDtoHAsync(
                    host.ctypes.data, self._memory.pointer, host.nbytes, self._stream
                )
            )
        return host


@pytest.fixture
def foreign(gpu):
    return lambda stream=1: Foreign(gpu, stream)


class Recorder:
    def __init__(self, api):
        self._api, self.calls, self.replies = api, Counter(), {}

    def __getattr__(self, name):
        if name.startswith("cu"):
            self.calls[name] += 1
        if self.replies.get(name):
            return lambda *args: self.replies[name].pop(0)
        return getattr(self._api, name)


@pytest.fixture
def driver(gpu, monkeypatch):
    """Counts GPU 0's driver calls in `.calls`. Replies listed in `.replies` are given in their place."""
    monkeypatch.setattr(gpu, "api", Recorder(gpu.api))
    return gpu.api
