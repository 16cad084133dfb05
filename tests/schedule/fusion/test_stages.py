"""A write to a part of a large array costs that part, also where it is read back."""

import math
import tracemalloc

import numpy as np
import pytest
from fuzz.parts import check_program, every_chain_in_place
from support.compare import check, normal, placed

from fusedsl import fuse, grad, spec
from fusedsl.schedule.fusion.stages import Stager

SIDE = 2048


def edges(u):
    u[0], u[-1] = u[1], u[-2]
    u[:, 0], u[:, -1] = -u[:, 1], -u[:, -2]
    u[0, 0] = 0.5 * (u[1, 0] + u[0, 1])


def halo(u):
    u[:2], u[-2:] = u[-4:-2], u[2:4]
    u[:, :2], u[:, -2:] = u[:, -4:-2], u[:, 2:4]


def write_then_sum(u):
    u[0], u[-1] = 0, 1
    return u[:3].sum()


def eliminate(u):
    for row in range(1, 4):
        u[row] -= 0.5 * u[row - 1, ::-1]


def old_row_outlives_its_write(u):
    before = u[1] * 2
    u[1, 3:] = 7
    u[2] = u[1] + u[0]
    u[0] = u[2, ::-1]
    return before + u[0]


def points_of(plan):
    return [math.prod(segment.shape) for segment in plan.segments if segment.shape is not None]


@pytest.mark.parametrize("function", [edges, halo, write_then_sum, eliminate, old_row_outlives_its_write])
def test_no_kernel_passes_over_the_whole_argument(function, device):
    check(function, normal(SIDE, SIDE), device=device, again=False)
    assert max(points_of(fuse(function).plan(placed(normal(SIDE, SIDE), device)))) <= 3 * SIDE


def test_a_small_array_is_computed_whole_and_a_large_one_is_then_planned_anew():
    fused = fuse(edges)
    assert points_of(fused.plan(normal(16, 16))) == [256, 256]
    fused(normal(16, 16))
    assert max(points_of(fused.plan(normal(SIDE, SIDE)))) == SIDE


def test_a_gpu_spends_launches_only_on_larger_arrays():
    assert points_of(fuse(edges).plan(spec((512, 512), "float32", device="cuda"))) == [512 * 512] * 2
    assert max(points_of(fuse(edges).plan(spec((512, 512), "float32")))) == 512


def test_an_array_of_its_own_is_filled_once():
    def paste(tile):
        canvas = np.zeros((1000, 1000), tile.dtype)
        for at in range(0, 300, 50):
            canvas[at : at + 100, at : at + 100] += tile
        return canvas

    check(paste, normal(100, 100), again=False)
    assert [count for count in points_of(fuse(paste).plan(normal(100, 100))) if count > 100 * 100] == [10**6]


@pytest.mark.parametrize("in_columns", [False, True])
def test_rows_that_fill_an_array_are_one_kernel(in_columns):
    def chebyshev(x):
        result = np.empty((len(x), 10) if in_columns else (10, len(x)))
        table = result.T if in_columns else result
        table[0], table[1] = 1, x
        for n in range(2, 10):
            table[n] = 2 * x * table[n - 1] - table[n - 2]
        return result

    x = np.linspace(-1, 1, 100_000)
    check(chebyshev, x, kernels=1)
    assert points_of(fuse(chebyshev).plan(x)) == [len(x)]


