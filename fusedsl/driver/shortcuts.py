"""The quickest way through a call: tests written out for the plan that the last call used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.graph.source import Source
from fusedsl.tracing.arguments import converted

MISS = object()
Shortcut = Callable[[tuple[Any, ...]], Any]  # from positional arguments to the result, or MISS


def no_shortcut(args: tuple[Any, ...]) -> Any:
    return MISS


def shortcut_to(entry: Any, caches: Any, args: Sequence[Any]) -> Shortcut:
    """For an entry whose key has one part for each of these arguments."""
    kinds: Any = tuple(type(arg) if type(arg) in (np.ndarray, float, int) else None for arg in args)
    return _factory(kinds, bool(entry.steering))(entry, caches)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _factory(kinds: tuple[type | None, ...], is_steered: bool) -> Callable[..., Any]:
    source = Source("entry, caches")
    source.line("admit, make_outputs, clock = entry.trace.admit, entry.trace.make_outputs, caches.clock")
    miss, tests, conversions = source.hold(MISS), [], []
    for at, kind in enumerate(kinds):
        source.line(
            f"{f'shape{at}, strides{at}, dtype{at}' if kind is np.ndarray else f'part{at}'} = entry.key[{at}]"
        )
        if kind is None:
            conversions.append(f"a{at}, found{at} = {source.hold(converted)}(a{at})")
            tests.append(f"found{at} == part{at}")
        else:
            tests.append(f"type(a{at}) is {source.hold(kind)}")
        if kind is np.ndarray:
            tests.append(
                f"a{at}.shape == shape{at} and a{at}.strides == strides{at} and a{at}.dtype is dtype{at}"
            )
    names = ", ".join(f"a{at}" for at in range(len(kinds)))
    source.line("def shortcut(args):")
    for line in (
        f"if len(args) != {len(kinds)}: return {miss}",
        f"[{names}] = args",
        *conversions,
        f"if not ({' and '.join(tests) or True}): return {miss}",
        f"given = [{names}]",
        f"if admit(given) is not None{' or not entry.is_steered_by(given)' * is_steered}: return {miss}",
        "caches.hits += 1",
        "entry.used = clock()",
        "return make_outputs(args, given, entry.run(given))",
    ):
        source.line("    " + line)
    source.line("return shortcut")
    return source.build()
