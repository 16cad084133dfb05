"""Marks that several test files share."""

import pytest

# For tests of code that both devices share, where a GPU adds little but its slower compiles.
heavy_on_cuda = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.heavy])]
)
