"""Long loops are traced by the turn."""

import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from support.compare import assert_same, check, fetched, normal, placed
from support.marks import heavy_on_cuda

from fusedsl import fuse
from fusedsl.driver.pipeline import KernelExecutor
from fusedsl.runtime.cuda import replay

X = normal(20_000, dtype=float)


def smoothed(u, steps):
    for step in range(steps):
        u = (u + np.roll(u, step)) / 2 + 0.001 * step
    return u


def test_another_trip_count_compiles_nothing_and_the_plan_shows_one_turn():
    f = fuse(smoothed)
    assert_same(f(X, 20), smoothed(X, 20), exact=True)
    before = f.cache_info()
    assert_same(f(X, 300), smoothed(X, 300), exact=True)
    assert (f.cache_info().compiles, f.cache_info().traces) == (before.compiles, 1)
    plan = f.plan(X, 10**9)
    assert len(plan.segments) == 1 and [(each.turns, each.why_plain) for each in plan.loops] == [
        (10**9, None)
    ]


@pytest.mark.parametrize(
    ("step", "is_rolled"),
    [(np.sin, False), (lambda u: np.roll(u, 1, 0), True), (lambda u: np.concatenate([u, u]).max() - u, True)],
    ids=["elementwise", "roll", "concatenate"],
)
def test_a_constant_count_is_unrolled_only_where_its_turns_fuse(step, is_rolled):
    def repeated(u):
        for _ in range(60):
            u = step(u) * 0.5
        return u

    assert bool(check(repeated, X, again=False).loops) == is_rolled


def test_memory_does_not_grow_with_the_turns():
    f = fuse(smoothed)
    f(X, 20)
    tracemalloc.start()
    try:
        f(X, 2000)
        assert tracemalloc.get_traced_memory()[1] < 8 * X.nbytes
    finally:
        tracemalloc.stop()


@heavy_on_cuda
def test_a_write_to_one_row_costs_one_row(device):
    def recurrence(x):
        y = np.zeros(x.shape)
        for t in range(len(x)):
            y[t] = 0.9 * y[t - 1] + x[t]
        return y

    plan = check(recurrence, normal(40, 3000, dtype=float), device=device, kernels=2, exact=True)
    assert plan.segments[plan.loops[0].segments[0]].shape == (3000,)


def with_exits(x, limit):
    kept = []
    for at in range(60):
        try:
            x = x + 6 // (at % 7)
        except ZeroDivisionError:
            continue
        if x.max() > limit:
            break
        kept.append(x[0])
    else:
        x = -x
    return x, at, kept


def until_settled(x, limit):
    turns = 0
    while abs(x).max() * limit > 1:
        x, turns = x * 0.75, turns + 1
    return x, turns


def nested(x, limit):
    return [sum((x * i + j).max() for j in range(2)) for i in range(40)], [smoothed(x, 40) for _ in range(2)]


