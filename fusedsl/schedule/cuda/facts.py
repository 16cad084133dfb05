"""What a body reads, writes and costs, worked out once for all the sizes that it is called with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

from fusedsl.graph.primitives import ELEMENTWISE, ITEMSIZE
from fusedsl.schedule.nest import LOADS, Body

F = TypeVar("F", bound=Callable[..., Any])
BODIES_REMEMBERED = 512
ADDRESSED = (*LOADS, "index")


def per_body(function: F) -> F:
    """Cache a function of a body and hashable arguments.

    Equal bodies may differ in their names, and results that hold bodies must not mix those up.
    """

    @lru_cache(BODIES_REMEMBERED)
    def cached(names: tuple[str, ...], body: Body, *arguments: Hashable) -> Any:
        return function(body, *arguments)

    @wraps(function)
    def lookup(body: Body, *arguments: Hashable) -> Any:
        return cached(tuple([part.name for part in body.buffers + body.values]), body, *arguments)

    return cast(F, lookup)


def ancestors(body: Body, roots: Iterable[int], known: Collection[int] = ()) -> list[int]:
    """In order, the values to compute for `roots`, themselves included, when `known` ones are at hand."""
    found: set[int] = set()
    pending = list(roots)
    while pending:
        at = pending.pop()
        if at not in found and at not in known:
            found.add(at)
            pending += body.values[at].args
    return sorted(found)


class Traffic(NamedTuple):
    """An access that moves data."""

    access: int
    buffer: int
    itemsize: int
    stored: bool
    masked: bool  # read by load_if or gather, so never as a vector


class Facts(NamedTuple):
    accesses: tuple[int, ...]  # all those in use, by `index` too
    buffers: tuple[int, ...]
    scalars: tuple[int, ...]
    traffic: tuple[Traffic, ...]
    cost: int  # rough instructions per point
    passes: int  # over a row, to finish every reduction and store
    has_columns: bool


@lru_cache(BODIES_REMEMBERED)
def facts_of(body: Body) -> Facts:
    stored = {store.access for store in body.stores}
    masked = {value.attr for value in body.values if value.op in ("load_if", "gather")}
    moving = stored | {value.attr for value in body.values if value.op in LOADS}
    traffic = []
    for access in sorted(moving):
        buffer = body.accesses[access]
        assert buffer is not None
        itemsize = ITEMSIZE[body.buffers[buffer].dtype]
        traffic.append(Traffic(access, buffer, itemsize, access in stored, access in masked))
    revisits = [body.ready_after[store.value] + 1 for store in body.stores if store.level != "row"]
    return Facts(
        accesses=tuple(sorted(moving | {value.attr for value in body.values if value.op == "index"})),
        buffers=tuple(sorted({item.buffer for item in traffic})),
        scalars=tuple(sorted({value.attr for value in body.values if value.op == "scalar"})),
        traffic=tuple(traffic),
        cost=sum(ELEMENTWISE[value.op].cost for value in body.values if value.op in ELEMENTWISE),
        passes=max([1, *body.ready_after, *revisits]),
        has_columns=any(store.level == "column" for store in body.stores),
    )
