"""Cuts a body into those of several launches, which pass their results through scratch buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fusedsl.schedule.cuda.passes import plan_passes
from fusedsl.schedule.cuda.rewrites import Rewriter, per_body
from fusedsl.schedule.loops.nest import Body, Buffer, Store, Value, ancestors


class Stages(NamedTuple):
    bodies: tuple[Body, ...]
    scratch: tuple[str, ...]  # the type of each new buffer, which has one new access


class Stager:
    """All the bodies have the same buffers and accesses: the old ones, and then those for scratch."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.scratch: list[str] = []

    def add_scratch(self, dtype: str, name: str) -> int:
        body = self.body
        self.scratch.append(dtype)
        self.body = replace(
            body, buffers=(*body.buffers, Buffer(dtype, name)), accesses=(*body.accesses, len(body.buffers))
        )
        return len(body.accesses)

    def name(self, at: int) -> str:
        value = self.body.values[at]
        return value.name or value.op

    def rewrite(self, loaded: Mapping[int, int], summed: bool = False) -> Rewriter:
        """Values in `loaded` come through an access or, if `summed`, are the sums of what it holds."""
        rewriter = Rewriter(self.body)

        def substitute(at: int, value: Value) -> int | None:
            if at not in loaded:
                return None
            load = rewriter.add("load", value.dtype, attr=loaded[at], name="" if summed else value.name)
            return rewriter.add("sum", value.dtype, load, name=value.name) if summed else load

        rewriter.copy(substitute)
        return rewriter


def _row_stores(rewriter: Rewriter, accesses: Mapping[int, int]) -> list[Store]:
    return [Store(access, rewriter.moved[at], "row") for at, access in accesses.items()]


@per_body
def split_reductions(body: Body, varying: frozenset[int]) -> Stages:
    """A launch for each pass. The results that later ones need have an element of scratch for each row."""
    plan, stager = plan_passes(body, varying), Stager(body)
    folding = [each for each in plan.passes if each.folds]
    results: dict[int, int] = {}
    for number, each in enumerate(folding):
        roots = [root for later in plan.passes[number + 1 :] for root in later.roots]
        if each is not folding[-1]:
            roots += [store.value for store in plan.row_stores]
        for at in sorted(set(each.folds).intersection(ancestors(body, roots))):
            results[at] = stager.add_scratch(body.values[at].dtype, f"{stager.name(at)}_rows")

    bodies: list[Body] = []
    done: dict[int, int] = {}
    for each in plan.passes:
        points = stager.rewrite(done)
        stores = each.stores + (plan.row_stores if not folding or each is folding[-1] else ())
        finished = {at: results[at] for at in each.folds if at in results}
        bodies.append(points.finish(points.carried(stores) + _row_stores(points, finished)))
        done |= finished
    return Stages(tuple(bodies), tuple(stager.scratch))


def _turned(rewriter: Rewriter, stores: Iterable[Store]) -> list[Store]:
    """`stores`, for a nest whose rows are the old one's columns."""
    return [
        store._replace(level="row") if store.level == "column" else store
        for store in rewriter.carried(stores)
    ]


@per_body
def split_column_sums(body: Body) -> Stages:
    """One pass over the rows that leaves partial column sums, and a launch that adds those up."""
    stager = Stager(body)
    partial = {
        at: stager.add_scratch(body.values[at].dtype, f"{stager.name(at)}_parts") for at in body.column_sums
    }
    rows = stager.rewrite({})
    stores = rows.carried(store for store in body.stores if store.level != "column")
    stores += [Store(access, rows.moved[at], "column") for at, access in partial.items()]
    columns = stager.rewrite(partial, summed=True)
    column_stores = _turned(columns, (store for store in body.stores if store.level == "column"))
    return Stages((rows.finish(stores), columns.finish(column_stores)), tuple(stager.scratch))


@per_body
def rows_then_columns(body: Body) -> Stages:
    """Where one pass cannot do both: a body for the rows, and then one whose rows are the columns."""
    stager = Stager(body)
    # Scans belong with the rows, and so do the stores that take them.
    later = [
        store for store in body.stores if store.level == "column" or not (body.scans or store.level == "row")
    ]
    needed = ancestors(body, (store.value for store in later))
    results = {
        at: stager.add_scratch(body.values[at].dtype, f"{stager.name(at)}_rows")
        for at in body.reductions
        if at in needed
    }
    rows = stager.rewrite({})
    row_stores = rows.carried(store for store in body.stores if store not in later) + _row_stores(
        rows, results
    )
    columns = Rewriter(stager.body)

    def substitute(at: int, value: Value) -> int | None:
        if at in results:
            return columns.add("load", value.dtype, attr=results[at], name=value.name)
        return (
            columns.add("sum", value.dtype, *value.args, name=value.name)
            if value.op == "column_sum"
            else None
        )

    columns.copy(substitute)
    return Stages((rows.finish(row_stores), columns.finish(_turned(columns, later))), tuple(stager.scratch))
