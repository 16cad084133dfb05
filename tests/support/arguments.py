"""Copies of a call's arguments: on a device, with other values, in a wider type, or at another size.

The arrays of each copy keep their layouts, and share memory as the originals do.
"""

import numpy as np

import fusedsl
from fusedsl.backends import backend_for
from fusedsl.support.trees import leaves_of, map_leaves

_WIDER = {
    "float16": np.float32,
    "bfloat16": np.float32,
    "float32": np.float64,
    "float64": np.longdouble,
    "complex64": np.complex128,
    "complex128": np.clongdouble,
}


def _rebuilt(tree, new_memory, view):
    """`new_memory` gets all the elements that some arrays are views of, and `view` remakes each array."""
    memories, views = {}, {}

    def rebuild(leaf):
        if type(leaf) is not np.ndarray:
            return leaf
        base = leaf
        while isinstance(base.base, np.ndarray):
            base = base.base
        if id(base) not in memories:
            memories[id(base)] = new_memory(np.asarray(base).ravel("K"))
        if id(leaf) not in views:
            offset = leaf.ctypes.data - base.ctypes.data if leaf.size else 0
            views[id(leaf)] = view(memories[id(base)], leaf, offset, base.itemsize)
        return views[id(leaf)]

    return map_leaves(rebuild, tree)


def _host_view(memory, like, offset, itemsize):
    growth = memory.itemsize // itemsize
    dtype = _WIDER[like.dtype.name] if growth > 1 else like.dtype
    strides = [growth * stride for stride in like.strides] if like.size else None
    view = np.ndarray(like.shape, dtype, memory.view(np.uint8), growth * offset, strides)
    view.flags.writeable = like.flags.writeable
    return view


def _device_view(memory, like, offset, itemsize):
    view = backend_for(memory.device).view(memory, like.shape, like.strides, offset, like.dtype)
    view.writeable = like.flags.writeable
    return view


def placed(tree, device):
    """On "cpu" or "cuda"."""
    if device == "cpu":
        return _rebuilt(tree, np.copy, _host_view)
    return _rebuilt(tree, lambda elements: fusedsl.to_device(elements.view(np.uint8)), _device_view)


def fetched(tree):
    return map_leaves(lambda x: x.copy_to_host() if isinstance(x, fusedsl.DeviceArray) else x, tree)


def widened(tree):
    return _rebuilt(
        tree, lambda elements: elements.astype(_WIDER.get(elements.dtype.name, elements.dtype)), _host_view
    )


def jittered(tree, seed):
    """Each float moves by up to two units in its last place."""
    rng = np.random.default_rng(seed)

    def jitter(elements):
        if elements.dtype.name not in _WIDER:
            return elements.copy()
        epsilon = 2.0**-7 if elements.dtype.name == "bfloat16" else np.finfo(elements.dtype).eps
        wide = elements.astype(_WIDER[elements.dtype.name])
        return (wide + wide * (rng.uniform(-2, 2, elements.shape) * epsilon)).astype(elements.dtype)

    return _rebuilt(tree, jitter, _host_view)


def with_other_values(tree, turn):
    """Elements change places and floats shrink, so indices stay in bounds and signs stay as they were."""
    factor = 1 - turn / 8

    def others(elements):
        moved = np.roll(elements, turn)
        return (moved * factor).astype(moved.dtype) if moved.dtype.name in _WIDER else moved

    return map_leaves(lambda x: x * factor if type(x) is float else x, _rebuilt(tree, others, _host_view))


def at_another_size(tree):
    """The first array's first axis is shorter by one, and so is each axis that was as long."""
    lengths = (leaf.shape[0] for leaf in leaves_of(tree) if type(leaf) is np.ndarray and leaf.ndim)
    length, views = next(lengths, 0), {}

    def shorten(leaf):
        if type(leaf) is not np.ndarray or length < 2:
            return leaf
        key = (*(slice(extent - (extent == length)) for extent in leaf.shape), ...)
        return views.setdefault(id(leaf), leaf[key])

    return map_leaves(shorten, tree)
