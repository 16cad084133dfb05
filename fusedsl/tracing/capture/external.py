"""What surrounds a call to code that is not traced, in the run that records it and in every replay."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.backends.cuda.views import device_view, views_by_numpy
from fusedsl.backends.library import call_on
from fusedsl.runtime.arrays import is_bare_host_value, is_traceable
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.foreign import as_device_array, is_device_array
from fusedsl.runtime.kinds import ResultKinds, on_streams_of
from fusedsl.support.trees import children, is_container, leaves_of, map_leaves, refill, same_items

Overwrite = Callable[[Any, np.ndarray[Any, Any]], None]  # stores host values in a device array
Caller = Callable[..., Any]  # takes the callee, and then its arguments

_POSITIONAL = compile("lambda callee, /, *args: callee(*args)", "", "eval").co_consts[0]
_GENERAL = compile("lambda callee, /, *args, **kwargs: callee(*args, **kwargs)", "", "eval").co_consts[0]


def caller_at(frame: FrameType, *, has_keywords: bool, is_logger: bool) -> Caller:
    """Makes its calls from the line that this frame is at, as far as tracebacks and warnings can tell."""
    code, line, names = frame.f_code, frame.f_lineno, frame.f_globals
    # A profile must not take it for a run of the body, but a log record names the function.
    name = code.co_name if is_logger else f"<fused {code.co_name}>"
    place = {"co_filename": code.co_filename, "co_name": name, "co_qualname": name}
    template = _GENERAL if has_keywords else _POSITIONAL
    # Each entry of the table says: up to eight instructions on the same line, with no columns.
    count = len(template.co_code) // 2
    table = b"".join(bytes([0xE8 + min(count - at, 8) - 1, 0]) for at in range(0, count, 8))
    return FunctionType(template.replace(**place, co_firstlineno=line, co_linetable=table), names)


def with_keywords(caller: Caller, keywords: tuple[str, ...]) -> Caller:
    """Takes the values of those as its last positional arguments."""

    def call(*args: Any) -> Any:
        split = len(args) - len(keywords)
        return caller(*args[:split], **dict(zip(keywords, args[split:], strict=True)))

    return call if keywords else caller


class UnderErrstate(NamedTuple):
    settings: tuple[tuple[str, Any], ...]
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with np.errstate(**dict(self.settings)):
            return self.function(*args, **kwargs)


def on_streams(kinds: ResultKinds, caller: Caller) -> Caller:
    def call(*args: Any) -> Any:
        with on_streams_of(kinds):
            return caller(*args)

    return call if any(kind and device != "cpu" for device, kind in kinds.items()) else caller


def by_library(device: str, name: str, warned_about: set[str]) -> Caller:
    """For one of NumPy's functions on device arrays."""

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (views := views_by_numpy(function, name, args, kwargs)) is not None:
            return views
        result = call_on(device, function, args, kwargs, name, warned_about)
        return map_leaves(lambda x: backend_for(device).upload(x) if _is_host_array(x) else x, result)

    return call


def _is_host_array(value: Any) -> bool:
    return type(value) is np.ndarray and is_traceable(value)


def by_way_of_host(caller: Caller, overwrite: Overwrite, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Device arrays are copied there and back, but for those of a library with operators of its own."""
    leaves = {id(leaf): leaf for leaf in leaves_of((args, kwargs))}.values()
    bare = [x for x in leaves if type(x) is DeviceArray or (is_device_array(x) and not hasattr(x, "__add__"))]
    if not bare:
        return caller(function, *args, **kwargs)
    backend = backend_for(as_device_array(bare[0]).device)
    swaps = [(x, as_device_array(x).copy_to_host()) for x in bare]

    def returned(leaf: Any) -> Any:
        if (view := device_view(leaf, ((as_device_array(x), copy) for x, copy in swaps))) is not None:
            return view
        is_numeric = is_bare_host_value(leaf) and is_traceable(np.asarray(leaf))
        return backend.upload(np.asarray(leaf)) if is_numeric else leaf

    return swapping(
        lambda *args, **kwargs: caller(function, *args, **kwargs),
        (args, kwargs),
        swaps,
        lambda array, copy: overwrite(as_device_array(array), copy),
        returned,
    )


def swapping(
    function: Callable[..., Any],
    call: tuple[Any, Any],
    swaps: list[tuple[Any, Any]],
    on_change: Callable[[Any, Any], None],
    returned: Callable[[Any], Any],
) -> Any:
    """Call with the second array of each swap in place of the first, which comes back for it."""
    there, back = {id(own): other for own, other in swaps}, {id(other): own for own, other in swaps}
    before = [(other.shape, np.asarray(other).tobytes()) for _, other in swaps]
    args, kwargs = map_leaves(lambda leaf: there.get(id(leaf), leaf), call)
    containers = list(_copied_containers(call, (args, kwargs)))
    back |= {id(copy): own for own, copy, _ in containers}

    def restored(tree: Any, convert: Callable[[Any], Any]) -> Any:
        return map_leaves(
            lambda x: back[id(x)] if id(x) in back else convert(x), tree, lambda x: id(x) in back
        )

    try:
        result = function(*args, **kwargs)
    finally:
        for own, copy, (old_keys, old_items) in containers:  # as `heappush` or `shuffle` would change one
            keys, items = children(copy)
            if keys != old_keys or not same_items(items, old_items):
                refill(own, keys, [restored(item, lambda leaf: leaf) for item in items])
        for (own, other), (shape, contents) in zip(swaps, before, strict=True):
            if other.shape != shape:
                raise ValueError(f"a {type(own).__name__} cannot be resized in place")
            if np.asarray(other).tobytes() != contents:
                on_change(own, other)
    return restored(result, returned)


def _copied_containers(own: Any, copy: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each that `map_leaves` has replaced, with its copy, and what that holds now."""
    kind: type = type(own)
    if own is not copy and is_container(kind):
        yield own, copy, (contents := children(copy))
        for pair in zip(children(own)[1], contents[1], strict=True):
            yield from _copied_containers(*pair)
