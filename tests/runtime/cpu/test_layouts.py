"""The native test of a call's shapes, strides and dtypes."""

import numpy as np
import pytest

from fusedsl.codegen.cpu.support.layouts import NO_LAYOUTS, packed_layouts
from fusedsl.runtime.arrays import signature_of
from fusedsl.runtime.cpu.native import runtime

MATRIX = np.zeros((4, 4), np.float32)
ARRAYS = [
    MATRIX,
    MATRIX.T,
    MATRIX[::-1],
    MATRIX[:, :3],
    MATRIX[:3],
    MATRIX[0],
    MATRIX[..., None],
    MATRIX.view(np.int32),
    MATRIX.view(">f4"),
    np.zeros((), np.float32),
]


@pytest.mark.parametrize("known", ARRAYS)
def test_only_the_same_layouts_pass(known):
    have_layouts = runtime().have_layouts
    first, last = (
        packed_layouts([*signature_of(a), *signature_of(b)]) for a, b in ((known, MATRIX), (MATRIX, known))
    )
    for given in ARRAYS:
        assert have_layouts(first, given, MATRIX + 1) is (given is known)
        assert have_layouts(last, MATRIX + 1, given) is (given is known)
    assert not have_layouts(NO_LAYOUTS, known)
