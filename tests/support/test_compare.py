"""The comparison itself: it must catch planted faults, and let rounding through."""

from unittest import mock

import numpy as np
import pytest

from fusedsl.driver import pipeline
from fusedsl.graph.facts import Facts
from fusedsl.tracing.replay.tree import Stretch
from support.compare import Reference, assert_same, check, normal


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def centred(x):
    return x - x.mean(-1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_small_elements_that_are_set_to_zero_are_caught(dtype):
    x = normal(1024, dtype=dtype) * {np.float16: 2, np.float32: 6, np.float64: 14}[dtype]
    want = softmax(x)
    limit = {np.float16: 1e-3, np.float32: 1e-5, np.float64: 1e-13}[dtype] * want.max()
    flushed = np.where(want < limit, 0, want)
    assert (flushed != want).sum() > 400
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_same(flushed, want, reference=Reference(softmax, x))


def test_another_order_of_adding_passes_but_a_small_error_beside_it_does_not():
    x = normal(64, 512) + np.float32(3)
    want, reference = centred(x), Reference(centred, x)
    reordered = x - x[:, ::-1].mean(-1, dtype=float, keepdims=True).astype(np.float32)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_same(reordered, want)
    assert_same(reordered, want, reference=reference)
    reordered.flat[abs(want).argmin()] += 3e-5
    with pytest.raises(AssertionError, match="1 of 32768 elements"):
        assert_same(reordered, want, reference=reference)


def stale_plan():
    """A plan goes on using the inputs of its first call."""
    compile_plan = pipeline.KernelExecutor.compile

    def faulty(self, plan, key, inputs):
        entry, first = compile_plan(self, plan, key, inputs), list(inputs)
        entry.run = lambda _, run=entry.run: run(first)
        return entry

    return mock.patch.object(pipeline.KernelExecutor, "compile", faulty)


def swapping_replay():
    """A replay, which only a later call takes, has its arguments the wrong way round."""
    follow = Stretch.follow
    return mock.patch.object(
        Stretch,
        "follow",
        lambda self, given, tried: follow(self, given[::-1] if self.children else given, tried),
    )


def unguarded_size():
    """A trace that has looked at a size serves all others too."""
    return mock.patch.object(Facts, "force", Facts.peek)


@pytest.mark.parametrize("fault", [stale_plan, swapping_replay, unguarded_size])
def test_a_fault_that_only_a_later_call_meets_is_caught(fault):
    def difference(x, y):
        return (x - y) / len([None] * x.shape[0])

    arguments = normal(5, 8), normal(5, 8, seed=1)
    check(difference, *arguments)
    with fault():
        check(difference, *arguments, again=False)
        with pytest.raises(AssertionError):
            check(difference, *arguments)
