"""A call's arguments, taken apart."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from fusedsl.support.trees import Structure
from fusedsl.tracing.arguments import converted, flatten_call, trace_key


class Call:
    __slots__ = ("args", "inputs", "key", "kwargs", "leaves", "structure")

    structure: Structure  # None for the usual call, whose arguments are all positional leaves
    leaves: Sequence[Any]
    inputs: list[Any]  # the leaves as a program takes them; a trace appends its program's other inputs
    key: Hashable  # all of the leaves that a plan depends on

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        if not kwargs:
            inputs, parts = _converted(args)
            if None not in parts:
                self.structure, self.leaves, self.inputs, self.key = None, args, inputs, tuple(parts)
                return
        leaves: list[Any] = []
        self.structure, self.leaves = flatten_call(args, kwargs, leaves), leaves
        self.inputs, parts = _converted(leaves)
        self.key = *parts, self.structure

    def whole_structure(self) -> Structure:
        return self.structure or flatten_call(self.args, self.kwargs, [])

    def trace_key(self) -> tuple[Any, ...]:
        """What a trace depends on, whatever its guards say: the structure, and then a part for each leaf."""
        return self.structure or len(self.args), *map(trace_key, self.leaves, self.inputs)


def _converted(leaves: Sequence[Any]) -> tuple[list[Any], list[Hashable]]:
    inputs, parts = [], []
    for leaf in leaves:
        value, part = converted(leaf)
        inputs.append(value)
        parts.append(part)
    return inputs, parts
