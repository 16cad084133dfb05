"""Finds the user's line behind an array call, and the name that its result is given."""

from __future__ import annotations

import dis
import os
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

from fusedsl.support.folders import PACKAGE

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (PACKAGE, os.path.dirname(np.__file__)))


class Site(NamedTuple):
    location: str
    offset: int  # of the instruction, to tell apart calls on one line
    variable: str


def current_site() -> Site:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    variable = _assignments(frame.f_code).get(frame.f_lasti, "")
    return Site(f"{frame.f_code.co_filename}:{frame.f_lineno}", frame.f_lasti, variable)


def identifier(text: object) -> str:
    """The letters, digits and underscores of a user's name: nothing else may reach a kernel."""
    kept = "".join(c if c.isascii() and c.isalnum() else "_" for c in str(text)[:40]).strip("_")
    return kept if kept.isidentifier() else ""


@lru_cache(maxsize=512)
def _assignments(code: CodeType) -> dict[int, str]:
    """For each instruction whose result goes straight into a variable, that variable."""
    names: dict[int, str] = {}
    previous = 0
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith("STORE_FAST"):
            name = instruction.argval if isinstance(instruction.argval, str) else instruction.argval[0]
            names |= dict.fromkeys(range(previous, instruction.offset, 2), identifier(name))
        previous = instruction.offset
    return names
