"""Cuts a body into passes over the row, and decides which values are kept between them."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from fusedsl.graph.primitives import ELEMENTWISE
from fusedsl.schedule.cpu.layout import Layout, axis_set, dependencies, varying_axes
from fusedsl.schedule.cpu.schedules import Axes
from fusedsl.schedule.loops.nest import BODIES_REMEMBERED, LOADS, Body, Store

# A value is saved if computing it again takes this many instructions; one exp or one gather does.
SAVE_COST = 14
MAX_SAVED = 16


class Pass(NamedTuple):
    folds: tuple[int, ...]  # reductions or scans
    column_sums: tuple[int, ...]
    stores: tuple[Store, ...]
    saves: tuple[int, ...]
    restores: tuple[int, ...]
    wanted: tuple[int, ...]  # the operands of the folds and column sums, and the stored values


class Passes(NamedTuple):
    sweeps: tuple[Pass, ...]
    row_stores: tuple[Store, ...]
    column_stores: tuple[Store, ...]
    turned: tuple[int, ...]  # loads that are saved before the first pass

    @property
    def saved(self) -> tuple[int, ...]:
        return self.turned + tuple(at for sweep in self.sweeps for at in sweep.saves)


@lru_cache(BODIES_REMEMBERED)
def plan_passes(body: Body, layout: Layout, axes: Axes, save: bool, turned: tuple[int, ...] = ()) -> Passes:
    varying, swept, ready = varying_axes(body, layout), axis_set(axes.swept), body.ready_after

    def once_per_row(store: Store) -> bool:
        settled = store.level == "row" or (store.level == "flag" and not varying[store.value] & swept)
        return settled and bool(body.reductions)

    column_stores = tuple(store for store in body.stores if store.level == "column" and body.column_sums)
    row_stores = tuple(filter(once_per_row, body.stores))
    point_stores = tuple(store for store in body.stores if store not in column_stores + row_stores)
    last = max(
        [ready[at] - 1 for at in body.reductions]
        + [ready[at] for at in body.column_sums]
        + [ready[store.value] for store in point_stores],
        default=0,
    )

    sweeps = []
    for number in range(last + 1):
        folds = body.scans or tuple(at for at in body.reductions if ready[at] - 1 == number)
        # Points are stored in the last pass, so that an update in place follows every load.
        stores, column_sums = (point_stores, body.column_sums) if number == last else ((), ())
        operands = [arg for at in folds + column_sums for arg in body.values[at].args]
        wanted = (*operands, *(store.value for store in stores))
        sweeps.append(Pass(folds, column_sums, stores, (), (), wanted))
    if save:
        sweeps = _with_saves(body, _recompute_costs(body, layout, axes, turned), sweeps)
    for number, sweep in enumerate(sweeps if turned else ()):
        needed = (at for at in dependencies(body, sweep.wanted, sweep.restores) if at in turned)
        sweeps[number] = sweep._replace(restores=(*sweep.restores, *needed))
    return Passes(tuple(sweeps), row_stores, column_stores, turned)


def _with_saves(body: Body, costs: list[int], sweeps: list[Pass]) -> list[Pass]:
    first_pass: dict[int, int] = {}
    saved: set[int] = set()
    restores = []
    for number, sweep in enumerate(sweeps):
        costly = {at for at in first_pass if costs[at] >= SAVE_COST}
        computed = dependencies(body, sweep.wanted, costly)
        used = {*sweep.wanted, *(arg for at in computed for arg in body.values[at].args)} & costly
        saved.update(sorted(used - saved, key=lambda at: (-costs[at], at))[: MAX_SAVED - len(saved)])
        restores.append(tuple(sorted(used & saved)))
        for at in dependencies(body, sweep.wanted, restores[-1]):
            first_pass.setdefault(at, number)
    return [
        sweep._replace(saves=tuple(sorted(at for at in saved if first_pass[at] == number)), restores=restored)
        for number, (sweep, restored) in enumerate(zip(sweeps, restores, strict=True))
    ]


def _recompute_costs(body: Body, layout: Layout, axes: Axes, turned: tuple[int, ...]) -> list[int]:
    """Instructions per point to reach each value from memory; 0 for one that is hoisted."""
    varying, swept = varying_axes(body, layout), axis_set(axes.swept)
    costs: list[int] = []
    for at, value in enumerate(body.values):
        if at in body.folds or not varying[at] & swept:
            costs.append(0)
            continue
        own = ELEMENTWISE[value.op].cost if value.op in ELEMENTWISE else 1
        if value.op == "gather" or (value.op in LOADS and layout.strides(value.attr)[axes.vector] is None):
            own = 1 if at in turned else SAVE_COST
        costs.append(min(own + sum(costs[arg] for arg in set(value.args)), 100 * SAVE_COST))
    return costs
