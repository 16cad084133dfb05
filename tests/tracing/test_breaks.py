"""Graph breaks: the pieces around one still fuse, and the body runs once."""

import warnings
import zlib

import numba
import numpy as np
import pytest
import scipy.linalg
from support.compare import assert_same, check, normal, placed
from support.marks import heavy_on_cuda

import fusedsl
from fusedsl import fuse

pytestmark = pytest.mark.filterwarnings("ignore::fusedsl.FusionWarning")

X = normal(6, 8)


def branch(x):
    y = np.exp(x) * 2
    if y.sum() > 0:
        return y / y.max()
    return y


def selection(x):
    kept = np.sqrt(x[x > 0])
    return kept / kept.size - kept.mean(), kept


def to_python(x):
    return x / float(np.abs(x).max()) + (x[0] * 2).tolist()[1]


def no_rule(x):
    return np.unique(np.round(x)) * 2


def to_c_code(x):
    return np.frombuffer((x * 2).tobytes(), x.dtype).reshape(x.shape) + x


def converge(x):
    view = x[1:]
    while np.abs(view).max() > 0.1:
        x *= 0.5
    return view + 1


def two_results(x):
    counts, edges = np.histogram(x * 2, "sqrt")
    return counts * np.diff(edges)


def changes_its_argument(x):
    y = x + 1
    np.fill_diagonal(y, 0)
    np.put(x, [0, 3], 7)
    return y * x


@pytest.mark.parametrize(
    "function",
    [branch, selection, to_python, no_rule, to_c_code, converge, two_results, changes_its_argument],
)
@heavy_on_cuda
def test_the_pieces_around_a_break_fuse(function, device):
    f = fuse(function)
    for seed in range(3):
        plan = check(f, normal(6, 8, seed=seed), device=device)
    assert plan.complete and plan.segments[0].kind != "fallback" and plan.segments[-1].kind != "fallback"
    assert plan.fallbacks and all(__file__ in segment.location for segment in plan.fallbacks)


def test_the_plan_and_strict_give_the_line_and_cause():
    line = f"{__file__}:{branch.__code__.co_firstlineno + 2}"
    (segment,) = fuse(branch).plan(X).fallbacks
    assert line in segment.reason and "computed value" in segment.reason
    with pytest.raises(fusedsl.FusionError) as raised:
        fuse(branch, strict=True)(X)
    assert line in str(raised.value)
    assert fuse(no_rule).plan(X).unsupported_ops() == {"unique"}


def test_the_body_runs_once_and_its_pieces_are_cached():
    runs = []

    @fuse
    def f(x):
        runs.append(1)
        return converge(x)

    f(X.copy())
    plans = f.cache_info().currsize
    f(X * 4)
    assert len(runs) == 2 and f.cache_info().currsize == plans


def test_memory_that_unseen_code_holds_stays_shared():
    def f(x):
        y = x * 2
        raw = y.__array__()
        before = y + 0
        raw[0] = 5
        y[1] = 7
        return before, y + 0, raw.sum()

    check(f, X)


def test_a_view_from_a_library_sees_later_writes():
    def f(x):
        rows = np.lib.stride_tricks.as_strided(x, (3, 8), (2 * x.strides[0], x.strides[1]))
        bits = x.view(np.int32)
        before = rows * 1, bits + 0
        x += 1
        return before, rows * 1, bits + 0

    check(f, X)


@pytest.mark.parametrize(
    "opaque", [zlib.crc32, numba.njit(lambda a: a.max()), scipy.linalg.blas.snrm2, np.subtract.reduce]
)
def test_compiled_code_gets_real_arrays(opaque, device):
    plan = check(lambda x: opaque(x * 2) + x, X, device=device)
    assert [segment.kind for segment in plan.segments] == ["pointwise", "fallback", "pointwise"]


def test_a_real_array_can_be_the_output():
    def f(x):
        total = np.hanning(8).astype(x.dtype)
        total += x[0]
        total[:2] = x[1, :2]
        return total * x

    check(f, X)