def raising(x, limit):
    try:
        for at in range(50):
            x += [1, 2, 3][at * 100 // limit]
    except IndexError:
        return at


@pytest.mark.parametrize("function", [with_exits, until_settled, nested, raising])
def test_each_way_through_a_loop(function):
    f = fuse(function)
    for limit in (50, 5000, 70, 1000):
        ours, theirs = X.copy(), X.copy()
        assert_same((f(ours, limit), ours), (function(theirs, limit), theirs), exact=True)


def from_an_inner_loop(x, limit):
    for outer in range(40):
        for inner in range(40):
            x = x + 1
            if outer * inner > limit:
                return x * 2, outer, inner
    return x


def from_a_with(x, limit):
    while True:
        with np.errstate(all="ignore"):
            x = x + 20
            if x[0] > limit:
                return [x - 1]


def from_a_handler(x, limit):
    for at in range(300):
        try:
            x += 1 / (limit - 10 * at)
        except ZeroDivisionError:
            return x, at
        finally:
            x *= 0.5


@pytest.mark.parametrize("function", [from_an_inner_loop, from_a_with, from_a_handler])
def test_a_loop_that_returns_from_inside_a_block_is_rolled(function):
    f = fuse(function)
    for limit in (50, 5000, 70, 1000):
        ours, theirs = X.copy(), X.copy()
        assert_same((f(ours, limit), ours), (function(theirs, limit), theirs), exact=True)
    plan = f.plan(X, 5000)
    assert plan.loops and all(each.why_plain is None for each in plan.loops)


def test_elementwise_turns_over_large_arrays_share_a_pass():
    def roots(x, steps):
        guess = x
        for step in range(1, steps, 2):
            guess = (guess + x / guess) / 2 + step * 1e-9
        return guess, step

    f, x = fuse(roots), abs(normal(140_000, dtype=float)) + 1
    for steps in (41, 20, 77):
        assert_same(f(x, steps), roots(x, steps), exact=True)
        assert f.cache_info().compiles + f.cache_info().disk_hits <= 2 <= f.cache_info().currsize


@pytest.mark.parametrize("why", ["too few elements", "shapes keep changing"])
def test_where_kernels_cannot_pay_the_loop_runs_plain(why):
    def by_element(x):
        for at in range(1, 200):
            x[at] += x[at - 1]

    def growing(x):
        for at in range(200):
            x[: 10_000 + at] *= 1.01

    f = fuse(by_element if why == "too few elements" else growing)
    plan = check(f, X, exact=True, again=False)
    assert why in plan.loops[0].why_plain and why in repr(plan) and f.cache_info().currsize < 40


@pytest.mark.parametrize(("turns", "is_rolled"), [(40, False), (60, False), (70, True), (200, True)])
def test_a_loop_of_a_fixed_count_is_one_kernel_if_it_fits_in_one(turns, is_rolled):
    def rotated(p, q):
        for _ in range(turns):
            p, q = 0.8 * p - 0.6 * q, 0.6 * p + 0.8 * q
        return p, q

    plan = check(rotated, X, X[::-1].copy(), exact=True)
    assert bool(plan.loops) == is_rolled and (is_rolled or len(plan.kernels) == 1)


def test_a_long_comprehension_may_reuse_the_name_of_a_cell():
    def f(x, rows):
        for row in rows[:2]:
            x = x + any(each is row for each in rows[:1])
        return [x * row[0] for row in rows][-1], [x + each for row in rows[:1] for each in row][-1]

    fused, rows = fuse(f), [list(range(100)), *([k] for k in range(100))]
    for _ in range(2):
        assert_same(fused(X, rows), f(X, rows), exact=True)


def test_ctrl_c_stops_an_endless_loop(ctrl_c):
    f = fuse(smoothed)
    f(X, 20)
    timer = threading.Timer(0.2, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        timer.start(), f(X, 10**12)
    assert_same(f(X, 30), smoothed(X, 30), exact=True)


def test_a_flag_that_another_thread_sets_ends_a_loop():
    flags = {"go": True}

    @fuse
    def spin(x):
        while flags["go"]:
            x = x * 1.0
        return x

    threading.Timer(1, flags.update, kwargs={"go": False}).start()
    assert_same(spin(X), X)


def rebound(u, v):
    for _ in range(110):
        u, v = (u + np.roll(v, 1)) / 2, u
    return u, v


def swapped(u, v):
    for turn in range(111):  # noqa: B007
        v[1:] = u[:-1] * 0.5 + 1
        u, v = v, u
    return u, turn


def under_two_names(u, v):
    for _ in range(110):
        u = latest = u * 0.5 + np.roll(v, 1)
    return u, latest + 1


@pytest.mark.gpu
@pytest.mark.parametrize("function", [rebound, swapped, under_two_names])
def test_a_steady_loop_is_launched_as_graphs(function, driver, monkeypatch):
    f, arrays, replays, launch = fuse(function), (X[:40], X[40:80]), [], replay.Recording.replay
    monkeypatch.setattr(replay.Recording, "replay", lambda *args: replays.append(launch(*args)))
    for _ in range(2):
        ours, theirs = placed(arrays, "cuda"), placed(arrays, "cpu")
        driver.calls.clear(), replays.clear()
        got = f(*ours)
        assert len(replays) == 4 and not driver.calls["cuStreamSynchronize"]
        assert_same(fetched((got, ours)), (function(*theirs), theirs), exact=True)


class Batches:
    """Its own iterator, which starts again at each `iter`."""

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        self.at += 1
        if self.at > 50:
            raise StopIteration
        return self.at


def reads_its_iterator(x):
    for at in (batches := Batches()):
        x = np.sin(x) + batches.at - at / 2
    return x, batches.at


def returns_from_a_block(x):
    for at in range(80):
        with np.errstate(all="ignore"):
            x = x * 0.9
            for inner in range(2):
                if at == 60:
                    return x, at, inner


def outlives_its_iterator(x):
    try:
        for _ in zip(range(50), range(51), strict=True):
            x = np.sin(x) + 1
    except ValueError:
        return x


def looks_back(x):
    peaks = []
    for _ in range(200):
        peaks.append((x := x * 0.9).max())
    return peaks[-1] - peaks[-2]


@pytest.mark.parametrize(
    "function", [reads_its_iterator, returns_from_a_block, outlives_its_iterator, looks_back]
)
def test_loops_that_a_single_turn_does_not_tell_about(function):
    assert check(function, X).complete == (function is not looks_back)


@pytest.mark.parametrize("kind", [dict.fromkeys, set])
def test_a_long_container_that_grows_in_its_own_loop_is_noticed(kind):
    @fuse
    def f(x, keys):
        for key in keys:
            x = x + key
            if key == 20:
                keys.update(kind([-1]))
        return x

    with pytest.raises(RuntimeError, match="changed size"):
        f(X, kind(range(100)))


def test_a_plan_follows_a_row_of_an_array_that_was_written():
    def eliminate(a):
        for k in range(len(a)):
            for j in range(k + 1, len(a)):
                a[j] -= a[k]

    plan = fuse(eliminate).plan(np.ones((24, 20_000)))
    assert plan.loops and not plan.reruns_body


def test_a_nest_of_short_loops_is_traced_once_at_each_depth():
    def nest(total, a):
        for i in range(2):
            for j in range(2):
                for k in range(2):
                    for _ in range(16):
                        for _ in range(4):
                            total = np.sqrt(total * a + i) + j * k - abs(a) * 0.5 + 2 * a * a
        return total

    ops = []
    with mock.patch.object(KernelExecutor, "trace", counting(KernelExecutor.trace, ops)):
        assert_same(fuse(nest)(abs(X) + 1, abs(X) + 1), nest(abs(X) + 1, abs(X) + 1))
    assert sum(ops) < 300


def counting(trace, ops):
    def counted(executor, *args):
        outcome = trace(executor, *args)
        ops.append(executor.effort.ops)
        return outcome

    return counted


def test_a_loop_of_small_products_on_views_runs_plain():
    def products(blocks):
        total = np.zeros((12, 12))
        for _ in range(200):
            total = sum((blocks[at] @ blocks[at + 1] for at in range(16)), total)
        return total

    assert check(products, normal(17, 12, 12, dtype=float), again=False).loops[0].why_plain


def test_a_row_of_a_larger_array_is_prefetched():
    double, rows = (lambda x: x * 2), normal(8, 2000, dtype=float)
    assert check(double, rows[3].copy()).segments[0].schedule.prefetch is False
    assert fuse(double).plan(rows[3]).segments[0].schedule.prefetch


def butterflies(x):
    if len(x) == 1:
        return np.array(x)
    even, odd = butterflies(x[::2]), butterflies(x[1::2])
    return np.array(
        [a + b for a, b in zip(even, odd, strict=True)] + [a - b for a, b in zip(even, odd, strict=True)]
    )


def test_a_recursion_over_single_elements_runs_plain_with_nothing_compiled():
    f, x = fuse(butterflies), normal(512)
    for _ in range(3):
        assert_same(f(x), butterflies(x), exact=True)
    assert f.cache_info().compiles + f.cache_info().disk_hits == 0
    assert "single elements" in f.plan(x).reruns_body and "single elements" in f.last_miss


def test_a_long_scalar_stretch_after_an_effect_goes_on_plain(monkeypatch):
    monkeypatch.setattr("fusedsl.tracing.capture.gate.MAX_SCALAR_OPS", 20)

    def logged(x, log):
        log.append(float(x.sum()))
        return butterflies(x * 2), [x[0] * 3, x[x > 0]]

    f, x, log = fuse(logged), normal(8, dtype=float), []
    for call in range(1, 4):
        assert_same(f(x, log), logged(x, []))
        assert len(log) == call
    assert "single elements" in f.last_miss


def test_a_loop_runs_plain_if_only_its_first_turns_gain():
    def distances(points, out):
        for i in range(len(points)):
            for j in range(len(points)):
                total = 0.0
                for k in range(points.shape[1]):
                    gap = points[i, k] - points[j, k]
                    total += gap * gap
                out[i, j] = total

    f, points, ours, numpys = fuse(distances), normal(60, 8), np.zeros((60, 60)), np.zeros((60, 60))
    f(points, ours), distances(points, numpys)
    assert_same(ours, numpys, exact=True)
    assert any(runner.why_plain for runner in f._driver.caches.loops.values())


def test_a_short_loop_of_many_library_calls_is_rolled():
    def power(a, x):
        for _ in range(30):
            x = np.tanh(a @ x)
        return x

    f, a = fuse(power), normal(200, 200, dtype=float) / 20
    assert [loop.turns for loop in f.plan(a, a).loops] == [29]
    np.testing.assert_allclose(f(a, a), power(a, a), atol=1e-12)


def test_a_rolled_loop_goes_through_a_long_dicts_items():
    def weigh(table, x):
        for name, weight in table.items():
            x = x * weight + name
        return x

    f, x = fuse(weigh), normal(50_000, dtype=float)
    for count in (100, 100, 150):
        table = {at: 0.5 + at / 1000 for at in range(count)}
        assert_same(f(table, x), weigh(table, x), exact=True)
    assert f.plan(table, x).loops[0].turns == 150


def test_a_window_that_grows_with_each_call_backs_off():
    def body(cache, x, turn):
        cache[turn] = np.sin(x)
        return cache[: turn + 1].mean(0)

    f, caches, x = fuse(body), np.zeros((2, 80, 64)), np.arange(64.0)
    for turn in range(80):
        assert_same(f(caches[0], x + turn, turn), body(caches[1], x + turn, turn))
    assert "its shapes keep changing" in f.last_miss and f.cache_info().misses < 40
