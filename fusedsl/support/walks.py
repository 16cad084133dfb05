"""Walks over graphs, with no recursion: a trace may be many thousands of nodes deep."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reachable(roots: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that they lead to, each once."""
    found: dict[T, None] = {}
    pending = list(roots)
    while pending:
        if (each := pending.pop()) not in found:
            found[each] = None
            pending += neighbours(each)
    return list(found)
