"""Puts real arrays and numbers in place of all stand-ins, so that the body can go on as plain Python."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Callable
from types import CellType, FrameType, FunctionType, GeneratorType
from typing import Any

from fusedsl.support.trees import children
from fusedsl.tracing.bytecode.operations import MISSING, cell_contents
from fusedsl.tracing.capture.objects import Objects
from fusedsl.tracing.capture.recipes import Remade, attributes_of, contents_of, fill, recipe_of
from fusedsl.tracing.capture.values import is_fixed, is_stand_in
from fusedsl.tracing.numbers import peek
from fusedsl.tracing.proxy import is_proxy

MAX_SEARCHED = 512  # items, at each step of Python after tracing has ended


def holds_stand_ins(value: Any) -> bool:
    """Of a container from the interpreter's stack, which no settler could see. Its oldest items tell."""
    pending = [value]
    for item in pending:
        if is_stand_in(item):
            return True
        if type(item) in (list, tuple, dict, slice) and len(pending) < MAX_SEARCHED:
            inner = (
                item.values() if type(item) is dict else children(item)[1] if type(item) is slice else item
            )
            pending += itertools.islice(inner, MAX_SEARCHED - len(pending))
    return False


class CellPair:
    """After a fast-forward, a frame has its own cell where the replay made another. Both are in use."""

    def __init__(self, own: CellType, replayed: CellType) -> None:
        self._cells = own, replayed
        self._fill(cell_contents(replayed))

    def agree(self) -> None:
        """Copies a change of either to the other."""
        for contents in map(cell_contents, self._cells):
            if contents is not self._latest:
                return self._fill(contents)
        return None

    def _fill(self, contents: Any) -> None:
        self._latest = contents
        for cell in self._cells:
            if contents is not MISSING:
                cell.cell_contents = contents
            elif cell_contents(cell) is not MISSING:
                del cell.cell_contents


class Settler:
    """Changes own objects in place. `real` gives the array of a proxy."""

    def __init__(self, objects: Objects, real: Callable[[Any], Any]) -> None:
        self._objects, self._real = objects, real
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if is_proxy(value):
            return self._real(value)
        if is_fixed(value := peek(value)) or self._objects.find(value):
            return self._objects.real(value)
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._settled(value)
        return self._done[id(value)][1]

    def _settled(self, value: Any) -> Any:
        if contents := contents_of(value):
            fill(value, tuple(contents[1]), *map(self, (*contents[0], *contents[1].values())))
        elif isinstance(value, BaseException):
            value.args, attributes = self(value.args), attributes_of(value)
            fill(value, tuple(attributes), *map(self, attributes.values()))
            self((value.__cause__, value.__context__))
            traceback = value.__traceback__
            while traceback:  # for a debugger to look at
                self.frame(traceback.tb_frame)
                traceback = traceback.tb_next
        elif type(value) is GeneratorType and value.gi_frame:
            self.frame(value.gi_frame)
        elif recipe := recipe_of(value):
            parts = [self(part) for part in recipe[1:]]
            has_changed = any(new is not old for new, old in zip(parts, recipe[1:], strict=True))
            if has_changed and type(value) is FunctionType:
                value.__defaults__ = self(value.__defaults__)
            elif has_changed or isinstance(value, Remade):
                return value if hasattr(value, "__next__") else recipe[0](*parts)
        return value

    def frame(self, frame: FrameType) -> None:
        if not self._objects.runs_hooks(frame.f_code):
            return
        variables = frame.f_locals
        for name, value in list(variables.items()):
            if (real := self(value)) is not value:
                variables[name] = real
        if sys.version_info < (3, 13):  # where `f_locals` is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
