"""Sorts a call's arguments into arrays, numbers and the rest, and says what plans depend on."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fusedsl.runtime.arrays import ARRAY_TYPES, needs_staging, signature_of
from fusedsl.runtime.cuda.foreign import QUICK_TYPES, as_device_array, is_device_array
from fusedsl.runtime.kinds import kind_of, kind_of_type
from fusedsl.support.keys import exact_key
from fusedsl.support.trees import Structure, flatten, is_container
from fusedsl.tracing import purity
from fusedsl.tracing.lists import is_long_list
from fusedsl.tracing.numbers import is_number
from fusedsl.tracing.proxy import Proxy
from fusedsl.tracing.sites import identifier

_STAND_INS = Proxy.__module__.rpartition(".")[0]  # the package that defines them all


def is_symbolic(leaf: Any) -> bool:
    """Whether one trace serves all values of this argument."""
    return type(leaf) in (int, float, complex) or (
        isinstance(leaf, np.generic) and is_number(leaf) and leaf.dtype != bool
    )


def flatten_call(args: Any, kwargs: Any, leaves: list[Any]) -> Structure:
    return flatten((args, kwargs), leaves, is_long_list)


def converted(leaf: Any) -> tuple[Any, Hashable]:
    """A leaf as a program takes it, and its part of a plan's key, which a container lacks."""
    kind: type = type(leaf)
    if kind in QUICK_TYPES:
        leaf = as_device_array(leaf)
    elif kind is float or kind is int:
        return leaf, kind
    elif kind not in ARRAY_TYPES:
        if library := kind_of_type(kind):
            return library.keyed(leaf)
        if is_long_list(leaf):
            array = np.array(leaf)
            return array, (signature_of(array), list)
        if is_container(kind):
            return leaf, None
        if kind.__module__.startswith(_STAND_INS):  # a stand-in, from a trace that this call joins
            return leaf, kind
        if leaf is None or is_symbolic(leaf):
            return leaf, kind
        if not is_device_array(leaf):
            return leaf, (kind, exact_key(leaf)) if purity.is_value(leaf) else kind
        leaf = as_device_array(leaf)
    return leaf, signature_of(leaf)


def _provenance(original: Any) -> Hashable:
    """What the body and its results make of an array, beyond what its view shows."""
    library = kind_of(original)
    return (library, library.traits(original)) if library else type(original) is list


def trace_key(original: Any, leaf: Any) -> Hashable:
    """The part of a leaf, as given and as converted, that a trace depends on, whatever its guards say."""
    if type(leaf) not in ARRAY_TYPES:
        return converted(leaf)[1]
    return len(leaf.shape), leaf.dtype, leaf.device, needs_staging(leaf), _provenance(original)


def resident(originals: Sequence[Any], leaves: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The arguments that live on a device, as given and as converted. A list goes wherever it is needed."""
    pairs = zip(originals, leaves, strict=False)
    return [(given, leaf) for given, leaf in pairs if type(leaf) in ARRAY_TYPES and type(given) is not list]


def default_device(arrays: Sequence[Any]) -> str:
    """Where to make what depends on no argument: the arguments' device, if they agree on one."""
    devices = {x.device for x in arrays if x.shape or x.device != "cpu"}
    return str(devices.pop()) if len(devices) == 1 else "cpu"


def leaf_names(function: Callable[..., Any], structure: Structure) -> list[str]:
    """A name for each leaf of (args, kwargs), from the function's parameters and the keys above it."""
    assert structure and structure[3][0] and structure[3][1]
    positional, (_, keywords, _, by_keyword) = structure[3][0][3], structure[3][1]
    parameters = _positional_names(function)
    names: list[str] = []

    def visit(part: Structure, name: str) -> None:
        if part is None:
            names.append(identifier(name) or "argument")
            return
        for key, child in zip(
            part[1] or getattr(part[0], "_fields", range(len(part[3]))), part[3], strict=True
        ):
            visit(child, f"{name}_{key}")

    for at, part in enumerate(positional):
        visit(part, parameters[at] if at < len(parameters) else f"arg{at}")
    for name, part in zip(keywords, by_keyword, strict=True):
        visit(part, name)
    return names


def _positional_names(function: Callable[..., Any]) -> list[str]:
    skipped = 0
    while isinstance(function, functools.partial) or inspect.ismethod(function):
        is_partial = isinstance(function, functools.partial)
        skipped += len(function.args) if is_partial else 1  # type: ignore[union-attr]
        function = function.func if is_partial else function.__func__  # type: ignore[union-attr]
    code = getattr(inspect.unwrap(function), "__code__", None)
    return list(code.co_varnames[skipped : code.co_argcount]) if code else []
