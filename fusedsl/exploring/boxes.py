"""A plan's segments as graphs of the user's own ops, and the arrays that pass between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import ceil, prod
from typing import Literal

from fusedsl.api.plan import short_location
from fusedsl.driver.segments import Origin, Segment
from fusedsl.graph.node import SOURCES, VIEWS, Node, Operation
from fusedsl.graph.program import Program
from fusedsl.schedule.fusion.steps import KernelStep, Operand, memories_read
from fusedsl.support.walks import reachable

MAX_BOXES = 16  # of ops in one segment; past this, runs of ops share a box
MAX_ARRAYS = 8  # that a segment is shown to read, and again to write
# NumPy reads x for its mean, then writes x - mean, squares that in place and sums it.
_NUMPY_SWEEPS = {"var": 6, "std": 6}
_SHORT_TYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


@dataclass(eq=False)
class Box:
    role: Literal["read", "op", "write"]
    title: str
    value: str = ""  # the type and shape of what leaves it
    detail: str = ""
    hint: str = ""  # shown under the pointer
    operands: list[Box] = field(default_factory=list)
    source: tuple[int, Box] | None = None  # for an array that an earlier segment wrote
    ops: tuple[Operation, ...] = ()


@dataclass
class Flow:
    boxes: list[Box]  # each after its operands
    # For each op, the least that NumPy moves: it reads each operand and writes each result.
    unfused_bytes: dict[Operation, int]


def flows_of(segments: Sequence[Segment]) -> list[Flow]:
    makers: dict[Node, tuple[int, _Reader]] = {}
    readers: list[_Reader | None] = []
    for index, segment in enumerate(segments):
        reader = _Reader(segment._origin, makers) if segment._origin else None
        readers.append(reader)
        if reader:
            makers |= dict.fromkeys(reader.computed, (index, reader))
    return [
        reader.finish() if reader else Flow([Box("op", name) for name in segment.ops], {})
        for segment, reader in zip(segments, readers, strict=True)
    ]


class _Reader:
    """Builds one segment's boxes. Later segments add the arrays that they read of it."""

    def __init__(self, origin: Origin, makers: dict[Node, tuple[int, _Reader]]) -> None:
        self.program, step, self.facts = origin
        self.makers = makers
        self.updated: list[str] = []  # the arguments that it writes in place
        if isinstance(step, KernelStep):
            operations, nodes = step.operations, step.nest.nodes
            read = enumerate(memories_read(step))
            self.updated = [memory.name for at, memory in read if at in step.nest.body.written]
        else:
            operations, nodes = [step.operation], list(filter(None, step.operation.results))
        self.computed = dict.fromkeys(sorted((n for n in nodes if n.op not in SOURCES), key=lambda n: n.id))
        self.reads: dict[Node, Box] = {}
        self.writes: dict[Node, Box] = {}
        self.unfused_bytes: dict[Operation, int] = {}
        self.ops = {op: _box_of(op) for op in operations}
        self.made: dict[Operation, list[Node]] = {}
        for node in self.computed:
            if op := self._owner(node):
                self.made.setdefault(op, []).append(node)
        for op, made in self.made.items():
            if isinstance(step, KernelStep):
                operands = [self._uncast(arg) for node in made for arg in node.args]
                operands = [operand for operand in operands if self._owner(operand) is not op]
            else:
                operands = [leaf.node for leaf in step.leaves if type(leaf) is Operand]
            self._connect(op, list(dict.fromkeys(operands)))

    def _owner(self, node: Node) -> Operation | None:
        op = self.program.graph.origins[node.id]
        return op if node in self.computed and op in self.ops and not self._is_implicit_cast(node) else None

    def _is_implicit_cast(self, node: Node) -> bool:
        """Ops share these, as when half precision is widened, so none of them owns it."""
        op = self.program.graph.origins[node.id]
        return node.op == "cast" and op is not None and any(op.results) and node not in op.results

    def _shown(self, node: Node) -> Box | None:
        """Where an edge from it starts. Another op may reuse a step from the middle of this one."""
        op = self._owner(node)
        return self.ops[op] if op and node in self._results(op) else None

    def _uncast(self, node: Node) -> Node:
        while node in self.computed and self._is_implicit_cast(node):
            node = node.args[0]
        return node

    def _results(self, op: Operation) -> list[Node]:
        return [node for node in op.results if node and node in self.computed] or self.made[op][-1:]

    def _connect(self, op: Operation, operands: list[Node]) -> None:
        box, results = self.ops[op], self._results(op)
        box.value = self._label(results[-1])
        box.operands = [each for each in self._boxes_behind(operands) if each is not box]
        last = results[-1]
        if all(node.op in VIEWS for node in self.made[op]):
            self.unfused_bytes[op] = 0
        elif last.op == "update":
            self.unfused_bytes[op] = 2 * self._bytes(last.args[1])
        elif last.op == "gather":
            self.unfused_bytes[op] = 2 * self._bytes(last) + sum(map(self._bytes, last.args[1:]))
        else:
            read = _NUMPY_SWEEPS.get(op.name, 1) * sum(map(self._bytes, operands))
            self.unfused_bytes[op] = read + sum(map(self._bytes, results))

    def _boxes_behind(self, nodes: Iterable[Node]) -> list[Box]:
        """Looks through what no op of this segment owns, such as views and copies."""

        def is_read(node: Node) -> bool:
            return node.op == "input" or (node in self.makers and node not in self.computed)

        behind = reachable(list(nodes)[::-1], lambda n: () if self._shown(n) or is_read(n) else n.args[::-1])
        boxes = (self._shown(node) or (self._read(node) if is_read(node) else None) for node in behind)
        return list(dict.fromkeys(filter(None, boxes)))

    def _read(self, node: Node) -> Box:
        if node not in self.reads:
            box = self.reads[node] = Box("read", self._name(node), self._label(node))
            if node.op != "input":
                index, maker = self.makers[node]
                box.source = index, maker.write(node)
                box.title = f"{box.title} from #{index}"
        return self.reads[node]

    def write(self, node: Node, name: str = "") -> Box:
        if node not in self.writes:
            box = Box("write", name or self._name(node), hint=self._label(node))
            op = self._owner(node)
            box.operands = [self.ops[op]] if op else self._boxes_behind([node])
            self.writes[node] = box
        return self.writes[node]

    def finish(self) -> Flow:
        for node, name in _wanted(self.program):
            if node in self.computed:
                self.write(node, name)
        used = {operand for box in [*self.ops.values(), *self.writes.values()] for operand in box.operands}
        for op in self.made:
            if self.ops[op] not in used:
                self.write(self._results(op)[-1], self.updated[0] if len(self.updated) == 1 else "")
        boxes = [*self.reads.values(), *(self.ops[op] for op in self.made), *self.writes.values()]
        return Flow(boxes, self.unfused_bytes)

    def _name(self, node: Node) -> str:
        if node.op == "input":
            return self.program.arrays[node.attr[0]].name or "array"
        op = self.program.graph.origins[node.id]
        return (op.variable or f"t{op.index}") if op else "copy"

    def _label(self, node: Node) -> str:
        dtype = node.dtype.name
        for long, short in _SHORT_TYPES:
            dtype = dtype.replace(long, short)
        return f"{dtype}[{','.join(map(str, self.facts.peek_all(node.shape)))}]"

    def _bytes(self, node: Node) -> int:
        return (
            0
            if node.op in ("constant", "scalar")
            else int(prod(self.facts.peek_all(node.shape))) * node.dtype.itemsize
        )


