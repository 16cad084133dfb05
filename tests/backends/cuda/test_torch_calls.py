"""The calls that PyTorch runs for its tensors. They are the same functions on the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

torch = pytest.importorskip("torch")

from fusedsl.backends.cuda.torch_calls import ON_TENSORS  # noqa: E402

A = np.random.default_rng(0).standard_normal((2, 5, 6))
TIES = np.float32([[0.0, -0.0, np.nan, 1, -np.nan, -np.inf, 0.0, 1]])


@pytest.mark.parametrize(
    ("function", "args", "options"),
    [
        (np.matmul, (A, A[0].T.astype("f4")), {}),
        (np.matmul, (A[0, 0], A.swapaxes(1, 2)), {}),
        (np.dot, (A.astype("i2"), A[0, 0].astype("f2")), {}),
        (np.sort, (A, 1), {"kind": "mergesort"}),
        (np.sort, (A.astype("i4"), None), {}),
        (np.argsort, (TIES, -1), {"stable": True}),
        (np.fft.fft, (A.astype("i4"),), {"n": 9, "axis": 1, "norm": "ortho"}),
        (np.fft.ifft, (A.astype("c8"),), {"n": None, "axis": -1, "norm": None}),
        (np.fft.rfftn, (A.astype("f4"),), {"s": [4, 7], "axes": [2, 0], "norm": None}),
        (np.fft.irfft2, (A + 1j * A[::-1],), {"s": None, "axes": [1, 2], "norm": "forward"}),
    ],
)
def test_answers_are_numpys(function, args, options):
    tensors = [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in args]
    got, want = ON_TENSORS[function](function, *tensors, **options), function(*args, **options)
    assert_allclose(
        got.resolve_conj().numpy(),
        want,
        atol=100 * np.finfo(np.result_type(want.real, "f4")).eps,
        strict=True,
    )


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (np.matmul, (A[0].astype("i4"), A[0].T.astype("i4"))),
        (np.matmul, (A, A)),
        (np.dot, (A, A.swapaxes(1, 2))),
        (np.sort, (A.astype("c8"),)),
        (np.fft.rfft, (A.astype("c8"),)),
    ],
)
def test_what_would_differ_is_left_to_others(function, args):
    assert ON_TENSORS[function](function, *map(torch.from_numpy, args)) is NotImplemented
