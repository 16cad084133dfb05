"""Picks the algorithm of each reduction, by rewriting a body into one with a few internal forms.

A reduction's `attr` names its form:

    None       as `graph.primitives` describes it
    "squares"  a sum of the squares of its operand
    "exp"      a sum of exp(x - max(x)), in the same pass as the maximum

The internal op "row_length" is the number of points in a row.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from fusedsl.graph.primitives import HALVES, REDUCTIONS
from fusedsl.schedule.loops.nest import BODIES_REMEMBERED, Body, Nest, Store, Value, ancestors

F = TypeVar("F", bound=Callable[..., Any])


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


class Rewriter:
    """Builds a body from another, whose buffers and accesses keep their numbers."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.values: list[Value] = []
        self.moved: list[int] = []  # the new position of each of the old body's values
        self._numbered: dict[Value, int] = {}

    def add(self, op: str, dtype: str, *args: int, attr: object = None, name: str = "") -> int:
        value = Value(op, dtype, args, attr, name)
        if value not in self._numbered:
            self._numbered[value] = len(self.values)
            self.values.append(value)
        return self._numbered[value]

    def copy(self, substitute: Callable[[int, Value], int | None]) -> None:
        """Take over each value, unless `substitute`, given it with its new args, adds another."""
        self.moved = []
        for at, old in enumerate(self.body.values):
            value = replace(old, args=tuple(self.moved[arg] for arg in old.args))
            new = substitute(at, value)
            if new is None:
                new = self.add(value.op, value.dtype, *value.args, attr=value.attr, name=value.name)
            self.moved.append(new)

    def carried(self, stores: Iterable[Store]) -> list[Store]:
        return [store._replace(value=self.moved[store.value]) for store in stores]

    def finish(self, stores: Iterable[Store]) -> Body:
        """The new body, less the values that `stores` do not need."""
        whole = replace(self.body, values=tuple(self.values), stores=tuple(stores))
        live = ancestors(whole, (store.value for store in whole.stores))
        position = {old: new for new, old in enumerate(live)}
        values = (whole.values[at] for at in live)
        return replace(
            whole,
            values=tuple(replace(value, args=tuple(position[arg] for arg in value.args)) for value in values),
            stores=tuple(store._replace(value=position[store.value]) for store in whole.stores),
        )


@per_body
def with_answers(body: Body, answers: tuple[tuple[int, bool], ...]) -> Body:
    """The body where the tests at these positions have these answers."""
    rewriter = Rewriter(body)
    rewriter.copy(_answering(rewriter, dict(answers)))
    return rewriter.finish(rewriter.carried(body.stores))


@per_body
def with_interior(body: Body, answers: tuple[tuple[int, bool], ...]) -> Body:
    """The body with each store twice: first all as they are, and then all as `with_answers` has them."""
    rewriter = Rewriter(body)
    rewriter.copy(lambda *_: None)
    stores = rewriter.carried(body.stores)
    rewriter.copy(_answering(rewriter, dict(answers)))
    return rewriter.finish(stores + rewriter.carried(body.stores))


def _answering(rewriter: Rewriter, answers: Mapping[int, bool]) -> Callable[[int, Value], int | None]:
    """A substitute for `Rewriter.copy`, which drops the masks and choices that `answers` settle."""

    def truth(at: int) -> bool | None:
        value = rewriter.values[at]
        return bool(value.number) if (value.op, value.dtype) == ("constant", "bool") else None

    def substitute(at: int, value: Value) -> int | None:
        if at in answers:
            return rewriter.add("constant", "bool", attr=repr(answers[at]))
        if value.op == "bitwise_and":
            for one, other in (value.args, value.args[::-1]):
                if truth(one) is not None:
                    return other if truth(one) else one
        if value.op == "where" and truth(value.args[0]) is not None:
            return value.args[1 if truth(value.args[0]) else 2]
        if value.op == "load_if" and truth(value.args[0]):
            return rewriter.add("load", value.dtype, attr=value.attr, name=value.name)
        return None

    return substitute


def with_algorithms(nest: Nest, in_registers: bool) -> Body:
    """Passes over registers are free, so they get two-pass forms; passes over memory are saved."""
    fixed, length = nest.geometry.fixed_scalars, nest.geometry.row_length
    return _with_algorithms(nest.body, in_registers, tuple([at for at, number in fixed if number == length]))


@per_body
def _with_algorithms(body: Body, in_registers: bool, lengths: tuple[int, ...]) -> Body:
    """`lengths` are the scalars that equal the row's length."""
    rewriter = Rewriter(body)
    add = rewriter.add

    def substitute(at: int, value: Value) -> int | None:
        if value.op in ("any", "all"):  # so that no state is a bool, which has no array type
            folded = add("max" if value.op == "any" else "min", "int32", add("cast", "int32", *value.args))
            return add("cast", "bool", folded, name=value.name)
        if value.attr is not None:
            return None
        dtype = value.dtype
        if value.op == "divide" and rewriter.values[value.args[0]].op in REDUCTIONS:
            reduction, count = (rewriter.values[arg] for arg in value.args)
            if count.op == "scalar" and count.attr in lengths:  # so that a variance finds this mean
                name = value.name or (
                    "mean" if (reduction.op, reduction.attr) == ("sum", None) else "variance"
                )
                return add("divide", dtype, value.args[0], add("row_length", dtype), name=name)
        if in_registers and value.op == "squared_deviations":
            mean = add("divide", dtype, add("sum", dtype, *value.args), add("row_length", dtype), name="mean")
            centred = add("subtract", dtype, *value.args, mean, name="centred")
            return add("sum", dtype, centred, attr="squares", name=value.name or "deviations")
        if not in_registers and value.op == "sum" and (peak := _softmax_peak(rewriter.values, *value.args)):
            total = add("sum", dtype, *rewriter.values[peak].args, attr="exp", name=value.name)
            # The plain formula gives NaN when the maximum is not finite.
            return add("add", dtype, total, add("subtract", dtype, peak, peak))
        return None

    rewriter.copy(substitute)
    return rewriter.finish(rewriter.carried(body.stores))


def _softmax_peak(values: list[Value], term: int) -> int | None:
    """The position of `m`, if `term` is exp(x - m) with m = max(x), but for roundings to a half type."""
    power = values[_unrounded(values, term)]
    if power.op != "exp":
        return None
    gap = values[_unrounded(values, power.args[0])]
    if gap.op != "subtract":
        return None
    element, shift = gap.args
    # The maximum of halves is a half, so rounding it changes nothing.
    if _half_source(values, element) == _half_source(values, shift):
        shift = _unrounded(values, shift)
    return shift if values[shift].op == "max" and values[shift].args == (element,) else None


def _half_source(values: list[Value], at: int) -> str | None:
    value = values[at]
    source = values[value.args[0]].dtype if value.op == "cast" else None
    return source if source in HALVES else None


def _unrounded(values: list[Value], at: int) -> int:
    """The value that `at` is, before a round trip through a half type."""
    if _half_source(values, at):
        half = values[values[at].args[0]]
        if half.op == "cast" and values[half.args[0]].dtype == values[at].dtype:
            return half.args[0]
    return at
