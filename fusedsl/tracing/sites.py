"""Finds the user's line behind an array call, and the name that its result is given."""

from __future__ import annotations

import dis
import itertools
import os
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

from fusedsl.support.folders import PACKAGE

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (PACKAGE, os.path.dirname(np.__file__)))
_AFTER_A_HOOK = ("PUSH_NULL", "SWAP", "PRECALL", "CALL")  # that only fetch the result of a call


class Site(NamedTuple):
    location: str
    offset: int  # of the instruction, to tell apart calls on one line
    variable: str


def users_frame() -> FrameType:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def current_site() -> Site:
    frame = users_frame()
    variable = _assignments(frame.f_code).get(frame.f_lasti, "")
    return Site(f"{frame.f_code.co_filename}:{frame.f_lineno}", frame.f_lasti, variable)


def is_installed(path: object) -> bool:
    return "-packages" in str(path)


def own_location() -> str:
    """As `current_site` has it, but past the frames of installed packages."""
    frame = users_frame()
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_LIBRARIES) or is_installed(frame.f_code.co_filename)
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_handled(outermost: FrameType | None) -> bool:
    """Whether an error here would meet a `try` or `with` in a frame below that one."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not outermost:
        code = frame.f_code
        if not code.co_filename.startswith(_LIBRARIES) and any(
            frame.f_lasti in each for each in _handled(code)
        ):
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=512)
def _handled(code: CodeType) -> list[range]:
    """Generators and comprehensions have handlers of the compiler's own, which only pass an error on."""
    entries = [(range(e.start, e.end), e.target) for e in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]

    def catches(target: int) -> bool:
        is_users = dis.opname[code.co_code[target]] == "PUSH_EXC_INFO"
        return is_users or any(
            catches(outer) for span, outer in entries if target in span and outer != target
        )

    return [span for span, target in entries if catches(target)]


def starts_with_block(frame: FrameType) -> bool:
    """Whether the call that this frame of rewritten code is making gives the manager of a `with`."""
    following = (each.argval for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return any(
        each == "__exit__" or getattr(each, "is_enter", False) for each in itertools.islice(following, 3)
    )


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
        if instruction.opname not in _AFTER_A_HOOK:
            previous = instruction.offset
    return names
