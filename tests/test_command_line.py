"""`python -m fusedsl`."""

import subprocess
import sys

import pytest

import fusedsl
from fusedsl import __main__ as command
from fusedsl.runtime import disk_cache
from fusedsl.runtime.cuda import compiler, driver


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Tuning results lie in the same folder, where clearing would be most likely to harm them."""
    monkeypatch.setenv("FUSEDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSEDSL_TUNING_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def report(cache, capsys, monkeypatch):
    def run(cuda, packages):
        monkeypatch.setattr(command, "_driver_version", lambda: cuda)
        monkeypatch.setattr(command, "_version", packages.get)
        command.main([])
        return capsys.readouterr().out

    return run


def test_it_reports_versions_and_the_cache_and_changes_nothing(cache):
    disk_cache.write("a", bytes(1 << 20))
    before = list(cache.iterdir())
    run = subprocess.run([sys.executable, "-m", "fusedsl"], capture_output=True, text=True, check=True)
    for words in (fusedsl.__version__, "numpy 2.", "vectors", f"{cache}: 1 kernel, 1.00 MiB", "GPU use"):
        assert words in run.stdout
    assert list(cache.iterdir()) == before


def test_clearing_removes_our_kernels_only(cache, capsys):
    kept = [cache / name for name in ("notes.kernel", "0" * 64 + ".json")]
    for path in kept:
        path.write_text("kept")
    kept += [cache / ("1" * 64 + ".kernel"), cache / ("2" * 64 + ".kernel")]
    kept[2].mkdir(), kept[3].symlink_to(kept[0])
    disk_cache.write("a", b"1"), disk_cache.write("b", b"2")
    command.main(["--clear-cache"])
    assert "Removed 2 kernels" in capsys.readouterr().out
    assert set(cache.iterdir()) == set(kept)


def test_a_cache_that_is_absent_or_cannot_be_used(cache, report, monkeypatch, capsys):
    monkeypatch.setenv("FUSEDSL_CACHE_DIR", str(cache / "later"))
    command.main(["--clear-cache"])
    assert "Removed 0 kernels" in capsys.readouterr().out and not (cache / "later").exists()
    (cache / "later").write_text("a file")
    assert "not in use" in report(None, {})
    with pytest.raises(SystemExit, match="Cannot clear"):
        command.main(["--clear-cache"])


@pytest.mark.parametrize(
    ("cuda", "packages", "advice"),
    [
        (None, {}, ["NVIDIA's driver", "pip install -U 'numba-cuda[cu13]'"]),
        ((12, 4), {}, ["CUDA 12.4", "'numba-cuda[cu12]'"]),
        ((11, 8), {}, ["a driver for CUDA 12"]),
        ((12, 4), {"numba-cuda": "0.30", "cuda-bindings": "13.1"}, ["is for CUDA 13", "'numba-cuda[cu12]'"]),
        (
            (13, 0),
            {"numba-cuda": "0.30", "cuda-core": "0.7.0"},
            ["1.3.1 or later: with 0.7.0", "'cuda-core>=1.3.1'"],
        ),
        ((13, 0), {"numba-cuda": "0.30", "cuda-core": "1.2.2"}, ["with 1.2.2, no kernel compiles"]),
    ],
)
def test_what_is_missing_comes_with_its_remedy(report, cuda, packages, advice):
    text = report(cuda, packages)
    assert "not ready" in text and all(words in text for words in advice)


def test_a_broken_compiler_or_a_hidden_gpu_is_reported(report, monkeypatch):
    def fail(*_):
        raise driver.CudaError("it is broken")

    monkeypatch.setattr(compiler, "ptx", fail)
    assert "(CudaError: it is broken). Run:" in report((13, 0), {"numba-cuda": "0.30"})
    monkeypatch.setattr(compiler, "ptx", lambda *_: "")
    monkeypatch.setattr(driver, "api", fail)
    assert "a GPU: it is broken" in report((13, 0), {"numba-cuda": "0.30", "cuda-core": "1.10.0"})


@pytest.mark.gpu
def test_it_lists_the_gpus(cache, capsys):
    command.main([])
    text = capsys.readouterr().out
    assert "GPU use  ready" in text and text.count(" GiB\n") == driver.device_count()
