"""Tracing knows some code by the module that it lies in. Moving that code must not go unnoticed."""

import inspect

import numpy as np
from support.compare import check, normal

import fusedsl
from fusedsl import fuse

X = normal(3, 8)


def test_a_cut_does_not_make_the_body_run_again():
    plan = check(lambda x: fusedsl.cut(x * 2) + 1, X)
    assert len(plan.segments) == 2 and plan.reruns_body is None


def test_an_op_is_placed_at_the_users_line_past_our_frames_and_numpys():
    line = inspect.currentframe().f_lineno + 1
    (segment,) = fuse(lambda x: np.ptp(x.reshape(4, 6), 1)).plan(X).segments
    assert segment.location == f"{__file__}:{line}"


def test_our_own_methods_on_constants_break_no_graph():
    def by_way_of_text(x):
        return x + np.ones(8).astype(str).astype(np.float32)

    assert check(by_way_of_text, X, kernels=1).reruns_body is None
