"""Functions that run the user's code, most of them built in, written in Python to be traced with it."""

from __future__ import annotations

from typing import Any

from fusedsl.tracing.bytecode.operations import MISSING

TURNS_IN_A_BLOCK = tuple(range(8))


def reduce(function: Any, items: Any, result: Any = MISSING, /) -> Any:
    for item in items:
        result = item if result is MISSING else function(result, item)
    if result is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return result


def extreme(beats: Any, name: str, items: Any, key: Any = None, default: Any = MISSING) -> Any:
    best = best_key = MISSING
    for item in items:
        item_key = item if key is None else key(item)
        if best is MISSING or beats(item_key, best_key):
            best, best_key = item, item_key
    if best is MISSING and default is MISSING:
        raise ValueError(f"{name}() iterable argument is empty")
    return default if best is MISSING else best


def some(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def every(items: Any, /) -> bool:
    return not some(not item for item in items)


def passes(test: Any, item: Any) -> bool:
    return bool(item if test is None else test(item))


def position(items: Any, wanted: Any) -> int:
    """Or -1."""
    for at, item in enumerate(items):
        if item is wanted or item == wanted:
            return at
    return -1


def by_index(sequence: Any) -> Any:
    """How Python iterates over what has no `__iter__`."""
    at = 0
    while True:
        try:
            item = sequence[at]
        except IndexError:
            return
        yield item
        at += 1


def several_turns(turn: Any, carried: int, step: int, first: int, *values: Any) -> Any:
    """Of a loop over a range. The first `carried` values are those that a turn changes."""
    for at in TURNS_IN_A_BLOCK:
        outcome = turn(first + at * step, *values)
        if outcome[0]:
            break
        values = (*outcome[1], *values[carried:])
    return outcome


def item_under(mapping: Any, key: Any) -> Any:
    return key, dict.__getitem__(mapping, key)
