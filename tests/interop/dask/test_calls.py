"""What surrounds the formulas: names, state, updates, breaks, options and bad input."""

import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from support.compare import Reference, assert_same, normal
from support.lazy import check, computed, nothing_computed

import fusedsl
from fusedsl import FusionError, FusionWarning, fuse
from fusedsl.interop.dask import handover

VALUES = normal(12, 6, dtype=np.float64)
SCALE = 2.0
WEIGHTS = np.ones(6)


@pytest.fixture
def x():
    return da.from_array(VALUES, (4, -1))


def scaled(x, by):
    return (x * by * SCALE * WEIGHTS).sum(0)


def test_names_are_equal_only_for_equal_work(x):
    fused = fuse(scaled)
    assert fused(x, 1.5).name == fuse(scaled)(x.copy(), 1.5).name
    numbers = [0.0, -0.0, 1, 1.5, np.nextafter(1.5, 2), np.ones(6), np.arange(6.0)]
    results = [fused(x, by) for by in numbers] + [fused(x + 1, 1.5), fused(x.rechunk(3), 1.5)]
    results.append(fused.with_options(fastmath=True)(x, 1.5))
    assert len({result.name for result in results}) == len(results)
    assert_same(list(dask.compute(*results[:7])), [scaled(VALUES, by) for by in numbers])


def test_dask_is_imported_late_and_names_hold_across_processes():
    script = """if True:
        import sys, numpy as np, fusedsl
        f = fusedsl.fuse(lambda x, w: (x * w * 3).var(0) + np.sort(x, 0))
        f.plan(np.ones((4, 2)), 2.0)
        assert "dask" not in sys.modules
        import dask.array as da
        print(f(da.ones((4, 2), chunks=2), np.arange(2)).name)
    """
    names = {subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)}
    assert len(names) == 1


def test_a_result_keeps_the_values_of_its_call(x, monkeypatch):
    fused, by = fuse(scaled), np.arange(6.0)
    monkeypatch.setitem(globals(), "WEIGHTS", np.ones(6))
    pairs = [(fused(x, by), scaled(VALUES, by))]
    by += 1
    WEIGHTS[:] = 3
    pairs.append((fused(x.rechunk(5), by), scaled(VALUES, by)))
    assert "its arrays are lazy" in fused.last_miss
    monkeypatch.setitem(globals(), "SCALE", -1.0)
    pairs.append((fused(x, by), scaled(VALUES, by)))
    for got, want in pairs:
        assert_same(got.compute(), want)


def test_a_captured_dask_array_fuses_and_is_read_afresh(x):
    other = x + 1
    fused = fuse(lambda a: np.tanh(other * a - other / len(a)), strict=True)
    for argument in (x, VALUES):
        with nothing_computed():
            got = fused(argument)
        assert_same(got.compute(), np.tanh(VALUES * other.compute() - other.compute() / 12))
        other[0] = 5


def test_what_needs_no_dask_array_is_computed_at_once(x):
    w = normal(3, 2, dtype=float)  # of the result's type, for the last bit of its sum is not fixed
    (lazy, eager, number), _ = check(lambda x, w: (x + w.sum(), (w * 2).T, len(x)), x, w)
    assert (type(lazy), type(eager), number) == (da.Array, np.ndarray, 12)


def test_updates_give_the_argument_a_new_graph(x):
    def step(weights, velocity, count):
        velocity *= 0.9
        velocity[velocity < 0] = 0
        weights[1:] -= velocity[:-1]
        count += 1
        return weights

    before, velocity = x.copy(), x * 2
    result, _ = check(step, x, velocity, np.zeros(2))
    assert result is x
    assert_same(before.compute(), VALUES)


def test_one_array_given_twice_is_updated_as_one(x):
    @fuse
    def bump(a, b):
        a += 1
        return b * 2

    check(bump, x + 0, x + 1)
    with nothing_computed():
        result = bump(x, x)
    assert_same(result.compute(), (VALUES + 1) * 2)


def test_a_store_into_a_numpy_array_computes(x):
    def store(x, out):
        out[:] = x.sum(0)

    _, plan = check(store, x, np.zeros(6), is_lazy=False)
    assert not plan.complete
    with pytest.raises(FusionError, match="stores Dask's values"):
        fuse(store, strict=True)(x, np.zeros(6))


def test_a_branch_computes_only_its_condition_and_the_body_runs_once(x):
    runs = []

    @fuse
    def clipped(x, limit):
        runs.append(1)
        y = x * 2
        norm = np.sqrt((y**2).sum())
        return y * (limit / norm) if norm > limit else y

    result = clipped(x, 1.0)
    assert isinstance(result, da.Array) and len(runs) == 1
    assert_same(result.compute(), clipped.__wrapped__(VALUES, 1.0))
    with nothing_computed():
        plan = clipped.plan(x, 1.0)
    assert not plan.complete and "needs a computed value" in plan.fallbacks[0].reason


