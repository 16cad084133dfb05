"""Answers questions about symbolic numbers from one call's values, and remembers what was asked."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from fusedsl.graph.symbolic import Expr, Shape, Size, call, in_order
from fusedsl.support.keys import exact_key


class Facts:
    """Whatever was decided from these answers holds for any call that passes `guards`."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = inputs
        self.guards: dict[Expr, Any] = {}  # in the order asked: an earlier one may protect a later
        self._values: dict[Expr, Any] = {}
        self._answers: dict[tuple[Any, Size, Size], bool] = {}
        self._emptiness: dict[Shape, bool] = {}
        self._first_with_value: dict[int, Size] = {0: 0, 1: 1, -1: -1}

    def forget_inputs(self) -> None:
        """Once nothing more will be asked. Whatever still refers to this must not keep a user's arrays."""
        self.inputs, self._values = (), {}

    def peek(self, number: Any) -> Any:
        """The value in this call, with no guard: for messages and choices that are right either way."""
        if type(number) is not Expr:
            return number
        values = self._values
        if number not in values:
            for expr in in_order([number], values):
                if expr.op == "given":
                    values[expr] = self.inputs[expr.attr]
                elif expr.op == "polynomial":
                    values[expr] = sum(w * math.prod(values[f] for f in factors) for factors, w in expr.attr)
                else:
                    values[expr] = expr.op(*(values[a] if type(a) is Expr else a for a in expr.args))
        return values[number]

    def assume(self, expr: Expr, value: Any) -> None:
        """The caller has worked it out already, and to do so again would repeat its warnings."""
        self._values[expr] = value

    def peek_all(self, numbers: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(map(self.peek, numbers))

    def force(self, number: Any) -> Any:
        """The value, which later calls must repeat."""
        value = self.peek(number)
        if type(number) is Expr:
            if value is None or type(value) in (int, bool, type):
                self.guards[number] = value
            else:
                self.guards[call(exact_key, number)] = exact_key(value)
        return value

    def holds(self, test: Any, *operands: Any) -> bool:
        return bool(self.force(call(test, *operands)))

    def equal(self, a: Size, b: Size) -> bool:
        return a is b or self._compare(operator.eq, a, b)

    def less(self, a: Size, b: Size) -> bool:
        return a is not b and self._compare(operator.lt, a, b)

    def _compare(self, test: Any, a: Size, b: Size) -> bool:
        # Planning asks the same few questions over and over.
        answer = self._answers.get((test, a, b))
        if answer is None:
            answer = self._answers[test, a, b] = self.holds(test, a, b)
        return answer

    def divides(self, divisor: Size, dividend: Size) -> bool:
        return self.equal(dividend % divisor, 0)

    def can_assume_equal(self, a: Size, b: Size) -> bool:
        """Like `equal`, where treating the two as different is right even if they are not."""
        return bool(self.peek(a) == self.peek(b)) and self.equal(a, b)

    def same_shape(self, a: Shape, b: Shape) -> bool:
        return len(a) == len(b) and all(map(self.equal, a, b))

    def is_empty(self, shape: Shape) -> bool:
        if shape not in self._emptiness:
            self._emptiness[shape] = any(self.equal(extent, 0) for extent in shape)
        return self._emptiness[shape]

    def canonical(self, size: Size) -> Size:
        """One spelling for each value, so that equal indices are recognised as the same."""
        if not isinstance(size, Expr):
            return size
        first = self._first_with_value.setdefault(self.peek(size), size)
        self.equal(first, size)
        return first
