"""The way back: through the graph being recorded, and then through the stages that have run."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fusedsl.graph.gradients import reverse
from fusedsl.graph.gradients.cotangents import Cotangent, Zeros
from fusedsl.graph.gradients.stages import pasted
from fusedsl.graph.node import Meaning, Node, Operation
from fusedsl.graph.terms import Term
from fusedsl.tracing.arrays import fresh, read
from fusedsl.tracing.gradients import library, ufuncs
from fusedsl.tracing.gradients.checkpoints import Record, restore_last
from fusedsl.tracing.numbers import symbolic
from fusedsl.tracing.session import NotFusable, Session
from fusedsl.tracing.sites import current_site

RULES = reverse.RULES | ufuncs.RULES | library.RULES
MAX_STAGES_TOGETHER = 2  # more come from a loop, whose turns share a program if each runs by itself


class Held(NamedTuple):
    """A cotangent as an array, which outlasts a flush."""

    array: Any
    zeros: Zeros = Zeros.NONE

    def cotangent(self) -> Cotangent:
        return Cotangent(read(self.array), self.zeros)


class Backward:
    """`totals` has the cotangent so far of each label."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.totals: dict[int, Held] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Meanwhile NumPy's functions go straight to their rules, so the graph cannot break."""
        session = self.session
        with session.lock:
            session.site, session.literal_count = current_site()._replace(variable=""), 0
            try:
                self._begin(None)
                yield
            except NotFusable as refusal:
                raise reverse.no_gradient(session.graph.recording, f"{refusal}") from None
            finally:
                session.site = session.graph.recording = None

    def _begin(self, origin: Operation | None) -> None:
        name = f"grad_{origin.name}" if origin else "grad"
        assert self.session.site
        location = origin.location if origin else self.session.site.location
        self.session.graph.recording = library.new_operation(self.session, name, location)

    def add(self, label: int, part: Cotangent) -> None:
        total = self.totals[label].cotangent() + part if label in self.totals else part
        self.totals[label] = Held(fresh(total.term), total.zeros)

    def through_graph(
        self,
        seeds: Iterable[tuple[Node, Cotangent]],
        sources: Mapping[Node, int],
        meanings: Mapping[Node, Meaning],
    ) -> None:
        found = reverse.pull_back(self.session, seeds, sources, RULES, meanings, self._begin)
        for node, part in found.items():
            self.add(sources[node], part)

    def through_records(self, records: list[Record]) -> None:
        """It empties the list, so that each stage's arrays are freed once it is done."""
        runs_apart = len(records) > MAX_STAGES_TOGETHER
        while records:
            if any(int(label) in self.totals for label in records[-1].results):
                restore_last(records, self._rerun)
                if runs_apart:
                    self._flush()
                with self.recording():
                    self._through_record(records[-1])
            records.pop()

    def _flush(self) -> None:
        with self.session.lock:
            self.session.flush()

    def _rerun(self, record: Record) -> list[Any]:
        self._flush()
        with self.recording():
            nodes, _ = self._pasted(record)
            return [fresh(Term(self.session, nodes[at])) for at in record.stage.carried]

    def _pasted(self, record: Record) -> tuple[list[Node], dict[Node, Meaning]]:
        numbers: Sequence[Any] = list(map(symbolic, record.numbers))
        kept: list[Term] = list(map(read, record.kept))
        new_operation = functools.partial(library.new_operation, self.session)
        return pasted(self.session, record.stage, kept, numbers, new_operation)

    def _through_record(self, record: Record) -> None:
        session, stage = self.session, record.stage
        nodes, meanings = self._pasted(record)
        seeds = [
            (nodes[at], self.totals.pop(label).cotangent())
            for at, label in zip(stage.results, map(int, record.results), strict=True)
            if label in self.totals
        ]
        sources = {nodes[at]: int(label) for at, label in zip(stage.sources, record.sources, strict=True)}
        self.through_graph(seeds, sources, ChainMap(meanings, session.graph.meanings))
