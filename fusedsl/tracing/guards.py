"""Writes the function that tells whether a later call may skip the body.

A *path* is code that finds an object anew in each call, such as `k3.scale`.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable
from typing import Any

from fusedsl.graph.source import Source

# What evaluating a guard may raise once the thing that it was written for is gone.
_GUARD_ERRORS = (LookupError, AttributeError, TypeError, ValueError, ArithmeticError)


class Guards:
    def __init__(self) -> None:
        self.source = Source("given")
        self.obstacle: str | None = None  # why the body must run on every call
        self._required: set[str] = set()
        self._roots: dict[int, str] = {}
        self._keys: dict[str, str] = {}
        self.source.line("try:")
        self.source.indent *= 2

    def build(self) -> Callable[[list[Any]], str | None]:
        """It returns why the trace does not apply, or None if it does."""
        source = self.source
        source.indent = "    "
        gone = source.refer("something that it read is gone")
        source.line(f"except {source.refer(_GUARD_ERRORS)}: return {gone}")
        return source.build()

    def root(self, value: Any) -> str:
        if id(value) not in self._roots:
            self._roots[id(value)] = self.source.hold(value)
        return self._roots[id(value)]

    def key(self, name: str) -> str:
        return self._keys.get(name) or self._keys.setdefault(name, self.source.refer(name))

    def attribute(self, path: str, name: str) -> str:
        is_plain = (
            type(name) is str and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        )
        return f"{path}.{name}" if is_plain else f"getattr({path}, {self.key(name)})"

    def require(self, test: str, otherwise: str) -> None:
        if test not in self._required and self.obstacle is None:
            self._required.add(test)
            self.source.line(f"if not ({test}): return {self.source.refer(otherwise)}")

    def give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def _is_root(self, path: str) -> bool:
        """Whether the path gives the same object in every call."""
        return path.startswith("k") and path[1:].isdigit()

    def _fixed(self, owner: str, suffix: str, value: Any) -> str:
        """The path of a part that its owner can never swap for another."""
        return self.root(value) if self._is_root(owner) else owner + suffix

    def _require_same(self, path: str, value: Any, label: str) -> None:
        if not self._is_root(path):
            self.require(f"{path} is {self.root(value)}", f"{label} changed")

    def _named(self, path: str) -> str:
        if self._is_root(path):
            return path
        name = f"p{len(self.source.lines)}"
        self.source.line(f"{name} = {path}")
        return name
