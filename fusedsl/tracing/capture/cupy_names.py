"""Lets a function that is written with CuPy trace: each CuPy function stands for NumPy's of its name."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fusedsl.backends import backend_for
from fusedsl.runtime.kinds.cupy_arrays import CUPY
from fusedsl.support.trees import map_leaves
from fusedsl.tracing.arrays import fresh, read
from fusedsl.tracing.capture.gate import Gate
from fusedsl.tracing.capture.values import is_fixed, is_impure
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules import rule_for

_HOST_MODULES = {
    "cupy": "numpy",
    "cupy.fft": "numpy.fft",
    "cupy.linalg": "numpy.linalg",
    "cupyx.scipy.special": "scipy.special",
}
_HOST_PACKAGES = {"cupy": "numpy", "cupyx.scipy": "scipy"}


def prepare(gate: Gate, callee: Any, module: str, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    if not module.startswith("cupy"):
        return None
    for name, host in _HOST_PACKAGES.items():
        if callee is getattr(sys.modules.get(name), "get_array_module", None):
            is_on_gpu = any(is_proxy(each) and each.device != "cpu" for each in args)
            return functools.partial(importlib.import_module, name if is_on_gpu else host)
    for name, host in _HOST_MODULES.items():
        if (own := sys.modules.get(name)) and (peer := _peers(own, host).get(id(callee))):
            gate.objects.pin(callee)
            return functools.partial(_on_gpu, gate, peer, args, kwargs)
    return None


@functools.lru_cache(maxsize=16)
def _peers(module: ModuleType, host_name: str) -> dict[int, Any]:
    """By the id of each of the module's own functions, the pure function of that name on the host."""
    try:
        host = vars(importlib.import_module(host_name))
    except ImportError:  # CuPy does not need SciPy
        return {}
    pairs = ((own, host.get(name)) for name, own in vars(module).items() if not name.startswith("_"))
    return {
        id(own): peer
        for own, peer in pairs
        if own is not peer
        and callable(peer)
        and not isinstance(peer, type)
        and (is_fixed(peer) or rule_for(peer))
        and not is_impure(peer)
    }


def _on_gpu(gate: Gate, peer: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`peer`, but what it makes from nothing or from host arrays is on the GPU."""

    def placed(leaf: Any) -> Any:
        if not is_proxy(leaf) or (term := read(leaf)).node.device not in (None, "cpu"):
            return leaf
        if term.node.device:  # the user asks for this upload
            gate.settle([leaf])
            return gate.objects.admit(
                gate.recorder.build(backend_for(_device(gate)).upload, gate.recipes.array(leaf)), "upload"
            )
        return fresh(term.placed(_device(gate)), leaf._order)

    stays = any(is_proxy(leaf) and read(leaf).node.device not in (None, "cpu") for leaf in gate.leaves(args))
    result = gate.call(peer, *args, **kwargs)
    return result if stays else map_leaves(placed, result)


def _device(gate: Gate) -> str:
    """The arguments' GPU, or else CuPy's current one."""
    session = gate.session
    device = session.default_device
    if device == "cpu":
        current = session.observed(sys.modules["cupy"].cuda.runtime.getDevice, "CuPy's current device")
        device = f"cuda:{current}"
    session.kinds.setdefault(device, CUPY)
    return device
