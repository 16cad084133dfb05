"""Warm calls captured in CUDA graphs, through the driver."""

import gc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusedsl
from fusedsl import cut, fuse, to_device
from fusedsl.runtime.cuda.driver import check

pytestmark = pytest.mark.gpu

X = np.arange(64, dtype=np.int32)


class Graph:
    def __init__(self, gpu, stream):
        self.gpu, self.api, self.stream = gpu, gpu.api, stream

    @contextmanager
    def capturing(self):
        api = self.api
        with self.gpu.current(), fusedsl.stream(self.stream):
            check(api.cuCtxSynchronize())
            check(
                api.cuStreamBeginCapture(self.stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
            )
            try:
                yield
            finally:
                graph = check(api.cuStreamEndCapture(self.stream))
                self.instance = check(api.cuGraphInstantiate(graph, 0))
                check(api.cuGraphDestroy(graph))

    def replay(self):
        with self.gpu.current():
            check(self.api.cuCtxSynchronize())
            check(self.api.cuGraphLaunch(self.instance, self.stream))
            check(self.api.cuCtxSynchronize())


@pytest.fixture
def graph(gpu, new_stream):
    return Graph(gpu, new_stream())


@fuse
def two_kernels(x):
    return cut(2 * x) + 1


@fuse
def negate(x):
    np.negative(x, out=x)


def test_a_replay_reads_new_values_and_overwrites_no_later_result(graph):
    two_kernels(x := to_device(X))
    with graph.capturing():
        y = two_kernels(two_kernels(x))
    with fusedsl.stream(graph.stream):
        later = [two_kernels(x) for _ in range(4)]
    negate(x), fusedsl.empty_pools(), graph.replay()
    assert_array_equal(y.copy_to_host(), 3 - 4 * X)
    assert_array_equal([each.copy_to_host() for each in later], [2 * X + 1] * 4)


def test_counters_and_host_constants_hold_at_each_replay(graph):
    table = np.float32([1, 2])
    survey = fuse(lambda x: (cut(x.sum() * table) + 1, np.cumsum(x)[-1]))
    survey(x := to_device(np.ones(1 << 17, np.float32)))
    assert all(segment.schedule.split for segment in survey.plan(x).segments if segment.kind != "pointwise")
    with graph.capturing():
        totals, last = survey(x)
        survey(x)
    for sign in (1, -1, 1):
        graph.replay()
        assert_allclose(totals.copy_to_host(), sign * x.size * table + 1)
        assert float(last) == sign * x.size
        negate(x)


def test_a_graph_keeps_its_inputs_and_delays_no_other(graph, foreign):
    captured, other = foreign(graph.stream), foreign()
    two_kernels(captured).copy_to_host()
    with graph.capturing():
        y = two_kernels(captured)
    two_kernels(other).copy_to_host()
    captured, other = weakref.ref(captured), weakref.ref(other)
    fusedsl.empty_pools(), gc.collect(), graph.replay()
    assert other() is None and captured() is not None
    assert_array_equal(y.copy_to_host(), 1)


@pytest.mark.parametrize("function", [lambda x: x + 1 if x.max() > 0 else x, lambda x: x[x]])
def test_a_call_that_needs_the_host_says_so_and_leaves_the_capture_whole(function, graph):
    fused, x = fuse(function), to_device(X)
    fused(x), two_kernels(x)
    with graph.capturing():
        with pytest.raises(fusedsl.FusionError, match="CUDA graph is being captured"):
            fused(x)
        y = two_kernels(x)
    graph.replay()
    assert_array_equal(y.copy_to_host(), 2 * X + 1)
