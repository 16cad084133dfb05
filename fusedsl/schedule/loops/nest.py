"""A loop nest: what one fused segment computes, in the form that both back ends read.

A nest is a `Body`, which holds no size, and a `Geometry`, which holds them all. Its axes are kept
or reduced. A *row* is one index along the kept axes, with all the points under it; a *column* is
one index along the reduced axes. The words say nothing about memory: a row may be strided.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from itertools import compress
from math import prod
from typing import Any, Literal, NamedTuple

from fusedsl.graph.primitives import REDUCTIONS, SCANS, SCATTERS
from fusedsl.support.lazy import cached_property
from fusedsl.support.walks import reachable

LOADS = ("load", "load_if", "gather")
ADDRESSED = (*LOADS, "index")  # their `attr` is an access

BODIES_REMEMBERED = 512  # by each cache of what a back end works out from a body
Level = Literal["point", "row", "column", "flag", "bins"]
Kind = Literal["pointwise", "reduction", "normalization", "scan"]


@dataclass(frozen=True, slots=True)
class Value:
    """One step of a body. `args` are the positions of earlier values.

    Beside the primitives (elementwise, reductions, scans and scatters), `op` is one of:

    constant    `attr` is the number, as `repr` writes it, so that -0.0 and NaN compare by text
    scalar      run-time parameter number `attr`
    index       the int32 or int64 position that access `attr` gives at this point
    load        the element at access `attr`
    load_if     the same where args[0] holds; elsewhere 0, and the address may be out of bounds
    gather      as load_if, from args[1] (int32 or int64) elements past access `attr`
    column_sum  the sum of args[0] over the kept axes

    A reduction's result is the same at every point of its row, and later values may use it, other
    reductions too. Only column stores depend on a column_sum. A body with scans has no reduction,
    and no scan depends on another. A body with scatters has neither. They all have one number of bins,
    which is the offset of access `attr`, and only their stores depend on them.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    attr: Any = None
    name: str = field(default="", compare=False, repr=False)  # an ASCII identifier, or empty

    @property
    def number(self) -> bool | int | float:
        """The value of a constant."""
        if self.dtype == "bool":
            return bool(self.attr == "True")
        return float(self.attr) if "float" in self.dtype else int(self.attr)


@dataclass(frozen=True, slots=True)
class Buffer:
    dtype: str
    name: str = field(default="", compare=False, repr=False)  # an ASCII identifier, or empty


class Store(NamedTuple):
    """Writes a value through an access, once per point, per row or per column.

    A row's value and access do not vary along reduced axes, nor a column's along kept ones, but
    through the reductions that they use. A flag store writes the int32 1 to a fixed place if its
    bool value holds at any point, and otherwise writes nothing. A store of bins writes all those
    of a scatter, which are the whole of its buffer.

    A buffer that is both loaded and stored is updated in place. Each of its loads then uses the access
    of a point store, or reads what no store writes. So a point must be stored after its last load,
    and only once.
    """

    access: int
    value: int
    level: Level


@dataclass(frozen=True)
class Body:
    """The computation at one point. Equal bodies share kernels, whatever their names."""

    buffers: tuple[Buffer, ...]
    accesses: tuple[int | None, ...]  # the buffer of each; None for one that only `index` uses
    scalars: tuple[str, ...]  # the type of each run-time parameter, never a half type
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    fastmath: bool = False

    @cached_property
    def description(self) -> str:
        """Text that tells this body from any other, and is the same in every process."""
        return repr(self)

    def __hash__(self) -> int:
        return hash(self.description)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Body) and self.description == other.description)

    def buffer_of(self, access: int) -> int:
        buffer = self.accesses[access]
        if buffer is None:
            raise ValueError(f"access {access} has no buffer")
        return buffer

    def dtype_of(self, access: int) -> str:
        return self.buffers[self.buffer_of(access)].dtype

    @cached_property
    def reductions(self) -> tuple[int, ...]:
        return tuple(at for at, value in enumerate(self.values) if value.op in REDUCTIONS)

    @cached_property
    def scans(self) -> tuple[int, ...]:
        return tuple(at for at, value in enumerate(self.values) if value.op in SCANS)

    @cached_property
    def scatters(self) -> tuple[int, ...]:
        return tuple(at for at, value in enumerate(self.values) if value.op in SCATTERS)

    @cached_property
    def column_sums(self) -> tuple[int, ...]:
        return tuple(at for at, value in enumerate(self.values) if value.op == "column_sum")

    @cached_property
    def folds(self) -> frozenset[int]:
        """The values that are results of loops."""
        return frozenset(self.reductions + self.scans + self.column_sums)

    @cached_property
    def written(self) -> frozenset[int | None]:
        """The buffers that are stored to."""
        return frozenset(self.accesses[store.access] for store in self.stores)

    @cached_property
    def ready_after(self) -> tuple[int, ...]:
        """For each value, how many passes over the row must end before it can be computed."""
        passes: list[int] = []
        for value in self.values:
            passes.append(max((passes[arg] for arg in value.args), default=0) + (value.op in REDUCTIONS))
        return tuple(passes)

    @cached_property
    def kind(self) -> Kind:
        if self.scans:
            return "scan"
        if not self.reductions:
            return "pointwise"
        revisits_row = max(self.ready_after) > 1 or any(
            store.level != "row" and self.ready_after[store.value] for store in self.stores
        )
        return "normalization" if revisits_row else "reduction"


def ancestors(body: Body, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
    """In order, the values to compute for `roots`, themselves included, when `known` ones are at hand."""
    found = reachable(roots, lambda at: () if at in known else body.values[at].args)
    return sorted(at for at in found if at not in known)


class Access(NamedTuple):
    """The position `offset + sum(stride * index)`, in elements from a buffer's pointer."""

    offset: int
    strides: tuple[int, ...]  # one per axis; any may be zero or negative


class Geometry(NamedTuple):
    """The sizes of one call. No extent is zero.

    Axes run from the outermost in memory to the innermost, and neighbours are merged where every
    access allows. There is at least one kept axis, and with reductions or scans at least one
    reduced axis (for scans, exactly one); only these placeholders, which come first, have extent 1.
    """

    extents: tuple[int, ...]
    reduced: tuple[bool, ...]
    accesses: tuple[Access, ...]
    # Per buffer: a power of two, at most 16, that divides its address. Host arrays that the
    # caller gives say 1, for they may be unaligned even to their own type.
    alignments: tuple[int, ...]
    reach: int  # no position, in bounds or masked, gathered or not, is larger in magnitude
    # The body's scalars, by number, whose values follow from the sizes. It may leave any out.
    fixed_scalars: tuple[tuple[int, Any], ...] = ()
    # It takes parts of larger host arrays, as a loop over rows does, so none is in cache.
    is_cold: bool = False
    is_ordered: bool = False  # its points are taken in order, so by one thread

    @property
    def rows(self) -> int:
        return prod(self.extents) // self.row_length

    @property
    def row_length(self) -> int:
        return prod(compress(self.extents, self.reduced))


class Nest(NamedTuple):
    body: Body
    geometry: Geometry

    @property
    def bins(self) -> int:
        """Of each scatter, or 0 if there is none."""
        scatters = self.body.scatters
        return self.geometry.accesses[self.body.values[scatters[0]].attr].offset if scatters else 0


# Column sums join a nest only beside row reductions over rows of at most this many elements.
MAX_ROW_WITH_COLUMN_SUMS = 8192