def _wanted(program: Program) -> list[tuple[Node, str]]:
    """What the program hands back or writes to its inputs, with the name to show, if any."""
    wanted = []
    for piece in program.pieces:
        for node, _ in piece.results:
            op = program.graph.origins[node.id]
            wanted.append((node, "" if op and op.variable else "result"))
        wanted += [(node, program.arrays[slot].name) for slot, node in piece.writes]
    return wanted


def _box_of(op: Operation) -> Box:
    return Box("op", op.name, hint=f"op {op.index}: {op.name}, {short_location(op.location)}", ops=(op,))


def condensed(boxes: Sequence[Box], runs: int) -> dict[Box, Box]:
    """For each box, the one to draw. Long segments show runs of ops, and crowds of arrays, as one."""
    reads, ops, writes = ([box for box in boxes if box.role == role] for role in ("read", "op", "write"))
    groups = [*_crowded(reads), *_runs(ops, runs), *_crowded(writes)]
    drawn = {box: merged for group in groups for merged in [_merged(group)] for box in group}
    for group in groups:
        merged = drawn[group[0]]
        operands = dict.fromkeys(drawn[operand] for box in group for operand in box.operands)
        merged.operands = [operand for operand in operands if operand is not merged]
    return drawn


def _crowded(arrays: list[Box]) -> list[list[Box]]:
    apart = len(arrays) if len(arrays) <= MAX_ARRAYS else MAX_ARRAYS // 2
    return [[box] for box in arrays[:apart]] + [arrays[apart:]] * (apart < len(arrays))


def _runs(ops: list[Box], runs: int) -> list[list[Box]]:
    """Runs are consecutive in the trace, so merging them can make no cycle."""
    if len(ops) <= MAX_BOXES:
        return [[box] for box in ops]
    lines = [list(run) for _, run in groupby(ops, key=lambda box: box.ops[0].location)]
    if runs // 2 <= len(lines) <= 2 * runs:
        return lines
    length = ceil(len(ops) / runs)
    return [ops[start : start + length] for start in range(0, len(ops), length)]


def _merged(group: list[Box]) -> Box:
    first, last = group[0], group[-1]
    if first is last:
        return replace(first)
    titles = [box.title for box in group]
    if first.role != "op":
        return Box(first.role, f"{len(group)} more arrays", hint=", ".join(titles))
    counted = [name if n == 1 else f"{n} {name}" for name, n in Counter(titles).most_common()]
    title = f"ops {first.ops[0].index} to {last.ops[0].index}"
    return Box("op", title, last.value, detail=", ".join(counted), hint=", ".join(counted))
