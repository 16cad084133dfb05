"""Judges one inexact result against the same statement in extended precision."""

import ml_dtypes
import numpy as np
from fuzz.cases import OPERAND

# In units of the result's epsilon. The ops page says why complex functions get more.
ULPS = 4
COMPLEX_ULPS = 16
SUM_ULPS = 8


def is_inexact(dtype):
    return dtype.kind in "fc" or dtype.name == "bfloat16"


class Reference:
    """One statement on widened operands. `dtype` is that of its result under NumPy."""

    def __init__(self, statement, scope, dtype):
        self.statement, self.scope, self.info = statement, scope, ml_dtypes.finfo(dtype)
        self.eps = np.longdouble(self.info.eps)
        self.operands = [eval(code, scope) for code in OPERAND.findall(statement.code)]
        self.is_complex = dtype.kind == "c" or any(map(np.iscomplexobj, self.operands))
        # SciPy has no extended precision.
        self.real = np.float64 if "special." in statement.code else np.longdouble
        self.complex = np.result_type(self.real, 1j)
        self.value = self.of(lambda x: x)

    def of(self, change):
        def widened(operand):
            if isinstance(operand, type):
                return self.complex if self.is_complex else self.real
            if np.iscomplexobj(operand):
                return change(np.asarray(operand, self.complex))
            # NumPy converts an operand to the result's type first.
            return change(np.asarray(operand).astype(self.info.dtype).astype(self.real))

        return np.asarray(
            eval(OPERAND.sub(r"widened(\1)", self.statement.code), self.scope | {"widened": widened})
        )

    @property
    def largest(self):
        arrays = [each for each in self.operands if not isinstance(each, type)]
        return max(np.max(_sizes(np.asarray(each).astype(np.clongdouble)), initial=0) for each in arrays)

    def unless_overflow(self, bound, scale):
        """Whether a partial result overflows depends on the order."""
        return np.where(scale < self.info.max / 4, bound, np.inf)


def _sizes(x):
    return np.where(np.isfinite(x), abs(x), 0)


def near(reference):
    bound = (COMPLEX_ULPS if reference.is_complex else ULPS) * reference.eps * abs(reference.value)
    if "erfc" in reference.statement.code:  # SciPy's own error grows as its result falls
        return bound * (2 + abs(np.log(abs(reference.value))))
    if reference.is_complex and "log1p" in reference.statement.code:  # as in NumPy, it is log(1 + z)
        return bound + ULPS * reference.eps
    return bound


def cancelling(reference):
    """A formula whose last step adds terms as large as the operands."""
    return near(reference) + reference.unless_overflow(
        ULPS * reference.eps * (1 + reference.largest), reference.largest
    )


def special(reference):
    """SciPy's own errors grow in the tails, and near the zeros of the gamma functions."""
    growth = 4 + abs(np.log(abs(reference.value)))
    cancels = "gammaln" in reference.statement.code or "psi" in reference.statement.code
    return np.nan_to_num(near(reference) * growth) + (4 * cancelling(reference) if cancels else 0)


def power(reference):
    """A complex power is the exponential of a product."""
    growth = (
        1
        + reference.largest * (np.pi + abs(np.log(1e-9 + reference.largest)))
        + abs(np.log(abs(reference.value)))
    )
    return near(reference) * (growth if reference.is_complex else 1)


def summed(reference):
    scale = reference.of(_sizes)
    # Products of tiny operands underflow, and the root of their sum shows it.
    floor = np.sqrt(np.longdouble(reference.info.tiny)) * ("norm" in reference.statement.code)
    reach = np.maximum(scale, reference.largest) ** (2 if floor else 1)
    return reference.unless_overflow(SUM_ULPS * reference.eps * scale + floor, reach * _longest(reference))


def running(reference):
    """NumPy's running sums, and its products of matrices, are not pairwise."""
    return summed(reference) * np.sqrt(_longest(reference))


def product(reference):
    most = reference.of(lambda x: np.maximum(_sizes(x), 1))
    least = reference.of(lambda x: np.where(_sizes(x) > 0, np.minimum(_sizes(x), 1), 1))
    bound = near(reference) * np.sqrt(_longest(reference))
    return reference.unless_overflow(bound, np.where(least > reference.info.tiny, most, np.inf))


def deviation(reference):
    bound = SUM_ULPS * reference.eps * reference.largest + np.sqrt(np.longdouble(reference.info.tiny))
    return reference.unless_overflow(bound, 4 * reference.largest**2 * _longest(reference))


def variance(reference):
    bound = deviation(reference)
    return bound * (bound + 2 * np.sqrt(_sizes(reference.value)))


def _longest(reference):
    """About how many elements go into one of the result."""
    arrays = [np.asarray(each) for each in reference.operands if not isinstance(each, type)]
    shares = (max(each.size // max(reference.value.size, 1), *each.shape, 1) for each in arrays)
    return max(shares) if is_accumulated_in_own_type(reference) else 1


def is_accumulated_in_own_type(reference):
    return reference.info.bits > 16


FAMILIES = {
    each.__name__: each
    for each in (near, cancelling, special, power, summed, running, product, deviation, variance)
}


def wrong_elements(statement, scope, got, want):
    """Where `got` is out of tolerance, and also farther from the truth than NumPy's `want`."""
    reference = Reference(statement, scope, want.dtype)
    bound, truth = FAMILIES[statement.family](reference), reference.value
    # SciPy flushes some subnormal results to zero.
    floor = reference.info.tiny if "special." in statement.code else ULPS * reference.info.smallest_subnormal
    bound = np.where(np.isnan(bound), 0, bound) + np.longdouble(floor)
    if reference.is_complex:  # Their special values are tested op by op.
        ordinary = np.isfinite(want) & (abs(truth) < reference.info.max / 4)
        bound = np.where(ordinary, bound, np.inf)
    rounded = truth.astype(np.complex128 if truth.dtype.kind == "c" else np.float64).astype(want.dtype)
    got, want, rounded = (x.astype(np.clongdouble) for x in (got, want, rounded))
    error = abs(got - truth)
    # An infinite truth makes a relative bound infinite too, but it must be met exactly.
    is_open = np.isinf(bound) & (np.isfinite(truth) | (statement.family != "near") | reference.is_complex)
    is_close = np.isfinite(error) & ((error <= bound) | ((error <= abs(want - truth)) & np.isfinite(want)))
    is_close |= np.isfinite(want) & (abs(got - want) <= bound)  # integers may wrap on the way, as in NumPy
    return ~(is_open | is_close | _same(got, want) | _same(got, rounded))


def _same(a, b):
    return (a == b) | (np.isnan(a) & np.isnan(b))
