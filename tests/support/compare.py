"""Runs a function fused and under plain NumPy, and compares all that a caller could see."""

import copy
import dataclasses
import functools

import numpy as np
import pytest

import fusedsl
from fusedsl.support.trees import leaves_of, map_leaves
from support.arguments import at_another_size, fetched, jittered, placed, widened, with_other_values

__all__ = ["Reference", "assert_same", "check", "fetched", "normal", "placed"]

# As a share of each element's own size, or of the least normal number if that is larger.
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}
LEAST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126, "float32": 2.0**-126, "float64": 2.0**-1022}
JITTERED_RUNS = 8
NOISE_MARGIN = 4
ERRORS = (ValueError, TypeError, LookupError, ArithmeticError)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


class Reference:
    """Says how far rounding may move each element of `function(*args)`, which matters where sums cancel.

    That is NumPy's own distance from a run in a wider type, and the spread of NumPy's answers as the
    arguments move by their last bits. Nothing runs unless some element is outside the plain tolerance.
    """

    def __init__(self, function, *args):
        self._function, self._args = function, args

    def _run(self, args):
        with np.errstate(all="ignore"):
            return leaves_of(self._function(*args))

    @functools.cached_property
    def _runs(self):
        runs = [self._run(jittered(self._args, seed)) for seed in range(JITTERED_RUNS)]
        try:
            return [*runs, self._run(widened(self._args))]
        except TypeError:  # LAPACK and SciPy have no extended precision
            return runs

    def slack(self, leaf, want):
        """For the result's leaf with this number, of which NumPy made `want`."""
        others = (np.asarray(run[leaf]) for run in self._runs)
        gaps = [abs(_as_double(each) - want) for each in others if each.shape == want.shape]
        return NOISE_MARGIN * np.max([np.where(np.isfinite(gap), gap, 0) for gap in gaps], 0)


def _as_double(array):
    return array.astype(complex if array.dtype.kind == "c" else float)


def assert_same(got, want, *, exact=False, on_host=True, reference=None):
    """With a `Reference` for `want`, an element that is small only by cancellation may differ more."""
    if dataclasses.is_dataclass(want) or isinstance(want, dict | list | tuple):
        assert type(got) is type(want)
        assert map_leaves(lambda _: None, copy.copy(got)) == map_leaves(lambda _: None, copy.copy(want))
    for at, (each, wanted) in enumerate(zip(leaves_of(got), leaves_of(want), strict=True)):
        if isinstance(wanted, np.ndarray | np.generic | float):
            assert type(each) is type(wanted) or not on_host, f"{type(each)}, not {type(wanted)}"
            slack = reference and functools.partial(reference.slack, at)
            _assert_same_elements(np.asarray(each), np.asarray(wanted), exact, slack)
        else:
            assert type(each) is type(wanted) and each == wanted


def _assert_same_elements(got, want, exact, slack):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    name = want.real.dtype.name
    if name not in TOLERANCE:
        np.testing.assert_array_equal(got, want)
        return
    got, want = _as_double(got), _as_double(want)
    if exact:
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got.real) & (got == 0), np.signbit(want.real) & (want == 0))
        return
    # Whatever cancels, NaNs and infinities must agree, and no error is large beside the largest element.
    tolerance, finite = TOLERANCE[name], np.isfinite(want)
    np.testing.assert_allclose(
        got, want, rtol=tolerance, atol=tolerance * np.abs(want[finite]).max(initial=0)
    )
    with np.errstate(all="ignore"):
        excess = np.where(finite, abs(got - want) - tolerance * np.maximum(abs(want), LEAST_NORMAL[name]), 0)
        wrong = excess > (slack(want) if slack and (excess > 0).any() else 0)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} elements are wrong, the first at {np.argwhere(wrong)[0]}: "
        f"{got[wrong][:4]}, not {want[wrong][:4]}"
    )


def check(function, *args, device="cpu", kernels=None, exact=False, options=None, again=True, **kwargs):
    """Compare results and arguments with NumPy's, and return the plan.

    A first call traces, a second finds its plan in the cache, a third takes the shortcut to it, and one
    at another size plans anew from the same trace. So, unless `again` is false, all four are made.
    `function` may be fused already: the later calls then go to a copy, and leave its counters alone.
    With `kernels`, the plan has at most that many and no fallback.
    """
    fused = function if hasattr(function, "plan") else fusedsl.fuse(function, **(options or {}))
    call = args, kwargs
    with np.errstate(all="ignore"):
        _compare(fused, call, device, exact, may_raise=False)
        unused = placed(call, device)
        plan = fused.plan(*unused[0], **unused[1])
        if again:
            turns = range(1, 4 if fused is function else 3)
            repeated = fused.with_options() if fused is function else fused
            for other in [*(with_other_values(call, turn) for turn in turns), at_another_size(call)]:
                _compare(repeated, other, device, exact, may_raise=True)
    if kernels is not None:
        assert not plan.fallbacks and len(plan.kernels) <= kernels, plan
    return plan


def _compare(fused, call, device, exact, may_raise):
    def outcome(function, args, kwargs):
        return function(*args, **kwargs), args, kwargs

    plain = functools.partial(outcome, fused.__wrapped__)
    try:
        want = plain(*placed(call, "cpu"))
    except ERRORS as error:
        if not may_raise:
            raise
        with pytest.raises(type(error)):
            outcome(fused, *placed(call, device))
        return
    got = fetched(outcome(fused, *placed(call, device)))
    assert_same(got, want, exact=exact, on_host=device == "cpu", reference=Reference(plain, *call))
