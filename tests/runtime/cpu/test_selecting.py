"""Our boolean indexing gives what NumPy's does, on each of its paths."""

import numpy as np
import pytest

from fusedsl.runtime.cpu.selecting import CHUNK, selected


@pytest.mark.parametrize("length", [5, 5000, 2 * CHUNK + 7])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
@pytest.mark.parametrize(
    ("leading", "row", "dtype", "order"),
    [
        ((), (), "f8", "C"),
        ((), (3,), ">i2", "C"),
        ((2,), (2,), "c8", "C"),
        ((), (3,), "f4", "F"),
        ((), (0,), "?", "C"),
    ],
)
def test_it_picks_what_numpy_picks(length, share, leading, row, dtype, order):
    rng = np.random.default_rng(length)
    array = rng.integers(0, 1000, (*leading, length, *row)).astype(dtype, order=order)
    mask = rng.random((*leading, length)) < share
    got, wanted = selected(array, mask), array[mask]
    np.testing.assert_array_equal(got, wanted, strict=True)
    assert got.flags.owndata == wanted.flags.owndata and (got.strides == wanted.strides or not got.size)
