"""Where graphs are cut, and that the pieces still give NumPy's results."""

import numpy as np
import pytest
from support.compare import check, normal, placed
from support.marks import heavy_on_cuda

import fusedsl
from fusedsl import cut, fuse


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, gain, shift, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * gain + shift


def group_statistics(x, s):
    n, c, h, w = x.shape
    groups = x.reshape(n, c // s, s, h, w)
    return groups.mean((2, 3, 4), keepdims=True), groups.var((2, 3, 4), keepdims=True)


def group_norm(x, gain, s):
    groups = x.reshape(x.shape[0], -1, s, *x.shape[2:])
    centred = groups - groups.mean((2, 3, 4), keepdims=True)
    return (centred / groups.std((2, 3, 4), keepdims=True)).reshape(x.shape) * gain[:, None, None]


def two_sums(x, y, z):
    o = x + 12
    return (o + y).sum() + (o + z).sum(), o + y


def body_of(segment):
    return segment._scheduled.nest.body


def kinds(plan):
    return [segment.kind for segment in plan.segments]


@pytest.mark.parametrize(
    ("function", "shapes", "kind"),
    [
        (lambda x, b: np.tanh(x + b) * 2, [(9, 33), (33,)], "pointwise"),
        (lambda x: (x * x).sum(1), [(9, 70)], "reduction"),
        (lambda x: (x.mean(0), x.var(0)), [(70, 9)], "reduction"),
        (lambda x, y: ((x - y) ** 2).sum(), [(700,), (700,)], "reduction"),
        (softmax, [(9, 70)], "normalization"),
        (layer_norm, [(9, 70), (70,), (70,)], "normalization"),
        (lambda x: np.exp(np.cumsum(x, 1) / 9), [(5, 70)], "scan"),
    ],
)
def test_each_kind_is_one_segment(function, shapes, kind, device):
    args = [normal(*shape, seed=at) for at, shape in enumerate(shapes)]
    assert kinds(check(function, *args, device=device, kernels=2)) == [kind]


def test_common_subexpressions_are_shared_and_dead_code_goes():
    def f(x):
        np.sin(x)
        return np.exp(x) + np.exp(x)

    (segment,) = check(f, normal(40)).segments
    assert [value.op for value in body_of(segment).values] == ["load", "exp", "add"]
    assert segment.ops == ("exp", "add")


def test_broadcasts_that_disagree_are_cut_and_the_producer_recomputed(device):
    f = fuse(two_sums)
    x, two, four = normal(32, 32), normal(2, 32, 32), normal(4, 32, 32)
    for _ in range(2):
        first, second = check(f, x, two, four, device=device).segments
        assert "(2, 32, 32)" in second.reason and "(4, 32, 32)" in second.reason
        assert 0 in first.op_indices and 0 in second.op_indices
        assert len(check(f, x, four + 1, four, device=device).segments) == 1


def test_an_expensive_producer_is_stored_once():
    def f(x, y, z):
        o = np.tanh(np.exp(np.sin(np.cos(x)))) ** 1.7
        return (o + y).sum() + (o + z).sum()

    plan = check(f, normal(8, 8), normal(2, 8, 8), normal(4, 8, 8), kernels=3)
    assert sum("tanh" in segment.ops for segment in plan.segments) == 1


def test_reshape_with_run_time_sizes_is_traced_once(device):
    f = fuse(group_statistics)
    for shape, s in [((2, 12, 5, 5), 3), ((2, 12, 5, 5), 4), ((3, 8, 7, 2), 8), ((1, 6, 3, 4), 1)]:
        (segment,) = check(f, normal(*shape), s, device=device).segments
        assert sum(value.op == "load" for value in body_of(segment).values) == 1
    assert f.cache_info().traces == 1
    with pytest.raises(ValueError, match="cannot reshape"):
        f(placed(normal(2, 12, 5, 5), device), 5)


def test_a_normalisation_stays_one_segment_across_reshapes(device):
    f = fuse(group_norm)
    for s in (2, 3, 12):
        assert kinds(check(f, normal(2, 12, 5, 3), normal(12), s, device=device)) == ["normalization"]


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (group_statistics, (normal(2, 12, 5, 3), 4)),
        (group_norm, (normal(2, 12, 5, 3), normal(12), 3)),
        (lambda x, s: (x * 2).reshape(-1, s).T[1:] * s, (normal(6, 10), 4)),
        (lambda x, s: np.exp(x).reshape(s, -1).sum(1) / x.shape[0], (normal(6, 10), 5)),
        (lambda x: np.concatenate([x[1:] * 2, x[:1]]).max(0), (normal(6, 10),)),
        (softmax, (normal(6, 10),)),
    ],
)
@heavy_on_cuda
def test_every_cut_hands_on_the_sizes(function, args, device):
    plan = check(function, *args, device=device, options={"max_segment_size": 1})
    assert len(plan.segments) > 1 and not plan.fallbacks
    assert max(len(segment.ops) for segment in plan.segments) == 1


