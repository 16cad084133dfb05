"""The CUDA Array Interface and DLPack, in both directions."""

import ctypes
import functools
import struct
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusedsl
from fusedsl import to_device
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array

pytestmark = pytest.mark.gpu
needs_versioned_capsules = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs versioned capsules"
)

HOST = np.arange(12, dtype=np.float32).reshape(3, 4)


def by_interface(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, base=array)


def by_dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def by_old_dlpack(array):
    return SimpleNamespace(
        __dlpack__=lambda stream: array.__dlpack__(stream=stream), __dlpack_device__=array.__dlpack_device__
    )


def test_what_counts_as_a_device_array():
    array = to_device(HOST)
    assert all(map(is_device_array, [array, by_interface(array), by_dlpack(array)]))
    assert not any(map(is_device_array, [HOST, 1.0, None, type(array), np.ndarray]))
    assert as_device_array(array) is array


def test_the_interface_is_version_3():
    array = to_device(HOST)
    assert array.__cuda_array_interface__ == {
        "shape": (3, 4),
        "strides": None,
        "typestr": "<f4",
        "data": (array.pointer, False),
        "stream": 1,
        "version": 3,
    }
    assert array.T.__cuda_array_interface__["strides"] == (4, 16)
    assert array[:0].__cuda_array_interface__["data"] == (0, False)


@pytest.mark.parametrize("route", [by_interface, by_dlpack, by_old_dlpack])
@pytest.mark.parametrize("key", [..., np.s_[::-1, 1::2], np.s_[1, 2], np.s_[:0]], ids=repr)
@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "c16"])
def test_views_cross_without_a_copy(route, key, dtype):
    array = to_device(HOST.astype(dtype))[key]
    seen = as_device_array(route(array))
    assert seen.pointer == (array.pointer if array.size else 0)
    assert_array_equal(seen.copy_to_host(), HOST.astype(dtype)[key], strict=True)


def test_cuda_core_reads_our_capsules_and_we_read_its():
    from cuda.core.utils import StridedMemoryView

    array = to_device(HOST.astype(ml_dtypes.bfloat16))[:, 1::2]
    view = StridedMemoryView.from_dlpack(array, stream_ptr=1)
    assert (view.ptr, view.shape, view.strides, view.dtype) == (array.pointer, (3, 2), (4, 2), array.dtype)
    assert_array_equal(as_device_array(view).copy_to_host(), array.copy_to_host(), strict=True)


@pytest.mark.parametrize("hold", [lambda a: a.__dlpack__(), lambda a: as_device_array(by_dlpack(a))])
def test_a_capsule_keeps_the_array_for_just_as_long_as_it_is_in_use(hold):
    array = to_device(HOST)
    holder, alive = hold(array), weakref.ref(array)
    del array
    assert alive() is not None
    del holder
    assert alive() is None


@needs_versioned_capsules
def test_read_only_survives_both_protocols():
    array = to_device(HOST)
    frozen = as_device_array(by_interface(array, data=(array.pointer, True)))
    assert not any(as_device_array(route(frozen[1:])).writeable for route in (by_interface, by_dlpack))
    with pytest.raises(BufferError):
        frozen.__dlpack__()  # An unversioned capsule has no way to say so.


def test_dlpack_keywords():
    array = to_device(HOST)
    assert array.__dlpack_device__() == (2, 0)
    copied = SimpleNamespace(
        __dlpack__=lambda **options: array.__dlpack__(copy=True, **options), __dlpack_device__=lambda: (2, 0)
    )
    assert as_device_array(copied).pointer != array.pointer
    on_host = SimpleNamespace(__dlpack__=lambda **_: array.__dlpack__(dl_device=(1, 0)))
    assert_array_equal(np.from_dlpack(on_host), HOST)
    with pytest.raises(BufferError):
        array.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="stream=0"):
        array.__dlpack__(stream=0)


def test_numba_arrays_keep_what_their_interface_loses(new_stream):
    from numba import cuda

    row = cuda.to_device(HOST[1])
    broadcast = type(row)((3, 4), (0, 4), row.dtype, gpu_data=row.gpu_data)
    assert_array_equal(as_device_array(broadcast).copy_to_host(), HOST[[1, 1, 1]])
    assert as_device_array(cuda.device_array(4, ml_dtypes.bfloat16)).dtype == ml_dtypes.bfloat16
    stream = new_stream()
    bound = (row, row, row.bind(cuda.external_stream(stream)), row.bind(cuda.default_stream()))
    assert [as_device_array(array).stream for array in bound] == [1, 1, stream, 1]


def test_a_view_of_a_numba_array_keeps_its_memory():
    from numba import cuda

    view = as_device_array(cuda.to_device(HOST)[1:])
    cuda.current_context().memory_manager.deallocations.clear()
    assert_array_equal(view.copy_to_host(), HOST[1:])


def test_the_device_is_the_pointers(second_gpu):
    array = to_device(HOST, 1)
    assert [as_device_array(route(array)).device for route in (by_interface, by_dlpack)] == ["cuda:1"] * 2


