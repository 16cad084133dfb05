"""Chains of choices by one counter, which become look-ups."""

import numpy as np
import pytest
from support.compare import normal

import fusedsl


@pytest.mark.parametrize(("dtype", "length"), [("float32", 32), ("float64", 7), ("int16", 13)])
def test_a_sort_is_right_under_each_schedule(dtype, length):
    x = (normal(37, length) * 100).astype(dtype)
    if x.dtype.kind == "f":
        x[3, 2], x[4, :3] = np.nan, np.inf
    ordered = fusedsl.fuse(lambda x: np.sort(x)[:, ::-1] * 2)
    (segment,) = ordered.plan(x).segments
    for schedule in segment.candidates():
        np.testing.assert_array_equal(
            ordered.with_options(schedule={0: schedule})(x), np.sort(x)[:, ::-1] * 2
        )


def test_a_counter_that_names_no_entry_gives_the_default():
    def pick(x, counters):
        result = x[:, :1]
        for at in range(1, 8):
            result = np.where(counters == at, x[:, at : at + 1], result)
        return result

    x, counters = normal(37, 8), np.array([0, 7, 8, -1, 3, 2**40, -(2**63), 1])
    fused = fusedsl.fuse(pick)
    (segment,) = fused.plan(x, counters).segments
    for schedule in segment.candidates():
        np.testing.assert_array_equal(
            fused.with_options(schedule={0: schedule})(x, counters), pick(x, counters)
        )
