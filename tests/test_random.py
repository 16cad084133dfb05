"""fusedsl.random: its bits, its distributions, and what it fuses into."""

import pickle

import numpy as np
import pytest
from scipy import stats
from support.compare import fetched, normal, placed
from support.marks import heavy_on_cuda

import fusedsl
from fusedsl.graph.philox import philox, stream_word
from fusedsl.random import default_rng
from fusedsl.tracing.rules import draws

# The known answers that Random123 publishes: counter, key, result.
PUBLISHED = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]
EXACT = {
    "random": lambda rng, shape: rng.random(shape),
    "random32": lambda rng, shape: rng.random(shape, np.float32),
    "uniform": lambda rng, shape: rng.uniform(-2, 5, shape),
    "integers": lambda rng, shape: rng.integers(-3, 2**62 + 2**61, shape),
    "bytes": lambda rng, shape: rng.integers(255, size=shape, dtype=np.uint8, endpoint=True),
}
NEAR = {
    "normal": lambda rng, shape: rng.normal(0, 2, shape),
    "normal32": lambda rng, shape: rng.standard_normal(shape, np.float32),
    "exponential": lambda rng, shape: rng.exponential(3, shape),
}


@pytest.mark.parametrize("answer", PUBLISHED)
def test_philox_gives_the_published_answers(answer):
    counter, key, result = ([int(word, 16) for word in part.split()] for part in answer)
    assert list(philox(counter, key)) == result


def test_a_stream_is_the_words_of_successive_counters():
    words = [*philox((0, 0, 6, 0), (5, 1)), *philox((1, 0, 6, 0), (5, 1))]
    assert [stream_word(at, 6, 2**32 + 5, 32) for at in range(8)] == words
    rng = default_rng(2**32 + 5)
    rng.random(), rng.normal(size=3), rng.integers(9)
    assert rng.random(8, np.float32).tolist() == [(word >> 8) * 2.0**-24 for word in words]


@heavy_on_cuda
@pytest.mark.parametrize("name", [*EXACT, *NEAR])
def test_a_draw_is_the_same_inside_and_outside_and_advances(name, device):
    draw, x = (EXACT | NEAR)[name], np.zeros((7, 45), np.uint8)
    fused, inside, outside = (
        fusedsl.fuse(lambda x, rng: x + draw(rng, x.shape)),
        default_rng(3),
        default_rng(3),
    )
    for _ in range(3):
        got, want = fetched(fused(placed(x, device), inside)), draw(outside, x.shape)
        assert type(want) is np.ndarray and got.dtype == want.dtype
        np.testing.assert_allclose(got, want, rtol=0 if name in EXACT else 4 * np.finfo(want.dtype).eps)
        assert name not in EXACT or np.array_equal(got, want)
    assert inside.draws == outside.draws == 3


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 32), (np.float64, 64)])
def test_kernels_give_the_bits_of_the_definition_under_any_schedule(dtype, width, device):
    x, words = np.zeros((37, 21), dtype), stream_word(np.arange(21 * 39, dtype=np.uint64), 0, 8, width)
    want = (words >> 8) * 2.0**-24 if width == 32 else (words >> 12) * 2.0**-52
    fused = fusedsl.fuse(lambda x, rng: x + rng.random((39, 21), dtype)[2:])
    given = placed(x, device)
    for schedule in fused.plan(given, default_rng(8)).segments[0].candidates()[: 6 if device == "cpu" else 1]:
        got = fused.with_options(schedule=schedule)(given, default_rng(8))
        np.testing.assert_array_equal(fetched(got), want.reshape(39, 21)[2:])


def test_numpy_computes_the_same_draws_where_fusion_is_off():
    plain = draws.integers(4, 1, (50,), np.dtype(int), -5, 10**18, False)
    rng = default_rng(4)
    rng.random()
    np.testing.assert_array_equal(rng.integers(-5, 10**18, 50), plain)


