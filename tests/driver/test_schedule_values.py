"""Schedules can be listed, changed and passed back, and each is either right or refused."""

import dataclasses
import pickle

import numpy as np
import pytest
from support.compare import Reference, assert_same, check, fetched, normal, placed

import fusedsl
from fusedsl import FusionError, fuse


def centred(x):
    return x - x.mean(-1, keepdims=True)


def two_kernels(x):
    return np.sort(x * 2).sum(-1)


CASES = {
    "pointwise": (lambda x, y: x * y + 1, (37, 130), (130,)),
    "transpose": (lambda x, y: x.T + y, (70, 130), (130, 70)),
    "rows": (lambda x: (x * x).sum(-1), (37, 130)),
    "columns": (lambda x: x.max(0), (130, 37)),
    "normalization": (centred, (37, 130)),
    "scan": (lambda x: np.cumsum(x, -1), (37, 130)),
}


@pytest.mark.parametrize("case", CASES)
def test_every_candidate_is_right(case, device):
    function, *shapes = CASES[case]
    args = [normal(*shape) for shape in shapes]
    (segment,) = fuse(function).plan(*placed(args, device)).segments
    candidates = segment.candidates()
    assert candidates[0] == segment.schedule and len(set(candidates)) == len(candidates) > 1
    again = (case, device) != (
        "transpose",
        "cuda",
    )  # its vectors must divide the sizes, so others are refused
    for schedule in candidates:
        plan = check(function, *args, device=device, options={"schedule": {0: schedule}}, again=again)
        assert plan.segments[0].schedule == schedule


def test_a_schedule_is_a_frozen_value(device):
    schedule = fuse(centred).plan(placed(normal(9, 64), device)).segments[0].schedule
    assert pickle.loads(pickle.dumps(schedule)) == schedule
    assert hash(dataclasses.replace(schedule)) == hash(schedule)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(schedule, dataclasses.fields(schedule)[0].name, 1)


def test_a_changed_field_is_right_or_refused(device):
    x, f = normal(9, 130), fuse(centred)
    given = placed(x, device)
    segment = f.plan(given).segments[0]
    taken = 0
    for name, value in dataclasses.asdict(segment.schedule).items():
        other = not value if type(value) is bool else "stream" if type(value) is str else value // 2
        changed = f.with_options(schedule={0: dataclasses.replace(segment.schedule, **{name: other})})
        try:
            result = changed(given)
        except FusionError as error:
            assert "segment 0 cannot take" in str(error)
            continue
        assert_same(fetched(result), centred(x), reference=Reference(centred, x))
        taken += changed.plan(given).kernels[0].source != segment.kernels[0].source
    assert taken


@pytest.mark.parametrize("value", [3, -1, "many", None, 2.0])
def test_an_illegal_field_is_named(value, device):
    x, name = placed(normal(9, 64), device), "unroll" if device == "cpu" else "threads"
    schedule = dataclasses.replace(fuse(centred).plan(x).segments[0].schedule, **{name: value})
    f = fuse(centred, schedule={0: schedule})
    for use in (f, f.plan):
        with pytest.raises(FusionError, match=f"{name} must be"):
            use(x)


def test_a_schedule_for_the_other_device_is_refused():
    on_cpu, on_gpu = (fusedsl.spec((9, 64), "float32", device) for device in ("cpu", "cuda"))
    for source, target in ((on_cpu, on_gpu), (on_gpu, on_cpu)):
        schedule = fuse(centred).plan(source).segments[0].schedule
        with pytest.raises(FusionError, match=type(schedule).__name__):
            fuse(centred, schedule={0: schedule}).plan(target)


def test_an_index_must_name_a_fused_segment():
    x = normal(9, 64)
    plan = fuse(two_kernels).plan(x)
    other = plan.segments[2].candidates()[1]
    changed = check(two_kernels, x, options={"schedule": {2: other}})
    assert [s.schedule for s in changed.segments] == [plan.segments[0].schedule, None, other]
    for index, words in ((1, "library call"), (3, "only 3")):
        with pytest.raises(FusionError, match=words):
            fuse(two_kernels, schedule={index: other})(x)


def test_indices_run_on_past_a_graph_break():
    def branching(x):
        return centred(x) if x.max() > 0 else x

    x = normal(9, 64)
    other = fuse(branching).plan(x).segments[2].candidates()[1]
    assert check(branching, x, options={"schedule": {2: other}}).segments[2].schedule == other


def test_cut_starts_a_segment(device):
    plan = check(lambda x: fusedsl.cut(x * 2) + 1, normal(9, 64), device=device)
    assert [segment.ops for segment in plan.segments] == [("multiply",), ("add",)]


@pytest.mark.parametrize("function", [np.argmax, np.argmin])
@pytest.mark.parametrize(
    "view", [lambda x: x[1:, 2:, 3:], lambda x: x[::-1, 1:].transpose(1, 0, 2), lambda x: x.T]
)
def test_the_first_of_a_tie_wins_over_several_axes_under_every_schedule(function, view):
    def position(x):
        return function(view(x))

    x = np.random.default_rng(0).integers(0, 500, (9, 70, 150)).astype(np.float32)
    with_nans = np.where(x == 7, np.nan, x)
    for schedule in fuse(position).plan(x).segments[0].candidates():
        fused = fuse(position, schedule={0: schedule})
        assert [fused(each) for each in (x, with_nans, x * 0)] == [
            position(each) for each in (x, with_nans, x * 0)
        ]


def test_the_first_of_a_tie_wins_where_long_lines_are_swept_piece_by_piece():
    def position(x, row):
        return (x + row).argmax()

    x, row = np.zeros((3, 40_000), np.float32), np.zeros(40_000, np.float32)
    x[1:] = 1
    for schedule in fuse(position).plan(x, row).segments[0].candidates():
        fused = fuse(position, schedule={0: schedule})
        for first in range(100, 40_000, 1999):
            x[0] = np.arange(40_000) >= first
            assert fused(x, row) == first
