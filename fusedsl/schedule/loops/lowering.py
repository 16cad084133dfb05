"""Turns nodes into the scalar values of a body, by carrying an index back through each view."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeAlias

from fusedsl.graph.dtypes import name_of, part_of, widened
from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Graph, Node
from fusedsl.graph.primitives import ELEMENTWISE, FLOATS, FOLDS, IDENTITIES, SCANS
from fusedsl.graph.symbolic import Size, call, given
from fusedsl.graph.views import IndexMap
from fusedsl.schedule.loops.draft import INT32_LIMIT, Draft, split_terms
from fusedsl.schedule.loops.indices import ZERO, Affine, Index, bounds, combine, is_within, of_atom
from fusedsl.schedule.loops.memory import Memory, Place
from fusedsl.schedule.loops.nest import Value
from fusedsl.schedule.loops.reshaping import reshaped_index


class Request(NamedTuple):
    node: Node
    at: Index
    mask: int | None = None  # where it is false, the index may be out of bounds and the value is unused
    part: int = 0  # of a complex number


# A rule yields the operands it needs and is sent their values, so that depth costs no stack.
Rule: TypeAlias = Generator[Request, int, int]
Reader: TypeAlias = Callable[["Lowering", Request], "Rule | int | None"]


class Lowering:
    """`read` gives the value of a node that is not to be computed here, and None for the others."""

    def __init__(self, graph: Graph, facts: Facts, read: Reader) -> None:
        self.graph, self.facts, self.read = graph, facts, read
        self.draft = Draft(facts, graph.names)
        self.checks: dict[tuple[Node, int], None] = {}  # with the value that says it failed
        self.visited: dict[Node, None] = {}
        self._known: dict[Request, int] = {}

    def run(self, rule: Rule) -> int:
        stack: list[tuple[Request | None, Rule]] = [(None, rule)]
        answer: Any = None
        while stack:
            asked, rule = stack[-1]
            try:
                request = rule.send(answer)
            except StopIteration as finished:
                stack.pop()
                answer = finished.value
                if asked:
                    self._known[asked] = answer
                continue
            if request.mask is not None and self._is_in_bounds(request):
                request = request._replace(mask=None)
            answer = self._known.get(request)
            if answer is None:
                found = self.read(self, request)
                if isinstance(found, int):
                    answer = self._known[request] = found
                else:
                    stack.append((request, found or self.compute(request)))
        return answer  # type: ignore[no-any-return]

    def _is_in_bounds(self, request: Request) -> bool:
        # A computed index is in bounds only where the mask it was loaded under holds.
        return all(
            not split_terms(affine)[1].terms and is_within(affine, extent, self.facts)
            for affine, extent in zip(request.at, request.node.shape, strict=True)
        )

    def compute(self, request: Request) -> Rule:
        node = request.node
        self.visited[node] = None
        if node.op in ELEMENTWISE:
            value = yield from self._elementwise(request)
        else:
            value = yield from _RULES.get(node.op, Lowering._unrolled)(self, request)
        if (origin := self.graph.origins[node.id]) and node in origin.results:
            self.draft.name(value, origin.variable)
        return value

    def load(self, place: Place, request: Request) -> int:
        draft, memory = self.draft, place.memory
        dtype = part_of(memory.dtype)
        regular, computed = split_terms(self._undivided(place.position(request.at, request.part)))
        op, args = ("load", []) if request.mask is None else ("load_if", [request.mask])
        if computed.terms:
            draft.largest_displacement += bounds(computed, self.facts)
            displacement = draft.integer(computed, draft.index_type(computed))
            op, args = "gather", [*(args or [draft.constant(True, "bool")]), displacement]
        loaded = draft.emit(op, name_of(dtype), *args, attr=draft.access(memory, regular))
        return draft.cast(loaded, name_of(widened(dtype)))

    def by_value(self, memory: Memory, request: Request) -> int:
        """A 0-d host array, as a parameter."""
        dtype = name_of(widened(part_of(request.node.dtype)))
        assert memory.slot is not None
        return self.draft.number(call(element_of, given(memory.slot), request.part), dtype, memory.name)

    def _undivided(self, position: Affine) -> Affine:
        """Put quotients and remainders back together where the memory is contiguous across them."""
        for remainder, (quotient, dividend, divisor) in reversed(self.draft.divisions.items()):
            terms = dict(position.terms)
            step = terms.get(remainder)
            if step and quotient in terms and self.facts.can_assume_equal(terms[quotient], step * divisor):
                swaps = (of_atom(remainder), -step), (of_atom(quotient), -terms[quotient]), (dividend, step)
                position = combine(0, [(position, 1), *swaps])
        return position

    def _operand(self, request: Request, node: Node) -> Request:
        """The request for an operand that is broadcast to the node asked for."""
        if not node.shape or node.shape == request.node.shape:
            return Request(node, request.at if node.shape else (), request.mask)
        skipped = len(request.at) - len(node.shape)
        index = zip(request.at[skipped:], node.shape, request.node.shape[skipped:], strict=True)
        at = tuple(i if self.facts.equal(own, full) else ZERO for i, own, full in index)
        return Request(node, at, request.mask)

    def _inside(self, position: Affine, extent: Size) -> int | bool:
        """The mask of `0 <= position < extent`, or a bool where that is the same at all points."""
        draft, facts = self.draft, self.facts
        low, high = bounds(position, facts)
        if facts.less(high, 0) or not facts.less(low, extent):
            return False
        dtype = draft.index_type(position) if facts.less(extent, INT32_LIMIT) else "int64"
        mask = None
        if facts.less(low, 0):
            mask = draft.emit("less_equal", "bool", draft.constant(0, dtype), draft.integer(position, dtype))
        if not facts.less(high, extent):
            below = draft.emit("less", "bool", draft.integer(position, dtype), draft.number(extent, dtype))
            mask = draft.both(mask, below)
        return True if mask is None else mask

    # One rule for each kind of node

    def _elementwise(self, request: Request) -> Rule:
        node, draft = request.node, self.draft
        operands = []
        for arg in node.args:
            operands.append((yield self._operand(request, arg)))
        wide = name_of(widened(node.dtype))
        if node.op == "cast":  # the way back from a half type keeps its rounding
            return draft.cast(draft.cast(operands[0], name_of(node.dtype)), wide)
        if node.op == "bitcast":
            source = draft.cast(operands[0], name_of(node.args[0].dtype))
            return draft.cast(draft.emit("bitcast", name_of(node.dtype), source), wide)
        return draft.emit(node.op, wide, *operands)

    def _source(self, request: Request) -> Rule:
        yield from ()
        node, draft = request.node, self.draft
        dtype = name_of(widened(node.dtype))
        if node.op == "iota":
            return draft.integer(request.at[0], dtype)
        return (
            draft.number(node.attr, dtype)
            if node.op == "scalar"
            else draft.emit("constant", dtype, attr=node.attr)
        )

    def _forward(self, request: Request) -> Rule:
        node, at, mask, part = request
        source = node.args[0]
        if node.op == "view":
            at = mapped(node.attr, at, self.facts)
        elif node.op == "reshape":
            at = reshaped_index(at, node.shape, source.shape, self.draft)
        elif node.op == "part":
            part = node.attr
        elif node.op == "complex":
            return (yield self._operand(request, node.args[part]))
        return (yield Request(source, at, mask, part))

    def _checked(self, request: Request) -> Rule:
        value, failed = request.node.args
        failure = self.draft.both(request.mask, (yield self._operand(request, failed)))
        assert failure is not None
        self.checks[request.node, failure] = None
        return (yield self._operand(request, value))

    def _gather(self, request: Request) -> Rule:
        node, at, mask, part = request
        source, *indices = node.args
        rank = len(indices[0].shape)
        leading = []
        for index, extent in zip(indices, source.shape, strict=False):
            leading.append(self.draft.as_index((yield Request(index, at[:rank], mask)), 0, extent - 1))
        return (yield Request(source, (*leading, *at[rank:]), mask, part))

    def _concatenate(self, request: Request) -> Rule:
        node, at, mask, part = request
        axis, dtype = node.attr, name_of(widened(part_of(node.dtype)))
        start: Size = 0
        value = None
        for piece in node.args:
            position = combine(-start, [(at[axis], 1)], self.facts)
            start = start + piece.shape[axis]
            inside = not self.facts.is_empty(piece.shape) and self._inside(position, piece.shape[axis])
            if inside is not False:
                within = mask if inside is True else self.draft.both(mask, inside)
                taken = yield Request(piece, (*at[:axis], position, *at[axis + 1 :]), within, part)
                value = taken if value is None else self.draft.emit("where", dtype, inside, taken, value)
        return self.draft.constant(0, dtype) if value is None else value

    def _update(self, request: Request) -> Rule:
        node, at, mask, part = request
        base, patch = node.args
        draft, facts = self.draft, self.facts
        index = [ZERO] * len(patch.shape)
        tests: list[int | bool] = [not facts.is_empty(patch.shape)]
        for (start, steps), coordinate in zip(node.attr, at, strict=True):
            axis, step = steps[0] if steps else (None, 1)
            sign = -1 if facts.less(step, 0) else 1
            position = combine(-start * sign, [(coordinate, sign)], facts)
            last = 0 if axis is None else (patch.shape[axis] - 1) * step * sign
            tests.append(self._inside(position, last + 1))
            if not facts.equal(step * sign, 1):
                position, between = draft.divide(position, step * sign)
                tests.append(self._inside(between, 1))
            if axis is not None:
                index[axis] = position
        if any(test is False for test in tests):
            return (yield request._replace(node=base))
        inside = None
        for test in tests:
            inside = inside if test is True else draft.both(inside, test)
        new = yield Request(patch, tuple(index), draft.both(mask, inside), part)
        if inside is None:
            return new
        old = yield request._replace(node=base)
        return draft.emit("where", name_of(widened(part_of(node.dtype))), inside, new, old)

    def _unrolled(self, request: Request) -> Rule:
        """A reduction or scan that needs no loop: it is tiny, or has at most one element."""
        node, at, mask, _ = request
        source, draft, dtype = node.args[0], self.draft, name_of(node.dtype)
        if node.op in SCANS:
            return (yield request._replace(node=source))
        terms = []
        for places in itertools.product(*(range(self.facts.force(source.shape[a])) for a in node.attr)):
            index = list(at)
            for axis, place in zip(node.attr, places, strict=True):
                index.insert(axis, Affine(place))
            terms.append((yield Request(source, tuple(index), mask)))
        if node.op == "squared_deviations" and terms:
            return draft.emit("subtract", dtype, terms[0], terms[0])
        if node.op not in FOLDS or not terms:
            return draft.constant(IDENTITIES.get(node.op, 0), dtype)
        if node.op == "sum" and (len(terms) == 1 or _may_be_negative_zero(draft.values[terms[0]])):
            terms.append(draft.constant(0, dtype))  # the sum of any number of -0.0 is 0.0
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            terms = [draft.emit(FOLDS[node.op], dtype, *pair) for pair in pairs] + terms[len(terms) & ~1 :]
        return terms[0]


_RULES: Mapping[str, Callable[[Lowering, Request], Rule]] = {
    **dict.fromkeys(("constant", "scalar", "iota"), Lowering._source),
    **dict.fromkeys(("view", "reshape", "copy", "part", "complex"), Lowering._forward),
    "checked": Lowering._checked,
    "gather": Lowering._gather,
    "concatenate": Lowering._concatenate,
    "update": Lowering._update,
}


def _may_be_negative_zero(value: Value) -> bool:
    is_square = value.op == "multiply" and value.args[0] == value.args[1]
    return value.dtype in FLOATS and not is_square and value.op != "absolute"


def parts_of(node: Node) -> range:
    return range(2 if node.dtype.kind == "c" else 1)


def mapped(index_map: IndexMap, at: Index, facts: Facts) -> Index:
    return tuple(
        combine(start, ((at[axis], step) for axis, step in steps), facts) for start, steps in index_map
    )


def element_of(array: Any, part: int) -> Any:
    number = array.item()
    return (number.real, number.imag)[part] if array.dtype.kind == "c" else number