def test_an_interior_stays_one_kernel_with_its_border():
    def laplacian(u):
        out = np.zeros_like(u)
        out[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        return out

    check(laplacian, normal(1000, 1000), kernels=1)


def test_a_library_call_that_two_stages_need_runs_once():
    def twice(u, x):
        ranked = np.sort(x)
        u[0] = ranked
        u[:, 0] = u[1] + u[0]
        u[1] = u[0] - ranked

    check(twice, normal(1000, 1000), normal(1000), again=False)
    assert len(fuse(twice).plan(normal(1000, 1000), normal(1000)).fallbacks) == 1


def test_a_gradient_passes_through_rows_that_were_read_back():
    def total(x):
        table = np.zeros((4, len(x)))
        table[0] = x
        for n in range(1, 4):
            table[n] = table[n - 1] * x
        return table[1:].sum()

    x = np.linspace(-1, 1, 200_000)
    np.testing.assert_allclose(grad(total)(x), 2 * x + 3 * x**2 + 4 * x**3, atol=1e-12)


@pytest.mark.parametrize("made", [np.copy, lambda u: u + 1j * u])
def test_what_was_made_before_a_write_and_a_checked_index_keeps_the_old_values(made, device):
    def function(u, at):
        own = made(u)
        own[0] = 1
        u[2] = 5
        return u.ravel()[at].sum() + own[2].real

    def parts(u, at):
        own = made(u)
        u[2] = 5
        return u.ravel()[at].sum() + own.real

    for each in (function, parts):
        check(each, normal(6, 6), np.array([1, 5]), device=device)


def set_diagonal(u, at):
    np.fill_diagonal(u, 0)


def one_in_each_row(u, at):
    u[np.arange(len(u)), at] += 1


def along_rows(u, at):
    np.put_along_axis(u, at[:, None], 0, 1)


def row_of_the_largest(u, at):
    u[at.argmax()] = 0


@pytest.mark.parametrize("function", [set_diagonal, one_in_each_row, along_rows, row_of_the_largest])
def test_numpy_writes_a_few_scattered_places_of_a_large_argument(function):
    arguments = normal(512, 512), np.arange(512) * 7 % 512
    check(function, *arguments)
    plan = fuse(function).plan(*arguments)
    assert "so few places" in plan.fallbacks[0].reason and max(points_of(plan), default=0) <= 512
    check(function, *arguments, options={"strict": True})


SHIFTS = {  # with the count of kernels
    "x[:-1] = x[1:]": 1,
    "x[3:] = x[:-3]": 1,
    "x[1:] += x[:-1]": 1,
    "x[:-40] = x[1:-39] * x[40:]": 1,
    "x[::-1][1:] = x[::-1][:-1]": 1,
    "x[2::2] = x[:-2:2]": 1,
    "x[1:] = x[:-1] + np.arange(len(x) - 1)": 1,
    "x[1:] = x[:-1]; y[1:] = y[:-1]": 1,
    "x[1:] = x[:-1]; y[:-1] = y[1:]": 2,
    "x[1:-1] = x[2:] + x[:-2]": 2,
    "x[1:] = x[:-1] - x[5]": 2,
    "x[:] = x[::-1]": 2,
}


@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
@pytest.mark.parametrize("statement", SHIFTS)
def test_a_line_that_reads_to_one_side_is_written_in_place_and_in_order(statement, dtype):
    names = {"np": np}
    exec(f"def shift(x, y): {statement}", names)
    for size in (77, 1_000_003):
        x, y = (normal(2, size, dtype=float) * 50 % 256).astype(dtype)
        plan = check(names["shift"], x.copy(), y.copy(), exact=True, again=False)
        assert not plan.fallbacks
        assert dtype is np.uint8 or len(plan.kernels) == SHIFTS[statement]  # integers are cut at other places


def test_a_shifted_line_that_is_read_back_needs_no_buffer():
    def push(line, value):
        line[:-1] = line[1:]
        line[-1] = value
        return line[0], line.max()

    plan = check(push, normal(1 << 20), 2.0, exact=True, again=False)
    assert points_of(plan)[0] == (1 << 20) - 1 and "MiB" not in repr(plan)


def test_they_still_fuse_with_an_array_that_is_computed_anyway():
    def distances(x):
        gaps = abs(x[:, None] - x)
        np.fill_diagonal(gaps, np.inf)
        return gaps.min(1)

    check(distances, normal(512), kernels=1)


def test_random_programs(device):
    with every_chain_in_place():
        for seed in [87, 1000, *range(20)] if device == "cpu" else range(2):
            check_program(seed, device)


def test_random_programs_catch_a_value_that_is_not_kept(monkeypatch):
    monkeypatch.setattr(Stager, "_at_risk", lambda self: [])
    with every_chain_in_place(), pytest.raises(AssertionError):
        for seed in range(20):
            check_program(seed)


def test_interleaved_columns_are_updated_in_place_by_one_kernel(device):
    def columns(a):
        a[:, 0] += a[:, 1]
        a[:, 1] *= a[:, 0] + a[:, 2]

    check(columns, normal(1000, 3), device=device, kernels=1)


def test_columns_that_meet_in_memory_go_in_order_or_through_a_buffer():
    def shifted(a):
        a[1:, 0] = a[:-1, 2] + a[:-1, 0]

    def from_both_sides(a):
        a[1:-1, 0] = a[:-2, 2] + a[:-2, 0] + a[2:, 0]

    assert (
        check(shifted, normal(5000, 3), exact=True, kernels=1).segments[0]._scheduled.nest.geometry.is_ordered
    )
    plan = check(from_both_sides, normal(5000, 3), exact=True)
    assert "copies the new values" in plan.segments[-1].reason


def test_many_large_pieces_are_joined_without_a_test_for_each():
    def joined(rows):
        return np.concatenate([np.exp(row) * at for at, row in enumerate(rows)])

    assert points_of(check(joined, normal(8, 100_000), kernels=1)) == [100_000]


def work_on_a_copy(a, b, fail):
    z = a.copy()
    z[0] = 1
    z[1] = z[:, 0]
    t = fail(b)
    a[...] = z
    return t


def assign_then_update(a, b, fail):
    z = b * 2
    t = fail(b)
    a[...] = z
    a[0], a[-1] = a[1], a[-2]
    a[:, 0], a[:, -1] = a[:, 1], a[:, -2]
    return t


def beside_another_chain(a, b, fail):
    z = np.zeros_like(a)
    z[0] = 1
    z[1] = z[:, 0]
    t = fail(z + b)
    a[...] = b
    return t, z


def plain_assignment(a, b, fail):
    z = a * 2
    t = fail(b)
    a[...] = z
    return t


@pytest.mark.parametrize(
    "function", [work_on_a_copy, assign_then_update, beside_another_chain, plain_assignment]
)
@pytest.mark.parametrize(
    "fail", [lambda b: b[0][b[5].astype(int)], lambda b: np.linalg.cholesky(9 - b[5:6, :1])]
)
def test_an_error_leaves_an_argument_that_is_assigned_after_it(function, fail):
    a, fused = normal(8, 8), fuse(function)
    with every_chain_in_place():
        check(fused, a, np.ones_like(a), fail, again=False)
        with pytest.raises((IndexError, np.linalg.LinAlgError)):
            fused(a, np.full_like(a, 99), fail)
    assert np.array_equal(a, normal(8, 8))


def test_a_write_stands_when_the_next_one_cannot_convert_its_number():
    def tally(counts, x):
        counts[0] = x.max()
        counts[1] = x.sum()

    counts = np.zeros(100_000, np.int8)
    assert max(points_of(check(tally, counts, np.ones(3), again=False))) == 3
    with pytest.raises(OverflowError):
        fuse(tally)(counts, np.full(3, 100.0))
    assert counts[:2].tolist() == [100, 0]


@pytest.mark.parametrize(("count", "is_fused"), [(10_000, False), (50_000, True)])
def test_a_scatter_into_an_argument_fuses_if_it_names_enough_places(count, is_fused):
    plan = check(lambda z, at: np.add.at(z, at, 1), np.zeros(100_000), np.arange(count) * 7 % 100_000)
    assert (not plan.fallbacks) == is_fused


def upsample(coarse):
    fine = np.zeros((2 * len(coarse), 2 * len(coarse)), coarse.dtype)
    fine[::2, ::2], fine[1::2, 1::2] = coarse, coarse + 1
    return fine


def frame(picture):
    framed = np.full((len(picture) + 20, len(picture) // 4 + 40, 4), 7, picture.dtype)
    framed[10:-10, 20:-20] = picture.reshape(len(picture), -1, 4)[::-1]
    return framed


def grade(picture):
    pixels, table = picture.reshape(-1, 4), np.arange(256, dtype=picture.dtype)[::-1] + picture[0, 0]
    return np.stack([table[pixels[:, channel]] for channel in range(3)], -1)


@pytest.mark.parametrize(("function", "points"), [(upsample, 1 << 18), (frame, 1 << 18), (grade, 1 << 16)])
def test_parts_that_are_costly_to_find_from_the_whole_are_stored_in_place(function, points):
    picture = (normal(512, 512) * 50 % 256).astype(np.uint8)
    assert points_of(check(function, picture, exact=True, again=False))[-1] == points


def test_a_column_written_after_masked_rows_needs_no_copy_of_the_array():
    def revive(x, is_dead):
        x[is_dead] = 0
        x[is_dead, 0] = 1

    plan = check(revive, normal(1000, 500), normal(1000) > 2, exact=True, again=False)
    assert points_of(plan) == [500_000, 1000] and "KiB" not in repr(plan) and "MiB" not in repr(plan)


def clear_columns(x, mask):
    x[:, mask] = 0


def sum_columns(x, mask):
    x[..., mask] *= 2
    return x[:, mask].max(1)


@pytest.mark.parametrize("function", [clear_columns, sum_columns])
def test_numpy_takes_a_few_columns_and_kernels_take_many(function):
    fused, x = fuse(function), normal(512, 512)
    for pitch in (50, 2, 100, 3):
        mask, ours, numpys = np.arange(512) % pitch == 0, x.copy(), x.copy()
        np.testing.assert_equal((fused(ours, mask), ours), (function(numpys, mask), numpys))
        assert ("so few columns" in repr(fused.plan(x, mask))) == (pitch >= 50)
    assert fused.cache_info().traces == 2
    assert not check(function, x, np.arange(512) == 3, options={"strict": True}, again=False).fallbacks


def test_a_write_that_numpy_makes_needs_no_copy_of_a_large_array():
    def pin(k, is_fixed):
        k[is_fixed, is_fixed] = 1
        k.flat[:: len(k) + 1] *= 2

    plan = check(pin, normal(512, 512), normal(512) > 1, exact=True, again=False)
    assert max(points_of(plan)) <= 512


def test_a_break_for_one_selection_stores_no_whole_copy_for_another():
    def split(points, labels):
        near, own = points[labels > 0], labels[labels > 0]
        count = len(own)
        points[:] = 0
        return near.cumsum(0) / count

    plan = check(split, normal(400, 10), normal(400), again=False)
    assert points_of(plan).count(4000) == 1


@pytest.mark.parametrize("search", [np.argmax, np.argmin])
@pytest.mark.parametrize(("axis", "is_by_numpy"), [(None, True), (1, True), (-1, True), (0, False)])
def test_numpy_searches_the_rows_of_a_large_stored_mask(search, axis, is_by_numpy):
    mask = normal(300, 300) > 1
    assert bool(check(lambda m: search(m, axis) + 1, mask, again=False).fallbacks) == is_by_numpy
    assert not check(lambda m: search(~m, axis), mask, again=False).fallbacks


@pytest.mark.parametrize(("depth", "is_by_numpy"), [(64, False), (65, True)])
def test_numpy_takes_deep_products_of_booleans(depth, is_by_numpy):
    plan = check(lambda a, b: ~(a @ b), normal(20, depth) > 1, normal(depth, 30) > 1, again=False)
    assert bool(plan.fallbacks) == is_by_numpy


def in_batches(x, w):
    return [np.tanh((x + k) @ w).sum() for k in range(12)]


def summed_sorts(x, w):
    total = 0
    for k in range(12):
        total = total + np.sort((x + k) @ w)
    return total


@pytest.mark.parametrize("function", [in_batches, summed_sorts])
def test_library_calls_in_an_unrolled_loop_do_not_keep_all_their_arrays(function):
    fused, x, w = fuse(function), normal(8192, 32, dtype=float), normal(32, 256, dtype=float)
    fused(x[:10], w)  # a trace for small arrays must not serve large ones
    np.testing.assert_allclose(fused(x, w), function(x, w), rtol=1e-9, atol=1e-9)
    tracemalloc.start()
    fused(x, w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / (len(x) * 256 * 8) < 7
