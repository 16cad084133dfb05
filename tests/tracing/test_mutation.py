"""Writes to arguments and to temporaries, through views and between arrays that overlap."""

import numpy as np
import pytest
from support.compare import check, fetched, normal, placed

from fusedsl import fuse

pytestmark = pytest.mark.filterwarnings("ignore::fusedsl.FusionWarning")


def allocations(plan):
    return sum(len(segment._scheduled.results) for segment in plan.segments)


def momentum(w, v, g):
    v *= 0.9
    v += g
    w -= 0.1 * v


def interior(u, a, b):
    u[1:-1, ::2] += a[1:-1, ::2] * b[0, 0]


def boundaries(u, a, b):
    u[0] = 0
    u[-1] = a[0]
    u[:, 0] = 7


def normalise(x, a, b):
    x /= np.abs(x).sum(1, keepdims=True)


def swap(a, b, c):
    held = a.copy()
    a[...] = b
    b[...] = held


@pytest.mark.parametrize("function", [momentum, interior, boundaries, normalise, swap])
def test_updates_that_line_up_need_no_buffer(function, device):
    args = [normal(9, 14, seed=seed) for seed in range(3)]
    assert allocations(check(function, *args, device=device, kernels=3)) == 0


def shift(x):
    x[1:] = x[:-1]


def symmetrise(x):
    x += x.T


def through_views(x):
    row, flat = x.T[2], x.reshape(-1)
    before = row * 1
    flat[::3] = -1
    row[::-2] *= 5
    return before, row + 0, flat.sum()


def old_values_are_still_read(x):
    total = x.sum(0)
    x *= 2
    x[0] = total
    return total, (x - total).max(1)


def copy_after_reshape(x):
    x.T.reshape(-1)[:] = 0
    x[:, :4].ravel()[:] = 0
    return x + 0


def temporary(x):
    out = np.empty((3, *x.shape), x.dtype)
    out[0], out[1:] = x, 2
    out[2, x > 0] = 5
    np.negative(x, out=out[1], where=x < 0)
    return out


def masked(x):
    y = np.zeros_like(x)
    y[x > 0] = np.sqrt(x[x > 0]) + 1
    x[x < 0] *= 2
    return y, x[x > 1].mean()


def escape_time(x):
    z, count = np.zeros(x.shape, complex), np.zeros(x.shape, int)
    for _ in range(3):
        inside = abs(z) < 2
        z[inside] = z[inside] ** 2 + (x + 0.5j)[inside]
        count[inside] += 1
    return count


def overlapping_patches(x):
    x[:4] = 1
    x[2:6] = np.arange(12)
    x[3] = 9


@pytest.mark.parametrize(
    "function",
    [
        shift,
        symmetrise,
        through_views,
        old_values_are_still_read,
        copy_after_reshape,
        temporary,
        masked,
        escape_time,
        overlapping_patches,
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_writes_act_as_in_numpy(function, order, device):
    check(function, np.array(normal(12, 12), order=order), device=device, kernels=6)


def test_one_plan_tells_overlapping_arguments_from_separate_ones(device):
    @fuse
    def f(dst, src):
        before = src * 1
        dst += 2 * src
        return before, src + 1

    base, other = normal(300), normal(290)
    for args in [
        (base[:290], other),
        (base[10:], base[:-10]),
        (other, other),
        (base[:-10], base[10:]),
        (base[:290], other),
    ]:
        check(f, *args, device=device, exact=True, kernels=5)


def test_identity_of_arguments_is_guarded():
    f, x = fuse(lambda a, b: a + 1 if a is b else a - b), normal(5)
    for other in (x + 1, x, x + 2):
        check(f, x, other)


def test_read_only_arguments_are_refused(device):
    f, x = fuse(shift), normal(9)
    check(f, x, device=device)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        f(placed(x, device))


def test_returned_views_are_views():
    x = normal(4, 6)
    same, view, copy, first, second, part = fuse(lambda x: (x, x[1:].T, x.copy(), y := x + 1, x + 1, y[::2]))(
        x
    )
    assert same is x and np.shares_memory(view, x) and view.strides == x.T.strides
    assert not np.shares_memory(copy, x) and not np.shares_memory(first, second)
    assert np.shares_memory(part, first)
    np.testing.assert_array_equal(part, x[::2] + 1)


def test_results_follow_the_order_of_their_inputs():
    f, x = fuse(lambda a, b: a * 2 + b), normal(4, 6)
    for a, b in [(x, x + 1), (x.T, x.T + 1), (x.T, x[:, 0]), (x.T, x.T.copy())]:
        assert f(a, b).strides == f.__wrapped__(a, b).strides


def test_an_error_leaves_the_arguments_as_numpy_does(device):
    def bad_shape(x, ids):
        x += 1
        return x + x[1:]

    def bad_index(x, ids):
        x += x[ids]

    def unused_bad_index(x, ids):
        return x[ids][:2]

    for function, error in [(bad_shape, ValueError), (bad_index, IndexError), (unused_bad_index, IndexError)]:
        x, ids = placed((normal(4), np.array([0, 1, 9, 2])), device)
        with pytest.raises(error):
            fuse(function)(x, ids)
        np.testing.assert_array_equal(fetched(x), normal(4) + (function is bad_shape))


def test_writes_before_the_bodys_own_exception_stand():
    @fuse
    def f(x):
        x += 1
        raise KeyError("stop")

    x = np.zeros(3)
    with pytest.raises(KeyError):
        f(x)
    assert x.tolist() == [1, 1, 1]


def test_a_plan_changes_no_argument(device):
    @fuse
    def f(state):
        state["x"] += 1
        if state["x"].sum() > 0:
            state["x"] *= 2
        state["seen"] = True

    state = placed({"x": np.ones(5)}, device)
    assert len(f.plan(state).kernels) >= 2
    assert list(state) == ["x"] and fetched(state)["x"].tolist() == [1] * 5


@pytest.mark.parametrize("alias", [lambda a: a, lambda a: a[::-1], lambda a: np.frombuffer(a.data)])
def test_one_of_many_arrays_comes_to_share_memory_with_another(alias):
    def f(arrays):
        for at in range(1, 10):
            arrays[at] += arrays[at - 1]

    fused, (ours, theirs) = fuse(f), ([np.arange(5.0) + k for k in range(10)] for _ in range(2))
    for call in range(4):
        if call == 2:
            ours[9], theirs[9] = alias(ours[2]), alias(theirs[2])
        fused(ours), f(theirs)
        np.testing.assert_array_equal(ours, theirs)
