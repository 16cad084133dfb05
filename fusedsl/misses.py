"""Says in words why no earlier trace served a call."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

from fusedsl.graph.facts import Facts
from fusedsl.graph.symbolic import Expr, in_order
from fusedsl.runtime.arrays import ARRAY_TYPES
from fusedsl.tracing.trace import SIZES_CHANGED, Trace

_SIGNS = {
    getattr(operator, name): sign
    for name, sign in zip(
        ["eq", "ne", "lt", "le", "gt", "ge", "floordiv", "mod"],
        ["==", "!=", "<", "<=", ">", ">=", "//", "%"],
        strict=True,
    )
}
_MAX_DEPTH = 6


def explain_miss(
    traces: Sequence[tuple[Hashable, Trace, Any]], kinds: tuple[Any, ...], inputs: list[Any]
) -> str:
    if not traces:
        return "it was the first call"
    trace = next((trace for known, trace, _ in traces if known == kinds), None)
    if trace is None:
        latest: Any = traces[0][0]
        if latest[0] != kinds[0]:
            return "the arguments have another structure"
        at = next(at for at, (old, new) in enumerate(zip(latest[1:], kinds[1:], strict=True)) if old != new)
        leaf = inputs[at]
        now = (
            f"a {len(leaf.shape)}-d {leaf.dtype} array on {leaf.device}"
            if type(leaf) in ARRAY_TYPES
            else repr(leaf)
        )
        if (
            type(leaf) in ARRAY_TYPES
            and isinstance(old := latest[at + 1], tuple)
            and old[:3] == kinds[at + 1][:3]
        ):
            now = "another kind of array"
        return f"{traces[0][1].names[at]} is now {now}"
    extended = list(inputs)
    change = trace.admit(extended)
    if change not in (None, SIZES_CHANGED):
        return str(change)
    facts = Facts(extended)
    for expr, expected in trace.guards.items():
        if facts.peek(expr) != expected:
            names = {
                e.attr: trace.names[e.attr] if e.attr < len(inputs) else "a captured value"
                for e in in_order([expr])
                if e.op == "given"
            }
            test = _text(expr, names, _MAX_DEPTH)
            return f"the guard `{test}` is now {facts.peek(expr)}; the trace had {expected}"
    return SIZES_CHANGED


def _text(number: Any, names: dict[int, str], depth: int) -> str:
    if type(number) is not Expr:
        return repr(number)
    if number.op == "given":
        return names[number.attr]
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