def test_a_draw_that_two_segments_use_is_the_same_in_both():
    @fusedsl.fuse
    def twice(x, rng):
        noise = rng.random(x.shape)
        return x + noise, (x + noise).T[::2] * 1

    x = np.zeros((9, 14))
    assert len(twice.plan(x, default_rng(0)).kernels) == 2
    whole, part = twice(x, default_rng(0))
    np.testing.assert_array_equal(whole.T[::2], part)


def test_dropout_is_one_kernel(device):
    dropout = fusedsl.fuse(lambda x, rng: np.where(rng.random(x.shape, np.float32) < 0.25, 0, x / 0.75))
    x = placed(normal(100, 200), device)
    plan = dropout.plan(x, default_rng(0))
    assert len(plan.kernels) == 1 and not plan.fallbacks
    assert np.mean(fetched(dropout(x, default_rng(0))) == 0) == pytest.approx(0.25, abs=0.01)


def test_a_monte_carlo_mean_stores_no_samples():
    pi = fusedsl.fuse(lambda rng, n: 4 * (rng.random(n) ** 2 + rng.random(n) ** 2 < 1).mean())
    assert [segment.kind for segment in pi.plan(default_rng(0), 10**6).segments] == ["reduction"]
    assert pi(default_rng(0), 10**6) == pytest.approx(np.pi, abs=0.01)


def test_a_draw_of_a_fixed_size_fuses():
    mean = fusedsl.fuse(lambda rng: rng.random(10**5).mean())
    assert [segment.kind for segment in mean.plan(default_rng(0)).segments] == ["reduction"]
    assert mean(default_rng(0)) == pytest.approx(default_rng(0).random(10**5).mean(), 1e-14)


@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("random32", stats.uniform()),
        ("uniform", stats.uniform(-2, 7)),
        ("normal", stats.norm(0, 2)),
        ("normal32", stats.norm()),
        ("exponential", stats.expon(0, 3)),
        # A remainder of 64 bits would make the lower two thirds of this range half as likely again.
        ("integers", stats.uniform(-3, 2.0**62 + 2.0**61)),
    ],
)
def test_draws_follow_their_law_and_are_uncorrelated(name, law):
    rng = default_rng(1)
    first, second, child = ((EXACT | NEAR)[name](each, 100_000) * 1.0 for each in (rng, rng, rng.spawn(1)[0]))
    assert stats.kstest(first, law.cdf).pvalue > 1e-3
    assert abs(np.corrcoef([first, second, child, np.roll(first, 1)]) - np.eye(4)).max() < 0.015


def test_integers_reach_both_ends_and_take_arrays():
    rng = default_rng(0)
    assert set(rng.integers(-2, 2, 200, endpoint=True)) == {-2, -1, 0, 1, 2}
    assert set(rng.integers(2, size=50, dtype=bool)) == {False, True}
    assert rng.integers(0, 2**64, 50, np.uint64).max() > 2**63
    assert rng.integers([0, 10, 20], [1, 11, 21]).tolist() == [0, 10, 20]


def test_a_generator_pickles_and_spawns_new_streams():
    rng = default_rng([1, 2, 3])
    rng.random(3)
    twin = pickle.loads(pickle.dumps(rng))
    assert rng.random() == twin.random()
    assert (
        len({each.random() for each in (*rng.spawn(2), *rng.spawn(2), rng, default_rng(), default_rng())})
        == 7
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda rng: rng.random(-1),
        lambda rng: rng.random(2.5),
        lambda rng: rng.random(3, np.int32),
        lambda rng: rng.random(3, out=np.zeros(4)),
        lambda rng: rng.normal(0, -1, 3),
        lambda rng: rng.normal(0, np.array([1, -1])),
        lambda rng: rng.normal(np.zeros(4), 1, 3),
        lambda rng: rng.exponential(-1),
        lambda rng: rng.uniform(0, np.inf),
        lambda rng: rng.integers(3, 3),
        lambda rng: rng.integers(0, 300, 2, np.uint8),
        lambda rng: rng.integers(3, dtype=float),
    ],
)
def test_bad_arguments_raise_what_numpy_raises(call):
    with pytest.raises((ValueError, TypeError, OverflowError)) as wanted:
        call(np.random.default_rng(0))
    with pytest.raises(wanted.type):
        call(default_rng(0))
