"""A gather checks its indices only where they may be out of range."""

import numpy as np
import pytest
from support.arguments import placed
from support.compare import check

from fusedsl import fuse

TABLE = np.linspace(0, 1, 256, dtype=np.float32)
NUMBERS = np.random.default_rng(0).integers(-1000, 1000, (40, 200))

IN_RANGE = {
    "argmax": lambda t, i: t[i.argmax(1)],
    "clip": lambda t, i: t[np.clip(i, 0, len(t) - 1)],
    "the next place": lambda t, i: t[np.clip(i, 0, len(t) - 2) + 1],
    "remainder": lambda t, i: t[i % len(t)],
    "remainder by a constant": lambda t, i: np.take(t, i % 7),
    "bytes": lambda t, i: t[i.astype(np.uint8)],
    "mask": lambda t, i: t[i & 63],
    "choice": lambda t, i: t[np.where(i > 0, 3, i % 5).T],
    "positions": lambda t, i: t[np.arange(len(i)) * 2] + i[:, 0],
    "along an axis": lambda t, i: np.take_along_axis(i, i.argmin(1, keepdims=True), 1),
}
OUT_OF_RANGE = {
    "one past": lambda t, i: t[np.clip(i, 0, len(t) - 1) + 1],
    "a larger divisor": lambda t, i: t[i % (len(t) + 1)],
    "a negative divisor": lambda t, i: t[i % -300],
    "a divisor from the data": lambda t, i: t[i % i[::-1]],
    "wrapping": lambda t, i: t[:100][np.clip(i, 0, 50).astype(np.int8) * np.int8(5)],
    "a short table": lambda t, i: t[:255][i.astype(np.uint8)],
    "a flat argmax": lambda t, i: t[np.arange(i.size).reshape(i.shape).argmax(keepdims=True)],
    "NaN": lambda t, i: t[np.clip(i * np.nan, 0, 5).astype(int)],
}


def has_check(function, *args):
    bodies = (segment._scheduled.nest.body for segment in fuse(function).plan(*args).segments)
    return any(store.level == "flag" for body in bodies for store in body.stores)


@pytest.mark.parametrize("name", IN_RANGE)
def test_indices_that_are_known_to_fit_are_not_checked(name, device):
    check(IN_RANGE[name], TABLE, NUMBERS, device=device, again=device == "cpu")
    assert not has_check(IN_RANGE[name], TABLE, NUMBERS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_others_still_raise(name):
    assert has_check(OUT_OF_RANGE[name], TABLE, NUMBERS)
    for function in (OUT_OF_RANGE[name], fuse(OUT_OF_RANGE[name])):
        with pytest.raises(IndexError):
            function(TABLE, NUMBERS)


def test_a_later_call_may_need_the_check(device):
    fused = fuse(lambda t, i, n: t[i % n])
    (table, numbers), _ = placed(((TABLE, NUMBERS), {}), device)
    fused(table, numbers, 200), fused(table, numbers, 200)
    for short, count in ((table, 300), (table[:100], 200)):
        with pytest.raises(IndexError):
            fused(short, numbers, count)
