"""One gradient that is being taken: which values vary with its arguments, now and before each flush."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fusedsl.graph.dtypes import is_inexact
from fusedsl.graph.gradients.reverse import add_dependents
from fusedsl.graph.gradients.stages import Stage, cut_out
from fusedsl.graph.node import Node
from fusedsl.tracing.numbers import stand_in
from fusedsl.tracing.session import Session
from fusedsl.tracing.storage import Storage


class Record(NamedTuple):
    """A stage with its values. A label is an integer that names one value from stage to stage."""

    stage: Stage
    sources: tuple[int, ...]  # labels
    results: tuple[int, ...]
    kept: tuple[Any, ...]  # arrays
    numbers: tuple[Any, ...]


class Level:
    """A gradient of a gradient has two of these."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.records: list[Record] = []
        self.kept_labels: list[int | None] = []  # for the records' arrays, in turn
        self.labels: weakref.WeakKeyDictionary[Storage, int] = (
            weakref.WeakKeyDictionary()
        )  # of what is in memory
        self._counter = itertools.count()
        self._next_graph()

    def _next_graph(self) -> None:
        self.sources: dict[Node, int] = {}
        self._active: dict[Node, None] = {}
        self._examined = 0

    def new_label(self) -> int:
        return next(self._counter)

    def add_source(self, node: Node, label: int) -> None:
        """The node must be the graph's latest, or a source already."""
        self._examined = self._examined if self.sources else node.id
        self.sources[node], self._active[node] = label, None

    def varies(self, node: Node | None) -> bool:
        graph = self.session.graph
        if self.sources and self._examined < len(graph.nodes):
            add_dependents(self._active, graph.nodes[self._examined :], graph.meanings)
            self._examined = len(graph.nodes)
        return node in self._active and is_inexact(node.dtype)

    def record(self, results: Iterable[Node], keep: Callable[[Node], Any]) -> dict[Node, int]:
        """Ends a stage, and labels those of `results` that vary. `keep` gives an array for a node."""
        varying = list(dict.fromkeys(filter(self.varies, results)))
        labels = {node: self.sources[node] for node in varying if node in self.sources}
        if computed := [node for node in varying if node not in labels]:
            cutting = cut_out(self.session, computed, self.sources, self._active)
            labels |= {node: self.new_label() for node in cutting.results}
            self.kept_labels += [labels.get(node, self.sources.get(node)) for node in cutting.kept]
            self.records.append(
                Record(
                    cutting.stage,
                    tuple(self.sources[node] for node in cutting.sources),
                    tuple(labels[node] for node in cutting.results),
                    tuple(map(keep, cutting.kept)),
                    tuple(stand_in(self.session, number) for number in cutting.numbers),
                )
            )
        return labels

    def carry_over(self, stored: list[Storage], keep: Callable[[Node], Any]) -> None:
        """Before a flush, which will put the values of these storages in memory."""
        labels = self.record((self.session.contents(storage) for storage in stored), keep)
        for storage in stored:
            if storage.node in labels:
                self.labels[storage] = labels[storage.node]
            else:
                self.labels.pop(storage, None)
        self._next_graph()
