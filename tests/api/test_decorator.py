"""A fused function looks like the one that it wraps, to people and to type checkers; and what it logs."""

import inspect
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusedsl
from fusedsl import fuse


def scale(x: np.ndarray, /, factor: float = 2.0, *, shift: int = 0) -> np.ndarray:
    """Scales."""
    return x * factor + shift


class Layer:
    def plain(self, x: np.ndarray, factor: float = 2.0) -> np.ndarray:
        """Scales too."""
        return x * factor

    fused = fuse(plain)


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        (fuse(scale), scale),
        (fuse(strict=True)(scale).with_options(fastmath=True), scale),
        (Layer.fused, Layer.plain),
        (Layer().fused, Layer().plain),
    ],
)
def test_name_docstring_and_signature_are_kept(fused, plain):
    for name in ("__name__", "__qualname__", "__doc__", "__module__", "__annotations__"):
        assert getattr(fused, name) == getattr(plain, name)
    assert inspect.signature(fused) == inspect.signature(plain)


TYPED = """
from typing import assert_type
from fusedsl import fuse

@fuse
def bare(x: float, *, n: int = 1) -> str: return ""

@fuse(strict=True)
def with_options(x: float) -> bytes: return b""

class Layer:
    @fuse
    def method(self, x: float) -> int: return 0

    @staticmethod
    @fuse
    def static(x: float) -> int: return 0

assert_type(bare(1.0, n=2), str)
assert_type(with_options.with_options(fastmath=True)(1.0), bytes)
assert_type(Layer().method(x=1.0), int)
assert_type(Layer().method.with_options(strict=True)(1.0), int)
assert_type(Layer.method(Layer(), 1.0), int)
assert_type(Layer.static(1.0), int)
assert_type(bare.cache_info().hits, int)

# Under --strict, each of these comments is itself an error unless its line has that fault.
bare("one")  # type: ignore[arg-type]
bare(1.0, m=2)  # type: ignore[call-arg]
with_options()  # type: ignore[call-arg]
Layer().method("one")  # type: ignore[arg-type]
Layer().method()  # type: ignore[call-arg]
fuse(stirct=True)  # type: ignore[call-overload]
"""


def test_type_checkers_see_the_signature(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    # Reading the array libraries' own types would take most of the time.
    skipped = "numpy.*,numba.*,dask.*,xarray.*,fusedsl.exploring.*,fusedsl.runtime.*,fusedsl.codegen.*"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict=True\nfollow_imports=silent\n[mypy-{skipped}]\n"
        "follow_imports=skip\nfollow_imports_for_stubs=True\n"
    )
    environment = os.environ | {"MYPYPATH": str(Path(fusedsl.__file__).parents[1])}
    run = subprocess.run(
        [sys.executable, "-m", "mypy", "typed.py"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout


def test_the_log_tells_of_misses_and_a_hit_is_silent(caplog):
    x = np.ones((4, 4))
    f, branching = fuse(lambda x: np.argsort(x) * 1.625), fuse(lambda x: x if x.sum() else -x)
    with caplog.at_level(logging.DEBUG, "fusedsl"):
        f(x), branching(x), f(np.ma.array(x))
        for words in ("tracing", "first call", "planned", "fallback at", "graph break at", "runs unfused"):
            assert words in caplog.text
        assert {(record.name, record.levelno < logging.WARNING) for record in caplog.records} == {
            ("fusedsl", True)
        }
        caplog.clear()
        f(x)
        assert not caplog.records
