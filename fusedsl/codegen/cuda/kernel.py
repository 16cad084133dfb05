"""What every kernel has: its parameters, and the arithmetic that turns coordinates into positions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from fusedsl.codegen.cuda.layout import SHARED, Label, Layout
from fusedsl.codegen.cuda.printer import Printer
from fusedsl.codegen.cuda.spelling import ATOM, COMPARISON, literal, storage_type
from fusedsl.graph.primitives import REDUCTIONS
from fusedsl.schedule.cuda.facts import facts_of
from fusedsl.schedule.loops.nest import Body

_FIXED_SIZES = ("rows", "row_length", "row_blocks", "parts", "span", "cache_slots", "part_stride")


class Kernel(Printer):
    def __init__(
        self,
        name: str,
        body: Body,
        layout: Layout,
        labels: Sequence[Label],
        workspace: Mapping[Hashable, str],
    ) -> None:
        """`workspace` has a key and a wished-for name for each scratch buffer that is this kernel's alone."""
        super().__init__(body.fastmath)
        self.name, self.body, self.layout = self.fresh(name), body, layout
        self.index = layout.index_type
        self.patterns = {pattern.access: pattern for pattern in layout.patterns}
        self.sizes: dict[Label, str] = {
            label: label if label in _FIXED_SIZES else self.fresh(label)
            for label in labels
            if isinstance(label, str)
        }
        facts = facts_of(body)
        self.buffers = {
            at: self.fresh(body.buffers[at].name or ("out" if at in body.written else "data"))
            for at in facts.buffers
        }
        wishes = {
            value.attr: _scalar_name(body, at) for at, value in enumerate(body.values) if value.op == "scalar"
        }
        self.scalars = {at: self.fresh(wishes[at]) for at in facts.scalars}
        self.workspace = {key: self.fresh(wish) for key, wish in workspace.items()}
        self.staged: dict[
            int, str
        ] = {}  # for accesses whose rows lie in shared memory, a pointer to this one
        for label in labels:
            if not isinstance(label, str):
                what, access, axis = label
                self.sizes[label] = self.fresh(
                    f"{self.array(access)}_{what}{axis if what == 'stride' else ''}"
                )
        self._parameters = [
            *self.buffers.values(),
            *self.scalars.values(),
            *self.workspace.values(),
            *map(self.sizes.__getitem__, labels),
        ]
        self._names: dict[object, str] = {}
        # Values that any later code may use: their text, and how tightly it binds.
        self.known: dict[int, tuple[str, int]] = {}
        for at, value in enumerate(body.values):
            if value.op == "constant":
                self.known[at] = (literal(value.number, value.dtype), ATOM)
            elif value.op == "scalar":
                self.know_stored(at, self.scalars[value.attr])
            elif value.op == "row_length":
                self.known[at] = (f"{value.dtype}(row_length)", ATOM)

    def source(self, summary: str) -> str:
        return self.module(self.name, self._parameters, summary)

    def named(self, key: object, wish: str) -> str:
        """The same fresh name for each call with `key`."""
        if key not in self._names:
            self._names[key] = self.fresh(wish)
        return self._names[key]

    def array(self, access: int) -> str:
        buffer = self.body.accesses[access]
        return "index" if buffer is None else self.buffers.get(buffer, "index")

    def is_written(self, access: int) -> bool:
        return access in self.staged or self.body.accesses[access] in self.body.written

    def declare(self, wish: str, dtype: str, count: int) -> str:
        name = self.fresh(wish)
        self.line(f"{name} = registers({storage_type(dtype)}, {count})")
        return name

    def know_stored(self, at: int, text: str) -> None:
        """Value `at` is in `text`, in the type that it has in memory."""
        is_bool = self.body.values[at].dtype == "bool"
        self.known[at] = (f"{text} != 0", COMPARISON) if is_bool else (text, ATOM)

    def stride(self, access: int, axis: int) -> str:
        code = self.patterns[access].strides[axis]
        return str(code) if code < SHARED else self.sizes["stride", code - SHARED, axis]

    def origin(self, access: int) -> list[str]:
        """The terms of a position that no coordinate changes."""
        pattern = self.patterns[access]
        return [self.sizes["offset", access, 0]] if pattern.has_offset else []

    def displacement(self, access: int, coordinates: Mapping[int, str]) -> list[str]:
        strides = ((name, self.stride(access, axis)) for axis, name in coordinates.items())
        return [times(name, stride) for name, stride in strides if stride != "0"]

    def narrowed(self, terms: Sequence[str]) -> str:
        """Their sum in the index type, which keeps numba from doing it in 64 bits."""
        text = " + ".join(terms) or "0"
        return text if text.isidentifier() or text == "0" else f"{self.index}({text})"

    def divide(self, flat: str, divisor: str, quotient: str, remainder: str) -> None:
        size, magic, shift = (self.sizes[divisor + suffix] for suffix in ("", "_magic", "_shift"))
        self.define(quotient, f"divide_index({flat}, {magic}, {shift})")
        self.define(remainder, f"{self.index}({flat} - {quotient} * {size})")

    def coordinates(self, flat: str, axes: range) -> dict[int, str]:
        """The variables that `unravel` sets."""
        return {axis: flat if len(axes) == 1 else self.named(("axis", axis), f"i{axis}") for axis in axes}

    def unravel(self, flat: str, axes: range) -> None:
        names = self.coordinates(flat, axes)
        for axis in reversed(axes[1:]):
            rest = names[axes[0]] if axis == axes[1] else self.named(("rest", axis), "rest")
            self.divide(flat, f"extent{axis}", rest, names[axis])
            flat = rest


def _scalar_name(body: Body, at: int) -> str:
    """The user's, or else one for what the scalar does."""
    for user in () if body.values[at].name else (value for value in body.values if at in value.args):
        others = {body.values[arg].op for arg in user.args}
        if "index" in others:
            return "bound" if user.dtype == "bool" else "extent"
        if user.op == "divide" and not others.isdisjoint(REDUCTIONS):
            return "count"
    return body.values[at].name or "number"


def times(name: str, factor: int | str) -> str:
    return name if str(factor) == "1" else f"{name} * {factor}"