def test_other_array_types_can_enter_on_the_way():
    gaps = np.ma.masked_less(X, 0)
    result = fuse(lambda x: (x * 2 + gaps).sum(0))(X)
    assert_same(result.filled(), (X * 2 + gaps).sum(0).filled())


def test_errstate_can_ask_for_errors():
    @fuse
    def f(x):
        with np.errstate(divide="raise"):
            return 1 / x

    with pytest.raises(FloatingPointError):
        f(np.zeros(3))


UNFUSED_VIEWS = {
    "a row": lambda x, at: x[at],
    "a column of a view": lambda x, at: x[::-1, 1:][:, at],
    "a slice": lambda x, at: x[at:, : at + 2],
    "an empty slice": lambda x, at: x[at:at],
    "complex numbers": lambda x, at: x.view(np.complex64),
    "a split": lambda x, at: np.split(x, [at])[1],
    "a trimmed row": lambda x, at: np.trim_zeros(x[1]),
    "an axis": lambda x, at: x.swapaxes(0, at),
    "strides": lambda x, at: np.lib.stride_tricks.as_strided(x, (3,), (16,)),
    "untraced code": lambda x, at: np.frombuffer(x, np.float32)[1:],
}


@pytest.mark.parametrize("name", UNFUSED_VIEWS)
def test_a_view_that_numpy_makes_is_written_through(name, device):
    def body(x, scores):
        view = UNFUSED_VIEWS[name](x, np.argmax(scores))
        view += 1
        x *= 2
        return view + 0

    check(body, normal(4, 6), np.array([1.0, 3.0, 2.0]), device=device, again=False)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: np.ma.masked_where(x > 0, x).sum(),
        lambda x: np.ma.array(x, mask=x > 0).mean(0).filled(0) + x,
        lambda x: np.asarray(x.view(np.matrix) * x.T),
    ],
    ids=["a masked sum", "a masked mean", "a matrix"],
)
def test_an_array_of_a_subclass_keeps_its_meaning(body, device):
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        check(body, normal(4, 6), device=device, again=False)


@pytest.mark.gpu
def test_a_device_array_refuses_to_be_resized():
    with pytest.raises(ValueError, match="resized in place"):
        fuse(lambda x: x.resize((6, 4), refcheck=False))(placed(normal(4, 6), "cuda"))


def test_ascending_keys_are_searched_by_numpy_and_others_by_a_kernel():
    knots, keys = np.linspace(0, 1, 99), np.linspace(0, 1, 5000)
    stored = fuse(lambda keys, knots: np.interp(keys * 0.5, knots, knots**2) * 2)
    for each, is_fused in [(keys, False), (np.random.default_rng(0).permutation(keys), True)] * 2:
        assert bool(check(stored, each, knots, again=False).fallbacks) != is_fused
    assert check(lambda knots: np.searchsorted(knots, np.arange(5000) / 4096), knots).fallbacks
    assert not stored.with_options(strict=True).plan(keys, knots).fallbacks


def test_a_stored_mask_that_picks_very_few_elements_is_left_to_numpy():
    f, x = fuse(lambda x, mask: np.sqrt(x[mask]).sum()), np.linspace(0, 1, 1 << 18)
    for step, is_fused in [(1000, False), (10, True), (500, False)]:
        mask = np.arange(x.size) % step == 0
        assert bool(check(f, x, mask, again=False).fallbacks) != is_fused


def test_few_picked_rows_are_reduced_without_the_others():
    def spread(x, labels, label):
        return np.linalg.norm(x[labels == label] - 1, axis=1).mean()

    f, x, labels = fuse(spread), normal(4096, 64, dtype=float), np.minimum(np.arange(4096) % 100, 50)
    for label in (3, 3, 50, 7, 50):
        assert_same(f(x, labels, label), spread(x, labels, label))
    assert f.plan(x, labels, 3).fallbacks and not f.plan(x, labels, 50).fallbacks
