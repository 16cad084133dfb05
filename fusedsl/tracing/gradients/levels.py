"""One gradient that is being taken: which values vary with its arguments, now and before each flush."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusedsl.graph.dtypes import is_inexact
from fusedsl.graph.gradients.reverse import add_dependents
from fusedsl.graph.gradients.stages import MIN_SHRINKAGE, Link, cut_out
from fusedsl.graph.node import Node
from fusedsl.tracing.gradients.checkpoints import Record, thin_out
from fusedsl.tracing.numbers import stand_in
from fusedsl.tracing.session import Session
from fusedsl.tracing.storage import Storage

MAX_PLAIN_RECORDS = 8  # more come from a loop that breaks the graph in each turn


class Level:
    """A gradient of a gradient has two of these."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.records: list[Record] = []
        self.kept_labels: list[int | None] = []  # for the records' arrays, in turn
        # Of what is in memory: its label, and the record and position at which a checkpoint carried it.
        self.labels: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self.carriers: weakref.WeakKeyDictionary[Storage, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        self._next_graph()

    def _next_graph(self) -> None:
        self.sources: dict[Node, int] = {}
        self._active: dict[Node, None] = {}
        self._links: dict[Node, Link] = {}
        self._examined = 0

    def new_label(self) -> int:
        return next(self._counter)

    def add_source(self, node: Node, label: int) -> None:
        """The node must be the graph's latest, or a source already."""
        self._examined = self._examined if self.sources else node.id
        self.sources[node], self._active[node] = label, None

    def note_input(self, storage: Storage, node: Node) -> None:
        if (label := self.labels.get(storage)) is not None:
            self.add_source(node, label)
        if carrier := self.carriers.get(storage):
            self._links[node] = Link(len(self.records) - carrier[0], carrier[1])

    def varies(self, node: Node | None) -> bool:
        graph = self.session.graph
        if self.sources and self._examined < len(graph.nodes):
            add_dependents(self._active, graph.nodes[self._examined :], graph.meanings)
            self._examined = len(graph.nodes)
        return node in self._active and is_inexact(node.dtype)

    def record(
        self, results: Iterable[Node], keep: Callable[[Node], Any], carried: Sequence[Node] = ()
    ) -> dict[Node, int]:
        """Ends a stage, and labels those of `results` that vary. `keep` gives an array for a node."""
        varying = list(dict.fromkeys(filter(self.varies, results)))
        labels = {node: self.sources[node] for node in varying if node in self.sources}
        if computed := [node for node in varying if node not in labels]:
            cutting = cut_out(self.session, computed, self.sources, self._active, self._links, carried)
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
            thin_out(self.records)
        return labels

    def carry_over(self, stored: list[Storage], keep: Callable[[Node], Any], in_loop: bool) -> None:
        """Before a flush, which will put the values of these storages in memory."""
        nodes, index = list(map(self.session.contents, stored)), len(self.records)
        is_checkpoint = in_loop or index >= MAX_PLAIN_RECORDS
        carried = [node for node in dict.fromkeys(nodes) if is_checkpoint and not self._is_mostly_old(node)]
        labels = self.record(nodes, keep, carried)
        positions = {node: at for at, node in enumerate(carried) if len(self.records) > index}
        for storage, node in zip(stored, nodes, strict=True):
            if node in positions:
                self.carriers[storage] = index, positions[node]
            else:
                self.carriers.pop(storage, None)
            if node in labels:
                self.labels[storage] = labels[node]
            else:
                self.labels.pop(storage, None)
        self._next_graph()

    def _is_mostly_old(self, node: Node) -> bool:
        """As after `y[t] = ...`. To compute it again, each checkpoint would need a copy of the rest."""
        shapes, whole = [], math.prod(self.session.facts.peek_all(node.shape))
        while node.op == "update":
            node, patch = node.args
            shapes.append(self.session.facts.peek_all(patch.shape))
        return node.op == "input" and sum(map(math.prod, shapes)) * MIN_SHRINKAGE <= whole
