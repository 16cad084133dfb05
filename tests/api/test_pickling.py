"""Fused functions pickle as plain ones do, and their copies share traces without going stale."""

import copy
import functools
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

from fusedsl import fuse

X = np.arange(4.0)


class Model:
    def __init__(self, gain):
        self.gain = gain

    @fuse
    def apply(self, x):
        return x * self.gain


def test_what_pickles_plain_pickles_fused():
    for function in (fuse(functools.partial(np.multiply, 3.0)), fuse(np.triu, strict=True), Model(3.0).apply):
        for pickler in (pickle, cloudpickle):
            restored = pickle.loads(pickler.dumps(function))
            np.testing.assert_array_equal(restored(np.ones((2, 2))), function(np.ones((2, 2))))
            assert restored._values == function._values
    assert copy.deepcopy(Model.apply) is Model.apply
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(fuse(lambda x: x))


SENDER = """
import pickle, sys, threading
import cloudpickle, numpy as np
from fusedsl import fuse

SCALE, LOCK = 2.0, threading.Lock()

@fuse
def helper(x, turns):
    return helper(x + 1, turns - 1) if turns else x

@fuse(fastmath=True)
def scaled(x, shift=1.0):
    "Its docstring."
    return helper(x, 2) * SCALE + shift

@fuse
def locked(x):
    with LOCK:
        return x + 1

assert pickle.loads(pickle.dumps(locked)) is locked
assert pickle.loads(pickle.dumps(scaled.with_options(strict=True))).__wrapped__ is scaled.__wrapped__
first = cloudpickle.dumps(scaled)
SCALE = 5.0
sys.stdout.buffer.write(pickle.dumps([first, cloudpickle.dumps(scaled.with_options(strict=True))]))
"""


def test_functions_of_a_script_travel_with_their_globals():
    pickles = pickle.loads(subprocess.check_output([sys.executable, "-c", SENDER]))
    copies = [pickle.loads(each) for each in pickles * 3]
    for function, scale in zip(copies, [2, 5] * 3, strict=True):
        np.testing.assert_array_equal(function(X), (X + 2) * scale + 1)
    assert [function.cache_info().traces for function in copies] == [1, 1, 0, 0, 0, 0]
    assert (copies[0].__qualname__, copies[0].__doc__) == ("scaled", "Its docstring.")
    assert copies[1]._values == {"fastmath": True, "strict": True}


def test_copies_follow_their_own_state():
    weights = np.ones(4)
    pickled = cloudpickle.dumps((fuse(lambda x: x * weights), weights))
    (first, its_weights), (second, _), (third, other_weights) = (pickle.loads(pickled) for _ in range(3))
    np.testing.assert_array_equal(first(X), X)
    its_weights += 1
    other_weights += 2
    for function, factor in ((second, 1), (third, 3), (first, 2)):
        np.testing.assert_array_equal(function(X), X * factor)


def test_copies_change_only_their_own_state():
    total = np.zeros(4)

    def add(x):
        total[:] += x

    pickled = cloudpickle.dumps((fuse(add), total))
    (first, first_total), (second, second_total) = (pickle.loads(pickled) for _ in range(2))
    first(X * 0)
    second(X)
    np.testing.assert_array_equal([first_total, second_total], [X * 0, X])


def test_copies_return_their_own_captured_arrays():
    table = np.zeros(4)
    pickled = cloudpickle.dumps((fuse(lambda x: (x + 1, table[1:])), table))
    for function, own in [pickle.loads(pickled) for _ in range(2)]:
        assert np.shares_memory(function(X)[1], own)
