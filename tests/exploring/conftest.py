import importlib.util

import pytest


@pytest.fixture(autouse=True)
def tuning_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDSL_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.fixture
def cuda_compiler():
    if importlib.util.find_spec("numba_cuda") is None:
        pytest.skip("needs the cu12 or cu13 extra")
