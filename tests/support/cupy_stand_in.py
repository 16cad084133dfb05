"""As much of CuPy 14 as fusedsl meets, over fusedsl's own device memory. It runs where CuPy cannot.

Where CuPy differs from NumPy, so does this, in the same way.
"""

import sys
import weakref
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np

from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.driver import check, gpu_at
from fusedsl.runtime.cuda.foreign import as_device_array
from fusedsl.runtime.cuda.pool import Block, block_size, pool_of
from fusedsl.runtime.strides import c_strides

current_streams = []
settings = {"linalg": "ignore"}
allocated = weakref.WeakSet()


class Stream:
    def __init__(self, ptr=0):
        self.ptr = ptr

    @classmethod
    def from_external(cls, owner):
        stream = cls(owner.__cuda_stream__()[1])
        stream.owner = owner
        return stream

    def __enter__(self):
        current_streams.append(self)
        return self

    def __exit__(self, *error):
        current_streams.pop()


Stream.null = Stream()


def get_current_stream(device_id=-1):
    return current_streams[-1] if current_streams else Stream.null


class Memory:
    def __init__(self, ptr, size, owner, device_id=0):
        self.ptr, self.size, self.owner, self.device_id = ptr, size, owner, device_id


class UnownedMemory(Memory):
    pass


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def alloc(size):
    """Freed memory is reused at once, by the stream that it was allocated on."""
    block = Block(pool_of(gpu_at(0)).shelf(get_current_stream().ptr or 1, block_size(size)), None)
    allocated.add(memory := Memory(block.pointer, size, block))
    return MemoryPointer(memory, 0)


class ndarray:
    __module__ = "cupy"

    def __init__(self, shape, dtype, memptr, strides):
        self.shape, self.dtype, self.data, self.strides, self.ndim = shape, dtype, memptr, strides, len(shape)

    def get(self):
        """Like CuPy, it waits for the current stream only."""
        fields = self.shape, self.strides, self.dtype, f"cuda:{self.data.device_id}", self.data.ptr
        return DeviceArray(*fields, get_current_stream().ptr or 1, None).copy_to_host()

    def any(self, **options):
        return _uploaded(self.get().any(**options))

    def astype(self, dtype, copy=True):
        return _uploaded(self.get().astype(dtype))


def from_dlpack(producer):
    capsule = producer.__dlpack__(stream=get_current_stream().ptr or 1)
    view = as_device_array(
        SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=producer.__dlpack_device__)
    )
    return ndarray(
        view.shape, view.dtype, MemoryPointer(UnownedMemory(view.pointer, 0, view), 0), view.strides
    )


def _uploaded(host):
    if isinstance(host, tuple):
        return tuple(map(_uploaded, host))
    host, gpu, stream = np.asarray(host), gpu_at(0), get_current_stream().ptr or 1
    is_fortran = host.flags.f_contiguous and not host.flags.c_contiguous
    dense, memory = np.array(host.T if is_fortran else host, order="C"), alloc(host.nbytes)
    with gpu.current():
        check(gpu.api.cuMemcpyHtoDAsync(memory.ptr, dense.ctypes.data, host.nbytes, stream))
        check(gpu.api.cuStreamSynchronize(stream))
    return ndarray(
        host.shape, host.dtype, memory, host.strides if is_fortran else c_strides(host.shape, host.itemsize)
    )


def _by_way_of_host(function):
    def run(*args, **kwargs):
        args = [
            each.__cupy_get_ndarray__() if hasattr(each, "__cupy_get_ndarray__") else each for each in args
        ]
        if function is not np.asarray and any(isinstance(each, np.ndarray) for each in args):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        return _uploaded(
            function(*(each.get() if type(each) is ndarray else each for each in args), **kwargs)
        )

    return _in_cupy(run)


def _in_cupy(function):
    function.__module__ = "cupy"
    return type("ufunc", (), {"__call__": staticmethod(function), "__module__": "cupy"})()


def _of_arrays(function):
    def run(*arrays, **options):
        assert all(each.ndim >= 0 for each in arrays)  # which a list or a tuple has not
        return function(*arrays, **options)

    return run


def _sort(a, axis=-1, kind=None):
    if kind not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    return np.sort(a, axis)


def _percentile(a, q, axis=None, method="linear", keepdims=False):
    if method == "hazen":
        raise ValueError("'hazen' method is not yet supported.")
    return np.percentile(np.nan_to_num(a, nan=1e30), q, axis, method=method, keepdims=keepdims)


def _inv(a):
    is_ignored = settings["linalg"] == "ignore" and not np.linalg.det(a)
    return a * np.nan if is_ignored else np.linalg.inv(a)


@contextmanager
def errstate(linalg):
    before, settings["linalg"] = settings["linalg"], linalg
    try:
        yield
    finally:
        settings["linalg"] = before


def install(monkeypatch):
    """Returns the `cupy` module."""
    from scipy import special

    def module(name, **members):
        monkeypatch.setitem(sys.modules, name, made := ModuleType(name))
        vars(made).update(members)
        return made

    def on_host(**functions):
        return {name: _by_way_of_host(function) for name, function in functions.items()}

    names = "arange asarray exp hanning isnan matmul sum tanh where zeros zeros_like"
    named = {name: getattr(np.linalg, name) for name in ("eigh", "svd", "qr", "slogdet", "solve")}
    cupy = module(
        "cupy",
        **on_host(**{name: getattr(np, name) for name in names.split()}),
        **on_host(**{name: _of_arrays(getattr(np, name)) for name in ("isin", "digitize", "lexsort")}),
        **on_host(sort=_sort, percentile=_percentile),
        linalg=module("cupy.linalg", **on_host(inv=_inv, **named)),
        fft=module("cupy.fft", **on_host(fft=lambda *args, **kwargs: np.fft.fft(*args, **kwargs).copy("F"))),
        float32=np.float32,
        ndarray=ndarray,
        from_dlpack=from_dlpack,
        atleast_1d=_in_cupy(lambda array: array),
        stack=_in_cupy(lambda arrays: _uploaded(np.stack([each.get() for each in arrays]))),
        asnumpy=_in_cupy(lambda array: array.get()),
        get_array_module=_in_cupy(lambda *arrays: cupy if ndarray in map(type, arrays) else np),
        get_default_memory_pool=lambda: SimpleNamespace(
            used_bytes=lambda: sum(each.size for each in allocated)
        ),
        cuda=SimpleNamespace(
            get_current_stream=get_current_stream,
            Stream=Stream,
            Device=nullcontext,
            MemoryPointer=MemoryPointer,
            UnownedMemory=UnownedMemory,
            alloc=alloc,
            runtime=SimpleNamespace(getDevice=lambda: 0),
        ),
    )
    counterparts = module("cupyx.scipy.special", erf=_by_way_of_host(special.erf))
    filters = module("cupyx.scipy.ndimage", shift=_by_way_of_host(lambda x, by, **_: np.roll(x, by)))
    module("cupyx", errstate=errstate, scipy=module("cupyx.scipy", special=counterparts, ndimage=filters))
    return cupy
