"""One fused function's traces, programs and launch-ready plans, each kept up to a limit."""

from __future__ import annotations

import operator
import os
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

from fusedsl.codegen.cpu.support.layouts import NO_LAYOUTS
from fusedsl.driver.options import Options
from fusedsl.driver.runner import Runner
from fusedsl.driver.templates import Templates
from fusedsl.driver.trees import Tree
from fusedsl.graph.program import Program
from fusedsl.runtime.arrays import signature_of
from fusedsl.runtime.launching import CompileCounts
from fusedsl.support.keys import exact_key
from fusedsl.support.locks import RLock

MAX_PROGRAMS = 256

_last_use = operator.attrgetter("used")
_lock = RLock()  # held only for a few dictionary operations, so all functions share it


def _new_lock() -> None:
    global _lock
    _lock = RLock()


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


def signatures_of(program: Program, inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([part for slot in program.arrays for part in signature_of(inputs[slot])])


class Entry:
    """A launch-ready plan. Once it is evicted, it has no `signatures`."""

    run: Runner

    def __init__(
        self, key: tuple[Any, ...], steering: Sequence[tuple[int, Hashable]], segment_count: int
    ) -> None:
        self.key, self.signatures, self.steering, self.segment_count = key, key[-1], steering, segment_count
        self.layouts = NO_LAYOUTS  # its signatures again, for a quick test, if all its arrays are ndarrays
        self.used = self.handovers = self.points = 0
        self.slots_read: Container[int] = ()
        self.only_gpu: str | None = None
        self.is_elementwise = False

    def is_steered_by(self, inputs: Sequence[Any]) -> bool:
        return not self.steering or all(exact_key(inputs[slot]) == value for slot, value in self.steering)


NO_ENTRY = Entry((None,), (), 0)


class Caches:
    """Readers take no lock: what they iterate over is replaced, never changed."""

    def __init__(self, options: Options, attach: Any = None) -> None:
        self.attach = attach  # joins what a call or a turn has `Recorded` to PyTorch's autograd
        self.size, self.controls = options.cache_size, options.controls
        self.trees: dict[Hashable, Tree] = {}  # by the count of positional arguments, and the keywords
        self.loops: dict[Hashable, Any] = {}  # their runners
        self.entries: dict[Hashable, tuple[Entry, ...]] = {}
        self.counts = CompileCounts()
        self.calls = self.misses = self.body_runs = self.evictions = self._missed_in = 0
        self.last_miss: str | None = None
        self._all: dict[Entry, None] = {}
        self._programs: dict[Hashable, Templates] = {}

    def info(self) -> CacheInfo:
        counts = self.body_runs, self.counts.compiles, self.counts.disk_hits, self.evictions, len(self._all)
        return CacheInfo(self.calls - self.misses, self.misses, *counts)

    def note_miss(self, why: str) -> None:
        """A call counts once, however many of its programs miss."""
        self.misses += self._missed_in != self.calls
        self._missed_in, self.last_miss = self.calls, why

    def add(self, entry: Entry) -> None:
        """An entry joins `_all` first and leaves it last, so a later call ends what Ctrl-C cuts short."""
        with _lock:
            entry.used = self.calls
            self._all[entry] = None
            self.entries[entry.key] = (entry, *self.entries.get(entry.key, ()))
            while len(self._all) > self.size:
                self._evict(min(self._all, key=_last_use))

    def _evict(self, entry: Entry) -> None:
        entry.signatures, entry.layouts = None, NO_LAYOUTS
        if rest := tuple(each for each in self.entries.get(entry.key, ()) if each is not entry):
            self.entries[entry.key] = rest
        else:
            self.entries.pop(entry.key, None)
        del self._all[entry]
        self.evictions += 1

    def templates_for(self, program: Program) -> Templates:
        """The same for all programs of the same structure."""
        key = program.key
        with _lock:
            found = self._programs.pop(key, None) or Templates(program, self.controls)
            self._programs[key] = found
            if len(self._programs) > MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return found
