"""What users stored with a release, and the imports that its manual showed, still work."""

import dataclasses
import importlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.compare import assert_same, normal

import fusedsl
from fusedsl.backends import backend_for
from fusedsl.schedule.cpu.target import CpuTarget
from released import functions

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def loaded(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def expected(release):
    return json.loads((release / "expected.json").read_text())


def has_fields(schedule, fields):
    return dataclasses.asdict(schedule).items() >= fields.items()


@pytest.mark.parametrize("function", functions.TUNED, ids=lambda function: function.__name__)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_tuning_results_are_found_and_used(release, function, target, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDSL_TUNING_DIR", str(shutil.copytree(release / "tuning", tmp_path / "tuning")))
    monkeypatch.setattr(backend_for("cpu", None), "target", CpuTarget(**expected(release)["cpu"]))
    x = fusedsl.spec(functions.SHAPE, "float32", target, arch="sm_90" if target == "cuda" else None)
    (tuned,), (untuned,) = (fusedsl.fuse(function, autotune=each).plan(x).segments for each in (True, False))
    assert has_fields(tuned.schedule, expected(release)["winners"][f"{function.__name__} {target}"])
    assert tuned.schedule != untuned.schedule


def test_schedules_keep_their_fields(release):
    for schedule, (kind, fields) in zip(
        loaded(release, "schedules"), expected(release)["schedules"], strict=True
    ):
        assert type(schedule).__name__ == kind and has_fields(schedule, fields)
        assert schedule == type(schedule)(**fields) and schedule.describe()


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("by_name", functions.softmax.__wrapped__),
        ("with_options", functions.softmax.__wrapped__),
        ("undecorated", functions.scaled),
        ("partial", lambda x: x * 5 + 1),
        ("method", lambda x: np.tanh(x) * 3),
    ],
)
def test_fused_functions_run_fused(release, name, plain):
    fused, x = loaded(release, name), normal(*functions.SHAPE)
    assert_same(fused(x), plain(x))
    assert len(fused.plan(x).kernels) == 1


def test_a_fused_function_keeps_its_options(release):
    x = normal(*functions.SHAPE)
    (segment,) = loaded(release, "with_options").plan(x).segments
    assert has_fields(segment.schedule, expected(release)["winners"]["softmax cpu"])


def test_a_task_of_a_dask_graph_runs(release):
    pytest.importorskip("dask")
    chunk = normal(2, 6)
    assert_same(loaded(release, "dask_task")((slice(0, 2), slice(0, 6)), chunk), chunk * 2 + 1)


def test_a_spec_loads(release):
    assert loaded(release, "spec") == fusedsl.spec((3, 4), "float32", "cuda")


@pytest.mark.gpu
def test_a_device_array_loads(release):
    assert loaded(release, "device_array").copy_to_host().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("fusedsl.tracing.rules.table", "rule"),
        ("fusedsl.tracing.session", "NotFusable"),
        ("fusedsl.codegen.cuda.twin", "load_vector"),
        ("fusedsl.codegen.cuda.primitives", "load_vector"),
    ],
)
def test_imports_that_the_manual_showed(release, module, name):
    if module.endswith("primitives"):
        pytest.importorskip("numba_cuda")
    assert callable(getattr(importlib.import_module(module), name))
