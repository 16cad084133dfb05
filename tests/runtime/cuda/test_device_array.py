import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusedsl import to_device

pytestmark = pytest.mark.gpu

HOST = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f8", "c8", "c16", "M8[s]", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (7, 3)])
def test_round_trip(dtype, shape):
    host = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    array = to_device(host)
    assert (array.shape, array.dtype, array.device, array.nbytes) == (
        shape,
        host.dtype,
        "cuda:0",
        host.nbytes,
    )
    assert_array_equal(array.copy_to_host(), host, strict=True)


@pytest.mark.parametrize("host", [HOST.T, HOST[::-1, :, 1::2], HOST.astype(">f4"), [[1, 2], [3, 4]]])
def test_any_host_layout_arrives_in_c_order(host):
    array = to_device(host)
    assert array.__cuda_array_interface__["strides"] is None
    assert_array_equal(array.copy_to_host(), host)


def test_the_host_array_may_change_at_once():
    from numba import cuda

    for host in (np.empty(1000), cuda.pinned_array(1000)):
        host[:] = 1
        array = to_device(host)
        host[:] = 2
        assert_array_equal(array.copy_to_host(), 1)


@pytest.mark.parametrize(
    "key",
    [
        1,
        np.int8(-1),
        np.s_[1, 2, 3],
        np.s_[::-1],
        np.s_[..., None, 1::2],
        np.s_[:, 3:1],
        np.s_[None, 2, ::-2],
        (),
    ],
    ids=repr,
)
def test_basic_indexing_is_numpys(key):
    array = to_device(HOST)
    assert array[key].owner is array.owner
    assert_array_equal(array[key].copy_to_host(), HOST[key], strict=True)


@pytest.mark.parametrize("key", [3, (0, 0, 0, 0), [0, 3], np.array([0.5]), 1.0, (..., ...)], ids=repr)
def test_bad_indices_are_refused(key):
    with pytest.raises(IndexError):
        to_device(HOST)[key]


def test_a_sparse_view_is_packed_before_it_is_downloaded(driver):
    host = np.arange(1 << 20, dtype=np.complex64).reshape(16, -1)
    assert_array_equal(to_device(host)[::-1, 5].copy_to_host(), host[::-1, 5], strict=True)
    assert driver.calls["cuLaunchKernel"] == 1


def test_scalar_conversions():
    array = to_device(HOST)
    assert (float(array[0, 1, 2]), int(array[0, 0, 3]), array[2:, 3, 4].item()) == (7.0, 3, 59.0)
    assert (bool(array[0, 0, 0]), complex(to_device(2j)), "abc"[to_device(1)]) == (False, 2j, "b")
    assert f"{to_device(1 / 3):.2f}" == "0.33"
    for convert, error in [(float, TypeError), (bool, ValueError), (type(array).item, ValueError)]:
        with pytest.raises(error):
            convert(array)
    with pytest.raises(TypeError):
        iter(array[0, 0, 0])


def test_repr_shows_the_values_that_numpys_would():
    assert repr(to_device([1, 2])) == "DeviceArray([1, 2], shape=(2,), dtype=int64, device='cuda:0')"
    for host in (np.arange(5000.0), np.arange(7 * 3 * 90).reshape(7, 3, 90)):
        values = np.array2string(host, separator=", ", prefix="DeviceArray(")
        assert "..." in values and repr(to_device(host)).startswith(
            f"DeviceArray({values}, shape={host.shape}"
        )


@pytest.mark.parametrize("duplicate", [to_device, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_copies_have_memory_of_their_own(duplicate):
    array = to_device(HOST).T
    twin = duplicate(array)
    assert twin.owner is not array.owner
    assert_array_equal(twin.copy_to_host(), HOST.T)


def test_a_move_between_gpus(second_gpu):
    moved = to_device(to_device(HOST), "cuda:1")
    assert moved.device == "cuda:1"
    assert_array_equal(moved.copy_to_host(), HOST)


def test_bad_uploads_are_refused():
    with pytest.raises(TypeError, match="Python objects"):
        to_device([None])
    for device in (99, -1, "cpu"):
        with pytest.raises(ValueError, match="device"):
            to_device(HOST, device)
