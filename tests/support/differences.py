"""Holds a gradient to finite differences of the undecorated function."""

import functools
import warnings

import numpy as np

import fusedsl
from fusedsl.support.trees import leaves_of
from support.arguments import fetched, placed

STEP = 2.0**-17
TOLERANCE = 2e-6
LARGEST_RESULT = 1e5  # beyond it, rounding would drown the differences of all other results
MOST_ELEMENTS = 40  # of one argument, that are moved


def _is_double(value):
    return isinstance(value, np.ndarray | np.generic | float) and np.result_type(value) in (float, complex)


def _leaves(tree):
    """As `leaves_of`, which is not traced."""
    if not isinstance(tree, tuple | list | dict):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(item)]


def _total(function, weights, *args):
    """A weighted sum of all results. Those with no weight may be NaN, and count for nothing."""
    leaves = _leaves(function(*(each.copy() if isinstance(each, np.ndarray) else each for each in args)))
    pairs = ((leaf, weight) for leaf, weight in zip(leaves, weights, strict=True) if weight is not None)
    return sum((np.sum(np.where(weight != 0, leaf, 0) * weight).real for leaf, weight in pairs), 0.0)


def _weights(results):
    rng = np.random.default_rng(0)

    def weight(leaf):
        parts = rng.uniform(0.5, 1.5, (2, *np.shape(leaf))) * (abs(leaf) < LARGEST_RESULT)
        return parts[0] + 1j * parts[1] if np.iscomplexobj(leaf) else parts[0]

    return [weight(leaf) if _is_double(leaf) else None for leaf in leaves_of(results)]


def _slope(total, args, at, index, direction):
    """None at a jump, a kink or the edge of the domain, where differences say nothing."""

    def moved(steps):
        array = np.array(args[at])
        array[index] += direction * steps * STEP
        value = array if isinstance(args[at], np.ndarray) else type(args[at])(array)
        try:
            return total(*args[:at], value, *args[at + 1 :])
        except (ValueError, LookupError):
            return np.nan

    values = np.array([moved(steps) for steps in range(-2, 3)])
    near, far = (values[3] - values[1]) / (2 * STEP), (values[4] - values[0]) / (4 * STEP)
    slack = TOLERANCE * (1 + abs(near)) + 2e-15 * abs(values[2]) / STEP
    is_smooth = abs(near - far) < slack and abs(np.diff(values, 4)[0]) / STEP < slack
    return (near, 2 * slack) if is_smooth and np.isfinite(values).all() else None


def check_gradient(function, *args, device="cpu", strict=False):
    """In each argument of double precision. Gives the number of slopes that could be compared."""
    argnums = tuple(at for at, each in enumerate(args) if _is_double(each))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        total = functools.partial(_total, function, _weights(function(*placed(args, "cpu"))))
        fused = fusedsl.value_and_grad(total, argnums).with_options(strict=strict)
        value, gradients = fetched(fused(*placed(args, device)))
        np.testing.assert_allclose(value, total(*args), rtol=1e-9, atol=1e-9)
        compared = 0
        for at, gradient in zip(argnums, gradients, strict=True):
            argument = np.asarray(args[at])
            assert (gradient.shape, gradient.dtype) == (argument.shape, argument.dtype)
            for place in np.random.default_rng(0).permutation(argument.size)[:MOST_ELEMENTS]:
                index = np.unravel_index(place, argument.shape)
                for direction in (1, 1j)[: 1 + np.iscomplexobj(argument)]:
                    if np.isfinite(argument[index]) and (found := _slope(total, args, at, index, direction)):
                        got, (want, slack) = (gradient[index] * direction).real, found
                        assert abs(got - want) <= slack, f"{got}, not {want}, at {index} of argument {at}"
                        compared += 1
    return compared
