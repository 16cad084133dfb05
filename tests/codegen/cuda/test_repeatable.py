"""Kernels whose blocks meet give the same bits in whatever order the blocks run."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import hashlib
import numpy as np
import fusedsl

x = np.random.default_rng(0).standard_normal((2, 1 << 17), np.float32)
for function, how in [
    (lambda a: a.sum(), "split"),
    (lambda a: a.reshape(-1, 32).var(0), "split"),
    (lambda a: a.cumsum(1), "split"),
    (lambda a: a.reshape(-1, 8).cumsum(0), "split"),
    (lambda a: a / (a * a).sum(1, keepdims=True), "cluster"),
]:
    fused, given = fusedsl.fuse(function), fusedsl.to_device(x)
    plan = fused.plan(given)
    if how in repr(plan):  # GPUs before sm_90 have no clusters
        assert len(plan.kernels) == 1, plan
    else:
        assert how == "cluster", plan
    first, second = (fused(given).copy_to_host() for _ in range(2))
    assert first.tobytes() == second.tobytes()
    np.testing.assert_allclose(first, function(x.astype(float)), rtol=1e-4, atol=1e-3)
    print(hashlib.sha256(first).hexdigest())
"""


@pytest.mark.gpu
def test_results_do_not_depend_on_the_order_of_blocks():
    """An emulated driver takes the order from this variable. A real GPU varies it unasked."""
    outputs = {
        subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | {"VGPU_SEED": seed})
        for seed in ("2", "3", "4")
    }
    assert len(outputs) == 1 and len(outputs.pop().split()) == 5
