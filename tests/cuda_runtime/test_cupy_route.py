"""Library calls through CuPy: the real one where it is installed, and a stand-in for it everywhere."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fusedsl import to_device
from fusedsl.backends.cuda import library
from fusedsl.errors import FusionWarning
from fusedsl.runtime.cuda.foreign import as_device_array

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fusedsl.errors.FusionWarning")]

MATRIX = np.array([[4.0, 1.0], [2.0, 3.0]])


class Memory:
    def __init__(self, pointer, size, owner, device):
        self.pointer, self.owner = pointer, owner


class UnownedMemory(Memory):
    pass


class StandInArray:
    def __init__(self, shape, dtype, data, strides):
        self.data = data
        self.__cuda_array_interface__ = {
            "shape": shape,
            "typestr": dtype.str,
            "data": (data.mem.pointer, False),
            "strides": strides,
            "stream": 1,
            "version": 3,
        }


def stand_in_for(function):
    def run(*arrays):
        result = to_device(function(*(as_device_array(array).copy_to_host() for array in arrays)))
        data = SimpleNamespace(mem=Memory(result.pointer, result.nbytes, result, 0))
        return StandInArray(result.shape, result.dtype, data, result.strides)

    return run


@pytest.fixture(params=["stand-in", "real"])
def cupy(request, monkeypatch):
    if request.param == "real":
        pytest.importorskip("cupy")
    else:
        cuda = SimpleNamespace(
            UnownedMemory=UnownedMemory,
            MemoryPointer=lambda memory, offset: SimpleNamespace(mem=memory),
            Device=nullcontext,
            Stream=SimpleNamespace(null=nullcontext()),
        )
        top = SimpleNamespace(
            cuda=cuda, ndarray=StandInArray, matmul=stand_in_for(np.matmul), atleast_1d=lambda a: a
        )
        monkeypatch.setitem(sys.modules, "cupy", top)
        monkeypatch.setitem(sys.modules, "cupy.linalg", SimpleNamespace(solve=stand_in_for(np.linalg.solve)))
    monkeypatch.setattr(library, "_module", library._module.__wrapped__)


def run(function, *args):
    return library.call_library(function, args, {}, "cuda:0", function.__name__, set())


@pytest.mark.parametrize("function", [np.matmul, np.linalg.solve])
def test_cupy_gets_device_and_host_operands(cupy, function):
    assert_allclose(run(function, to_device(MATRIX).T, MATRIX).copy_to_host(), function(MATRIX.T, MATRIX))


def test_a_result_never_shares_an_arguments_memory(cupy):
    array = to_device(MATRIX)
    result = run(np.atleast_1d, array)
    assert result.pointer != array.pointer
    assert_array_equal(result.copy_to_host(), MATRIX)


def test_what_cupy_lacks_goes_by_way_of_the_host(cupy):
    days = np.array(["2024-01-05", "2024-01-06"], "M8[D]")
    with pytest.warns(FusionWarning, match="CuPy cannot"):
        assert_array_equal(run(np.is_busday, to_device(days)).copy_to_host(), [True, False])
