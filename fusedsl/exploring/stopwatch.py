"""Times the launches and library calls of a running function, and charges each to its segment."""

from __future__ import annotations

import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fusedsl.driver.segments import Segment
from fusedsl.runtime.cuda.driver import gpu_named
from fusedsl.runtime.cuda.timing import Span
from fusedsl.schedule.fusion.steps import KernelStep, LibraryStep

_MAX_UNREAD = 2000  # spans; a long loop would otherwise hold two events for each of its launches


@dataclass
class Tally:
    """Of one call, by the segment's index. None stands for steps that the plan does not list."""

    seconds: defaultdict[int | None, float] = field(default_factory=lambda: defaultdict(float))
    calls: Counter[int | None] = field(default_factory=Counter)


class _HostSpan:
    def __init__(self) -> None:
        self._start = time.perf_counter()

    def stop(self) -> None:
        self._end = time.perf_counter()

    def seconds(self) -> float:
        return self._end - self._start


def _start(device: str) -> Span | _HostSpan:
    return _HostSpan() if device == "cpu" else Span(gpu_named(device))


def _identity(step: KernelStep | LibraryStep) -> Hashable:
    operations = step.operations if isinstance(step, KernelStep) else [step.operation]
    return isinstance(step, KernelStep), step.device, tuple((op.name, op.location) for op in operations)


class Stopwatch:
    """A graph break has no step to put a clock on, so it is charged the time from one step to the next."""

    def __init__(self) -> None:
        self._tally: Tally | None = None
        self._segments: Sequence[Segment] = ()
        self._owners: dict[Hashable, Iterator[int]] = {}
        self._unread: deque[tuple[int | None, Span | _HostSpan]] = deque()
        self._pause: tuple[int, Span | _HostSpan] | None = None

    def probe(self, step: KernelStep | LibraryStep, run: Callable[..., Any]) -> Callable[..., Any]:
        identity, device = _identity(step), step.device

        def timed(*arguments: Any) -> Any:
            if self._tally is None:
                return run(*arguments)
            self._end_pause()
            index = next(self._owners[identity]) if identity in self._owners else None
            span = _start(device)
            try:
                return run(*arguments)
            finally:
                self._charge(index, span)
                if index is not None:
                    self._begin_pause(index + 1)

        return timed

    @contextmanager
    def timing(self, segments: Sequence[Segment]) -> Iterator[Tally]:
        """For one call, whose plan has these segments. The tally is whole once the block has ended."""
        alike = defaultdict(list)
        for index, segment in enumerate(segments):
            if segment._origin:
                alike[_identity(segment._origin.step)].append(index)
        # The same line may make several segments, and in a loop they come round again in the same order.
        self._owners = {identity: itertools.cycle(indices) for identity, indices in alike.items()}
        self._segments, self._tally = segments, Tally()
        try:
            self._begin_pause(0)
            yield self._tally
        finally:
            self._end_pause()
            self._read(0)
            self._tally = None

    def _begin_pause(self, index: int) -> None:
        if index < len(self._segments) and not self._segments[index]._origin:
            self._pause = index, _start(self._segments[index].device)

    def _end_pause(self) -> None:
        if self._pause:
            self._charge(*self._pause)
            self._pause = None

    def _charge(self, index: int | None, span: Span | _HostSpan) -> None:
        span.stop()
        self._unread.append((index, span))
        self._read(_MAX_UNREAD)

    def _read(self, leaving: int) -> None:
        assert self._tally
        while len(self._unread) > leaving:
            index, span = self._unread.popleft()
            self._tally.seconds[index] += span.seconds()
            self._tally.calls[index] += 1
