"""Outside a fused function, a DeviceArray computes as an ndarray does, on the device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fusedsl import DeviceArray, fuse, to_device
from fusedsl.api import device_methods

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fusedsl.errors.FusionWarning")]

X = np.linspace(0.5, 3, 12, dtype=np.float32).reshape(3, 4)

EXPRESSIONS = """
    a * 2; 1 - a; a / a[0]; -a; a > 1; a == a.T.T; a @ a.T; a**2; 2**a; divmod(a, 0.7)[1]; ~(a < 2) & (a != 3)
    a.sum(); a.mean(axis=0, keepdims=True); a.argmax(1); a.astype(np.int32); a.reshape(2, -1); a.mT; a.real
    a[a.argmin(1) + 1, [0, 1, 3]]; a[:, np.array([2, 0])]; np.exp(a); np.add.reduce(a); np.float32(2) * a
    np.where(a > 1, a, 0); np.concatenate([a, a * 2], axis=1); np.linalg.norm(a); np.zeros_like(a)
"""


@pytest.mark.parametrize("text", [each.strip() for each in EXPRESSIONS.strip().replace("\n", ";").split(";")])
def test_an_expression_stays_on_the_device(text):
    got, want = (eval(text, {"np": np, "a": each}) for each in (to_device(X), X))
    assert type(got) is DeviceArray
    assert_allclose(got.copy_to_host(), want, rtol=1e-6, strict=True)


def test_updates_reach_the_arrays_memory():
    def update(a):
        row = a[1]
        a += 1
        a[0] = 5
        a[2, ::2] = np.float32([7, 8])
        a[a > 7] = -1
        row *= X[0]
        np.multiply(a, 2, out=a)
        a.reshape(-1)[:2].fill(3)
        return a

    on_device = to_device(X)
    assert update(on_device) is on_device
    assert_array_equal(on_device.copy_to_host(), update(X.copy()))


def test_a_square_is_exact_and_an_op_is_traced_once():
    a = to_device(X)
    assert_array_equal((a**2).copy_to_host(), X * X)
    fused = device_methods._fused(np.hypot)
    fused.cache_clear()
    for number in (1.5, 2.5, 3.5):
        np.hypot(a, number)
    assert (fused.cache_info().traces, fused.cache_info().hits) == (1, 2)


def test_beside_a_host_array_the_result_is_on_the_host():
    a, total = to_device(X), X.copy()
    total += a
    for got in (a + X, X + a, total, np.add(a, X), np.concatenate([a, X])[3:] * 2):
        assert type(got) is np.ndarray
        assert_array_equal(got, 2 * X)
    assert np.allclose(a, X) is True


def test_errors_are_numpys_and_arrays_still_hash():
    a = to_device(X)
    with pytest.raises(ValueError, match="broadcast"):
        a + a.T
    with pytest.raises(IndexError):
        a[[7]]
    with pytest.raises(TypeError):
        a + "text"
    assert {a: 1}[a] == 1 and np.shape(a) == (3, 4) and a.tolist() == X.tolist()


def test_a_captured_array_computes_inside_a_fused_function():
    table = to_device(X)
    f = fuse(lambda x: table * 2 + x)
    assert_array_equal(f(table).copy_to_host(), 3 * X)
    assert len(f.plan(table).kernels) == 1
