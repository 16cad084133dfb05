"""A nest's body under construction, with its sizes still symbolic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fusedsl.graph.dtypes import name_of, part_of
from fusedsl.graph.facts import Facts
from fusedsl.graph.primitives import HALVES
from fusedsl.graph.symbolic import Expr, Size, call
from fusedsl.schedule.loops.indices import Affine, Axis, Computed, bounds, is_within, of_atom
from fusedsl.schedule.loops.memory import Memory
from fusedsl.schedule.loops.nest import Body, Buffer, Level, Store, Value

INT32_LIMIT = 1 << 31


class Address(NamedTuple):
    memory: Memory | None
    position: Affine  # over axes alone


class Draft:
    def __init__(self, facts: Facts, names: Mapping[Expr, str]) -> None:
        self.facts, self._names = facts, names
        self.values: list[Value] = []
        self.addresses: dict[Address, int] = {}
        self.scalars: dict[tuple[Any, str], int] = {}
        self.stores: dict[Store, None] = {}
        self.largest_displacement: list[Size] = []
        self.divisions: dict[Computed, tuple[Computed, Affine, Size]] = {}  # remainder: quotient, of, by
        self._numbered: dict[Value, int] = {}
        self._atoms: dict[int, Computed] = {}
        self._affines: dict[int, Affine] = {}

    def emit(self, op: str, dtype: str, *args: int, attr: Any = None, name: str = "") -> int:
        value = Value(op, dtype, args, attr, name)
        at = self._numbered.setdefault(value, len(self.values))
        if at == len(self.values):
            self.values.append(value)
        return at

    def name(self, at: int, name: str) -> None:
        if name and not self.values[at].name:
            self.values[at] = replace(self.values[at], name=name)

    def constant(self, number: Any, dtype: str) -> int:
        kind = bool if dtype == "bool" else float if "float" in dtype else int
        return self.emit("constant", dtype, attr=repr(kind(number)))

    def number(self, number: Any, dtype: str, name: str = "") -> int:
        """A constant, or a parameter if the number is symbolic."""
        if not isinstance(number, Expr):
            return self.constant(number, dtype)
        position = self.scalars.setdefault((number, dtype), len(self.scalars))
        return self.emit("scalar", dtype, attr=position, name=self._names.get(number, name))

    def cast(self, at: int, dtype: str) -> int:
        value = self.values[at]
        if value.dtype == dtype:
            return at
        if dtype in HALVES and value.op == "cast" and self.values[value.args[0]].dtype == dtype:
            return value.args[0]
        return self.emit("cast", dtype, at)

    def both(self, a: int | None, b: int | None) -> int | None:
        """The conjunction of two masks, where None is true."""
        return b if a is None else a if b is None else self.emit("bitwise_and", "bool", a, b)

    def access(self, memory: Memory | None, position: Affine) -> int:
        return self.addresses.setdefault(Address(memory, position), len(self.addresses))

    def store(self, memory: Memory, position: Affine, at: int, level: Level) -> None:
        stored = at if level == "flag" else self.cast(at, name_of(part_of(memory.dtype)))
        self.stores[Store(self.access(memory, position), stored, level)] = None

    # Integers that index

    def index_type(self, affine: Affine) -> str:
        fits = is_within(affine._replace(constant=affine.constant + INT32_LIMIT), 2 * INT32_LIMIT, self.facts)
        return "int32" if fits else "int64"

    def integer(self, affine: Affine, dtype: str) -> int:
        """The value of an index."""
        regular, computed = split_terms(affine)
        total = None
        if regular.terms:
            total = self.emit("index", dtype, attr=self.access(None, regular))
        elif regular.constant or not computed.terms:
            total = self.number(regular.constant, dtype)
        for atom, weight in computed.terms:
            assert isinstance(atom, Computed)
            term = self.cast(atom.value, dtype)
            if weight != 1:
                term = self.emit("multiply", dtype, term, self.number(weight, dtype))
            total = term if total is None else self.emit("add", dtype, total, term)
        assert total is not None
        self._affines[total] = affine
        return total

    def as_index(self, at: int, low: Size, high: Size) -> Affine:
        """The inverse of `integer`, for a value that is known to lie within these bounds."""
        if at in self._affines:
            return self._affines[at]
        return of_atom(self._atoms.setdefault(at, Computed(at, low, high)))

    def divide(self, affine: Affine, divisor: Size) -> tuple[Affine, Affine]:
        """Quotient and remainder, computed in the body. Only masked points have a negative index."""
        dtype = self.index_type(affine) if self.facts.less(divisor, INT32_LIMIT) else "int64"
        operands = self.integer(affine, dtype), self.number(divisor, dtype)
        low, high = bounds(affine, self.facts)
        least = 1 - divisor if self.facts.less(low, 0) else 0
        atoms = []
        for op, limits in (
            ("quotient", (low // divisor, call(max, high, 0) // divisor)),
            ("modulo", (least, divisor - 1)),
        ):
            at = self.emit(op, dtype, *operands)
            atoms.append(self._atoms.setdefault(at, Computed(at, *limits)))
        self.divisions[atoms[1]] = atoms[0], affine, divisor
        return of_atom(atoms[0]), of_atom(atoms[1])

    def finish(
        self, fresh: list[Memory], fastmath: bool
    ) -> tuple[Body, list[Memory], list[Address], list[Any]]:
        """The body without its dead values, and its buffers (ending in `fresh`), accesses and scalars."""
        live = {store.value for store in self.stores}
        for at in reversed(range(len(self.values))):
            if at in live:
                live.update(self.values[at].args)
        places = {at: new for new, at in enumerate(sorted(live))}
        accesses: dict[int, int] = {}
        scalars: dict[int, int] = {}
        values = []
        for at in places:
            value = self.values[at]
            table = scalars if value.op == "scalar" else accesses
            attr = table.setdefault(value.attr, len(table)) if type(value.attr) is int else value.attr
            values.append(
                Value(value.op, value.dtype, tuple(places[a] for a in value.args), attr, value.name)
            )
        stores = [
            Store(accesses.setdefault(a, len(accesses)), places[v], level) for a, v, level in self.stores
        ]
        all_addresses, all_scalars = list(self.addresses), list(self.scalars)
        addresses = [all_addresses[at] for at in accesses]
        used = dict.fromkeys(memory for memory, _ in addresses if memory and memory not in fresh)
        memories = [*used, *fresh]
        body = Body(
            tuple(Buffer(name_of(part_of(memory.dtype)), memory.name) for memory in memories),
            tuple(memories.index(memory) if memory else None for memory, _ in addresses),
            tuple(all_scalars[at][1] for at in scalars),
            tuple(values),
            tuple(stores),
            fastmath,
        )
        return body, memories, addresses, [all_scalars[at][0] for at in scalars]


def split_terms(affine: Affine) -> tuple[Affine, Affine]:
    """The part that an access can express, and the part that must be computed."""
    regular = tuple(term for term in affine.terms if isinstance(term[0], Axis))
    computed = tuple(term for term in affine.terms if not isinstance(term[0], Axis))
    return Affine(affine.constant, regular), Affine(0, computed)
