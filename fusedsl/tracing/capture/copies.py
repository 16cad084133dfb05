"""Keeps a dry run from changing anything: calls and stores go to copies, and so do later reads."""

from __future__ import annotations

import collections
import copy
import dis
import sys
from collections.abc import Iterable
from types import BuiltinMethodType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

from fusedsl.support.words import words
from fusedsl.tracing.capture.objects import Objects
from fusedsl.tracing.capture.values import is_fixed, module_of
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.session import Session
from fusedsl.tracing.sites import is_installed

_SHALLOW = (dict, list, set, collections.deque)
_UNCHANGING = ("fortran", "mappingproxy", "odict_values")  # by type. They cannot be copied either
# These parts of the standard library change nothing but what they are given.
_CONTAINED = words("""
    array binascii bisect builtins cmath collections contextvars copy ctypes datetime decimal fractions
    functools hashlib heapq inspect itertools json math operator pickle py_warnings queue random re statistics
    string struct thread threading time typing warnings weakref zlib
""")
_REACH_OUT = words("h5py IPython matplotlib PIL rich tqdm zarr")
_WRITERS = words("""
    open input save savez savez_compressed savetxt tofile dump memmap open_memmap seterr set_printoptions warn
    _warn_caller start to_csv
""")


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _globals_read(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_read(inner) for inner in code.co_consts if type(inner) is CodeType))


def _reaches_out(callee: Any, args: list[Any]) -> bool:
    package = module_of(callee).partition(".")[0]
    if _is_standard(package) and package.lstrip("_") not in _CONTAINED:
        return True
    if any(type(each) in (map, filter) for each in args):  # a copy calls the same function
        return True
    name = getattr(callee, "__name__", "")
    is_shared = args and isinstance(
        args[0], type | FunctionType | ModuleType
    )  # a copy of those is the original
    return (
        package in _REACH_OUT
        or name in _WRITERS
        or bool(is_shared and name.endswith(("setattr", "delattr", "setattr__", "delattr__")))
    )


class Copies:
    def __init__(self, session: Session, objects: Objects) -> None:
        self._session, self._objects = session, objects
        self._deep: dict[int, Any] = {}  # by the ids of the originals, and of the copies themselves
        self._shallow: dict[int, Any] = {}
        self._globals: dict[int, dict[str, Any]] = {}

    def takes_stores(self, target: Any) -> bool:
        """Only a container does. Stores to others stay in the journal, where reads of them find them."""
        real = self._objects.real(target)
        if not issubclass(type(real), _SHALLOW) or (type(real) is dict and "__builtins__" in real):
            self._session.executor.effort.is_guessed = True
            return False
        if id(real) not in self._deep and id(real) not in self._shallow:
            copied = copy.copy(real)
            self._shallow[id(copied)] = copied
            self._redirect(real, copied)
        return True

    def for_call(self, originals: list[Any], arrays: Iterable[Any]) -> list[Any]:
        """Of a callee and its arguments. `arrays` are copies already."""
        executor, memo = self._session.executor, self._deep
        if _reaches_out(originals[0], originals[1:]):
            executor.stop_short("the next call has effects that a plan must not have")
        kept = (*arrays, *sys.modules.values(), *(x for x in originals if type(x).__name__ in _UNCHANGING))
        memo |= {id(each): each for each in kept}
        try:
            copies = [self._copy(value) for value in originals]
        except (TypeError, copy.Error, RuntimeError):  # such as a generator, a lock or an open file
            executor.stop_short("the next call would change an object that cannot be copied")
            raise
        for original, copied in zip(originals, copies, strict=True):
            memo[id(original)] = memo[id(copied)] = copied
            self._redirect(original, copied)
        return copies

    def _copy(self, value: Any) -> Any:
        """`deepcopy` would share a callback's cells and globals, and the object behind a compiled method."""
        if is_fixed(value) or id(value) in self._deep:
            return self._deep.get(id(value), value)
        if type(value) is BuiltinMethodType:
            return getattr(self._copy(value.__self__), value.__name__)
        if type(value) is FunctionType and not module_of(value).startswith("fusedsl"):
            return self._copy_of_function(value)
        return copy.deepcopy(value, self._deep)

    def _copy_of_function(self, function: FunctionType) -> FunctionType:
        """With cells of its own, and if it is the user's, with copies of the globals that it reads."""
        code, names, closure = function.__code__, function.__globals__, function.__closure__ or ()
        is_users = not (is_installed(code.co_filename) or _is_standard(module_of(function)))
        if not (is_users or closure):
            return function
        own_names = self._globals.setdefault(id(names), dict(names)) if is_users else names
        cells = tuple(CellType() for _ in closure)
        copied = FunctionType(code, own_names, function.__name__, function.__defaults__, cells)
        self._deep[id(function)], copied.__kwdefaults__ = copied, function.__kwdefaults__
        for cell, original in zip(cells, closure, strict=True):
            cell.cell_contents = self._copy(original.cell_contents)
        for name in _globals_read(code) & names.keys() if is_users else ():
            own_names[name] = self._copy(names[name])
        return copied

    def _redirect(self, original: Any, copied: Any) -> None:
        if (entry := self._objects.find(original)) and copied is not original and not is_proxy(entry.seen):
            entry.operand = copied
            self._objects.enter(entry)
