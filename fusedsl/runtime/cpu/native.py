"""Loads the native entry, thread team and block pool, and ties them to this interpreter."""

from __future__ import annotations

import contextvars
import ctypes
import importlib
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from fusedsl.codegen.cpu.support.entry import SET_HANDLER, runtime_ir
from fusedsl.runtime.cpu import compiler, limits
from fusedsl.runtime.launching import CompileCounts, Launch
from fusedsl.runtime.python_api import capsule_pointer, python_api

# Idle blocks never hold more than this, nor more than an eighth of the memory.
_MOST_IDLE_BYTES = 2 << 30
# When no idle block fits, the sizes in use have changed, and the pool shrinks to this.
_MOST_IDLE_BYTES_ON_MISS = 256 << 20
_HANDLER_NAME = b"mem_handler"


_OBJECT, _ADDRESS = ctypes.py_object, ctypes.c_void_p
_new_builtin = python_api("PyCFunction_NewEx", _OBJECT, _ADDRESS, _OBJECT, _ADDRESS)
_new_capsule = python_api("PyCapsule_New", _OBJECT, _ADDRESS, ctypes.c_char_p, _ADDRESS)
_add_reference = python_api("Py_IncRef", None, _OBJECT)


def default_pool_limit() -> int:
    return min(_MOST_IDLE_BYTES, limits.memory_bytes() // 8)


class NativeRuntime:
    """It is never freed: its workers, and arrays from its pool, may outlive every module."""

    def __init__(self) -> None:
        target = compiler.host_target()
        text = runtime_ir(target.triple, limits.MAX_THREADS)
        imports = {
            name: ctypes.cast(ctypes.pythonapi[name], _ADDRESS).value or 0
            for name in re.findall(r"declare \w+ @(Py\w+)", text)
        }
        # The cache holds the object code, not the loaded module, so no two runtimes share state.
        # Optimising would add 0.2 s to the first call ever, and save little in code this short.
        build = partial(compiler.compile_ir, text, target, optimise=False)
        object_code = compiler.cached(text, build, bytes, CompileCounts())
        self._code = compiler.load(object_code, imports)
        self._method = self._code.address("method")
        self.have_layouts = _new_builtin(self._code.address("layouts_method"), None, None)

        capsule = _new_capsule(self._code.address("handler"), _HANDLER_NAME, None)
        self._objects = {
            "handler_capsule": capsule,
            "thread_count": limits.thread_count,
            "type_error": TypeError,
        }
        for name, value in self._objects.items():
            self._word(name).value = id(value)
        numpy_api = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
        self._word("numpy_api").value = table = capsule_pointer(numpy_api, None)
        self._set_handler = ctypes.cast(table, ctypes.POINTER(ctypes.PYFUNCTYPE(_OBJECT, _OBJECT)))[
            SET_HANDLER
        ]
        self.limit_pool(default_pool_limit())

        _add_reference((self, _HANDLER_NAME))
        self.empty_pool = self._procedure("empty_pool")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._procedure("forget_team"))

    def launcher(self, record: bytes, *referents: object) -> Launch:
        """The entry as a builtin function, which keeps `referents` alive."""
        launch: Launch = _new_builtin(self._method, (record, *referents), None)
        return launch

    def pooled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls one of NumPy's functions, whose arrays then come from the pool."""
        # The handler is a context variable, so it ends with this copy of the context.
        context = contextvars.copy_context()
        context.run(self._set_handler, self._objects["handler_capsule"])
        return context.run(function, *args, **kwargs)

    @property
    def idle_bytes(self) -> int:
        return self._word("idle_bytes").value

    def limit_pool(self, idle_bytes: int) -> None:
        self._word("idle_limit").value = idle_bytes
        self._word("idle_limit_on_miss").value = min(idle_bytes, _MOST_IDLE_BYTES_ON_MISS)

    def _word(self, name: str) -> ctypes.c_uint64:
        return ctypes.c_uint64.from_address(self._code.address(name))

    def _procedure(self, name: str) -> Callable[[], None]:
        return ctypes.PYFUNCTYPE(None)(self._code.address(name))


_loaded: list[NativeRuntime] = []


def runtime() -> NativeRuntime:
    if not _loaded:
        # Threads that race here all go on with the first one listed, and need no lock that a fork
        # could leave held.
        _loaded.append(NativeRuntime())
    return _loaded[0]


def empty_pool() -> None:
    """Give the idle blocks back to the system. Like `idle_bytes`, this compiles nothing."""
    if _loaded:
        runtime().empty_pool()


def idle_bytes() -> int:
    """Memory that the pool holds for later arrays."""
    return runtime().idle_bytes if _loaded else 0
