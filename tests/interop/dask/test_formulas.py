"""Fused functions on Dask arrays give NumPy's values, lazily, from few tasks."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest
from support.compare import Reference, assert_same, normal
from support.lazy import check, computed, nothing_computed
from tracing.rules.snippets import _outcome, function_of, lines_of, variables

from fusedsl import fuse
from fusedsl.interop.dask import handover, recipe

ROWS, TILES, RAGGED = (4, -1), (4, 4), ((1, 0, 7, 4), (3, 7))


def lazy(*shape, chunks, dtype=np.float64, seed=0):
    return da.from_array(normal(*shape, dtype=dtype, seed=seed), chunks)


def layer_norm(x, gain, shift):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + shift


@pytest.fixture
def fused_tasks(monkeypatch):
    """Grows by one for each fused task that runs."""
    runs, run = [], recipe.Task.__call__
    monkeypatch.setattr(recipe.Task, "__call__", lambda self, *args: runs.append(1) or run(self, *args))
    return runs


def test_whole_rows_take_one_task_for_each_chunk():
    x = lazy(12, 10, chunks=ROWS)
    y, plan = check(layer_norm, x, normal(10), lazy(10, chunks=-1), strict=True)
    assert y.chunks == x.chunks
    assert [(segment.kind, segment.shape) for segment in plan.segments] == [("normalization", (4, 10))]
    assert sum(key[0] == y.name for key in y.dask) == 3
    assert len(y.dask) == 3 + 3 + 2  # and the chunks of the arguments


@pytest.mark.parametrize("chunks", [TILES, RAGGED, -1])
def test_any_chunks_serve(chunks):
    _, plan = check(layer_norm, lazy(12, 10, chunks=chunks), lazy(10, chunks=6), 0.5, strict=True)
    assert len(plan.segments) <= 4


def test_mean_and_variance_share_one_pass(fused_tasks):
    def statistics(x):
        return np.tanh(x).mean(0), np.tanh(x).var(0, ddof=1), np.tanh(x).max(0)

    _, plan = check(statistics, lazy(40, 3, chunks=ROWS), strict=True)
    assert len(fused_tasks) == 10 + 1  # the last one divides
    assert "merged in a tree" in plan.segments[-1].reason


def test_several_results_come_from_one_task(fused_tasks):
    results, _ = check(lambda x: {"y": x * 2, "rows": x.sum(1), "all": x.sum()}, lazy(12, 10, chunks=ROWS))
    assert len(fused_tasks) == 3
    assert all(isinstance(each, da.Array) for each in results.values())


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_each_reduction_merges(axis, dtype):
    def reductions(x):
        names = ("sum", "prod", "min", "max", "argmin", "argmax", "std")
        return [getattr(np, name)(x, axis) for name in names], (x > 2).any(axis), x.all(axis, keepdims=True)

    values = np.random.default_rng(0).integers(-1, 4, (20, 10)).astype(dtype)  # many ties
    if dtype is np.float32:
        values[[13, 5, 19], [1, 8, 1]], values[[2, 17], [3, 4]] = np.nan, (np.inf, -np.inf)
        values /= 2
    check(reductions, da.from_array(values, (2, 5)), strict=True)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e5), (np.float64, 1e13)])
def test_variance_far_from_zero_keeps_its_digits(dtype, offset):
    values = (normal(600, dtype=float) + np.linspace(0, 3, 600) + offset).astype(dtype)
    exact = (values.astype(float) - offset).var()
    got = fuse(np.var)(da.from_array(values, 20)).compute()
    assert got.dtype == dtype and abs(got - exact) < 8 * np.finfo(dtype).eps * exact


FUSED = {
    "transposes": lambda x, v: (x.T * 2 + v[:, None], x[None].swapaxes(0, 2) + 1),
    "outer": lambda x, v: v[:, None] - v * x.sum(),
    "positions": lambda x, v: x * np.arange(len(x))[:, None] + np.eye(*x.shape) + np.zeros_like(x),
    "masks": lambda x, v: (x[x > 0].mean(), np.nanstd(np.where(x > 1, np.nan, x), 0)),
    "complex": lambda x, v: ((x + 1j * v).sum(0), abs(x * 1j).var()),
    "one a row": lambda x, v: x[np.arange(len(x)), (abs(x[:, :1].sum(1)) * 2).astype(int) % 10],
    "groups": lambda x, v: (x.reshape(-1, 2, 5) - x.reshape(-1, 2, 5).mean(-1, keepdims=True)).reshape(
        x.shape
    ),
    "in rows": lambda x, v: np.concatenate([np.diff(x).cumsum(1), x[:, ::-1]], 1),
}


@pytest.mark.parametrize("name", FUSED)
def test_work_within_chunks_has_no_fallback(name, monkeypatch):
    monkeypatch.setattr(handover, "LARGEST_TABLE", 0)
    check(FUSED[name], lazy(12, 10, chunks=(5, -1)), lazy(10, chunks=-1), strict=True)


def assigned(x):
    y = np.zeros_like(x)
    y[1:-1, ::-2] = x[2:, :5] + 1
    return y * 2


HANDED = {
    "stencil": lambda x: np.exp(x[2:] - 2 * x[1:-1] + x[:-2]),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x + 1, 3, 0).mean(-1),
    "reshape": lambda x: np.tanh((x + 1).reshape(8, 15)),
    "roll": lambda x: np.roll(x * 2, 3, 0) + x,
    "scans": lambda x: np.maximum.accumulate(np.cumsum(x * x - 1, 0), 1) + 1,
    "take": lambda x: (x + 1)[[11, 0, 5]] + x[x.argmax(1)[:3], x.argmin(0)[:3] % 10].sum(),
    "product": lambda x: np.tanh((x + 1) @ x.T),
    "sort": lambda x: np.sort(x * 2, 0) - np.median(x, 1, keepdims=True) + np.percentile(x, 30),
    "fft": lambda x: abs(np.fft.rfft(x + 1, axis=0)),
    "solve": lambda x: np.linalg.solve(x[:10] + 9 * np.eye(10), x[0]) * 2,
    "update": assigned,
    "no rule": lambda x: np.tanh(np.bincount((x.ravel() > 0) * 1, minlength=2) * 0.01) + 1,
    "selection": lambda x: np.exp(x[x > 0]) + 1,
}


@pytest.mark.parametrize("name", HANDED)
def test_the_rest_goes_to_dask_and_its_neighbours_fuse(name, monkeypatch):
    monkeypatch.setattr(handover, "LARGEST_TABLE", 0)
    x = lazy(12, 10, chunks=(4, 5))
    _, plan = check(HANDED[name], x)
    assert plan.fallbacks and plan.kernels


def test_a_loop_of_reductions_does_not_compute_its_past_again():
    def settle(x, turns):
        for _ in range(turns):
            x = np.tanh(x - x.mean())
        return x

    def ops(turns):
        return sum(len(segment.ops) for segment in fuse(settle).plan(lazy(8, chunks=4), turns).segments)

    assert ops(80) < 2.5 * ops(40)


@pytest.mark.parametrize("shape", [(0, 3), ()])
def test_arrays_with_no_elements_or_no_axes(shape):
    results, _ = check(lambda x: (x + 1, x.sum(), np.sum(x * 2, 0)), lazy(*shape, chunks=2))
    assert all(isinstance(each, da.Array) for each in results)


@pytest.mark.heavy
@pytest.mark.parametrize("cut_axes", [1, 9])
@pytest.mark.parametrize(
    "cases", ["primitives", "reductions", "indexing", "shapes", "library", "elementwise"]
)
def test_each_line_that_has_rules_does_what_numpy_does(cases, cut_axes):
    def chunked(value, number):
        if not isinstance(value, np.ndarray):
            return value
        cuts = [(n - 1, 0, 1) if (axis + number) % 2 else (n + 1) // 2 for axis, n in enumerate(value.shape)]
        is_cut = [n > 1 and axis < cut_axes for axis, n in enumerate(value.shape)]
        return da.from_array(value, tuple(c if cut else -1 for c, cut in zip(cuts, is_cut, strict=True)))

    for line in lines_of(cases):
        function, names = function_of(line.removeprefix("library: ").removeprefix("numpy: "), variables())
        theirs = [variables()[name] for name in names]
        ours = [chunked(variables()[name], number) for number, name in enumerate(names)]
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            want = _outcome(function, theirs)
        if (
            line.startswith("numpy: ")
            or isinstance(want, Exception)
            or not dask.base.unpack_collections(ours)[0]
        ):
            continue
        with nothing_computed():
            got = fuse(function)(*ours)
        with np.errstate(all="ignore"):
            given = [variables()[name] for name in names]
            reference = Reference(lambda *args, line=function: (line(*args), args), *given)
            assert_same(computed((got, ours)), (want, theirs), on_host=False, reference=reference)