def test_reductions_with_several_outputs_share_a_kernel(device):
    def f(x):
        return x.sum(1), x.max(1), x.argmin(1), x.std(1)

    plan = check(f, normal(9, 50, dtype=np.float16), device=device, kernels=1)
    assert plan.segments[0].ops == ("sum", "max", "argmin", "std")


def test_row_and_column_sums_share_a_pass(device):
    plan = check(lambda x: (x - x.mean(1, keepdims=True), (x * x).sum(0)), normal(40, 24), device=device)
    assert len(plan.segments) == 1 and body_of(plan.segments[0]).column_sums


def test_a_short_reduction_inside_another_is_not_stored(device):
    def nearest(x, centres):
        return ((x[:, None] - centres) ** 2).sum(-1).argmin(1)

    check(nearest, normal(50, 4), normal(7, 4), device=device, kernels=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.sum(1),
        lambda x: x.T - x.sum(1, keepdims=True)[::-1],
        lambda x: (x - x.sum(0)).sum(1) + x.max(0),
        lambda x: (x.sum(1), x.sum(0), x.sum(1) * x.sum(0)),
        lambda x: (y := np.exp(x), y + y.T, y[1:] - y[:-1]),
        lambda x: (np.cumsum(x, 0) + np.cumsum(x, 1), np.cumsum(np.cumsum(x, 0), 0)),
    ],
)
def test_square_arrays_do_not_confuse_axes(function, device):
    assert not check(function, normal(12, 12), device=device).fallbacks


def test_merging_makes_no_cycle_through_a_fallback(device):
    def f(x):
        a = np.exp(x)
        return a + (a @ a) * 2

    assert kinds(check(f, normal(8, 8), device=device)) == ["pointwise", "fallback", "pointwise"]


def test_cut_forces_a_cut():
    plan = check(lambda x: cut(x * 2) + 1, normal(30))
    assert [segment.ops for segment in plan.segments] == [("multiply",), ("add",)]
    assert "cut" in plan.segments[1].reason
    assert cut(plan) is plan


def test_a_short_sum_of_negative_zeros_inside_another_reduction_is_zero(device):
    def closeness(points, centres):
        return np.copysign(1, (points[:, None] * centres).sum(-1)).max(1)

    points, centres = np.zeros((50, 3), np.float32), np.full((7, 3), -1, np.float32)
    check(closeness, points, centres, device=device, exact=True, kernels=1)


def test_an_unrolled_loop_is_bounded_and_shares_its_kernels():
    @fuse
    def long(x):
        for _ in (turn for turn in range(660)):  # which is not rolled
            x = x * 0.999 + 0.00123
            x = x - 0.00045
        return x

    plan = check(long, normal(50), exact=True)
    assert len(plan.segments) >= 5 and max(len(segment.ops) for segment in plan.segments) <= 400
    assert long.cache_info().compiles <= 2


def test_repeated_stencils_are_stored_before_they_multiply():
    def smooth(u):
        for _ in range(12):
            u = 0.25 * (u[:-2] + u[2:]) + 0.5 * u[1:-1]
        return u

    plan = check(smooth, normal(200), exact=True, kernels=12)
    assert max(len(body_of(segment).values) for segment in plan.segments) < 200


