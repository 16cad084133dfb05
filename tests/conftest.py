"""What every test gets: a kernel cache and a tuning store of its own, and the devices to run on."""

import os
import signal
import threading
from functools import cache

import pytest
from support.cuda_fixtures import cupy, driver, foreign, gpu, new_stream, second_gpu  # noqa: F401


@cache
def has_cuda_driver():
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError, OSError):
        return False
    return status == driver.CUresult.CUDA_SUCCESS


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run the tests that need minutes or gigabytes")


def pytest_runtest_setup(item):
    if item.get_closest_marker("heavy") and not item.config.getoption("heavy"):
        pytest.skip("runs with --heavy")
    if item.get_closest_marker("gpu") and not has_cuda_driver():
        pytest.skip("needs a CUDA driver")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEDSL_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("kernels")))
        patch.setenv("FUSEDSL_TUNING_DIR", os.fspath(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch):
    """An empty store, for one test alone."""
    monkeypatch.setenv("FUSEDSL_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def ctrl_c():
    """Presses it. A process that a shell starts in the background would otherwise ignore the signal."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, handler)
