"""Runs an operation that is not fused: through NumPy on the host, or a GPU library on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.errors import FusionError
from fusedsl.runtime.launching import Allocation
from fusedsl.runtime.strides import has_strides
from fusedsl.schedule.fusion.steps import LibraryStep
from fusedsl.support.trees import leaves_of, unflatten

MIN_POOLED_ELEMENTS = 1 << 18  # of a result, whose page faults would cost more than the way to the pool
Layout = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # the first fields of an `Allocation`


def call_on(
    device: str, function: Callable[..., Any], args: Any, kwargs: Any, name: str, warned_about: set[str]
) -> Any:
    if device == "cpu":
        return function(*args, **kwargs)
    from fusedsl.backends.cuda.library import call_library

    return call_library(function, args, kwargs, device, name, warned_about)


def library_launch(step: LibraryStep, warned_about: set[str]) -> Callable[..., Sequence[Any]]:
    """From the call's leaves, and a layout for each result that is read later, to those results."""
    call, name = step.operation.call, step.operation.name
    assert call and call.structure
    function, structure = call.function, call.structure
    (*_, positional), (_, keywords, _, named) = structure[-1]
    count = len(positional)

    def conformed(results: Any, leaves: Sequence[Any], layouts: Sequence[Layout]) -> list[Any]:
        wanted = [result for result, memory in zip(leaves_of(results), step.results, strict=True) if memory]
        return [
            _conform(x, Allocation(*layout), leaves, step) for x, layout in zip(wanted, layouts, strict=True)
        ]

    def run(leaves: Sequence[Any], layouts: Sequence[Layout]) -> Sequence[Any]:
        args, kwargs = unflatten(structure, iter(leaves))
        if step.device == "cpu" and _is_large(layouts):
            from fusedsl.runtime.cpu.native import runtime  # `import fusedsl` must not load LLVM

            return conformed(runtime().pooled(function, *args, **kwargs), leaves, layouts)
        return conformed(call_on(step.device, function, args, kwargs, name, warned_about), leaves, layouts)

    def run_directly(leaves: Sequence[Any], layouts: Sequence[Layout]) -> Sequence[Any]:
        """A small product takes NumPy a microsecond, and `run` ten."""
        if _is_large(layouts):
            return run(leaves, layouts)
        if keywords:
            result = function(*leaves[:count], **dict(zip(keywords, leaves[count:], strict=True)))
        else:
            result = function(*leaves)
        is_new = type(result) is np.ndarray and result.base is None and id(result) not in map(id, leaves)
        if is_new and ((result.shape, result.strides, result.dtype),) == layouts:
            return (result,)
        return conformed(result, leaves, layouts)

    return run if step.device != "cpu" or any(positional) or any(named) else run_directly


def _is_large(layouts: Sequence[Layout]) -> bool:
    return bool(layouts) and math.prod(layouts[0][0]) >= MIN_POOLED_ELEMENTS


def _conform(result: Any, layout: Allocation, operands: Sequence[Any], step: LibraryStep) -> Any:
    array = result if step.device != "cpu" else np.asarray(result)
    if (array.shape, array.dtype) != (layout.shape, layout.dtype):
        raise FusionError(
            f"{step.operation.name} at {step.operation.location} gave {array.dtype}{array.shape}, "
            f"where fusedsl expected {layout.dtype}{layout.shape}"
        )
    laid_out = 0 in array.shape or has_strides(array, layout.strides)
    is_own = step.device != "cpu" or (
        array.flags.owndata and not any(array is operand for operand in operands)
    )
    if laid_out and is_own:
        return array
    if step.device == "cpu":
        host = backend_for("cpu").empty(layout)
        host[...] = array
        return host
    # With its axes in the order of memory, the wanted layout is C order.
    view = backend_for(step.device).view
    axes = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
    shape, strides = (tuple(each[axis] for axis in axes) for each in (array.shape, array.strides))
    return view(
        view(array, shape, strides, 0, array.dtype).copy(), layout.shape, layout.strides, 0, layout.dtype
    )
