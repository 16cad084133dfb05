import importlib.util

import pytest


@pytest.fixture
def cuda_compiler():
    if importlib.util.find_spec("numba_cuda") is None:
        pytest.skip("needs the cu12 or cu13 extra")
