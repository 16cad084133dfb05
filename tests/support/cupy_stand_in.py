"""As much of CuPy as fusedsl meets, over fusedsl's own device memory. It runs where CuPy cannot."""

import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np

import fusedsl
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.foreign import as_device_array

current_streams = []


class Stream:
    def __init__(self, ptr=0):
        self.ptr = ptr

    def __enter__(self):
        current_streams.append(self)
        return self

    def __exit__(self, *error):
        current_streams.pop()


def get_current_stream(device_id=-1):
    return current_streams[-1] if current_streams else Stream()


class ndarray:
    __module__ = "cupy"

    def __init__(self, view):
        self._view, self.shape, self.strides, self.dtype = view, view.shape, view.strides, view.dtype
        self.data = SimpleNamespace(ptr=view.pointer)
        self.device = SimpleNamespace(id=int(view.device[5:]))

    def get(self):
        """Like CuPy, it waits for the current stream only."""
        fields = self.shape, self.strides, self.dtype, self._view.device, self.data.ptr
        return DeviceArray(*fields, get_current_stream().ptr or 1, self._view.owner).copy_to_host()


def from_dlpack(producer):
    capsule = producer.__dlpack__(stream=get_current_stream().ptr or 1)
    opened = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=producer.__dlpack_device__)
    return ndarray(as_device_array(opened))


def _uploaded(host):
    array = fusedsl.to_device(host)
    array.copy_to_host()
    return ndarray(array)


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


def install(monkeypatch):
    """Returns the `cupy` module."""
    from scipy import special

    def module(name, **members):
        monkeypatch.setitem(sys.modules, name, made := ModuleType(name))
        vars(made).update(members)
        return made

    names = "arange asarray exp hanning sum tanh where zeros zeros_like"
    cupy = module(
        "cupy",
        **{name: _by_way_of_host(getattr(np, name)) for name in names.split()},
        float32=np.float32,
        ndarray=ndarray,
        from_dlpack=from_dlpack,
        asnumpy=_in_cupy(lambda array: array.get()),
        get_array_module=_in_cupy(lambda *arrays: cupy if ndarray in map(type, arrays) else np),
        cuda=SimpleNamespace(
            get_current_stream=get_current_stream,
            ExternalStream=Stream,
            Device=nullcontext,
            runtime=SimpleNamespace(getDevice=lambda: 0),
        ),
    )
    twins = module("cupyx.scipy.special", erf=_by_way_of_host(special.erf))
    filters = module("cupyx.scipy.ndimage", shift=_by_way_of_host(lambda x, by, **_: np.roll(x, by)))
    module("cupyx", scipy=module("cupyx.scipy", special=twins, ndimage=filters))
    return cupy
