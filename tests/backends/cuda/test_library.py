"""Calls with no fusion rule, as they run where CuPy is absent."""

import warnings

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fusedsl import DeviceArray, to_device
from fusedsl.backends.cuda import cupy_calls, matmul
from fusedsl.backends.cuda.library import call_library
from fusedsl.errors import FusionWarning

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fusedsl.errors.FusionWarning")]


@pytest.fixture(autouse=True)
def without_cupy(monkeypatch):
    monkeypatch.setattr(cupy_calls, "_counterpart", lambda function: None)


def run(function, *args, **kwargs):
    return call_library(function, args, kwargs, "cuda:0", function.__name__, set())


def whole_numbers(shape, dtype="float32", high=9):
    """Their products and sums are exact, so results can be compared for equality."""
    return np.random.default_rng(sum(shape)).integers(-high, high, shape).astype(dtype)


def check_product(function, left, right, view_left=lambda a: a, view_right=lambda a: a):
    result = run(function, view_left(to_device(left)), view_right(to_device(right)))
    assert result.__cuda_array_interface__["strides"] is None
    assert_array_equal(result.copy_to_host(), function(view_left(left), view_right(right)), strict=True)


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (np.matmul, (65, 17), (17, 130)),
        (np.matmul, (64, 16), (16, 64)),
        (np.matmul, (2, 1, 9, 5), (3, 5, 7)),
        (np.dot, (2, 9, 5), (3, 5, 7)),
        (np.matmul, (300,), (300,)),
        (np.dot, (40, 300), (300,)),
        (np.matmul, (30,), (2, 30, 40)),
        (np.matmul, (1, 1), (1, 1)),
        (np.matmul, (5, 0), (0, 6)),
        (np.matmul, (0, 5, 3), (1, 3, 6)),
    ],
)
def test_product_shapes(function, left, right):
    check_product(function, whole_numbers(left), whole_numbers(right))


def test_product_strides():
    left, right = whole_numbers((40, 70)), whole_numbers((66, 40))
    check_product(np.matmul, left, right, lambda a: a.T, lambda a: a.T)
    check_product(np.matmul, left, right, lambda a: a[::-1, 3:69], lambda a: a[::-1, 1::3])


def test_product_with_large_tiles(monkeypatch):
    monkeypatch.setattr(matmul, "_SMALL_SIDE", matmul._LARGE_SIDE)
    check_product(np.matmul, whole_numbers((130, 19)), whole_numbers((19, 131)))


@pytest.mark.parametrize(
    ("left", "right"), [("i1", "i1"), ("?", "?"), ("f2", "f2"), ("i4", "f4"), (ml_dtypes.bfloat16, "f4")]
)
def test_product_types(left, right):
    check_product(np.matmul, whole_numbers((9, 20), left), whole_numbers((20, 7), right))


def test_infinities_stay_in_their_rows():
    left = np.ones((6, 5), np.float32)
    left[2, 4] = np.inf
    with np.errstate(invalid="ignore"):
        check_product(np.matmul, left, np.ones((5, 6), np.float32))


def test_a_host_operand_is_uploaded():
    left = whole_numbers((9, 5))
    assert_array_equal(run(np.matmul, to_device(left), left.T).copy_to_host(), left @ left.T)


@pytest.mark.parametrize(("left", "right"), [((3, 4), (5, 6)), ((2, 3, 4), (3, 4, 5)), ((), (3,))])
def test_operands_that_do_not_fit_raise_numpys_error(left, right):
    with pytest.raises(ValueError, match=r"matmul|broadcast"):
        run(np.matmul, to_device(np.ones(left)), to_device(np.ones(right)))


def test_other_calls_go_by_way_of_the_host_with_one_warning():
    matrix = np.array([[2.0, 1.0], [1.0, 3.0]])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        call = np.linalg.eigh, [], {"a": to_device(matrix)}, "cuda:0", "eigh", set()
        results = [call_library(*call) for _ in range(2)]
    assert [(warning.category, "eigh" in str(warning.message)) for warning in seen] == [(FusionWarning, True)]
    assert_allclose(results[1].eigenvectors.copy_to_host(), np.linalg.eigh(matrix).eigenvectors)
    with pytest.warns(FusionWarning, match="eigh"):
        call_library(np.linalg.eigh, [to_device(matrix)], {}, "cuda:0", "eigh", warned_about=set())


def test_nested_arguments_and_scalar_results():
    array = to_device(np.arange(3.0))
    with pytest.warns(FusionWarning):
        joined = run(np.concatenate, [array, np.ones(1), array[::-1]])
        median, is_equal = run(np.median, joined), run(np.array_equal, array, array)
    assert_array_equal(joined.copy_to_host(), [0, 1, 2, 1, 2, 1, 0])
    assert (type(median), median.shape, median.item()) == (DeviceArray, (), 1)
    assert is_equal is True
