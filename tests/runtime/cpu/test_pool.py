"""Pooled arrays are ordinary ones, and the pool stays within its bounds."""

import gc
import pickle

import numpy as np
import pytest

from fusedsl.backends import backend_for
from fusedsl.codegen.cpu.support.entry import POOLED_BYTES
from fusedsl.runtime.cpu import native
from fusedsl.runtime.launching import Allocation

MEGABYTE = 1 << 20


def empty(size, zeroed=False):
    return backend_for("cpu").empty(Allocation((size,), (1,), np.dtype("uint8"), zeroed))


@pytest.fixture(autouse=True)
def start_with_an_empty_pool():
    gc.collect()
    native.empty_pool()


@pytest.mark.parametrize("rows", [0, 3, 100_000])
def test_arrays_have_the_layout_asked_for(rows):
    array = backend_for("cpu").empty(Allocation((rows, 5), (4, 4 * rows), np.dtype("float32"), zeroed=True))
    assert (type(array), array.shape, array.base) == (np.ndarray, (rows, 5), None)
    assert array.flags.f_contiguous and array.flags.owndata and not array.any()


def test_a_dead_array_is_reused_and_zeroed_on_request():
    first = empty(MEGABYTE)
    address = first.ctypes.data
    first.fill(7)
    del first
    assert native.idle_bytes() == MEGABYTE
    second = empty(MEGABYTE - 100, zeroed=True)
    assert second.ctypes.data == address and address % 4096 == 0 and not second.any()
    assert native.idle_bytes() == 0


@pytest.mark.parametrize("hold", [lambda a: a[5:][::2], memoryview, lambda a: a.flat, np.from_dlpack])
def test_memory_is_not_reused_while_anything_refers_to_it(hold):
    holder = hold(empty(MEGABYTE, zeroed=True))
    native.empty_pool()
    empty(MEGABYTE).fill(1)
    assert not np.asarray(holder).any()


def test_a_much_larger_block_is_not_handed_out():
    empty(8 * MEGABYTE)
    small = empty(MEGABYTE)
    assert small.size and native.idle_bytes() == 8 * MEGABYTE


def test_a_pooled_array_resizes_and_pickles():
    array = empty(MEGABYTE)
    array.fill(3)
    array.resize(3 * MEGABYTE, refcheck=False)
    assert array.sum() == 3 * MEGABYTE
    array.resize(4, refcheck=False)
    assert pickle.loads(pickle.dumps(array)).tolist() == [3] * 4


def test_the_pool_is_bounded_in_bytes_and_in_blocks():
    runtime = native.runtime()
    blocks = [empty(POOLED_BYTES) for _ in range(200)]
    blocks.clear()
    assert 0 < native.idle_bytes() <= 64 * POOLED_BYTES
    runtime.limit_pool(10 * MEGABYTE)
    try:
        for megabytes in [*range(1, 15), 4, 4]:
            empty(megabytes * MEGABYTE)
            assert 0 < native.idle_bytes() <= 10 * MEGABYTE
    finally:
        runtime.limit_pool(native.default_pool_limit())
    native.empty_pool()
    assert native.idle_bytes() == 0


def test_numpy_keeps_its_own_allocator():
    assert empty(MEGABYTE).size
    assert np._core.multiarray.get_handler_name(np.empty(MEGABYTE)) == "default_allocator"
