"""Calls CPython's C API through ctypes."""

import ctypes
from collections.abc import Callable
from typing import Any


def python_api(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """A prototype of our own: those of `ctypes.pythonapi` are shared with other libraries."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


capsule_pointer = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