def test_interfaces_that_would_fault_are_refused():
    array = to_device(HOST)
    for changes, complaint in [
        ({"data": (array.pointer + 2, False)}, "aligned"),
        ({"strides": (16, 2)}, "aligned"),
        ({"strides": (4,)}, "no array"),
        ({"data": (0, False)}, "null"),
        ({"data": (HOST.ctypes.data, False)}, "not in GPU memory"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            as_device_array(by_interface(array, **changes))
    with pytest.raises(TypeError, match="masked"):
        as_device_array(by_interface(array, mask=array))


def fields_of(capsule):
    """A versioned capsule's header and tensor, read by the layout in dlpack.h and not by our own."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    layout = struct.Struct("IIPPQ" + "PiiiBBHPPQ")
    names = "major minor context deleter flags data device_type device_id ndim code bits lanes shape strides"
    seen = dict(
        zip([*names.split(), "offset"], layout.unpack(ctypes.string_at(address, layout.size)), strict=True)
    )
    for name in ("shape", "strides"):
        seen[name] = struct.unpack(f"{seen['ndim']}q", ctypes.string_at(seen[name], 8 * seen["ndim"]))
    return SimpleNamespace(**seen)


@needs_versioned_capsules
@pytest.mark.parametrize(
    ("dtype", "code"), [("i2", 0), ("u8", 1), ("f2", 2), (ml_dtypes.bfloat16, 4), ("c8", 5), ("?", 6)]
)
def test_a_capsule_has_the_layout_of_dlpack_h(dtype, code):
    array = to_device(HOST.astype(dtype))[::-1, 1::2]
    seen = fields_of(array.__dlpack__(max_version=(1, 9)))
    assert (seen.major, seen.flags, seen.device_type, seen.device_id) == (1, 0, 2, 0) and seen.deleter
    assert (seen.code, seen.bits, seen.lanes) == (code, 8 * array.itemsize, 1)
    assert (seen.data + seen.offset, seen.shape, seen.strides) == (array.pointer, (3, 2), (-4, 2))


@needs_versioned_capsules
def test_a_capsules_name_and_flags():
    array = to_device(HOST)
    assert all('"dltensor"' in repr(array.__dlpack__(max_version=old)) for old in (None, (0, 8)))
    export = functools.partial(array.__dlpack__, max_version=(1, 0))
    requests = [{"copy": False}, {"copy": True}, {"dl_device": (1, 0)}, {"dl_device": (2, 0), "stream": 2}]
    assert [fields_of(export(**request)).flags for request in requests] == [0, 2, 2, 0]
    array.writeable = False
    assert [fields_of(export(copy=copy, stream=-1)).flags for copy in (None, True)] == [1, 2]
    assert fields_of(array[:0].__dlpack__(max_version=(1, 0))).data == 0


def test_what_dlpack_cannot_say_is_refused():
    for host in (np.zeros(2, "M8[s]"), np.zeros(2, "i4,f4")):
        with pytest.raises(BufferError):
            to_device(host).__dlpack__()
    with pytest.raises(BufferError):
        to_device(HOST).__dlpack__(dl_device=(10, 0))
    with pytest.raises(ValueError, match="no stream on the CPU"):
        to_device(HOST).__dlpack__(dl_device=(1, 0), stream=1)


def test_a_copy_is_made_on_the_consumers_stream(foreign, new_stream):
    stream = new_stream()
    source = foreign(stream)
    array = source._memory
    source.fill(7)  # pending on the consumer's stream only
    copying = SimpleNamespace(
        __dlpack__=lambda **_: array.__dlpack__(copy=True, stream=stream), __dlpack_device__=lambda: (2, 0)
    )
    with fusedsl.stream(stream):
        assert (as_device_array(copying).copy_to_host() == 7).all()


def test_the_interface_holds_plain_python_values():
    result = fusedsl.fuse(lambda x, n: (x + 1).reshape(n, -1).T)(to_device(HOST), np.int64(2))
    interface = result.__cuda_array_interface__
    numbers = (*interface["shape"], *interface["strides"], interface["data"][0], interface["stream"])
    assert {type(number) for number in numbers} == {int} and interface["data"][1] is False
    records = np.zeros(2, "i4,f4")
    assert np.dtype(to_device(records).__cuda_array_interface__["descr"]) == records.dtype


class ArrayImpl:
    """JAX's array of bfloat16: it has no CUDA Array Interface, and its capsules cannot say read-only."""

    __module__ = "jaxlib._jax"

    def __init__(self, array, devices=1):
        self.array, self.sharding = array, SimpleNamespace(device_set=set(range(devices)))

    def __dlpack__(self, stream, max_version=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        if len(self.sharding.device_set) > 1:
            raise BufferError("__dlpack__ only supported for unsharded arrays.")
        return self.array.__dlpack_device__()

    def __array__(self, dtype=None, copy=None):
        return self.array.copy_to_host()

    def __add__(self, other):
        return np.asarray(self) + other


def test_a_jax_array_is_never_written():
    x = ArrayImpl(to_device(HOST.astype(ml_dtypes.bfloat16)))
    with pytest.raises(ValueError, match="read-only"):
        fusedsl.fuse(lambda a: np.add(a, 1, out=a))(x)
    assert_array_equal(fusedsl.fuse(lambda a: a + a)(x).copy_to_host(), 2 * HOST)


def test_a_sharded_jax_array_is_left_to_jax():
    x, f = ArrayImpl(to_device(HOST), devices=2), fusedsl.fuse(lambda a: a + 1)
    assert_array_equal(f(x), HOST + 1)
    assert "not traced" in f.plan(x).segments[0].reason
