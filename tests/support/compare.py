"""Runs a function fused and under plain NumPy, and compares all that a caller could see."""

import copy
import dataclasses

import numpy as np

import fusedsl
from fusedsl.support.trees import leaves_of, map_leaves

TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def _moved(tree, copy_of_base, view):
    """A copy of `tree` whose arrays keep their strides, and share memory as the originals do."""
    bases, views = {}, {}

    def move(leaf):
        if type(leaf) is not np.ndarray:
            return leaf
        base = leaf
        while isinstance(base.base, np.ndarray):
            base = base.base
        if id(base) not in bases:
            bases[id(base)] = copy_of_base(base.ravel("K").view(np.uint8))
        if id(leaf) not in views:
            views[id(leaf)] = view(
                bases[id(base)], leaf, leaf.ctypes.data - base.ctypes.data if leaf.size else 0
            )
        return views[id(leaf)]

    return map_leaves(move, tree)


def _host_view(memory, like, offset):
    view = np.ndarray(like.shape, like.dtype, memory, offset, like.strides if like.size else None)
    view.flags.writeable = like.flags.writeable
    return view


def _device_view(memory, like, offset):
    from fusedsl.backends import backend_for

    view = backend_for(memory.device).view(memory, like.shape, like.strides, offset, like.dtype)
    view.writeable = like.flags.writeable
    return view


def placed(tree, device):
    """A copy of `tree` on "cpu" or "cuda"."""
    if device == "cpu":
        return _moved(tree, np.copy, _host_view)
    return _moved(tree, fusedsl.to_device, _device_view)


def fetched(tree):
    return map_leaves(lambda x: x.copy_to_host() if isinstance(x, fusedsl.DeviceArray) else x, tree)


def assert_same(got, want, *, exact=False, on_host=True):
    if dataclasses.is_dataclass(want) or isinstance(want, dict | list | tuple):
        assert type(got) is type(want)
        assert map_leaves(lambda _: None, copy.copy(got)) == map_leaves(lambda _: None, copy.copy(want))
        for each, wanted in zip(leaves_of(got), leaves_of(want), strict=True):
            assert_same(each, wanted, exact=exact, on_host=on_host)
        return
    if not isinstance(want, np.ndarray | np.generic | float):
        assert type(got) is type(want) and got == want
        return
    assert type(got) is type(want) or not on_host, f"{type(got)}, not {type(want)}"
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    tolerance = TOLERANCE.get(want.real.dtype.name)
    if tolerance is None:
        np.testing.assert_array_equal(got, want)
        return
    got, want = (x.astype(complex if x.dtype.kind == "c" else float) for x in (got, want))
    if exact:
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got.real) & (got == 0), np.signbit(want.real) & (want == 0))
    else:
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)


def check(function, *args, device="cpu", kernels=None, exact=False, options=None, **kwargs):
    """Compare results and arguments with NumPy's, and return the plan.

    `function` may be fused already. With `kernels`, the plan has at most that many and no fallback.
    """
    fused = function if hasattr(function, "plan") else fusedsl.fuse(function, **(options or {}))
    plain, ours = placed((args, kwargs), "cpu"), placed((args, kwargs), device)
    with np.errstate(all="ignore"):
        want = fused.__wrapped__(*plain[0], **plain[1])
        got = fused(*ours[0], **ours[1])
        assert_same(fetched(got), want, exact=exact, on_host=device == "cpu")
        assert_same(fetched(ours), plain, exact=exact, on_host=device == "cpu")
        again = placed((args, kwargs), device)
        plan = fused.plan(*again[0], **again[1])
    if kernels is not None:
        assert not plan.fallbacks and len(plan.kernels) <= kernels, plan
    return plan