def test_the_length_of_a_selection_is_computed_if_python_asks(x):
    check(lambda x: x[x > 0].size + x, x, is_lazy=False)


def test_arrays_of_unknown_length_mix_with_traced_values(x):
    def positives(x, by):
        running = np.cumsum(x[x > 0]) * by
        return running / x.max(), x / running.max()

    _, plan = check(positives, x.ravel(), 0.5)
    assert plan.segments[-1].kind == "pointwise"


def test_lazy_values_can_be_stored_outside(x):
    kept = {}
    fuse(lambda x: kept.update(mean=x.mean(0)))(x)
    assert_same(kept["mean"].compute(), VALUES.mean(0))


UNTRACED = {
    "unknown chunk sizes": (lambda a: a * 2 - a.mean(), lambda x: x[x[:, 0] > 0]),
    "MaskedArray": (lambda a: a * 2, lambda x: da.ma.masked_less(x, 0)),
    "datetime64": (lambda a: a - a[0], lambda x: x.astype(int).astype("M8[s]")),
    "map_blocks": (lambda a: a.map_blocks(np.cumsum, 0) + 1, lambda x: x),
    "dask.array itself": (lambda a: da.where(a > 0, a, 0), lambda x: x),
}


@pytest.mark.parametrize("reason", UNTRACED)
def test_what_cannot_be_traced_runs_as_it_is(x, reason):
    function, argument = UNTRACED[reason][0], UNTRACED[reason][1](x)
    with nothing_computed():
        assert fuse(function)(argument).name == function(argument).name
    assert reason in fuse(function).plan(argument).fallbacks[0].reason
    with pytest.raises(FusionError, match=reason):
        fuse(function, strict=True)(argument)


def test_strict_names_the_line_that_crosses_chunks(x):
    with pytest.raises(FusionError, match=r"cumsum reaches across chunks.*test_calls.py:\d+"):
        fuse(lambda x: x.cumsum(0), strict=True)(x)


def softmax(x):
    e = np.exp(x - x.max(0))
    return e / e.sum(0)


@pytest.mark.parametrize(
    ("options", "unfused"),
    [
        ({"blocklist": ["exp"]}, {"exp"}),
        ({"op_range": (0, 3)}, {"sum", "divide"}),
        ({"min_segment_size": 9}, {"max", "subtract", "exp", "sum", "divide"}),
        ({"max_segment_size": 1}, set()),
    ],
)
def test_options(x, options, unfused):
    _, plan = check(softmax, x, **options)
    assert {op for segment in plan.fallbacks for op in segment.ops} == unfused
    assert all(len(segment.ops) <= options.get("max_segment_size", 9) for segment in plan.segments)
    assert "softmax" in plan.to_html()


def test_a_schedule_is_refused(x):
    with pytest.raises(FusionError, match="schedule= does not apply"):
        fuse(softmax, schedule={0: fuse(softmax).plan(VALUES).segments[0].schedule})(x)


def test_explore_and_specs_are_refused(x):
    with pytest.raises(TypeError, match="pass it a chunk"):
        fusedsl.explore(softmax, x)
    with pytest.raises(TypeError, match="specs cannot be mixed"):
        fuse(np.add).plan(x, fusedsl.spec(6, float))


def test_errors_of_shape_come_at_the_call_and_those_of_values_later(x):
    with pytest.raises(ValueError, match="broadcast"):
        fuse(np.add)(x, np.ones(5))
    picked = fuse(lambda table, at: table[at])(np.ones(3), da.arange(6, chunks=2))
    with pytest.raises(IndexError):
        picked.compute()


@pytest.mark.parametrize(
    ("change", "error"),
    [(lambda a: a[:1], ValueError), (lambda a: a * 1j, ValueError), (np.ma.masked_invalid, TypeError)],
)
def test_chunks_that_are_not_as_declared_are_refused(x, change, error):
    with pytest.raises(error, match="a Dask array"):
        fuse(np.tanh)(x.map_blocks(change, meta=x._meta)).compute()


