"""One fused function's traces, programs and launch-ready plans, each kept up to a limit."""

from __future__ import annotations

import itertools
import operator
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from fusedsl.driver.calls import Call
from fusedsl.driver.options import Options
from fusedsl.driver.runner import Runner
from fusedsl.driver.shortcuts import Shortcut, no_shortcut
from fusedsl.driver.templates import Template, Templates
from fusedsl.graph.program import Program
from fusedsl.runtime.launching import CompileCounts
from fusedsl.support.keys import exact_key
from fusedsl.tracing.sites import Site
from fusedsl.tracing.trace import Trace

MAX_TRACES = 64
MAX_PROGRAMS = 64

_last_use = operator.attrgetter("used")
_lock = threading.RLock()  # held only for a few dictionary operations, so all functions share it


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    traces: int
    compiles: int
    disk_hits: int
    evictions: int
    currsize: int


class KnownTrace(NamedTuple):
    key: tuple[Any, ...]
    trace: Trace
    templates: Templates  # of its program


class Entry:
    """A launch-ready plan. It has a trace if calls can reach it without running the body."""

    __slots__ = ("key", "run", "segment_count", "shortcut", "steering", "trace", "used")

    run: Runner

    def __init__(self, key: Hashable, template: Template, inputs: Sequence[Any], trace: Trace | None) -> None:
        self.key, self.trace, self.segment_count = key, trace, len(template.segments)
        self.steering = [(slot, exact_key(inputs[slot])) for slot in template.steering]
        self.used = 0
        self.shortcut: Shortcut | None = None

    def is_steered_by(self, inputs: Sequence[Any]) -> bool:
        return not self.steering or all(exact_key(inputs[slot]) == value for slot, value in self.steering)


class Caches:
    """Readers take no lock: what they iterate over is replaced, never changed."""

    def __init__(self, options: Options) -> None:
        self.size, self.controls = options.cache_size, options.controls
        self.entries: dict[Hashable, tuple[Entry, ...]] = {}
        self.traces: tuple[KnownTrace, ...] = ()
        self.literals: dict[tuple[Site, int], Any] = {}
        self.shortcut: Shortcut = no_shortcut
        self.counts = CompileCounts()
        self.clock: Callable[[], int] = itertools.count(1).__next__
        self.hits = self.misses = self.body_runs = self.evictions = 0
        self.last_miss: str | None = None
        self._all: set[Entry] = set()
        self._programs: dict[Hashable, Templates] = {}

    def info(self) -> CacheInfo:
        compiled = self.counts.compiles, self.counts.disk_hits
        return CacheInfo(self.hits, self.misses, self.body_runs, *compiled, self.evictions, len(self._all))

    def note_miss(self, why: str) -> None:
        self.misses, self.last_miss = self.misses + 1, why

    def add(self, entry: Entry) -> None:
        """An entry joins `_all` first and leaves it last, so a later call ends what Ctrl-C cuts short."""
        with _lock:
            entry.used = self.clock()
            self._all.add(entry)
            self.entries[entry.key] = (entry, *self.entries.get(entry.key, ()))
            while len(self._all) > self.size:
                self._evict(min(self._all, key=_last_use))

    def _evict(self, entry: Entry) -> None:
        self.shortcut, entry.shortcut = no_shortcut, None
        if rest := tuple(each for each in self.entries.get(entry.key, ()) if each is not entry):
            self.entries[entry.key] = rest
        else:
            self.entries.pop(entry.key, None)
        self._all.remove(entry)
        self.evictions += 1

    def known_trace(self, call: Call) -> KnownTrace | None:
        """A trace that serves this call, whose inputs then include the program's others."""
        key, inputs = call.trace_key(), call.inputs
        for known in self.traces:
            if known.key == key and known.trace.admit(inputs) is None and known.trace.fits(inputs):
                return known
            del inputs[len(call.leaves) :]
        return None

    def add_trace(self, key: tuple[Any, ...], trace: Trace) -> KnownTrace:
        known = KnownTrace(key, trace, self.templates_for(trace.program))
        with _lock:
            for dropped in self.traces[MAX_TRACES - 1 :]:
                for entry in [each for each in self._all if each.trace is dropped.trace]:
                    self._evict(entry)
            self.traces = (known, *self.traces[: MAX_TRACES - 1])
        return known

    def templates_for(self, program: Program) -> Templates:
        """The same for all programs of the same structure."""
        key = program.key
        with _lock:
            found = self._programs.pop(key, None) or Templates(program, self.controls)
            self._programs[key] = found
            if len(self._programs) > MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return found
