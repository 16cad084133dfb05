"""NumPy arrays as users have them: in Fortran order, byte-swapped, packed, unaligned or mapped."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.compare import assert_same, normal

import fusedsl
from fusedsl import fuse

X = normal(12, 40)


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


def packed(x, order="="):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype.newbyteorder(order))])
    records["value"] = x
    return records["value"]


def unaligned(x):
    array = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    array[...] = x
    return array


LAYOUTS = [np.asfortranarray, swapped, packed, unaligned, lambda x: packed(x, ">")[::-1].T]
layouts = pytest.mark.parametrize(
    "lay_out", LAYOUTS, ids=["fortran", "swapped", "packed", "unaligned", "all"]
)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@layouts
def test_results_are_those_of_a_clean_array_from_one_kernel(lay_out):
    f, x = fuse(softmax, strict=True), lay_out(X)
    for _ in range(3):
        assert_same(f(x), softmax(np.array(x, np.float32, order="C")))
    assert len(f.plan(x).kernels) == 1 and f.cache_info().traces == 1


@pytest.mark.parametrize("lay_out", [swapped, packed, unaligned])
@pytest.mark.parametrize("dtype", ["i2", "u8", "f2", "c16"])
def test_types(lay_out, dtype):
    x = (np.arange(50) * 3).astype(dtype)
    assert_same(fuse(lambda x: x + x[::-1], strict=True)(lay_out(x)), x + x[::-1], exact=True)


@layouts
def test_updates_land_in_the_argument_and_views_are_views(lay_out):
    def step(x):
        x[1:] += x[:-1]
        return x, x[2:, ::2].T

    f, x = fuse(step, strict=True), lay_out(X.copy())
    want = np.array(x, np.float32)
    for _ in range(3):
        (same, view), (_, wanted_view) = f(x), step(want)
        assert_array_equal(x, want)
        assert_array_equal(view, wanted_view)
        assert same is x and view.dtype == x.dtype and np.shares_memory(view, x)
    assert f.cache_info().traces == 1


def test_a_large_unaligned_array_is_updated_in_place():
    x, y = unaligned(np.ones(1 << 23)), np.arange(float(1 << 23))
    fuse(lambda x, y: np.multiply(y, 2, out=x))(x, y)
    assert_array_equal(x, y * 2)


@layouts
def test_arguments_that_overlap_see_each_others_writes(lay_out):
    def step(a, b):
        a += 1
        b *= 2
        return a + b

    f = fuse(step)
    f(X[1:].copy(), X[:-1].copy())
    for _ in range(2):
        x, want = lay_out(X.copy()), lay_out(X.copy())
        assert_array_equal(f(x[1:], x[:-1]), step(want[1:], want[:-1]))
        assert_array_equal(x, want)


def test_both_byte_orders_of_one_memory():
    def step(a, b):
        a += 1
        return b + 0

    x = np.arange(9, dtype="u2")
    assert_array_equal(fuse(step)(x, x.view(">u2")), np.arange(1, 10, dtype="u2").byteswap())


def test_fields_of_one_record_array_fuse_and_leave_their_neighbours_alone():
    @fuse(strict=True)
    def advance(position, velocity):
        velocity *= 0.5
        position += velocity

    records = np.ones(30, [("kind", "u1"), ("position", "f8"), ("velocity", ">f4")])
    for _ in range(2):
        advance(records["position"], records["velocity"])
    assert set(records.tolist()) == {(1, 1.75, 0.25)}
    assert advance.cache_info().traces == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.byteswap().view(x.dtype.newbyteorder()) * 2,
        lambda x: x.view(np.dtype("f4")).view("u4") + 1,
        lambda x: (x.dtype.str, x[1:].dtype.isnative, x[0, 0].dtype.isnative, x.tobytes()),
        lambda x: np.add(np.asarray(x), 1, out=np.asarray(x)) + 0,
        lambda x: np.add(y := np.asarray(x, np.float32), 1, out=y) + x,
        lambda x: np.add(y := x.astype(np.float32, copy=False), 1, out=y) + x,
        lambda x: (x * 2).astype(x.dtype) + 0,
        lambda x: (x @ x.T, np.sort(x) + 0, x[x > 0].sum(), x[3, 4], x.reshape(-1) * x.strides[0]),
        lambda x: np.put(x, [0], 7) or x + 0,
    ],
)
@pytest.mark.parametrize("lay_out", [swapped, lambda x: packed(x, ">")], ids=["swapped", "packed"])
def test_the_body_sees_the_true_type_and_strides(function, lay_out):
    x, want = lay_out(X), lay_out(X)
    assert_same(fuse(function)(x), function(want))
    assert_array_equal(x, want)


def test_a_captured_array_is_read_afresh_and_uploaded(device):
    table = swapped(X)
    f, x = fuse(lambda x: x + table), X if device == "cpu" else fusedsl.to_device(X)
    for _ in range(2):
        table += 1
        assert_array_equal(np.asarray(f(x)), X + table)
    assert f.cache_info().traces == 1


@pytest.fixture
def path(tmp_path):
    np.arange(1 << 20, dtype=np.float32).tofile(tmp_path / "data")
    return tmp_path / "data"


def test_a_read_only_map_is_neither_copied_nor_written(path):
    mapped, f = np.memmap(path, np.float32, "r"), fuse(lambda x: (x * 2).max(), strict=True)
    f(mapped)
    tracemalloc.start()
    result, (_, peak) = f(mapped), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result == 2 * (mapped.size - 1) and peak < mapped.nbytes / 10
    assert type(fuse(lambda x: x * 2)(mapped)) is np.ndarray
    with pytest.raises(ValueError, match="read-only"):
        fuse(lambda x: np.add(x, 1, out=x))(mapped)


@pytest.mark.parametrize("dtype", ["<f4", ">u4"])
def test_writes_to_a_map_reach_its_file(path, dtype):
    @fuse
    def clear(x):
        x[:3] = 5
        x.flush()
        return x, x[1:]

    mapped = np.memmap(path, dtype, "r+")
    same, view = clear(mapped)
    assert same is mapped and type(view) is np.memmap and view.filename == mapped.filename
    assert np.fromfile(path, dtype, 3).tolist() == [5, 5, 5]


def test_pandas_runs_as_it_is():
    series = pytest.importorskip("pandas").Series([1.0, np.nan, 3.0])
    assert fuse(lambda x: x - x.mean())(series).equals(series - 2)
