"""Each op runs where its arrays are. Specs stand for GPUs where there are none."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from support.compare import check, normal

import fusedsl
from fusedsl import fuse, spec

X = normal(5, 8)
HOST, FIRST, SECOND = (spec(X.shape, X.dtype, device) for device in ("cpu", "cuda", "cuda:1"))
WEIGHTS = normal(8)


def branches(a, b, c):
    return a * 2, b + 1, np.exp(c)


def test_branches_get_a_segment_on_each_device():
    plan = fuse(branches).plan(HOST, FIRST, SECOND)
    assert [segment.device for segment in plan.segments] == ["cpu", "cuda:0", "cuda:1"]
    assert "cuda:1" in plan.segments[2].reason


@pytest.mark.gpu
def test_branches_run_in_their_places():
    from fusedsl.runtime.cuda.driver import device_count

    if device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b, c = fuse(branches)(X, fusedsl.to_device(X), fusedsl.to_device(X, 1))
    assert (type(a), b.device, c.device) == (np.ndarray, "cuda:0", "cuda:1")
    for got, want in zip((a, b.copy_to_host(), c.copy_to_host()), branches(X, X, X), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


def assign(left, right):
    left[1:] = right[1:]


@pytest.mark.parametrize("devices", [(HOST, FIRST), (FIRST, HOST), (FIRST, SECOND)])
@pytest.mark.parametrize(
    "function",
    [
        lambda left, right: left * 2 + right,
        lambda left, right: np.concatenate([left, left, right]),
        lambda left, right: left @ right.T,
        lambda left, right: np.kron(left, right),
        assign,
    ],
)
def test_one_op_may_not_mix_devices(function, devices):
    with pytest.raises(fusedsl.DeviceMismatchError) as raised:
        fuse(function).plan(*devices)
    assert all(
        part in str(raised.value) for part in ("'left'", "'right'", *(each.device for each in devices))
    )


def test_what_a_function_builds_or_captures_is_uploaded(device):
    def f(x):
        return x * WEIGHTS + np.hanning(8) + np.arange(8), np.ones(3)

    plan = check(f, X, device=device, kernels=2)
    assert {segment.device[:3] for segment in plan.segments} == {device[:3]}


@pytest.mark.gpu
def test_host_scalars_go_by_value():
    f = fuse(lambda x, scale, other: x * scale + other.sum())
    for scale in (2, 3):
        result = f(fusedsl.to_device(X), np.array(scale, np.float32), WEIGHTS)
        np.testing.assert_allclose(result.copy_to_host(), X * scale + WEIGHTS.sum(), rtol=1e-5)


def test_a_plan_for_a_gpu_needs_none():
    plan = fuse(lambda signal: signal / signal.sum(1, keepdims=True)).plan(spec((4096, 1024), "f2", "cuda"))
    assert "signal" in plan.kernels[0].source and "normalization" in str(plan)


def test_specs_stop_at_a_break():
    plan = fuse(lambda x: x * 2 if x.sum() > 0 else x).plan(FIRST)
    assert not plan.complete and [segment.kind for segment in plan.segments] == ["reduction", "fallback"]


def test_a_spec_cannot_be_run():
    with pytest.raises(TypeError, match="plan"):
        fuse(np.exp)(HOST)


@pytest.mark.parametrize(
    "arguments",
    [{"shape": (-1,)}, {"device": "gpu"}, {"strides": (4, 4)}, {"arch": "sm_90"}, {"dtype": object}],
)
def test_bad_specs_are_refused(arguments):
    with pytest.raises((ValueError, TypeError)):
        spec(**{"shape": (4,), "dtype": "f4"} | arguments)


def test_device_arrays_without_numba_cuda_get_the_install_command():
    script = """
import sys
sys.modules["cuda"] = None
import fusedsl
class Foreign:
    __cuda_array_interface__ = dict(shape=(4,), typestr="<f4", data=(256, False), version=3)
fusedsl.fuse(lambda x: x + 1)(Foreign())
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "pip install" in errors.splitlines()[-1]


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy keeps the call on the device")
def test_going_by_way_of_the_host_warns_once_for_each_function():
    for _ in range(2):
        f = fuse(lambda x: np.sort(np.sort(x) * -2) + 1)
        with pytest.warns(fusedsl.FusionWarning, match="sort") as seen:
            f(x := fusedsl.to_device(np.arange(200.0))), f(x)  # a short sort would fuse
        assert len(seen) == 1
