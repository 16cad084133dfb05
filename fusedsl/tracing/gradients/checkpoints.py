"""Bounds a long loop's programs and memory: it runs in stretches, and few of their inputs are kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedsl.graph.gradients.stages import Stage
from fusedsl.tracing.sites import Site

OPS_IN_A_STRETCH = 192
MIN_HELD = 8  # records, before any drops its arrays


class Record(NamedTuple):
    """A stage with its values. A label is an integer that names one value from stage to stage."""

    stage: Stage
    sources: tuple[int, ...]  # labels
    results: tuple[int, ...]
    kept: tuple[Any, ...]  # arrays, or None for one that an earlier stage must compute again
    numbers: tuple[Any, ...]


class Pacer:
    """Ends each stretch at the same place in the loop, so that they are all one program."""

    def __init__(self) -> None:
        self._alive: list[int] = []  # how many arrays, after each op
        self._latest: dict[Site, int] = {}

    def is_due(self, site: Site, alive: int) -> bool:
        """The best place is the one with the fewest arrays to store."""
        previous, count = self._latest.get(site), len(self._alive)
        self._latest[site] = count
        self._alive.append(alive)
        if previous is None or count < OPS_IN_A_STRETCH:
            return False
        return count > 2 * OPS_IN_A_STRETCH or self._alive[previous] == min(self._alive[previous:count])


def _spacing(count: int) -> int:
    """Between the records that hold their arrays. Near the root of their count, memory is least."""
    spacing = 1
    while count > spacing * max(2 * spacing, MIN_HELD):
        spacing *= 2
    return spacing


def thin_out(records: list[Record]) -> None:
    """After one was added. An array is dropped if it follows from the last record that holds all its own."""
    count = len(records)
    spacing = _spacing(count)
    for index in range(0 if spacing > _spacing(count - 1) else count - 1, count):
        record = records[index]
        pairs = zip(record.kept, record.stage.links, strict=True)
        kept = (None if link and link.distance <= index % spacing else array for array, link in pairs)
        records[index] = record._replace(kept=tuple(kept))


def restore_last(records: list[Record], rerun: Callable[[Record], Sequence[Any]]) -> None:
    """Gives the last record its arrays, and so those on the way to it. `rerun` gives what one carries."""
    first = index = len(records) - 1
    while index >= first:
        pairs = zip(records[index].kept, records[index].stage.links, strict=True)
        first = min([first, *(index - link.distance for array, link in pairs if link and array is None)])
        index -= 1
    carried: list[Sequence[Any]] = []
    for index, record in enumerate(records[first:], first):
        pairs = zip(record.kept, record.stage.links, strict=True)
        kept = (carried[-link.distance][link.position] if link and x is None else x for x, link in pairs)
        records[index] = record._replace(kept=tuple(kept))
        if index < len(records) - 1:
            carried.append(rerun(records[index]))
