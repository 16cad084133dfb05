"""Frees the arrays that a call has made and no longer uses. Their registers would hold them to its end."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from fusedsl.runtime.arrays import can_be_input
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.hollow import clusters
from fusedsl.tracing.capture.objects import Objects
from fusedsl.tracing.capture.recipes import Recipes
from fusedsl.tracing.capture.values import is_short_tuple
from fusedsl.tracing.replay.tree import inside_tuples
from fusedsl.tracing.session import Session

MAX_NEW_BYTES = 32 << 20  # before the first look for dead arrays. A quarter of it passes between later ones
MIN_BYTES = 1024  # of an array that is worth freeing
MIN_WAITING = 4  # new arrays, for kernels to run early. With fewer, it is better that they fuse


def _has_memory(value: Any) -> bool:
    return type(value) in (np.ndarray, DeviceArray) and can_be_input(value) and value.size > 0


class Releaser:
    """Each decision is a `choice`, for when the body's objects die may depend on the garbage collector."""

    def __init__(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self._made: set[int] = set()  # the ids of arrays that launches and effects have returned
        self._counted = self._new_arrays = self._new_bytes = 0
        self._allowed_bytes = MAX_NEW_BYTES

    def is_due(self, least: int = 1) -> bool:
        """Whether so many arrays have been made since the latest look, and take much memory."""

        def decide() -> bool:
            self._count()
            return self._new_arrays >= least and self._new_bytes > self._allowed_bytes

        return self._recorder.choose(decide)

    def _count(self) -> None:
        recorder = self._recorder
        for register in recorder.results[self._counted :]:
            for array in inside_tuples(recorder.values[register]):
                if _has_memory(array) and array.nbytes >= MIN_BYTES and id(array) not in self._made:
                    self._made.add(id(array))
                    self._new_arrays, self._new_bytes = self._new_arrays + 1, self._new_bytes + array.nbytes
        self._counted = len(recorder.results)

    def release(self, objects: Objects, recipes: Recipes) -> None:
        """After a flush."""
        if not self.is_due():
            return
        recorder, self._new_arrays, self._new_bytes = self._recorder, 0, 0
        self._allowed_bytes = MAX_NEW_BYTES // 4
        objects.forget_made_tuples()
        unused = recorder.choose(lambda: self._unused_tags([*objects.proxies(), *recipes.proxies()]))
        objects.forget_proxies(lambda proxy: proxy._storage.tag in unused)
        recipes.forget_proxies(lambda proxy: proxy._storage.tag in unused)
        if dead := recorder.choose(self._dead_registers):
            self._made -= {id(recorder.values[register]) for register in dead}
            recorder.release(dead)

    def _made_clusters(self, others: list[Any]) -> list[set[int]]:
        """For each memory that the call made, the ids of the arrays on it, in registers or `others`."""
        arrays = {id(each): each for each in (*self._recorder.values, *others) if _has_memory(each)}
        return [ids for each in clusters(arrays.values()) if (ids := {*map(id, each)}) & self._made]

    def _unused_tags(self, held: list[Any]) -> set[Hashable]:
        """`held` has a proxy once for each reference that the capture's tables have to it."""
        counts, made = Counter(map(id, held)), set().union(*self._made_clusters([]))
        # The list has as many references as the tables, and `getrefcount` has one.
        others = [total - 2 * counts[id(held[at])] - 1 for at, total in enumerate(map(sys.getrefcount, held))]
        used = {proxy._storage.tag for proxy, count in zip(held, others, strict=True) if count}
        return {proxy._storage.tag for proxy in held if id(proxy._storage.real) in made} - used

    def _dead_registers(self) -> tuple[int, ...]:
        recorder, storages = self._recorder, list(self._session.storages)
        live = [each.real for each in storages]
        live += [recorder.value(recorder.bases.get(each.source)) for each in storages if each.is_window]
        dead = set().union(*filter({*map(id, live)}.isdisjoint, self._made_clusters(live)))
        # The body holds a short tuple as a tuple of proxies, and may yet read an item of any other.
        values = (
            each for each in enumerate(recorder.values) if is_short_tuple(each[1]) or id(each[1]) in dead
        )
        return tuple(at for at, value in values if not dead.isdisjoint(map(id, inside_tuples(value))))
