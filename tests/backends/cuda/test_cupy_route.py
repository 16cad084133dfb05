"""Library calls through CuPy, which must answer as NumPy's do."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusedsl
from fusedsl import fuse, to_device
from fusedsl.backends.cuda.library import call_library
from fusedsl.errors import FusionWarning

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::fusedsl.errors.FusionWarning", "error:ExternalStream"),
]

MATRIX = np.array([[4.0, 1.0, 0.5], [1.0, 3.0, -2.0], [0.5, -2.0, 6.0]])


def run(function, *args):
    return call_library(function, args, {}, "cuda:0", function.__name__, set())


@pytest.mark.parametrize("function", [np.matmul, np.linalg.solve])
def test_cupy_gets_device_and_host_operands(cupy, function):
    assert_allclose(
        run(function, to_device(MATRIX).T, MATRIX).copy_to_host(), function(MATRIX.T, MATRIX), atol=1e-14
    )


def test_a_result_never_shares_an_arguments_memory(cupy):
    array = to_device(MATRIX)
    result = run(np.atleast_1d, array)
    assert result.pointer != array.pointer
    assert_array_equal(result.copy_to_host(), MATRIX)


def test_what_cupy_lacks_goes_by_way_of_the_host(cupy):
    days = np.array(["2024-01-05", "2024-01-06"], "M8[D]")
    with pytest.warns(FusionWarning, match="CuPy cannot"):
        assert_array_equal(run(np.is_busday, to_device(days)).copy_to_host(), [True, False])
    with pytest.warns(FusionWarning, match="CuPy cannot"):
        hazen = fuse(lambda a: np.percentile(a, 30.0, method="hazen"))(cupy.asarray(MATRIX))
    assert_allclose(hazen.get(), np.percentile(MATRIX, 30.0, method="hazen"))


CALLS = {
    "percentile of NaN": lambda a: np.percentile(np.where(a == 6, np.nan, a), 50.0, axis=1),
    "named tuples": lambda a: np.linalg.eigh(a).eigenvalues + np.linalg.slogdet(a).logabsdet,
    "more named tuples": lambda a: np.linalg.svd(a).S + np.abs(np.linalg.qr(a).R),
    "lexsort of a tuple": lambda a: np.lexsort((a[0], a[1])),
    "isin a list": lambda a: np.isin(a, [1.0, 3.0]),
    "digitize by a list": lambda a: np.digitize(a, bins=[-0.1, 0.7, 3.0]),
    "a kind of sort": lambda a: np.sort(a, kind="mergesort"),
    "a sort in Fortran order": lambda a: np.sort(a[:, :2].T, 0),
    "a transform in Fortran order": lambda a: np.fft.fft(a[:, :2].T),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls_answer_as_numpys_do(cupy, name):
    got, want = fuse(CALLS[name])(cupy.asarray(MATRIX)), CALLS[name](MATRIX)
    assert type(got) is cupy.ndarray
    assert_allclose(got.get(), want, atol=1e-12, strict=True)


def test_a_singular_matrix_raises(cupy):
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        fuse(lambda a: np.linalg.inv(a))(cupy.asarray(np.ones((3, 3))))


def test_a_result_in_another_order_is_not_made_on_the_host(cupy, monkeypatch):
    sort, x = fuse(lambda a: np.sort(a.T)), to_device(MATRIX[:2])
    monkeypatch.setattr("fusedsl.backends.cuda.backend.CudaBackend.download", None)
    result = sort(x)
    assert result.strides == np.sort(MATRIX[:2].T).strides
    assert_array_equal(result.copy_to_host(), np.sort(MATRIX[:2].T))


def test_a_result_keeps_its_stream_alive(cupy):
    from numba import cuda

    x, stream = to_device(MATRIX), cuda.stream()
    with fusedsl.stream(stream):
        result = fuse(lambda a: np.sort(a))(x)
    alive = weakref.ref(stream)
    del stream
    fusedsl.empty_pools(), gc.collect()
    assert result.stream == int(alive())
    assert_array_equal(result.copy_to_host(), np.sort(MATRIX))
