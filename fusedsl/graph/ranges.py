"""The least and greatest value that an integer node can hold, whatever the arrays contain.

A range is a pair, or an expression that gives one from a call's sizes and numbers.
"""

from __future__ import annotations

import ast
import math
from typing import Any

import numpy as np

from fusedsl.graph.builder import Builder
from fusedsl.graph.node import Graph, Node
from fusedsl.graph.symbolic import Size, call, product

Range = tuple[int, int]

MAX_DEPTH = 8  # an index is seldom more steps away from what bounds it


def is_always_below(builder: Builder, node: Node, extent: Size) -> bool:
    """Whether every element is at least 0 and less than `extent`. Only a yes becomes a guard."""
    test = call(_is_below, _range_of(builder.graph, node, MAX_DEPTH), extent)
    return bool(builder.facts.peek(test) and builder.facts.force(test))


def _range_of(graph: Graph, node: Node, depth: int) -> Any:
    if node.dtype.kind not in "iu":
        return (0, 1) if node.dtype.kind == "b" else (-math.inf, math.inf)
    limits = int(np.iinfo(node.dtype).min), int(np.iinfo(node.dtype).max)

    def of(*operands: Node) -> list[Any]:
        return [_range_of(graph, operand, depth - 1) for operand in operands]

    match node.op if depth else None:
        case "constant":
            return _only(ast.literal_eval(node.attr))
        case "scalar":
            return call(_only, node.attr)
        case "iota":
            return call(_positions, node.shape[0])
        case "argmin" | "argmax":
            return call(_positions, product(node.args[0].shape[axis] for axis in node.attr))
        case "view" | "reshape" | "copy" | "gather":
            return of(node.args[0])[0]
        case _ if depth and node in graph.divisors:
            return call(_remainders, *of(graph.divisors[node]))
        case "where":
            return call(_combined, "where", limits, *of(*node.args[1:]))
        case "cast" | "add" | "subtract" | "multiply" | "minimum" | "maximum" | "bitwise_and":
            return call(_combined, node.op, limits, *of(*node.args))
    return limits


def _only(number: Any) -> Range:
    return int(number), int(number)


def _positions(count: int) -> Range:
    return 0, max(count - 1, 0)


def _remainders(divisor: Range) -> Range:
    """A remainder has its divisor's sign, and is 0 for a divisor of 0."""
    return min(divisor[0] + 1, 0), max(divisor[1] - 1, 0)


def _combined(op: str, limits: Range, a: Range, b: Range = (0, 0)) -> Range:
    match op:
        case "add":
            ends = [a[0] + b[0], a[1] + b[1]]
        case "subtract":
            ends = [a[0] - b[1], a[1] - b[0]]
        case "multiply":
            ends = [x * y for x in a for y in b]
        case "minimum" | "maximum":
            ends = list(map(min if op == "minimum" else max, a, b))
        case "bitwise_and":
            masks = [high for low, high in (a, b) if low >= 0]
            ends = [0, min(masks)] if masks else [*limits]
        case "where":
            ends = [*a, *b]
        case _:
            ends = [*a]
    low, high = min(ends), max(ends)
    return (low, high) if limits[0] <= low and high <= limits[1] else limits  # or else it may wrap


def _is_below(values: Range, extent: int) -> bool:
    return bool(values[0] >= 0 and values[1] < extent)
