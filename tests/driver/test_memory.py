"""Memory stays flat, and a user's array dies with the user's last reference to it."""

import functools
import gc
import os
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.compare import assert_same, normal, placed
from support.marks import heavy_on_cuda

from fusedsl import fuse
from fusedsl.runtime.cpu import compiler
from fusedsl.runtime.cuda.driver import check, gpu_at
from fusedsl.tracing.capture import releasing

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MODEL = SimpleNamespace(weights=None)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def free_device_bytes():
    with gpu_at(0).current():
        return check(gpu_at(0).api.cuMemGetInfo())


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def raises(x):
    raise KeyError((x * 2).dtype)


def updates(x):
    x += MODEL.weights


BODIES = {
    "fused": lambda x: x * MODEL.weights,
    "a view": lambda x: x[1:],
    "an update": updates,
    "a graph break": lambda x: x * MODEL.weights if x.sum() < 99 else x,
    "a library call": lambda x: x @ MODEL.weights * x,
    "a selection": lambda x: x[x > MODEL.weights],
    "an effect": lambda x: x * np.random.default_rng(0).random(),
    "an error of the body": raises,
    "an error of shapes": lambda x: x[1:] + MODEL.weights,
    "an error of a kernel": lambda x: x[(x * 0 + 99).astype(int)],
}


@pytest.mark.filterwarnings("ignore::fusedsl.errors.FusionWarning")
@pytest.mark.parametrize("name", BODIES)
@heavy_on_cuda
def test_arrays_die_without_the_collector(name, device, no_collector):
    direct, nested = fuse(BODIES[name]), fuse(lambda tree: BODIES[name](tree["x"][0]))
    for call in [direct.plan, direct, direct, direct, *[lambda x: nested({"x": [x]})] * 2]:
        x, MODEL.weights = placed(normal(6), device), normal(6)
        references = [weakref.ref(x), weakref.ref(MODEL.weights)]
        try:
            result = call(x)
        except (KeyError, ValueError, IndexError):
            assert "error" in name
        else:
            references += [weakref.ref(result)] if hasattr(result, "shape") else []
        x = result = MODEL.weights = None
        assert not [at for at, reference in enumerate(references) if reference() is not None]


@needs_linux
@pytest.mark.parametrize(
    ("shapes", "turns"), [(40, 10), pytest.param(1000, 100, marks=pytest.mark.heavy)], ids=str
)
def test_calls_over_more_shapes_than_the_cache_holds(shapes, turns, device):
    f = fuse(lambda x, gain: x * gain + 1, cache_size=shapes // 4)
    whole = placed(normal(shapes + 2), device)
    views = [whole[: 2 + at] for at in range(shapes)]

    def in_use_after(turns):
        for turn in range(turns):
            for x in views:
                f(x, turn + 0.5)
        gc.collect()
        return np.array(
            [sys.getallocatedblocks(), resident_bytes(), device == "cuda" and free_device_bytes()]
        )

    before = in_use_after(max(2, 600 // shapes))
    objects, host_bytes, device_bytes = in_use_after(turns) - before
    assert f.cache_info().evictions > shapes * turns
    assert objects < 200 and host_bytes < 2 << 20 and device_bytes == 0


@needs_linux
def test_unloaded_cpu_kernels_leave_nothing_behind():
    code = compiler.compile_ir("define i64 @seven() { ret i64 7 }", compiler.host_target())

    def resident_after_loading(count):
        for _ in range(count):
            compiler.load(code).address("seven")
        return resident_bytes()

    before = resident_after_loading(100)
    assert resident_after_loading(1500) - before < 1500 * 2000


def test_a_large_result_of_a_library_call_comes_from_the_pool():
    x, ordered = normal(1 << 18), fuse(np.sort)
    result = ordered(x)
    np.testing.assert_array_equal(result, np.sort(x))
    names = [np._core.multiarray.get_handler_name(each) for each in (result, ordered(x[:99]), np.sort(x))]
    assert names == ["fusedsl_pool", "default_allocator", "default_allocator"]


def test_operands_that_are_stored_for_library_calls_are_not_all_kept():
    def medians(x):
        return [np.median(x * k) for k in range(1, 13)]

    x = np.arange(1 << 20, dtype=float)
    f = fuse(medians)
    assert f(x) == medians(x)
    assert max(len(segment.ops) for segment in f.plan(x).segments) <= 4


def test_many_large_scans_are_not_all_kept():
    def total(x):
        return sum(np.cumsum(x * k, 0)[::-1] for k in range(20))

    f, x = fuse(total), np.ones((1024, 1024))
    assert max(segment.ops.count("cumsum") for segment in f.plan(x).segments) <= 8
    np.testing.assert_array_equal(f(x), total(x))


class Tracker:
    """Untraced code that makes arrays, and notes how many of them are ever alive at once."""

    def __init__(self):
        self.references, self.most = [], 0

    def made(self, array):
        self.references.append(weakref.ref(array))
        self.most = max(self.most, sum(each() is not None for each in self.references))
        return array

    def untraced(self, function):
        return functools.lru_cache(0)(lambda *args: self.made(function(*args)))


def many_draws(x, make, _):
    return sum(make(k) * x for k in range(20))


def many_breaks(x, _, scale):
    for offset in (1.0, 2.0) * 10:
        x = scale(x + offset)
        x = x if x.sum() > 0 else -x
    return x


def many_views(x, _, scale):
    for offset in (1.0, 2.0) * 10:
        x = scale((x + offset)[::-1])[::-1]
        x = x if x[1:].sum() > 0 else -x
    return x


@pytest.mark.parametrize("body", [many_draws, many_breaks, many_views])
def test_a_call_frees_its_dead_arrays_and_is_still_replayed(body, monkeypatch):
    monkeypatch.setattr(releasing, "MAX_NEW_BYTES", 1 << 20)
    tracker, x, f = Tracker(), np.linspace(0, 1, 1 << 16), fuse(body)
    make, scale = tracker.untraced(lambda k: np.full(1 << 16, k + 0.5)), tracker.untraced(lambda y: y * 0.9)
    for _ in range(3):
        np.testing.assert_allclose(f(x, make, scale), body(x, make, scale))
    assert f.cache_info().traces == 1 and tracker.most <= 6


@pytest.mark.filterwarnings("ignore::fusedsl.errors.FusionWarning")
def test_a_new_branch_is_traced_after_arrays_were_freed(device, monkeypatch):
    monkeypatch.setattr(releasing, "MAX_NEW_BYTES", 0)

    def body(x, state, limits):
        for limit in limits:
            y = x * 0.5 + state.kept
            y[1:] += y[:-1]
            state.kept, size = y[::-1], y.shape[0]
            x = y / size if y.max() > limit else x - 1
            del y
        return x

    f, x = fuse(body), normal(300)
    for limits in [(0.0, 0.0, 0.0), (0.0, 0.0, 1e9), (0.0, 1e9, 0.0), (0.0, 1e9, 1e9)] * 2:
        states = [SimpleNamespace(kept=placed(x, where)) for where in (device, "cpu")]
        got, want = f(placed(x, device), states[0], limits), body(x, states[1], limits)
        assert_same(got, want, on_host=device == "cpu")
        assert_same(states[0].kept, states[1].kept, on_host=device == "cpu")
    assert f.cache_info().traces == 4
