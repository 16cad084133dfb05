"""The steps of a trace.

A *register* holds one value of a call: an argument, something that was read, or the result of an effect.
An *operand* is an expression over registers, or else a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from fusedsl.graph.source import Source

Registers = tuple[Any, ...]
Explanation = str | Callable[[Registers], str]


class Read(NamedTuple):
    """Changes nothing that existed before."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    register: int
    key: Hashable  # by which a later run of the body finds it
    is_stable: bool = False  # with the same operands it has the same result, whatever kernels write
    keeps_layout: bool = False  # a window, whose shape, strides and flags follow from those of its base


class Guard(NamedTuple):
    operand: Any
    test: str  # "is", "is not" or "=="
    expected: Any
    why: Explanation  # if it fails


class Effect(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    register: int
    may_raise: bool  # whether the result may be `Raised`
    stored: tuple[Any, ...] | None = None  # its values, if it is a plain store that runs no other code


class Plans(Protocol):
    """Finds the launch-ready plan of one program."""

    def write_lookup(self, source: Source, inputs: list[str], miss: str, may_search: str) -> None:
        """Writes code that sets `entry` to the one for `inputs`, or else returns `miss`.

        Unless the code `may_search` holds, only the latest is tried.
        """

    def array_slots(self) -> list[int]: ...

    def run_code(self, source: Source) -> str: ...

    def explain(self, inputs: list[Any]) -> str: ...


class Launch(NamedTuple):
    """The first effect of its stretch. Its own register marks it as done, and those of its results follow."""

    plans: Plans
    operands: tuple[Any, ...]
    register: int
    results: tuple[Hashable, ...]  # a tag for each
    flush: int  # the number of the flush that it is for


class Raised(NamedTuple):
    error: Exception


class Miss:
    """The outcome of a stretch whose checks fail. A branch that alternates meets many, so it says no more."""


MISS = Miss()
