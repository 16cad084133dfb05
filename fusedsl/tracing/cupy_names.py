"""Lets a function that is written with CuPy trace: each CuPy function stands for NumPy's of its name."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from fusedsl.runtime.arrays import is_traceable
from fusedsl.runtime.kinds import kind_of
from fusedsl.runtime.kinds.cupy_arrays import CUPY
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tracing import breaks, methods, purity
from fusedsl.tracing.arrays import constant_array, fresh, read
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.stand_ins import Opaque, Watcher
from fusedsl.tracing.substitutes import for_constant

_HOST_MODULES = {
    "cupy": "numpy",
    "cupy.fft": "numpy.fft",
    "cupy.linalg": "numpy.linalg",
    "cupyx.scipy.special": "scipy.special",
}
_HOST_PACKAGES = {"cupy": "numpy", "cupyx.scipy": "scipy"}


def substitute_for(value: Any, watcher: Watcher) -> Any:
    """What the body gets for a callable of CuPy's that can be traced; None for anything else."""
    cupy = sys.modules.get("cupy")
    if cupy is None or not callable(value):
        return None
    if value is getattr(cupy, "ndarray", None):
        return _ArrayType(value, watcher)
    for name, host in _HOST_PACKAGES.items():
        if value is getattr(sys.modules.get(name), "get_array_module", None):
            return functools.partial(_array_module, watcher, name, host)
    for name, host in _HOST_MODULES.items():
        if (module := sys.modules.get(name)) and (peer := _peers(module, host).get(id(value))):
            return peer if isinstance(peer, np.ufunc) else _on_gpu(value, peer, watcher)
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
        if own is not peer and callable(peer) and not isinstance(peer, type) and purity.is_constant(peer)
    }


def _is_on_gpu(value: Any) -> bool:
    return value.device != "cpu" if is_proxy(value) else kind_of(value) is CUPY


def _array_module(watcher: Watcher, name: str, host: str, *arrays: Any) -> Any:
    module = importlib.import_module(name if any(map(_is_on_gpu, arrays)) else host)
    return watcher.watch(module, watcher.root(module), module.__name__)


class _ArrayType(Opaque):
    """`cupy.ndarray`, of which each array on a GPU is an instance."""

    def __init__(self, real: Any, watcher: Watcher) -> None:
        super().__init__(real)
        self._watcher = watcher

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._watcher.give_up("it calls cupy.ndarray")
        return super().__call__(*args, **kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        return _is_on_gpu(instance) if is_proxy(instance) else isinstance(instance, self._real)


def _on_gpu(real: Callable[..., Any], peer: Callable[..., Any], watcher: Watcher) -> Callable[..., Any]:
    """`peer`, but what it makes from nothing or from host arrays is on the GPU."""
    session = watcher.session

    def adopted(leaf: Any) -> Any:
        return breaks.entered(session, leaf) if kind_of(leaf) is CUPY else leaf

    def placed(leaf: Any) -> Any:
        if is_proxy(leaf) and read(leaf).node.device == "cpu":  # the user asks for this upload
            leaf = np.asarray(session.dispatch(methods.demand, (leaf,), {}))
        if type(leaf) is np.ndarray and is_traceable(leaf):
            leaf = constant_array(leaf)
        if not is_proxy(leaf) or (term := read(leaf)).node.device:
            return leaf
        return fresh(term.placed(_device(watcher)), leaf._order)

    def substitute(*args: Any, **kwargs: Any) -> Any:
        if not session.is_open:
            return real(*args, **kwargs)
        args, kwargs = map_leaves(adopted, (args, kwargs))
        stays = any(
            is_proxy(leaf) and read(leaf).node.device not in (None, "cpu") for leaf in leaves_of(args)
        )
        result = for_constant(peer)(*args, **kwargs)
        return result if stays else map_leaves(placed, result)

    return substitute


def _device(watcher: Watcher) -> str:
    """The arguments' GPU, or else CuPy's current one."""
    session = watcher.session
    device: str = session.default_device
    if device == "cpu":
        current = sys.modules["cupy"].cuda.runtime.getDevice
        watcher.require(f"{watcher.root(current)}() == {current()}", "CuPy's current device changed")
        device = f"cuda:{current()}"
    session.kinds.setdefault(device, CUPY)
    return device
