"""Ends a piece of a program before the arrays that it must store take too much memory."""

from __future__ import annotations

from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Node, Operation
from fusedsl.graph.primitives import SCANS
from fusedsl.graph.symbolic import Size, product

MAX_STORED_BYTES = 24 << 20
MIN_LIBRARY_CALLS, MIN_SCANS = 2, 8  # before a piece ends. A few scans may fuse with all that reads them


class Footprint:
    """Of a program's library calls and scans. Kernels around many would merge, and keep all their arrays."""

    def __init__(self) -> None:
        self._arrays: set[Node] = set()  # their results, and the calls' operands
        self._library_calls = self._scans = 0
        self._bytes: Size = 0  # since it was last full

    def is_filled_by(self, operation: Operation, facts: Facts) -> bool:
        calls = operation.library_results
        scans = [node for node in operation.results if node and node.op in SCANS]
        if not (calls or scans):
            return False
        self._library_calls, self._scans = self._library_calls + len(calls), self._scans + len(scans)
        operands = (operand for call in calls for operand in call.args)
        arrays = {node.viewed for node in (*calls, *scans, *operands)} - self._arrays
        self._arrays |= arrays
        self._bytes += sum(product(x.shape) * x.dtype.itemsize for x in arrays if x.op != "input")
        are_few = self._library_calls < MIN_LIBRARY_CALLS and self._scans < MIN_SCANS
        if are_few or not facts.less(MAX_STORED_BYTES, self._bytes):
            return False
        self._bytes = 0
        return True
