"""Order between streams, the lives of borrowed arrays, devices and threads."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusedsl
from fusedsl import fuse, to_device
from fusedsl.runtime.cuda.driver import check
from fusedsl.runtime.cuda.keepalive import MAX_PENDING

pytestmark = pytest.mark.gpu

ONES = np.ones(64, np.int32)


@fuse
def plus(x, amount):
    return x + amount


@fuse
def increment(x):
    x += 1


def read_on(gpu, array, stream):
    host = np.empty(array.shape, array.dtype)
    with gpu.current():
        check(gpu.api.cuMemcpyDtoHAsync(host.ctypes.data, array.pointer, host.nbytes, stream))
    return host


def test_a_call_waits_for_its_input_and_holds_its_stream_back(foreign, new_stream):
    x = foreign(new_stream())
    x.fill(5)
    result = plus(x, 1)
    x.fill(100)
    x.read()
    assert_array_equal(result.copy_to_host(), 6)


def test_a_write_is_seen_on_the_arrays_own_stream(foreign, new_stream):
    x = foreign(new_stream())
    with fusedsl.stream(new_stream()):
        increment(x)
    assert_array_equal(x.read(), 1)


def test_results_name_the_chosen_stream(gpu, new_stream):
    outer, inner = new_stream(), new_stream()
    with fusedsl.stream(outer):
        first = plus(to_device(ONES), 1)
        with fusedsl.stream(SimpleNamespace(__cuda_stream__=lambda: (0, inner))):
            second = plus(first, 1)
        third = plus(second, 1)
    fourth = plus(third, 1)
    streams = [array.__cuda_array_interface__["stream"] for array in (first, second, third, fourth)]
    assert streams == [outer, inner, outer, 1]
    assert_array_equal(read_on(gpu, fourth, 1), 5)


def test_the_choice_belongs_to_one_thread(new_stream):
    x = to_device(ONES)
    with fusedsl.stream(new_stream()), ThreadPoolExecutor(1) as thread:
        assert thread.submit(plus, x, 1).result().stream == 1


def test_a_result_keeps_its_stream_alive():
    from numba import cuda

    stream = cuda.stream()
    with fusedsl.stream(stream):
        result = plus(to_device(ONES), 1)
    alive = weakref.ref(stream)
    del stream
    assert result.stream == int(alive())


@pytest.mark.parametrize("bad", ["default", 1.5, -3, True])
def test_other_objects_are_not_streams(bad):
    with pytest.raises(TypeError, match="stream"), fusedsl.stream(bad):
        pass


def test_a_dlpack_consumer_waits_for_us_and_its_memory_is_not_reused(gpu, new_stream):
    consumer, x = new_stream(), to_device(ONES)
    result, host = plus(x, 1), np.zeros(64, np.int32)
    capsule = result.__dlpack__(stream=consumer)
    with fusedsl.stream(consumer):
        taken = to_device(host)
    with gpu.current():
        check(gpu.api.cuMemcpyDtoDAsync(taken.pointer, result.pointer, result.nbytes, consumer))
    del result, capsule
    plus(x, 50).copy_to_host()
    assert_array_equal(taken.copy_to_host(), 2)


def test_a_dlpack_producer_is_told_our_stream(new_stream):
    array, ours, told = to_device(ONES), new_stream(), []

    def export(stream, **options):
        told.append(stream)
        return array.__dlpack__(stream=stream, **options)

    with fusedsl.stream(ours):
        result = plus(SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__), 1)
    assert set(told) == {ours}
    assert_array_equal(result.copy_to_host(), 2)


@pytest.mark.parametrize("calls", [1, 4])
@pytest.mark.parametrize("on_chosen_stream", [False, True])
def test_a_foreign_input_lives_until_its_kernel_has_run(
    gpu, driver, foreign, new_stream, calls, on_chosen_stream
):
    x = foreign()
    plus(x, 1).copy_to_host()
    driver.replies["cuEventQuery"] = [(gpu.api.CUresult.CUDA_ERROR_NOT_READY,)] * 100
    with fusedsl.stream(new_stream() if on_chosen_stream else None):
        results = [plus(x, 1) for _ in range(calls)]
    alive = weakref.ref(x)
    del x
    assert alive() is not None
    driver.replies.clear()
    assert_array_equal(results[-1].copy_to_host(), 1)
    assert alive() is None


def test_later_calls_return_borrowed_arrays(gpu, foreign):
    x, y = foreign(), to_device(ONES)
    plus(x, 1), plus(x, 1)
    alive = weakref.ref(x)
    del x
    for _ in range(2):
        plus(y, 1)
        with gpu.current():
            check(gpu.api.cuCtxSynchronize())
    assert alive() is None


def test_the_current_device_is_left_as_found(gpu, second_gpu, new_stream):
    def visit_both():
        before = int(check(gpu.api.cuCtxGetCurrent()))
        with fusedsl.stream(stream := new_stream(second_gpu)):
            results = [plus(to_device(ONES, index), index) for index in (0, 1)]
        assert [(r.device, r.stream, r[0].item()) for r in results] == [
            ("cuda:0", 1, 1),
            ("cuda:1", stream, 2),
        ]
        fusedsl.empty_pools()
        assert int(check(gpu.api.cuCtxGetCurrent())) == before

    for current in (gpu, second_gpu):
        with current.current():
            visit_both()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(visit_both).result()


def test_threads_do_not_mix_their_parameters(new_stream):
    def count_up(step):
        with fusedsl.stream(new_stream() if step % 2 else None):
            x = to_device(ONES)
            for _ in range(30):
                x = plus(x, step)
        return x.copy_to_host()

    with ThreadPoolExecutor(16) as threads:
        assert_array_equal([*threads.map(count_up, range(16))], 1 + 30 * np.arange(16)[:, None] * ONES)


def test_dropped_inputs_do_not_pile_up(gpu, driver, foreign):
    inputs = [foreign() for _ in range(3 * MAX_PENDING)]
    alive, ended, query = weakref.WeakSet(inputs), set(), driver._api.cuEventQuery
    # Work ends only when the host waits for it.
    driver.cuEventSynchronize = lambda event: ended.add(int(event)) or driver._api.cuEventSynchronize(event)
    driver.cuEventQuery = lambda event: (
        ended.discard(int(event)) or query(event)
        if int(event) in ended
        else (gpu.api.CUresult.CUDA_ERROR_NOT_READY,)
    )
    while inputs:
        plus(inputs.pop(), 1)
    assert MAX_PENDING <= len(alive) <= MAX_PENDING + 2


def test_a_handle_that_comes_back_waits_for_the_work_of_its_last_stream(gpu, driver, new_stream):
    """No emulator reuses a handle, so this looks at the order of the driver's calls."""
    handle, seen = new_stream(), []
    driver.cuEventRecord = lambda event, on: (
        seen.append(("record", int(event), on)) or driver._api.cuEventRecord(event, on)
    )
    driver.cuStreamWaitEvent = lambda on, event, flags: (
        seen.append(("wait", int(event), on)) or driver._api.cuStreamWaitEvent(on, event, flags)
    )
    with fusedsl.stream(handle):
        x = to_device(ONES)
    increment(x)
    (_, last, _), count = seen[-1], len(seen)
    with fusedsl.stream(handle):
        assert seen[count - 1 :] == [("record", last, handle), ("wait", last, handle)]


def test_a_download_waits_for_its_copy(driver):
    x = to_device(ONES)
    driver.calls.clear()
    x.copy_to_host()
    assert driver.calls["cuStreamSynchronize"] == 1
