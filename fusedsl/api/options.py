"""Checks the options of `fuse`."""

from __future__ import annotations

import difflib
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, TypedDict

import numpy as np

from fusedsl.backends.interface import Schedule
from fusedsl.driver.options import Options
from fusedsl.schedule.fusion.controls import Controls
from fusedsl.tracing.rules import name_of, ufuncs
from fusedsl.tracing.rules.table import RULES


class OptionValues(TypedDict, total=False):
    strict: bool
    op_range: tuple[int, int] | None
    blocklist: Iterable[str | Callable[..., Any]]
    allowlist: Iterable[str | Callable[..., Any]]
    min_segment_size: int | None
    max_segment_size: int | None
    cache_size: int
    schedule: Schedule | Mapping[int, Any] | None
    autotune: bool
    fastmath: bool


def kept(values: OptionValues) -> OptionValues:
    """With lists of ops that can be read again, as a generator cannot."""
    lists = {
        name: value for name in ("blocklist", "allowlist") if isinstance(value := values.get(name), Iterator)
    }
    return values | {name: list(value) for name, value in lists.items()}  # type: ignore[return-value]


def checked(values: Mapping[str, Any]) -> Options:
    for name in values.keys() - OptionValues.__annotations__.keys():
        raise TypeError(f"fuse has no option {name!r}{_suggestion(name, OptionValues.__annotations__)}")
    given = {name: value for name, value in values.items() if value is not None}
    for name in ("strict", "autotune", "fastmath"):
        if not isinstance(flag := given.get(name, False), int | np.bool_) or flag not in (0, 1):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    least, most, cache_size = (
        _positive(name, given) for name in ("min_segment_size", "max_segment_size", "cache_size")
    )
    if least and most and least > most:
        raise ValueError(f"min_segment_size={least} is larger than max_segment_size={most}")
    controls = Controls(
        _op_range(given["op_range"]) if "op_range" in given else None,
        _op_names("blocklist", given.get("blocklist", ())),
        _op_names("allowlist", given.get("allowlist", ())),
        least or 1,
        most,
        bool(given.get("fastmath")),
    )
    schedule = given.get("schedule", {})
    if hasattr(schedule, "describe"):  # one schedule alone: a panel's knows its segment
        schedule = {getattr(schedule, "_segment", 0): schedule}
    if not isinstance(schedule, Mapping) or not all(type(index) is int and index >= 0 for index in schedule):
        raise TypeError("schedule must be a schedule, or map segment indices to schedules")
    strict, autotune = bool(given.get("strict")), bool(given.get("autotune"))
    is_disabled = os.environ.get("FUSEDSL_DISABLE", "0") not in ("", "0")
    return Options(controls, strict, cache_size or Options.cache_size, dict(schedule), autotune, is_disabled)


def for_gradient(values: OptionValues) -> OptionValues:
    """Without those that count a function's ops or segments, of which its gradient has others."""
    others: Any = {name: value for name, value in values.items() if name not in ("schedule", "op_range")}
    return others  # type: ignore[no-any-return]


def _positive(name: str, given: Mapping[str, Any]) -> int | None:
    value = given.get(name)
    if value is not None and (not isinstance(value, int | np.integer) or value < 1):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return None if value is None else int(value)


def _op_range(value: Any) -> tuple[int, int]:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if (
        not is_pair
        or not all(isinstance(end, int | np.integer) for end in value)
        or not 0 <= value[0] <= value[1]
    ):
        raise ValueError(f"op_range must be (start, stop) with 0 <= start <= stop, not {value!r}")
    return operator.index(value[0]), operator.index(value[1])


def _op_names(option: str, names: Any) -> frozenset[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{option} takes a list of op names, such as [{getattr(names, '__name__', names)!r}]")
    found: set[str] = set()
    for op in names:
        name = name_of(op) if callable(op) and hasattr(op, "__name__") else op
        if not isinstance(name, str) or name not in _known_names():
            raise ValueError(f"{option} names an unknown op {name!r}{_suggestion(str(name), _known_names())}")
        meant = _known_names()[name]
        found |= {meant, *(each for group in _SYNONYMS if meant in group for each in group)}
    return frozenset(found)


# Separate functions that do the same.
_SYNONYMS = (
    ("max", "amax"),
    ("min", "amin"),
    ("round", "around"),
    ("radians", "deg2rad"),
    ("degrees", "rad2deg"),
)


@cache
def _known_names() -> dict[str, str]:
    """Each spelling, such as "abs", with the name that plans use."""
    members = (item for module in (np.fft, np.linalg, np) for item in vars(module).items())
    functions = {
        name: f for name, f in members if callable(f) and not inspect.isclass(f) and not name.startswith("_")
    }
    names = {name: getattr(function, "__name__", name) for name, function in functions.items()}
    for name, function in functions.items():
        if isinstance(function, np.ufunc):
            names |= {
                f"{name}.{m}": f"{function.__name__}.{m}" for m in ("reduce", "accumulate", "outer", "at")
            }
    return {name: name for name in (*map(name_of, RULES), *ufuncs.NAMES)} | names


def _suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.4)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
