import numpy as np
import pytest

import fusedsl
from fusedsl import fuse, to_device
from fusedsl.backends import backend_for
from fusedsl.runtime.cuda.pool import block_size, pool_of
from fusedsl.runtime.launching import Allocation


def allocate(nbytes):
    return backend_for("cuda:0").empty(Allocation((nbytes,), (1,), np.dtype(np.uint8)))


@pytest.fixture
def pool(gpu):
    fusedsl.empty_pools()
    return pool_of(gpu)


def test_rounding_wastes_little():
    for nbytes in [*range(0, 20_000, 37), 10**6, 2**30, 2**30 + 1, 10**11]:
        assert max(1, nbytes) <= block_size(nbytes) <= nbytes + max(512, nbytes // 8)


@pytest.mark.gpu
def test_a_warm_call_only_launches(driver):
    from numba import cuda

    centred = fuse(lambda x: x - x.mean())
    x = cuda.to_device(np.ones(1_000_000, np.float32))
    centred(x).copy_to_host()
    centred(x)
    driver.calls.clear()
    centred(x)
    assert set(driver.calls) <= {
        "cuLaunchKernel",
        "cuCtxGetCurrent",
        "cuEventCreate",
        "cuEventRecord",
        "cuEventQuery",
    }


@pytest.mark.gpu
def test_a_block_is_reused_only_after_its_last_view_and_on_its_stream(pool, new_stream):
    view = to_device(np.zeros(100))[:10]
    pointer = view.pointer
    assert allocate(800).pointer != pointer
    del view
    with fusedsl.stream(new_stream()):
        assert allocate(800).pointer != pointer
    assert allocate(800).pointer == pointer


@pytest.mark.gpu
def test_idle_memory_stays_under_the_cap(pool, driver, monkeypatch):
    monkeypatch.setattr(pool, "cap", 1 << 20)
    for nbytes in range(10_000, 2_000_000, 50_000):
        allocate(nbytes)
        assert pool.idle_bytes <= pool.cap
    fusedsl.empty_pools()
    assert pool.idle_bytes == 0
    assert driver.calls["cuMemAlloc"] == driver.calls["cuMemFree"]


@pytest.mark.gpu
def test_out_of_memory_frees_idle_blocks_and_tries_again(pool, driver):
    allocate(1000)
    driver.replies["cuMemAlloc"] = [(driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)]
    assert allocate(5000).pointer
    assert (driver.calls["cuMemAlloc"], driver.calls["cuMemFree"]) == (3, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("nbytes", [1 << 45, 1 << 70])
def test_what_cannot_fit_is_a_memory_error(nbytes):
    with pytest.raises(MemoryError, match="cuda:0"):
        allocate(nbytes)
    assert to_device(7).item() == 7


@pytest.mark.gpu
def test_exports_to_another_stream_soon_stop_costing_driver_calls(pool, driver, new_stream):
    consumer = new_stream()
    for _ in range(2):
        driver.calls.clear()
        for _ in range(200):
            allocate(1000).__dlpack__(stream=consumer)
    assert (driver.calls["cuMemAlloc"], driver.calls["cuMemFree"]) == (0, 0)
    assert driver.calls["cuCtxSynchronize"] <= 4