def test_past_the_limit_of_ops_a_function_runs_in_pieces(monkeypatch):
    monkeypatch.setattr("fusedsl.tracing.dispatch.MAX_OPS_IN_A_GRAPH", 10)

    def f(x):
        for _ in [None] * 33:
            x = x + 1
        return x

    assert len(check(f, normal(20), exact=True).segments) == 3


def test_a_mismatch_names_the_op_the_shapes_and_the_line():
    def f(a, b):
        return (a[::2] * b).sum()

    with pytest.raises(ValueError, match="broadcast") as raised:
        fuse(f).plan(fusedsl.spec((14, 9), "f4"), fusedsl.spec((14, 9), "f4"))
    line = f"{__file__}:{f.__code__.co_firstlineno + 1}"
    assert all(part in str(raised.value) for part in ("multiply", "(7,9)", "(14,9)", line))


@pytest.mark.parametrize(("rows", "length", "segments"), [(2000, 3, 2), (2000, 16, 1), (50, 3, 1)])
def test_column_sums_leave_many_short_rows_on_the_cpu(rows, length, segments):
    def shares(x):
        return (x / x.sum(1, keepdims=True)).sum(0)

    x, fused = np.random.default_rng(0).random((rows, length)), fusedsl.fuse(shares)
    assert len(fused.plan(x).segments) == segments
    np.testing.assert_allclose(fused(x), shares(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ b[0], (a.T * b[1]).sum(1)),
        lambda a, b: (a.sum(1), b.T.max(1)),
        lambda a, b: (a.T.sum(1), a.T.sum(0)),
        lambda a, b: (a.sum(1), np.exp(b.T)),
    ],
)
def test_square_arrays_that_are_read_in_two_directions_take_two_passes(function):
    check(function, normal(200, 200), normal(200, 200, seed=1), kernels=2)
    assert "memory" in fuse(function).plan(normal(200, 200), normal(200, 200)).segments[1].reason


@pytest.mark.parametrize(
    "use",
    [
        lambda table, x: x * table,
        lambda table, x: table[(abs(x) * 10).astype(int)],
        lambda table, x: np.lib.stride_tricks.sliding_window_view(np.tile(table, 20), 16).max(1),
    ],
    ids=["broadcast", "gather", "windows"],
)
def test_a_costly_value_that_is_read_many_times_is_stored(use):
    def function(v, x, costly=True):
        return use(np.tan(v) ** 2.0 + np.arctan2(v, 2) if costly else v * 2 + 1, x)

    v, x = normal(500, dtype=float), normal(200, 500, dtype=float)
    assert check(function, v, x, again=False).segments[0].shape == (500,)
    assert len(fuse(function).plan(v, x, costly=False).segments) == 1


@pytest.mark.parametrize(("size", "kernels"), [(100, 1), (5000, 3)])
def test_many_unrelated_arrays_are_spread_over_kernels(size, kernels):
    check(lambda *xs: [x * 2 for x in xs], *(normal(size) for _ in range(12)), kernels=kernels)
    assert (
        len(fuse(lambda xs: [x * 2 for x in xs]).plan([normal(size) for _ in range(12)]).kernels) == kernels
    )


def test_results_that_share_an_array_stay_together_however_far_apart_they_are_made():
    def moments(xs):
        return [x * 2 for x in xs], [x * x for x in xs]

    xs = [normal(5000) for _ in range(24)]
    assert [len(segment.ops) for segment in fuse(moments).plan(xs).segments] == [8] * 6
    np.testing.assert_array_equal(fuse(moments)(xs), moments(xs))


def test_costly_results_of_unrelated_arrays_share_a_kernel():
    assert len(fuse(lambda xs: [np.tanh(x) for x in xs]).plan([normal(5000) for _ in range(12)]).kernels) == 1


def test_the_branches_of_a_recursion_get_short_kernels_that_they_share():
    def butterflies(x):
        if len(x) <= 8:
            return x * 2
        even, odd = butterflies(x[::2]), butterflies(x[1::2])
        return np.concatenate([even + odd, even - odd])

    f, x = fuse(butterflies), normal(256)
    assert max(len(segment.ops) for segment in f.plan(x).segments) < 100
    np.testing.assert_array_equal(f(x), butterflies(x))
