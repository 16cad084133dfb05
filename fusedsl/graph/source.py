"""Writes the small Python functions that run on each call: guards, sizes and launches."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from fusedsl.graph.symbolic import Expr, in_order, pack

F = TypeVar("F")

# A call would cost more than the operation.
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGNS |= {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_FORMS = {getattr(operator, name): f"{{}} {sign} {{}}" for name, sign in _SIGNS.items()}
_FORMS |= {operator.getitem: "{}[{}]", bool: "not not {}"}
_WRITTEN_OUT: dict[int, Callable[..., str | None]] = {id(each): form.format for each, form in _FORMS.items()}


def written_as(form: Callable[..., str | None]) -> Callable[[F], F]:
    """Generated code has `form(*operands)`, unless that is None, in place of a call of the function."""

    def register(function: F) -> F:
        _WRITTEN_OUT[id(function)] = form
        return function

    return register


def tuple_of(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


class Source:
    """A function under construction. Objects enter by reference, so no user's text becomes code."""

    def __init__(self, signature: str) -> None:
        self.lines = [f"def generated({signature}):"]
        self.indent = "    "
        self._objects: dict[str, Any] = {}
        self._names: dict[Expr, str] = {}

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head)
        self.indent, count = self.indent + "    ", len(self.lines)
        yield
        if len(self.lines) == count:
            self.line("pass")
        self.indent = self.indent[4:]

    def bind(self, expr: Expr, name: str) -> None:
        """From here on, this variable holds the expression's value."""
        self._names[expr] = name

    def refer(self, value: Any) -> str:
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 1 << 64):
            return f"({value!r})"
        return self.hold(value)

    def hold(self, value: Any) -> str:
        """A name for this very object."""
        name = f"k{len(self._objects)}"
        self._objects[name] = value
        return name

    def number(self, number: Any) -> str:
        """Code for a number that may be symbolic. The function's inputs are the list `given`."""
        if type(number) is not Expr:
            return self.refer(number)
        names = self._names
        for expr in in_order([number], names):
            if expr.op == "given":
                names[expr] = f"given[{expr.attr}]"
                continue
            if expr.op == "polynomial":
                text = " + ".join(
                    "*".join([hex(w)] * (w != 1 or not factors) + [names[f] for f in factors])
                    for factors, w in expr.attr
                )
            else:
                text = self.call(expr.op, expr.args)
            names[expr] = f"e{len(names)}"
            self.line(f"{names[expr]} = {text}")
        return names[number]

    def call(self, function: Any, operands: Iterable[Any]) -> str:
        """Code for its result."""
        names = [*map(self.number, operands)]
        if (form := _WRITTEN_OUT.get(id(function))) and (text := form(*names)):
            return text
        return tuple_of(names) if function is pack else f"{self.hold(function)}({', '.join(names)})"

    def numbers(self, numbers: Iterable[Any]) -> str:
        return tuple_of(map(self.number, numbers))

    def require(self, guards: Mapping[Expr, Any], otherwise: Any = None) -> None:
        """Return `otherwise` unless every guard holds."""
        for expr, expected in guards.items():
            self.line(f"if {self.number(expr)} != {self.refer(expected)}: return {self.refer(otherwise)}")

    def build(self) -> Callable[..., Any]:
        namespace = dict(self._objects)
        exec(compile("\n".join(self.lines), "<fusedsl>", "exec"), namespace)
        return namespace["generated"]  # type: ignore[no-any-return]

    @property
    def expressions(self) -> Iterable[Expr]:
        """All that the function evaluates."""
        return self._names.keys()
