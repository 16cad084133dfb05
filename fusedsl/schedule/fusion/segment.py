"""A segment: roots that share one set of loops. It decides whether one more can join."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Node
from fusedsl.graph.primitives import REDUCTIONS, SCANS, SCATTERS
from fusedsl.graph.symbolic import Shape, Size, product
from fusedsl.schedule.loops.indices import Axis, Index, as_counter, leaves, pair_up
from fusedsl.schedule.loops.nest import MAX_ROW_WITH_COLUMN_SUMS, Level

MAX_PASSES = 4  # each pass over a row computes again what it needs of the earlier ones
SHORT_ROW, MANY_ROWS = 16, 1024  # on the CPU, column sums lay vectors along the rows
MAX_POINTS_ACROSS = 4096  # up to here, one more launch costs more than reads in long strides do
MIN_SKIPPED_ROW = 32  # elements
MAX_MEMBERS = 64
MAX_REDUCTIONS = 16  # each holds accumulators in registers
MAX_UNRELATED_LENGTH, MIN_OWN_LENGTH = 300, 16
MAX_STREAMS, MAX_POINTS_IN_ANY_STREAMS = 8, 4000


class Reason(NamedTuple):
    """Words, with a `{}` for each shape."""

    text: str
    shapes: tuple[Shape, ...] = ()
    advice: str | None = None  # what the user could change


def shapes_differ(before: Shape, after: Shape) -> Reason:
    return Reason("no one set of loops serves both {} and {}", (before, after))


class Candidate(NamedTuple):
    """A root, with loops of its own and what it reads in them."""

    node: Node
    shape: Shape
    dims: list[list[Axis]]  # the loops over each axis of `shape`; none where its extent is 1
    folded: tuple[int, ...]  # the axes that it reduces or scans
    reads: list[tuple[Node, Index]]
    grain: Axis | None  # the axis along which its large arrays lie in memory, if they agree
    streams: tuple[Node, ...]  # the arrays that it reads, where they are as large as its loops
    computed: set[Node]  # on the way to it, apart from views and numbers
    length: int  # in scalar values
    is_cheap: bool  # so that memory sets its speed

    def axes(self, dims: Iterable[int] | None = None) -> list[Axis]:
        return leaves(
            axis for dim in (range(len(self.dims)) if dims is None else dims) for axis in self.dims[dim]
        )


class Member(NamedTuple):
    dims: list[list[Axis]]  # the segment's loops over each axis of the candidate's shape
    folded: tuple[int, ...]
    level: Level  # of its result
    passes: int  # reductions or scans in a row that lead to it

    def result_dims(self, node: Node) -> list[list[Axis]]:
        dropped = self.folded if node.op in REDUCTIONS else ()
        return [axes for dim, axes in enumerate(self.dims) if dim not in dropped]


Runs = list[tuple[Sequence[Axis], Sequence[Axis]]]  # the candidate's axes, and ours that count alike


@dataclass(eq=False)
class Segment:
    facts: Facts
    device: str
    stretch: int
    shape: Shape
    axes: list[Axis]
    reduced: list[Axis] = field(default_factory=list)
    scans: bool = False
    members: dict[Node, Member] = field(default_factory=dict)
    reason: Reason | None = None
    grain: Axis | None = None
    streams: set[Node] = field(default_factory=set)  # those of its members, and their own results
    computed: set[Node] = field(default_factory=set)
    length: int = 0  # at most

    @classmethod
    def around(cls, first: Candidate, facts: Facts, device: str, stretch: int) -> Segment:
        segment = cls(facts, device, stretch, first.shape, first.axes(), first.axes(first.folded))
        segment.scans, segment.grain = bool(first.folded) and first.node.op in SCANS, first.grain
        level: Level = "row" if first.folded and not segment.scans else "point"
        segment._admit(first, Member(first.dims, first.folded, level, int(bool(first.folded))))
        return segment

    def _admit(self, candidate: Candidate, member: Member) -> None:
        self.members[candidate.node] = member
        self.computed |= candidate.computed
        self.length += candidate.length
        self.streams.update(candidate.streams, [candidate.node] * (member.level == "point"))

    def axes_at(self, level: Level) -> list[Axis]:
        reduced = leaves(self.reduced)
        return [a for a in leaves(self.axes) if level == "point" or (a in reduced) == (level == "column")]

    def join(self, candidate: Candidate, like: Node | None = None) -> Reason | None:
        """Take the candidate in, or say why not. `like` is a member whose loops have its shape."""
        if len(self.members) >= MAX_MEMBERS:
            return Reason(f"a segment computes at most {MAX_MEMBERS} results")
        if reason := self._scatter_obstacle(candidate):
            return reason
        if like and self._skip_other_rows(candidate.node, like):
            return Reason("it selects other long rows than the segment before, and each skips the rest")
        sources = [self.members[node] for node, _ in candidate.reads if node in self.members]
        if not sources and self._is_crowded_for(candidate):
            return Reason("it shares no array with the segment before, which goes through many at once")
        if not sources and self._is_too_long_for(candidate):
            return Reason(
                "it shares no work with the segment before, and one long kernel would compile slowly"
            )
        runs = self._alignment(candidate)
        if runs is None:
            return Reason(
                "it reads an earlier result shifted or repeated, so all of that must be stored first"
            )
        if like:
            runs += zip(candidate.dims, self.members[like].dims, strict=True)
        level = self._level(candidate, sources)
        mapping = level and self._match(candidate, runs, level)
        if not level or mapping is None:
            return shapes_differ(self.shape, candidate.shape)
        grain = mapping[leaves([candidate.grain])[-1]] if candidate.grain and level == "point" else None
        if not sources and (candidate.folded or self.reduced) and self._runs_across(grain):
            return Reason("it reads memory across the direction in which the segment before does")
        dims = [[mapping[axis] for axis in leaves(axes)] for axes in candidate.dims]
        passes = max((source.passes for source in sources), default=0) + bool(candidate.folded)
        if candidate.folded:
            folded = [axis for dim in candidate.folded for axis in dims[dim]]
            outcome = self._fold(candidate, folded, passes)
            if isinstance(outcome, Reason):
                return outcome
            level = outcome
        self.grain = self.grain or grain
        self._admit(candidate, Member(dims, candidate.folded, level, passes))
        return None

    def _is_crowded_for(self, candidate: Candidate) -> bool:
        """As with an update of each array in a dict. A CPU's caches follow only a few streams well."""
        is_full = self.device == "cpu" and len(self.streams) >= MAX_STREAMS
        is_unrelated = is_full and candidate.is_cheap and self.streams.isdisjoint(candidate.streams)
        return is_unrelated and self.facts.less(MAX_POINTS_IN_ANY_STREAMS, _size(self.axes))

    def _is_too_long_for(self, candidate: Candidate) -> bool:
        """As with the branches of a recursion, whose kernels are alike if they stay apart."""
        is_long = self.device == "cpu" and self.length + candidate.length > MAX_UNRELATED_LENGTH
        return is_long and candidate.length >= MIN_OWN_LENGTH and self.computed.isdisjoint(candidate.computed)

    def _skip_other_rows(self, a: Node, b: Node) -> bool:
        """As with `x[labels == k].sum(0)` for each k. Together, each would work through all the rows."""
        masks = {_row_mask(a), _row_mask(b)}
        is_long = self.device == "cpu" and len(masks - {None}) == 2
        return is_long and not self.facts.less(a.args[0].shape[-1], MIN_SKIPPED_ROW)

    def _runs_across(self, axis: Axis | None) -> bool:
        """Whether loops that had `axis` innermost would read our arrays in long strides."""
        if not axis or not self.grain or leaves([self.grain])[-1] is axis:
            return False
        return self.facts.less(MAX_POINTS_ACROSS, _size(self.axes))

    def _scatter_obstacle(self, candidate: Candidate) -> Reason | None:
        node, scatters = candidate.node, [member for member in self.members if member.op in SCATTERS]
        if any(source in scatters for source, _ in candidate.reads):
            return Reason("it needs the whole of a scatter")
        if (scatters and candidate.folded) or (node.op in SCATTERS and self.reduced):
            return Reason("a scatter shares no loops with a reduction or a scan")
        if node.op in SCATTERS and scatters and not self.facts.same_shape(node.shape, scatters[0].shape):
            return Reason(
                "it scatters into {} bins, and the segment before into {}", (node.shape, scatters[0].shape)
            )
        return None

    def _alignment(self, candidate: Candidate) -> Runs | None:
        """What must line up for each member to be read where it is computed."""
        runs: Runs = []
        for node, index in candidate.reads:
            if member := self.members.get(node):
                for position, extent, ours in zip(index, node.shape, member.result_dims(node), strict=True):
                    theirs = as_counter(position, extent, self.facts)
                    if theirs is None:
                        return None
                    runs.append((theirs, ours))
        return runs

    def _level(self, candidate: Candidate, sources: list[Member]) -> Level | None:
        """Which of our loops the candidate's own can be."""
        levels = {source.level for source in sources}
        options: tuple[Level, ...] = ("point",) if candidate.folded or self.scans else ("point", "row")
        if "column" in levels:
            options = ("column",) if len(levels) == 1 and not candidate.folded else ()
        size = product(candidate.shape)
        return next((level for level in options if self.facts.equal(size, _size(self.axes_at(level)))), None)

    def _match(self, candidate: Candidate, runs: Runs, level: Level) -> dict[Axis, Axis] | None:
        """A one-to-one map from the candidate's axes to ours at `level`, splitting either as needed."""
        while True:
            before = len(candidate.axes()), len(leaves(self.axes))
            pairs: set[tuple[Axis, Axis]] = set()
            for theirs, ours in runs:
                paired = pair_up(theirs, ours, self.facts)
                if paired is None:
                    return None
                pairs.update(paired)
            if before != (len(candidate.axes()), len(leaves(self.axes))):
                continue
            mapping, taken = dict(pairs), {ours for _, ours in pairs}
            available = self.axes_at(level)
            if not len(pairs) == len(mapping) == len(taken) or not taken <= set(available):
                return None
            rest = [axis for axis in candidate.axes() if axis not in mapping]
            if not rest:
                return mapping
            runs = [*runs, (rest, [axis for axis in available if axis not in taken])]

    def _fold(self, candidate: Candidate, folded: list[Axis], passes: int) -> Level | Reason:
        """Admit a reduction or scan over `folded`, and give the level of its result."""
        node, scans = candidate.node, candidate.node.op in SCANS
        if self.reduced and scans != self.scans:
            return Reason("a running total and a reduction do not share loops")
        if scans and passes > 1:
            return Reason("this running total needs the whole of an earlier one")
        if passes > MAX_PASSES:
            return Reason(f"a segment holds at most {MAX_PASSES} reductions that each need the one before")
        if sum(bool(member.folded) for member in self.members.values()) >= MAX_REDUCTIONS:
            return Reason(f"a segment holds at most {MAX_REDUCTIONS} reductions")
        if not self.reduced or set(folded) == set(self.axes_at("column")):
            self.reduced, self.scans = folded, scans
            folded[0].splittable &= not scans
            return "point" if scans else "row"
        rows = self.axes_at("row")
        if (
            node.op == "sum"
            and node.dtype.kind == "f"
            and set(folded) == set(rows)
            and rows == leaves(self.axes)[: len(rows)]
            and not self.facts.less(MAX_ROW_WITH_COLUMN_SUMS, _size(self.axes_at("column")))
        ):
            if self._runs_across(self.axes_at("column")[-1]):
                return Reason("its rows do not lie together in memory, so sums across them take another pass")
            count, length = self.facts.peek_all((_size(rows), _size(self.axes_at("column"))))
            if self.device == "cpu" and length < SHORT_ROW and count >= MANY_ROWS:
                return Reason("its rows are so short that a second pass is quicker than sums beside them")
            return "column"
        return Reason(
            "it reduces other axes of {} than the segment before",
            (candidate.shape,),
            "Reductions over the same axes share one pass, so group them where the mathematics allows",
        )


def _row_mask(node: Node) -> Node | None:
    """What picks the rows of a reduction, if it is the same all along the last axis, which is kept."""
    if node.op not in REDUCTIONS or (term := node.args[0]).op != "where":
        return None
    mask, last = term.args[0], len(term.shape) - 1
    is_by_row = mask.op == "view" and all(axis != last for _, steps in mask.attr for axis, _ in steps)
    return mask if is_by_row and last not in node.attr else None


def _size(axes: Iterable[Axis]) -> Size:
    return product(axis.extent for axis in axes)
