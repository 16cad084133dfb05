"""Says in words why no earlier trace served a call."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from fusedsl.graph.facts import Facts
from fusedsl.graph.symbolic import Expr

_SIGNS = {
    **{operator.eq: "==", operator.ne: "!=", operator.lt: "<", operator.le: "<="},
    **{operator.gt: ">", operator.ge: ">=", operator.floordiv: "//", operator.mod: "%"},
}
_MAX_DEPTH = 6


def changed_layout(name: str, at: int, values: Sequence[Any]) -> str:
    array = values[at]
    return f"{name} is now a {len(array.shape)}-d {array.dtype} array on {array.device}"


def changed_value(name: str, at: int, values: Sequence[Any]) -> str:
    value = values[at]
    if hasattr(type(value), "__dlpack__"):
        return f"{name} is now another kind of array"
    is_short = value is None or type(value) in (bool, int, float, str)
    return f"{name} is now {f'{value!r:.60}' if is_short else f'another {type(value).__name__}'}"


def changed_guard(guard: Any, expected: Any, names: Mapping[int, str], values: Sequence[Any]) -> str:
    test = _text(guard, names, _MAX_DEPTH)
    return f"the guard `{test}` is now {Facts(values).peek(guard)}; the trace had {expected}"


def _text(number: Any, names: Mapping[int, str], depth: int) -> str:
    if type(number) is not Expr:
        return repr(number)
    if number.op == "given":
        return names.get(number.attr, "a computed value")
    if not depth:
        return "..."
    if number.op == "polynomial":
        terms = (
            [str(w)] * (w != 1 or not factors) + [_text(f, names, depth - 1) for f in factors]
            for factors, w in number.attr
        )
        return "(" + " + ".join("*".join(term) for term in terms) + ")"
    args = [_text(arg, names, depth - 1) for arg in number.args]
    if number.op in _SIGNS:
        return f"{args[0]} {_SIGNS[number.op]} {args[1]}"
    if number.op is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    name = getattr(number.op, "__name__", "f")
    if name in ("shape", "strides"):
        return f"{args[0]}.{name}"
    return args[0] if name in ("bool", "exact_key") else f"{name}({', '.join(args)})"
