"""Sorts objects by what a trace may assume of them, and code by whether a trace goes into it."""

from __future__ import annotations

import sys
import types
from functools import lru_cache
from typing import Any

import numpy as np

from fusedsl.support.keys import Interned
from fusedsl.support.words import words
from fusedsl.tracing.numbers import SymbolicNumber
from fusedsl.tracing.proxy import Proxy

MAX_ITEMS = 64  # a longer sequence is not taken apart just to be passed on
VALUE_TYPES = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype)
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
BOUND_C_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_IS_IMMUTABLE = 1 << 8  # the flag of classes written in C
_CONSTANT_TYPES = (
    *(object, types.CodeType, types.UnionType, types.GenericAlias, np.finfo, np.iinfo),
    *map(type, (..., NotImplemented, np.sum, np.s_, np.r_, np.c_, np.mgrid, np.ogrid, np._NoValue)),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, *C_METHODS),
)
_TRACED_IN_STANDARD_LIBRARY = words("""
    abc collections _collections_abc contextlib copy copyreg dataclasses enum functools numbers operator types
""")
# Their Python code leads straight to compiled code, or is all about the world outside.
_NOT_TRACED = words("""
    fusedsl numba llvmlite cuda cupy cupyx torch triton jax jaxlib tensorflow pandas polars pyarrow xarray
    dask distributed h5py zarr matplotlib PIL IPython ipykernel tqdm rich pytest _pytest hypothesis sympy
    mpmath joblib scipy.sparse numpy.ma numpy.matrixlib numpy.matlib numpy.random numpy.testing
    numpy.ctypeslib numpy._core.records
""")
_IMPURE_IN_NUMPY = words("""
    load loadtxt genfromtxt fromfile fromregex save savez savez_compressed savetxt memmap open_memmap seterr
    geterr seterrcall geterrcall setbufsize getbufsize set_printoptions get_printoptions printoptions
    array2string array_repr array_str datetime64 datetime_as_string info show_config show_runtime test
    frombuffer from_dlpack fromiter frompyfunc nditer nested_iters broadcast
""")
_WRITTEN_TO_BE_TRACED = words("""
    fusedsl.random fusedsl.api.device_methods fusedsl.tracing.capture.polyfills
    fusedsl.tracing.bytecode.operations
""")
_OURS = ("fusedsl.tracing", "fusedsl.graph", "fusedsl.api.function", "fusedsl.api.gradients")


class Service:
    """A callable of the driver's, which traces hold as a constant."""


class Inlined:
    """A callable that a trace replaces with the function that it wraps."""

    __wrapped__: Any


def is_stand_in(value: Any) -> bool:
    return type(value) is SymbolicNumber or issubclass(type(value), Proxy)


def is_builtin(kind: type) -> bool:
    """Whether the class cannot be changed."""
    return bool(kind.__flags__ & _IS_IMMUTABLE)


def is_value(value: Any) -> bool:
    """It never changes, and equal ones of one type act alike."""
    return _is_value_type(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _is_value_type(kind: type) -> bool:
    if issubclass(kind, np.generic | np.dtype):
        return kind.__module__.startswith(("numpy", "ml_dtypes")) and not issubclass(kind, np.void)
    return issubclass(kind, Interned) or (issubclass(kind, VALUE_TYPES) and is_builtin(kind))


def is_constant(value: Any) -> bool:
    """It never changes, and stands only for itself."""
    kind = type(value)
    if kind in BOUND_C_METHODS:
        owner = value.__self__
        return owner is None or type(owner) is types.ModuleType or is_constant(owner)
    if kind is np.ufunc:
        return not value.__name__.endswith("(vectorized)")
    return (
        kind in _CONSTANT_TYPES
        or issubclass(kind, Service)
        or (
            issubclass(kind, type)
            and (is_builtin(value) or _is_value_type(value) or value in (np.finfo, np.iinfo))
        )
    )


def is_fixed(value: Any) -> bool:
    """A value or a constant, or a tuple, frozen set or slice of those."""
    kind = type(value)
    if kind is slice:
        return all(map(is_fixed, (value.start, value.stop, value.step)))
    return all(map(is_fixed, value)) if kind in (tuple, frozenset) else is_value(value) or is_constant(value)


def is_plain_tuple(kind: type) -> bool:
    """A tuple, or a named one, that holds nothing but its items."""
    return kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__)


def is_short_tuple(value: Any) -> bool:
    """One that is taken apart when it is read."""
    return is_plain_tuple(type(value)) and len(value) <= MAX_ITEMS


def module_of(callee: Any) -> str:
    """Where its code is. A decorator copies `__module__` from the function that it wraps."""
    if type(callee) is types.FunctionType:
        return str(callee.__globals__.get("__name__"))
    if type(callee) in C_METHODS:
        return str(callee.__objclass__.__module__)
    if type(callee) is np.ufunc or type(getattr(callee, "__self__", None)) is np.ufunc:
        return "numpy"
    is_named = (
        isinstance(callee, type)
        or type(callee).__name__ == "cython_function_or_method"
        or type(callee) in _CONSTANT_TYPES + BOUND_C_METHODS
    )
    return str(getattr(callee if is_named else type(callee), "__module__", None))


def is_impure(function: Any) -> bool:
    """Whether this function of NumPy's has effects, reads settings, or shares the memory of an object."""
    return getattr(function, "__name__", "") in _IMPURE_IN_NUMPY


def is_known_by_name(function: types.FunctionType) -> bool:
    """Whether the capture may treat it in a way of its own. All others with one code object are alike."""
    module = module_of(function)
    return not is_traced(module) or module.startswith(("numpy", "scipy.special", "fusedsl"))


def is_ours(module: str) -> bool:
    """Whether its functions are written for stand-ins, and run as they are."""
    return module.startswith(_OURS) and not is_traced(module)


@lru_cache(maxsize=4096)
def is_traced(module: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return package in _TRACED_IN_STANDARD_LIBRARY
    return module in _WRITTEN_TO_BE_TRACED or not is_within(module, _NOT_TRACED)


def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in packages)
