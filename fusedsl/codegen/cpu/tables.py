"""A long chain of choices by one counter, as a sort makes among its results, becomes a look-up."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from llvmlite import ir

from fusedsl.codegen.cpu.frame import Frame
from fusedsl.codegen.cpu.function import I32
from fusedsl.codegen.cpu.vectors import Vector, vector_type
from fusedsl.graph.primitives import NUMBERS, SIGNED
from fusedsl.schedule.loops.nest import BODIES_REMEMBERED, Body

MIN_ENTRIES = 6


class Chain(NamedTuple):
    """Its value is entry number `counter`, or the first where there is no such entry."""

    counter: int
    entries: tuple[int, ...]


@lru_cache(BODIES_REMEMBERED)
def chains(body: Body) -> dict[int, Chain]:
    """The values of the form `where(counter == n, entry n, ... where(counter == 1, entry 1, entry 0))`."""
    found: dict[int, Chain] = {}
    for at, value in enumerate(body.values):
        if value.op != "where" or value.dtype not in NUMBERS or body.values[value.args[0]].op != "equal":
            continue
        test, entry, rest = value.args
        counter, number = sorted(body.values[test].args, key=lambda arg: body.values[arg].op == "constant")
        if body.values[number].op != "constant" or body.values[number].dtype not in SIGNED:
            continue
        earlier = found.get(rest, Chain(counter, (rest,)))
        if earlier.counter == counter and body.values[number].number == len(earlier.entries):
            found.pop(rest, None)
            found[at] = Chain(counter, (*earlier.entries, entry))
    return {at: chain for at, chain in found.items() if len(chain.entries) >= MIN_ENTRIES}


class Table:
    """Vectors on the stack."""

    def __init__(self, frame: Frame, entries: Sequence[Vector]) -> None:
        self._frame, self._dtype, self._last = frame, entries[0].dtype, len(entries) - 1
        self._lanes = max(entry.lanes for entry in entries)
        self._type = vector_type(self._dtype, self._lanes)
        self._start = frame.function.array(self._type, len(entries))
        for at, entry in enumerate(entries):
            frame.function.builder.store(frame.emit.broadcast(entry, self._lanes).value, self._place(I32(at)))

    def entry(self, counter: Vector) -> Vector:
        """For a counter of one lane."""
        do, builder = self._frame.emit.do, self._frame.function.builder
        at = do("where", do("less_equal", counter, self._last), do("maximum", counter, 0), 0)
        place = self._place(builder.extract_element(at.value, I32(0)))
        return Vector(builder.load(place, typ=self._type), self._dtype)

    def _place(self, at: ir.Value) -> ir.Value:
        return self._frame.function.builder.gep(self._start, [at], source_etype=self._type)
