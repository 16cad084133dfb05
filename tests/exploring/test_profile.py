import functools
import threading
import time

import numpy as np
import pytest
from support.compare import assert_same, fetched, normal, placed

import fusedsl
from fusedsl import fuse
from fusedsl.exploring import profiling
from fusedsl.exploring.argument_copies import copied


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(profiling, "MAX_ROUNDS", profiling.MIN_ROUNDS)


def dense(x, w):
    return np.tanh((x - x.mean(-1, keepdims=True)) @ w)


def smooth(x, turns):
    for _ in range(turns):
        x = np.sort(x * 0.5 + 1)
    return x


def test_each_segment_has_a_row_and_the_parts_make_the_whole(device):
    fused = fuse(lambda x: fusedsl.cut(x - x.mean(-1, keepdims=True)).sum(0))
    profile = fused.profile(placed(normal(37, 130), device))
    assert [(row.segment, row.calls) for row in profile.rows] == [(0, 1), (1, 1)]
    assert all(row.seconds > 0 and row.roof_share > 0 for row in profile.rows)
    assert profile.rows[0].traffic == 2 * 37 * 130 * 4 and profile.plain_seconds > 0
    assert sum(row.seconds for row in profile.rows) + profile.python_seconds == pytest.approx(profile.seconds)
    assert fused.cache_info().misses == 0


def test_a_library_call_is_timed_and_has_no_roof():
    profile = fuse(lambda x: np.sort(x + 1) * 2).profile(normal(300))
    assert [segment.kind for segment in profile.plan.segments] == ["pointwise", "fallback", "pointwise"]
    assert [(row.calls, row.roof_share is None) for row in profile.rows] == [
        (1, False),
        (1, True),
        (1, False),
    ]
    assert profile.rows[1].seconds > 0


def test_the_time_of_foreign_code_goes_to_its_break(monkeypatch):
    now = [0.0]

    def clock():
        now[0] += 1e-6
        return now[0]

    def slow(row):
        now[0] += 100
        return row

    monkeypatch.setattr(time, "perf_counter", clock)
    profile = fuse(lambda x: np.apply_along_axis(slow, 1, x + 1) * 2).profile(normal(1, 8))
    slowest = max(profile.rows, key=lambda row: row.seconds)
    assert profile.plan.segments[slowest.segment].kind == "fallback"
    assert slowest.seconds == pytest.approx(100, 0.01) == profile.seconds
    assert profile.plain_seconds == pytest.approx(100, 0.01)
    assert f"#{slowest.segment} (test_profile.py:" in repr(profile).splitlines()[-1]


def test_a_loop_shows_once_with_its_count():
    profile = fuse(smooth).profile(normal(50_000), 40)
    sorts = [row for row in profile.rows if profile.plan.segments[row.segment].ops == ("sort",)]
    assert sum(row.calls for row in sorts) == 40
    assert len(repr(profile).splitlines()) < 14 and " runs" in profile._repr_html_()


def test_it_changes_no_argument(device):
    def update(x, *, log):
        x += 1
        log.append(1)

    x, log = placed(normal(64), device), []
    fuse(update).profile(x, log=log)
    assert_same(fetched(x), normal(64), exact=True)
    assert log == []


class Walker:
    def __init__(self):
        self.place, self.steps, self.xp = np.zeros(8), 0, np

    def step(self, by):
        self.place += self.xp.abs(by)
        self.steps += 1

    fused_step = fuse(step)


def test_it_changes_no_instance_and_nothing_that_a_partial_holds():
    walker = Walker()
    for fused in walker.fused_step, fuse(walker.step), fuse(functools.partial(Walker.step, walker)):
        assert sum(row.calls for row in fused.profile(np.ones(8)).rows)
    assert walker.steps == 0 and not walker.place.any()


def test_copies_keep_strides_and_overlaps(device):
    base = placed(np.arange(24.0).reshape(4, 6), device)
    views = [base[1:, ::-2], base.T, base, base]
    copies = copied(views)
    assert [each.strides for each in copies] == [each.strides for each in views] and copies[2] is copies[3]
    copies[2][...] = copies[2] * 2
    assert_same(fetched(copies), [2 * each for each in fetched(views)], exact=True)


def test_a_call_that_runs_unfused_is_one_row():
    profile = fuse(lambda x: x + 1).profile(np.ma.masked_less(normal(8), 0))
    assert [row.calls for row in profile.rows] == [1] and "MaskedArray is not traced" in repr(profile)


def test_a_function_with_no_segment():
    profile = fuse(lambda x: x[::2]).profile(normal(8))
    assert not profile.rows and profile.python_seconds == profile.seconds
    assert "Python takes the most" in repr(profile) and "Python takes the most" in profile._repr_html_()


def test_a_function_that_cannot_run_undecorated():
    torch = pytest.importorskip("torch")
    profile = fuse(lambda x: x.astype(np.float64) + 1).profile(torch.ones(8))
    assert profile.plain_seconds is None and "AttributeError" in repr(profile)


def test_a_notebook_gets_the_plan_with_bars():
    def named(x, w):
        return dense(x, w)

    named.__name__ = "<marquee>"
    page = fuse(named).profile(normal(37, 130), normal(130, 4))._repr_html_()
    assert "<svg" in page and "of the call" in page and "undecorated" in page and "<marquee" not in page


def test_what_cannot_be_profiled_is_refused():
    fused = fuse(lambda x, other=None: x + 1)
    with pytest.raises(TypeError, match="spec has no data"):
        fused.profile(fusedsl.spec(8, "float32"))
    with pytest.raises(TypeError, match=r"copies of the arguments.*lock"):
        fused.profile(normal(8), threading.Lock())
    with pytest.raises(TypeError, match="one chunk"):
        fused.profile(pytest.importorskip("dask.array").ones(8))
