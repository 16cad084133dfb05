"""Cuts a body into those of several launches, which pass their results through scratch buffers.

Blocks never wait for one another, and floats are never added atomically: each block leaves its
partial state in scratch, and the next launch merges those in a fixed order.

The bodies made here use more internal forms than `schedule.cuda.rewrites` lists:

    state           field number `attr` of a reduction's state, before it is finished
    is_later_part   whether this block's part of the row is not the first
    attr "merge"    a reduction whose operands are the fields of partial states; also "merge exp"
    attr "cumsum"   the total of one part of that scan; likewise the other scans
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from fusedsl.graph.primitives import SCANS
from fusedsl.schedule.cuda.passes import plan_passes
from fusedsl.schedule.cuda.rewrites import Rewriter, per_body
from fusedsl.schedule.cuda.shared_memory import state_dtypes
from fusedsl.schedule.loops.nest import Body, Buffer, Store, Value, ancestors


class Scratch(NamedTuple):
    """A new buffer, with one element per row, or per row and part. `lag` reads the part before."""

    dtype: str
    by_part: bool
    lag: bool = False


class Stages(NamedTuple):
    """Each body walks the "points" of the nest, or the "parts" of each row."""

    bodies: tuple[tuple[Literal["points", "parts"], Body], ...]
    scratch: tuple[Scratch, ...]  # one for each new access, in order; a lagging one has no buffer of its own


class Stager:
    """All the bodies have the same buffers and accesses: the old ones, and then those for scratch."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.scratch: list[Scratch] = []

    def add_scratch(self, dtype: str, name: str, by_part: bool) -> int:
        body = self.body
        self.scratch.append(Scratch(dtype, by_part))
        self.body = replace(
            body, buffers=(*body.buffers, Buffer(dtype, name)), accesses=(*body.accesses, len(body.buffers))
        )
        return len(body.accesses)

    def add_lagging(self) -> int:
        """Another access to the latest scratch buffer."""
        self.scratch.append(self.scratch[-1]._replace(lag=True))
        self.body = replace(self.body, accesses=(*self.body.accesses, self.body.accesses[-1]))
        return len(self.body.accesses) - 1

    def name(self, at: int) -> str:
        value = self.body.values[at]
        return value.name or value.op

    def rewrite(
        self, loaded: Mapping[int, int], folded: Mapping[int, tuple[str, object, Iterable[int]]]
    ) -> Rewriter:
        """Values in `loaded` come through an access; those in `folded` are (op, attr, accesses to fold)."""
        rewriter = Rewriter(self.body)

        def load(access: int, name: str = "") -> int:
            return rewriter.add("load", self.body.dtype_of(access), attr=access, name=name)

        def substitute(at: int, value: Value) -> int | None:
            if at in folded:
                op, attr, accesses = folded[at]
                return rewriter.add(op, value.dtype, *map(load, accesses), attr=attr, name=value.name)
            return load(loaded[at], value.name) if at in loaded else None

        rewriter.copy(substitute)
        return rewriter


def _row_stores(rewriter: Rewriter, accesses: Mapping[int, int]) -> list[Store]:
    return [Store(access, rewriter.moved[at], "row") for at, access in accesses.items()]


