"""Our own launches as a CUDA graph, which runs them again at the cost of one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from fusedsl.runtime.cuda.captures import capture_on
from fusedsl.runtime.cuda.driver import Gpu, check
from fusedsl.runtime.cuda.streams import stream


class Recording:
    """What `work` would launch, none of which has run yet. It is a context manager, which ends the graph.

    The caller orders each replay with the arrays that `work` used.
    """

    def __init__(self, gpu: Gpu, work: Callable[[], Any]) -> None:
        self._gpu, api = gpu, gpu.api
        with gpu.current():
            handle = int(check(api.cuStreamCreate(api.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            try:
                check(
                    api.cuStreamBeginCapture(handle, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
                )
                try:
                    self._capture = capture_on(gpu, handle)
                    with stream(handle):
                        work()
                finally:
                    ended = api.cuStreamEndCapture(handle)
                self._instance = check(api.cuGraphInstantiate(graph := check(ended), 0))
                check(api.cuGraphDestroy(graph))
            finally:
                api.cuStreamDestroy(handle)

    def replay(self, handle: int) -> None:
        with self._gpu.current():
            check(self._gpu.api.cuGraphLaunch(self._instance, handle))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Replays that are queued still run: the driver waits for them before it frees their memory."""
        with self._gpu.current():
            check(self._gpu.api.cuGraphExecDestroy(self._instance))
        assert self._capture
        self._capture.end()