def test_chunks_may_be_byte_swapped_strided_or_mapped(tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    for source in (VALUES.astype(">f8"), VALUES.T.copy().T, np.load(tmp_path / "values.npy", mmap_mode="r")):
        got = fuse(softmax, strict=True)(da.from_array(source, (5, 4), asarray=False))
        assert_same(got.compute(scheduler="threads"), softmax(VALUES))


@pytest.mark.gpu
def test_chunks_on_a_gpu_stay_there(x):
    def statistics(x, gain):
        return softmax(x) * gain * WEIGHTS, x.var(0), x.argmax()

    on_gpu = x.map_blocks(fusedsl.to_device, meta=fusedsl.to_device(x._meta))
    results = fuse(statistics, strict=True)(on_gpu, fusedsl.to_device(VALUES[0]))
    assert all(type(each._meta) is type(each.compute()) is fusedsl.DeviceArray for each in results)
    reference = Reference(statistics, VALUES, VALUES[0])
    assert_same(computed(results), statistics(VALUES, VALUES[0]), on_host=False, reference=reference)
    assert {segment.device for segment in fuse(softmax).plan(on_gpu).segments} == {"cuda:0"}
    with pytest.warns(fusedsl.FusionWarning, match="by way of the host"):
        running = fuse(lambda a, b: (a + b).cumsum(0))(on_gpu, on_gpu.rechunk((5, 3)))
    assert_same(running.compute().copy_to_host(), (VALUES * 2).cumsum(0))
    with pytest.raises(fusedsl.DeviceMismatchError):
        fuse(np.add)(on_gpu, x)


def test_the_benchmark_runs_and_checks_its_results():
    script = Path(__file__).parents[3] / "benchmarks" / "chunked.py"
    command = [sys.executable, script, "--scale", "1e-4", "--chunks", "2", "--rounds", "1"]
    assert "| column_statistics | " in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.pad(x, 2, "reflect", reflect_type="odd"),
        lambda x: np.percentile(x[x > 0], 30),
        lambda x: np.var((x * 9).astype(int), 0, int),
        lambda x: np.delete(x, np.array([True, False] * 3), 1),
        lambda x: np.unique(np.where(x > 1, np.nan, np.round(x)), return_counts=True),
        lambda x: np.linalg.svd(x)[0],
        lambda x: np.polyfit(x[0], x[1], 1),
    ],
)
def test_numpy_runs_what_dask_lacks_or_answers_differently(x, function):
    with nothing_computed():
        assert not fuse(function).plan(x).complete
    with pytest.warns(FusionWarning, match="computed at once"):
        result = fuse(function)(x)
    assert_same(result, function(VALUES))


def test_counts_may_be_longer_than_their_least_length(x):
    def shares(x):
        counts = np.bincount((abs(x) * 4).astype(int).ravel(), minlength=2)
        return counts / counts.size

    assert_same(fuse(shares)(x).compute(), shares(VALUES))


def test_a_break_keeps_the_values_that_its_numpy_operands_had(x):
    edges = np.array([-9.0, 0, 9])
    counts = fuse(lambda x, edges: np.histogram(x, edges)[0])(x, edges)
    edges[1] = 1
    assert_same(counts.compute(), np.histogram(VALUES, [-9, 0, 9])[0])


class Field:
    def __init__(self, values):
        self.values = values

    def weighted(self, by):
        return self.values * by

    def step(self, by):
        self.values += self.weighted(by)


def test_dask_arrays_are_found_in_attributes_items_and_defaults(x):
    field, table, by = Field(x), {"fields": [x]}, np.arange(6.0)
    with nothing_computed():
        results = [
            fuse(Field.weighted)(field, by),
            fuse(field.weighted)(by),
            fuse(lambda by: field.weighted(by))(by),
            fuse(lambda by: table["fields"][0] * by)(by),
            fuse(lambda by, *, values=x: values * by)(by),
        ]
        fuse(Field.step)(field, 2.0)
    assert_same(list(dask.compute(*results)), [VALUES * by] * 5)
    assert_same(field.values.compute(), VALUES + VALUES * 2)


class Slotted:
    __slots__ = ("values",)


class Sized:
    def __len__(self):
        return 1


@pytest.mark.parametrize("kind", [Slotted, Sized])
def test_dask_arrays_in_less_plain_objects(x, kind):
    holder, by, fused = kind(), np.arange(6.0), fuse(Field.weighted)
    holder.values = x
    assert [each.kind for each in fused.plan(holder, by).segments] == ["pointwise"]
    assert_same(fused(holder, by).compute(), VALUES * by)


def test_arrays_of_dasks_query_planning_run_unfused():
    program = """
import dask
dask.config.set({"array.query-planning": True})
import dask.array as da, numpy as np, fusedsl
fused, x = fusedsl.fuse(lambda a: a - a.mean(0)), da.from_array(np.eye(4), chunks=2)
assert np.array_equal(fused(x).compute(), np.eye(4) - 0.25)
assert "query-planning" in repr(fused.plan(x))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
def test_a_cupy_chunk_is_scanned_by_a_kernel(cupy):
    """CuPy's `maximum` has no `accumulate`."""
    scanned = handover._running_maximum(cupy.asarray(VALUES), 1)
    assert_same(scanned.get(), np.maximum.accumulate(VALUES, 1), exact=True)


@pytest.mark.gpu
def test_running_extremes_of_cupy_chunks(x):
    cupy = pytest.importorskip("cupy")
    on_gpu = x.map_blocks(cupy.asarray, meta=cupy.asarray(x._meta))
    chunks = fuse(lambda a: np.maximum.accumulate(a * 2))(on_gpu).to_delayed().ravel()
    got = np.concatenate([chunk.get() for chunk in dask.compute(*chunks, scheduler="sync")])
    assert_same(got, np.maximum.accumulate(VALUES * 2), exact=True)
