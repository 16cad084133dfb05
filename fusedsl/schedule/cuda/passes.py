"""Sorts a body's work into passes over the row, and finds what must be kept between them."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from fusedsl.graph.primitives import ITEMSIZE, REDUCTIONS, SCANS, SCATTERS
from fusedsl.schedule.loops.nest import ADDRESSED, BODIES_REMEMBERED, Body, Store, ancestors


class Pass(NamedTuple):
    folds: tuple[int, ...]  # reductions, scans and column sums
    stores: tuple[Store, ...]
    roots: tuple[int, ...]  # what the folds and stores take at each point
    loads: tuple[int, ...]  # plain loads at each point, if nothing is kept from earlier passes
    held: tuple[int, ...]  # computed at each point here, and worth keeping for a later pass


class Passes(NamedTuple):
    passes: tuple[Pass, ...]
    row_stores: tuple[Store, ...]
    row_values: frozenset[int]  # the same at every point of a row
    words: int  # registers per element of a row that is held in them, at the fullest


def words_of(dtype: str) -> int:
    return 2 if ITEMSIZE[dtype] == 8 else 1


@lru_cache(BODIES_REMEMBERED)
def plan_passes(body: Body, varying: frozenset[int]) -> Passes:
    """`varying` are the accesses that move along a row."""
    values = body.values
    at_points: set[int] = set()
    for at, value in enumerate(values):
        moves = value.op in ADDRESSED and value.attr in varying
        follows = value.op not in REDUCTIONS and not at_points.isdisjoint(value.args)
        if moves or follows or value.op in SCANS or value.op in SCATTERS or value.op == "column_sum":
            at_points.add(at)
    row_values = frozenset(range(len(values))) - at_points

    def once_per_row(store: Store) -> bool:
        return store.level in ("row", "flag") and store.value in row_values and store.access not in varying

    point_stores = [store for store in body.stores if not once_per_row(store)]
    # Every store waits for the last pass, so none can overwrite what a later pass would load.
    last = max([0, *(body.ready_after[at] - 1 for at in body.reductions)])
    last = max([last, *(body.ready_after[store.value] for store in point_stores)])
    passes = []
    for number in range(last + 1):
        folds = [at for at in body.reductions if body.ready_after[at] == number + 1]
        stores = []
        if number == last:
            folds += body.scans + body.column_sums
            stores = [store for store in point_stores if store.level != "column"]
        roots = [arg for at in folds for arg in values[at].args] + [store.value for store in stores]
        loads = [at for at in ancestors(body, roots, row_values) if values[at].op == "load"]
        passes.append(Pass(tuple(folds), tuple(stores), tuple(roots), tuple(loads), ()))
    words = _hold_frontiers(body, passes, row_values)
    words += sum(words_of(values[at].dtype) for at in body.column_sums)
    return Passes(tuple(passes), tuple(filter(once_per_row, body.stores)), row_values, max(words, 1))


def _hold_frontiers(body: Body, passes: list[Pass], row_values: frozenset[int]) -> int:
    """Fill in `held`: what later passes use directly. Returns the most words live at once."""
    born: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for number, each in enumerate(passes):
        fresh = ancestors(body, each.roots, row_values | born.keys())
        for at in (*each.roots, *(arg for user in fresh for arg in body.values[user].args)):
            if at in born:
                last_use[at] = number
        # An index is quicker to work out again than to keep.
        born |= {at: number for at in fresh if body.values[at].op != "index"}
    most = 0
    for number, each in enumerate(passes):
        passes[number] = each._replace(held=tuple(sorted(at for at in last_use if born[at] == number)))
        arriving = [at for at in each.loads if born[at] == number]
        earlier = [at for at, use in last_use.items() if born[at] < number <= use]
        leaving = [at for at, use in last_use.items() if born[at] <= number < use]
        for live in (earlier + arriving, leaving):
            most = max(most, sum(words_of(body.values[at].dtype) for at in live))
    return most
