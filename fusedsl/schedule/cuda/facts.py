"""What a body reads, writes and costs, worked out once for all the sizes that it is called with."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from fusedsl.graph.primitives import ELEMENTWISE, ITEMSIZE
from fusedsl.schedule.loops.nest import BODIES_REMEMBERED, LOADS, Body


class Traffic(NamedTuple):
    """An access that moves data."""

    access: int
    buffer: int
    itemsize: int
    stored: bool
    masked: bool  # read by load_if or gather


class BodyFacts(NamedTuple):
    accesses: tuple[int, ...]  # all those in use, by `index` too
    buffers: tuple[int, ...]
    scalars: tuple[int, ...]
    traffic: tuple[Traffic, ...]
    cost: int  # rough instructions per point
    passes: int  # over a row, to finish every reduction and store
    has_columns: bool
    has_masks: bool


@lru_cache(BODIES_REMEMBERED)
def facts_of(body: Body) -> BodyFacts:
    stored = {store.access for store in body.stores}
    masked = {value.attr for value in body.values if value.op in ("load_if", "gather")}
    moving = stored | {value.attr for value in body.values if value.op in LOADS}
    traffic = []
    for access in sorted(moving):
        buffer, itemsize = body.buffer_of(access), ITEMSIZE[body.dtype_of(access)]
        traffic.append(Traffic(access, buffer, itemsize, access in stored, access in masked))
    revisits = [body.ready_after[store.value] + 1 for store in body.stores if store.level != "row"]
    return BodyFacts(
        accesses=tuple(sorted(moving | {value.attr for value in body.values if value.op == "index"})),
        buffers=tuple(sorted({item.buffer for item in traffic})),
        scalars=tuple(sorted({value.attr for value in body.values if value.op == "scalar"})),
        traffic=tuple(traffic),
        cost=sum(ELEMENTWISE[value.op].cost for value in body.values if value.op in ELEMENTWISE),
        passes=max([1, *body.ready_after, *revisits]),
        has_columns=any(store.level == "column" for store in body.stores),
        has_masks=bool(masked),
    )
