"""The options that say what is fused, and the library calls that run the rest."""

import numpy as np
import pytest
from support.compare import check, fetched, normal, placed

import fusedsl
from fusedsl import fuse

pytestmark = pytest.mark.filterwarnings("ignore::fusedsl.FusionWarning")

X = normal(6, 6) / 4 + 1


def chain(x):
    x3 = x * x * x * x
    x6 = x3 / x / x / x
    return x6 * x * x


def chain_and_product(x):
    x8 = chain(x)
    return x8 * np.linalg.multi_dot([x8, x8])


def fused_indices(plan):
    return [segment.op_indices for segment in plan.segments if segment.kind != "fallback"]


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, [(0, 1, 2, 3, 4, 5, 6, 7)]),
        ({"op_range": (3, 6)}, [(3, 4, 5)]),
        ({"op_range": (5, 6), "allowlist": ["divide"]}, [(3, 4, 5)]),
        ({"blocklist": ["true_divide"]}, [(0, 1, 2), (6, 7)]),
        ({"blocklist": ["divide"], "min_segment_size": 3}, [(0, 1, 2)]),
        ({"max_segment_size": 3}, [(0, 1, 2), (3, 4, 5), (6, 7)]),
        ({"op_range": (0, 0)}, []),
    ],
)
def test_options_choose_the_ops(options, fused, device):
    plan = check(chain, X, device=device, options=options, exact=True)
    assert fused_indices(plan) == fused
    assert len(plan.fallbacks) == 8 - sum(map(len, fused))
    assert all(segment.reason for segment in plan.fallbacks) and not plan.unsupported_ops()


def test_any_one_op_can_be_left_out():
    def f(x, out):
        y = np.abs(x).T[1:].astype(np.float64)
        whole, rest = divmod(y, 0.3)
        np.add(x, 1, out=out)
        return whole.reshape(-1).sum() + rest.var(0, keepdims=True), np.where(x > 1, x, 0)

    for stop in range(13):
        plan = check(f, X, np.zeros_like(X), options={"op_range": (0, stop)})
        assert all(index < stop for indices in fused_indices(plan) for index in indices)


def test_ops_with_no_rule_are_listed(device):
    plan = check(chain_and_product, X, device=device, options={"op_range": (3, 6)})
    assert plan.unsupported_ops() == {"multi_dot"}
    assert plan.unsupported_ops(skip_after_last_kernel=True) == set()
    assert check(chain_and_product, X, device=device).unsupported_ops(skip_after_last_kernel=True) == {
        "multi_dot"
    }


def test_a_library_result_never_aliases_an_argument():
    x = normal(5)
    result = fuse(lambda x: x.astype(np.float32)[::-1].copy(), blocklist=["getitem"])(x)
    assert not np.shares_memory(result, x)
    np.testing.assert_array_equal(result, x[::-1])


def test_strict_names_the_line_of_a_fallback():
    with pytest.raises(
        fusedsl.FusionError, match=rf"multi_dot.*:{chain_and_product.__code__.co_firstlineno + 2}"
    ):
        fuse(chain_and_product, strict=True)(X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"blocklist": ["divid"]}, ValueError, "did you mean 'divide'"),
        ({"allowlist": "divide"}, TypeError, "list of op names"),
        ({"op_range": (4, 2)}, ValueError, "op_range"),
        ({"max_segment_size": 0}, ValueError, "positive"),
        ({"min_segment_size": 5, "max_segment_size": 2}, ValueError, "larger"),
        ({"cache_size": -1}, ValueError, "positive"),
        ({"strikt": True}, TypeError, "did you mean 'strict'"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        fuse(**options)


def test_with_options_leaves_the_original_alone():
    f = fuse(chain, blocklist=["multiply"])
    assert fused_indices(f.with_options(max_segment_size=2).plan(X)) == [(3, 4), (5,)]
    assert fused_indices(f.plan(X)) == [(3, 4, 5)]


def test_a_printed_plan_shows_each_op_with_its_index():
    text = str(fuse(chain, op_range=(3, 6)).plan(X))
    assert "3:divide 4:divide 5:divide" in text and "outside op_range" in text


def test_disabling_runs_the_plain_function(monkeypatch, device):
    monkeypatch.setenv("FUSEDSL_DISABLE", "1")

    @fuse
    def f(x):
        assert type(x) is np.ndarray
        x += 1
        return x * 2

    x = placed(X, device)
    np.testing.assert_array_equal(fetched(f(x)), (X + 1) * 2)
    np.testing.assert_array_equal(fetched(x), X + 1)
