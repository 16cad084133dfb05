"""Writes the function that runs a plan's steps, with nothing left to decide at call time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusedsl.backends import backend_for
from fusedsl.graph.program import Program
from fusedsl.graph.source import Source, tuple_of
from fusedsl.graph.symbolic import Expr, call, mark_dependents, pack
from fusedsl.runtime.launching import Allocation
from fusedsl.schedule.fusion.steps import (
    KernelStep,
    LibraryStep,
    Operand,
    Step,
    UploadStep,
    memories_made,
    memories_read,
)
from fusedsl.schedule.loops.lowering import element_of
from fusedsl.schedule.loops.memory import Memory
from fusedsl.support.lazy import cached_property

Runner = Callable[[Sequence[Any]], tuple[Any, ...]]  # from a program's inputs to its results


class RunnerSource:
    """`make(a launch for each segment, values of fixed)` gives a function from inputs to results."""

    def __init__(self, program: Program, steps: Sequence[Step], results: Sequence[Memory]) -> None:
        self.program = program
        self.fixed: dict[Expr, str] = {}  # numbers that are the same in every call of one plan
        self._varying: dict[Expr, bool] = {}
        self._source = Source("launches, fixed")
        self._source.line("def run(given):")
        self._source.indent *= 2
        self._names: dict[Memory, str] = {}
        self._launches = 0
        # Every number is worked out before the first step, so that a bad one leaves the arguments alone.
        statements = [self._statement(step) for step in steps]
        last_use = {m: at for at, step in enumerate(steps) for m in memories_made(step) + memories_read(step)}
        dropped: list[list[str]] = [[] for _ in steps]
        for memory, at in last_use.items():
            if memory.slot is None and memory not in results and at < len(steps) - 1:
                dropped[at].append(self._name(memory))
        for statement, names in zip(statements, dropped, strict=True):
            self._source.line(statement)
            if names:
                self._source.line("del " + ", ".join(names))
        self._source.line(f"return {tuple_of(map(self._name, results))}")
        self._source.indent = "    "
        self._source.line(f"{tuple_of(f'launch{at}' for at in range(self._launches))} = launches")
        self._source.line(f"{tuple_of(self.fixed.values())} = fixed")
        self._source.line("return run")

    @property
    def numbers_read(self) -> list[int]:
        return [expr.attr for expr in self._source.expressions if expr.op == "given"]

    @cached_property
    def make(self) -> Callable[..., Runner]:
        """Compiled on first use, which a dry run never comes to."""
        return self._source.build()

    def _name(self, memory: Memory) -> str:
        if memory.slot is not None:
            return f"given[{memory.slot}]"
        return self._names.setdefault(memory, f"m{len(self._names)}")

    def _number(self, number: Any) -> str:
        if type(number) is not Expr:
            return self._source.refer(number)
        mark_dependents([number], lambda e: self.program.is_number(e) or e.op is element_of, self._varying)
        if self._varying[number]:
            return self._source.number(number)
        return self.fixed.setdefault(number, f"fixed{len(self.fixed)}")

    def _numbers(self, numbers: Iterable[Any]) -> str:
        return self._number(call(pack, *numbers))

    def _statement(self, step: Step) -> str:
        refer = self._source.refer
        made = [self._name(memory) for memory in memories_made(step)]
        if isinstance(step, KernelStep):
            arguments = [*map(self._name, memories_read(step)), *map(self._number, step.nest.scalars)]
            statement = f"{tuple_of(made)} = launch{self._launches}({', '.join(arguments)})"
            self._launches += 1
            if step.nest.errors:
                statement += f"; {refer(functools.partial(_raise_flagged, step))}({made[-1]})"
            return statement
        if isinstance(step, LibraryStep):
            leaves = tuple_of(
                self._operand(x) if type(x) is Operand else self._number(x) for x in step.leaves
            )
            layouts = self._numbers(map(_layout_of, memories_made(step)))
            self._launches += 1
            return f"{tuple_of(made)} = launch{self._launches - 1}({leaves}, {layouts})"
        backend = self._backend(step.result.device)
        if isinstance(step, UploadStep):
            return f"{made[0]} = {backend}.upload({self._name(step.source)})"
        return f"{made[0]} = {backend}.empty({refer(Allocation)}(*{self._number(_layout_of(step.result))}))"

    def _backend(self, device: str) -> str:
        return f"{self._source.refer(backend_for)}({self._source.refer(device)})"

    def _operand(self, operand: Operand) -> str:
        memory, strides, offset = operand.place
        if operand.node.op != "view":
            return self._name(memory)
        fields = (
            self._name(memory),
            self._numbers(operand.node.shape),
            self._numbers(stride * memory.itemsize for stride in strides),
            self._number(offset * memory.itemsize),
            self._source.refer(memory.dtype),
        )
        return f"{self._backend(memory.device)}.view({', '.join(fields)})"


def _layout_of(memory: Memory) -> Any:
    return call(pack, call(pack, *memory.shape), call(pack, *memory.strides), memory.dtype)


def _raise_flagged(step: KernelStep, flags: Any) -> None:
    for failed, (kind, message) in zip(
        backend_for(step.device).download(flags), step.nest.errors, strict=True
    ):
        if failed:
            raise kind(message)
