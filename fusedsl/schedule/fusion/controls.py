"""The options that decide which operations are fused, and how many at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fusedsl.graph.node import Operation

# Compile time grows faster than a kernel's length, and one more pass over memory is by then cheap.
MAX_OPS_IN_A_SEGMENT = 400
PERIOD_WINDOW = 32  # this many operations must repeat for a cut to count as a loop's boundary


@dataclass(frozen=True)
class Controls:
    op_range: tuple[int, int] | None = None
    blocklist: frozenset[str] = frozenset()
    allowlist: frozenset[str] = frozenset()
    min_segment_size: int = 1
    max_segment_size: int | None = None
    fastmath: bool = False

    def exclusions(self, operations: Iterable[Operation]) -> dict[Operation, str]:
        return {op: reason for op in operations if (reason := self._exclusion(op))}

    def too_few(self, segments: Iterable[Sequence[Operation]]) -> dict[Operation, str]:
        """The operations of those segments that are too small to keep."""
        reason = f"its segment would hold fewer than min_segment_size={self.min_segment_size} ops"
        return {op: reason for each in segments if len(each) < self.min_segment_size for op in each}

    def _exclusion(self, operation: Operation) -> str | None:
        """Why `operation` may not be fused."""
        if operation.name in self.allowlist:
            return None
        if operation.name in self.blocklist:
            return f"{operation.name} is on the blocklist"
        if self.op_range and not self.op_range[0] <= operation.index < self.op_range[1]:
            return f"op {operation.index} is outside op_range={self.op_range}"
        return None

    @property
    def can_exclude(self) -> bool:
        return bool(self.op_range or self.blocklist or self.min_segment_size > 1)

    @property
    def size_limit(self) -> int:
        return self.max_segment_size or MAX_OPS_IN_A_SEGMENT

    def stretches(self, operations: Sequence[Operation]) -> dict[Operation, int]:
        """Numbers runs of consecutive operations. No segment takes from two of them."""
        sites = [(operation.name, operation.location) for operation in operations]
        numbers: dict[Operation, int] = {}
        start = 0
        while start < len(operations):
            stop = start + self.size_limit
            if self.max_segment_size is None and stop < len(operations):
                # Cutting an unrolled loop at a whole number of turns gives equal kernels.
                opening = sites[start : start + PERIOD_WINDOW]
                cuts = range(stop, start + self.size_limit // 2, -1)
                stop = next((cut for cut in cuts if sites[cut : cut + PERIOD_WINDOW] == opening), stop)
            numbers |= dict.fromkeys(operations[start:stop], start)
            start = stop
        return numbers
