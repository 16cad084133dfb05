"""Says in words why no earlier trace served a call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from fusedsl.driver.caches import KnownTrace
from fusedsl.driver.calls import Call
from fusedsl.graph.facts import Facts
from fusedsl.graph.symbolic import Expr, in_order
from fusedsl.runtime.arrays import ARRAY_TYPES
from fusedsl.tracing.trace import SIZES_CHANGED

_SIGNS = {
    **{operator.eq: "==", operator.ne: "!=", operator.lt: "<", operator.le: "<="},
    **{operator.gt: ">", operator.ge: ">=", operator.floordiv: "//", operator.mod: "%"},
}
_MAX_DEPTH = 6


def explain_miss(traces: Sequence[KnownTrace], call: Call) -> str:
    if not traces:
        return "it was the first call"
    key, inputs = call.trace_key(), call.inputs
    trace = next((known.trace for known in traces if known.key == key), None)
    if trace is None:
        latest = traces[0]
        if latest.key[0] != key[0]:
            return "the arguments have another structure"
        at, old, new = next(
            (at, old, new)
            for at, (old, new) in enumerate(zip(latest.key, key, strict=True), -1)
            if old != new
        )
        leaf = inputs[at]
        if type(leaf) not in ARRAY_TYPES:
            now = repr(leaf)
        elif isinstance(old, tuple) and old[:3] == new[:3]:
            now = "another kind of array"
        else:
            now = f"a {len(leaf.shape)}-d {leaf.dtype} array on {leaf.device}"
        return f"{latest.trace.names[at]} is now {now}"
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