@per_body
def split_reductions(body: Body, varying: frozenset[int]) -> Stages:
    """For each pass, a launch that folds the parts and one that merges them; then any that only stores."""
    plan, stager = plan_passes(body, varying), Stager(body)
    folding = [each for each in plan.passes if each.folds]
    states = {
        at: [stager.add_scratch(dtype, f"{stager.name(at)}_parts", True) for dtype in state_dtypes(body, at)]
        for at in body.reductions
    }
    results: dict[int, int] = {}
    for number, each in enumerate(folding):
        roots = [root for later in plan.passes[number + 1 :] for root in later.roots]
        if each is not folding[-1]:
            roots += [store.value for store in plan.row_stores]
        for at in sorted(set(each.folds).intersection(ancestors(body, roots))):
            results[at] = stager.add_scratch(body.values[at].dtype, f"{stager.name(at)}_rows", False)

    bodies: list[tuple[Literal["points", "parts"], Body]] = []
    done: dict[int, int] = {}
    for each in plan.passes:
        points = stager.rewrite(done, {})
        stores = points.carried(each.stores if folding else body.stores)
        for at in each.folds:
            for field, (access, dtype) in enumerate(zip(states[at], state_dtypes(body, at), strict=True)):
                stores.append(Store(access, points.add("state", dtype, points.moved[at], attr=field), "row"))
        bodies.append(("points", points.finish(stores)))
        if each.folds:
            forms = {at: "merge exp" if body.values[at].attr == "exp" else "merge" for at in each.folds}
            parts = stager.rewrite(
                done, {at: (body.values[at].op, forms[at], states[at]) for at in each.folds}
            )
            finished = {at: results[at] for at in each.folds if at in results}
            stores = parts.carried(plan.row_stores) if each is folding[-1] else []
            bodies.append(("parts", parts.finish(stores + _row_stores(parts, finished))))
            done |= finished
    return Stages(tuple(bodies), tuple(stager.scratch))


@per_body
def split_scans(body: Body) -> Stages:
    """Total each part, scan the totals, and then scan each part from the total before it."""
    stager = Stager(body)
    totals, running, carries = {}, {}, {}
    for at in body.scans:
        totals[at] = stager.add_scratch(body.values[at].dtype, f"{stager.name(at)}_parts", True)
        running[at] = stager.add_scratch(body.values[at].dtype, f"{stager.name(at)}_so_far", True)
        carries[at] = stager.add_lagging()

    first = Rewriter(stager.body)
    first.copy(
        lambda at, value: (
            first.add(SCANS[value.op], value.dtype, *value.args, attr=value.op) if at in totals else None
        )
    )
    second = stager.rewrite({}, {at: (body.values[at].op, None, [totals[at]]) for at in totals})
    third = Rewriter(stager.body)

    def carry_in(at: int, value: Value) -> int | None:
        if at not in carries:
            return None
        carry = third.add("load_if", value.dtype, third.add("is_later_part", "bool"), attr=carries[at])
        return third.add(value.op, value.dtype, *value.args, carry, name=value.name)

    third.copy(carry_in)
    return Stages(
        (
            ("points", first.finish(_row_stores(first, totals))),
            ("parts", second.finish(Store(running[at], second.moved[at], "point") for at in running)),
            ("points", third.finish(third.carried(body.stores))),
        ),
        tuple(stager.scratch),
    )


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
        at: stager.add_scratch(body.values[at].dtype, f"{stager.name(at)}_parts", True)
        for at in body.column_sums
    }
    rows = stager.rewrite({}, {})
    stores = rows.carried(store for store in body.stores if store.level != "column")
    stores += [Store(access, rows.moved[at], "column") for at, access in partial.items()]
    columns = stager.rewrite({}, {at: ("sum", None, [access]) for at, access in partial.items()})
    column_stores = _turned(columns, (store for store in body.stores if store.level == "column"))
    return Stages(
        (("points", rows.finish(stores)), ("parts", columns.finish(column_stores))), tuple(stager.scratch)
    )


@per_body
def rows_then_columns(body: Body) -> tuple[Body, Body, tuple[Scratch, ...]]:
    """Where one pass cannot do both: a body for the rows, and then one whose rows are the columns."""
    stager = Stager(body)
    # Scans belong with the rows, and so do the stores that take them.
    later = [
        store for store in body.stores if store.level == "column" or not (body.scans or store.level == "row")
    ]
    needed = ancestors(body, (store.value for store in later))
    results = {
        at: stager.add_scratch(body.values[at].dtype, f"{stager.name(at)}_rows", False)
        for at in body.reductions
        if at in needed
    }
    rows = stager.rewrite({}, {})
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
    return rows.finish(row_stores), columns.finish(_turned(columns, later)), tuple(stager.scratch)
