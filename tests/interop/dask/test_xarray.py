"""Fused functions under `apply_ufunc`, and given DataArrays directly."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.base import tokenize
from support.compare import normal
from support.lazy import nothing_computed

from fusedsl import fuse


def standardised(x, gain, *, eps=0.0):
    peak = x.max(-1)
    return (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + eps) * gain, peak


@pytest.fixture
def data():
    values = normal(8, 6, 4, dtype=np.float64)
    return xr.DataArray(values, {"time": np.arange(8) * 10}, ("time", "y", "x"), attrs={"units": "K"})


def applied(function, data, **options):
    gain = xr.DataArray(np.arange(8.0), dims="time")
    dims = {"input_core_dims": [["time"], ["time"]], "output_core_dims": [["time"], []]}
    return xr.apply_ufunc(function, data, gain, kwargs={"eps": 0.5}, **dims, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"vectorize": True},
        {"dask": "allowed"},
        {"dask": "parallelized"},
        {"dask": "parallelized", "output_dtypes": [float, float]},
    ],
    ids=str,
)
def test_apply_ufunc(data, options):
    fused = fuse(standardised, strict=True)
    with nothing_computed():
        results = applied(fused, data.chunk(y=2, x=3) if "dask" in options else data, **options)
    for got, want in zip(results, applied(standardised, data), strict=True):
        assert (got.chunks is not None) == ("dask" in options)
        xr.testing.assert_allclose(got.compute(), want, rtol=1e-12)
    assert 1 <= fused.cache_info().traces <= 3


def test_dask_can_infer_meta_from_empty_arrays(data):
    lazy = data.chunk(y=2).data.map_blocks(fuse(lambda x: (x > x.sum(-1, keepdims=True)).astype(np.int8)))
    assert lazy.dtype == np.int8
    np.testing.assert_array_equal(lazy, data.values > data.values.sum(-1, keepdims=True))


def test_tokens_follow_the_function_and_not_its_caches(data):
    def scaling(by):
        return fuse(lambda x: x * by)

    fused = scaling(2.0)
    before = tokenize(fused, ensure_deterministic=True)
    fused(data.values)
    assert before == tokenize(fused) == tokenize(scaling(2.0))
    assert len({before, tokenize(scaling(3.0)), tokenize(fused.with_options(fastmath=True))}) == 3


@pytest.mark.parametrize("chunks", [None, {"y": 2}])
def test_a_data_array_gets_what_the_plain_function_gives(data, chunks):
    def anomaly(a):
        return np.tanh(a - a.mean("time")) * a.time

    data = data.chunk(chunks) if chunks else data
    with nothing_computed():
        got = fuse(anomaly)(data)
    xr.testing.assert_identical(got, anomaly(data))


def test_a_captured_data_array_does_not_stop_fusion():
    weights = xr.DataArray(np.arange(3.0))
    x = da.ones((4, 3), chunks=(2, 3))
    fused = fuse(lambda x: x * weights.mean().item() + 1)
    assert [segment.kind for segment in fused.plan(x).segments] == ["pointwise"]
    np.testing.assert_array_equal(fused(x).compute(), np.full((4, 3), 2.0))
