"""Keep other libraries' arrays alive until the kernels that use them have run, without waiting."""

from __future__ import annotations

from collections import deque
from typing import Any

from fusedsl.runtime.cuda.driver import LEGACY_STREAM, Gpu, check


class Loan:
    """The owner of memory that is not ours. Unlike the arrays that it holds, it compares by identity."""

    __slots__ = ("held",)

    def __init__(self, *held: object) -> None:
        self.held = held


class Loans:
    """What one GPU's pending kernels have borrowed. Callers hold its lock and have it current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.fenced: deque[tuple[Any, list[Loan]]] = deque()  # an event, and what waits for it
        self._spare_events: list[Any] = []
        # A loop over the same arrays records no events: one, when it ends, covers all its launches.
        self.unfenced: list[Loan] = []
        self._latest_ids: list[int] = []

    def note_launch(self, loans: list[Loan], stream: int) -> None:
        if stream != LEGACY_STREAM:
            self._fence(loans, stream)
        elif (ids := [*map(id, loans)]) == self._latest_ids:
            self.unfenced = loans
        else:
            self._latest_ids = ids
            self.unfenced += loans
            self.fence_all()
        self.return_finished()

    def fence_all(self) -> None:
        self._fence(self.unfenced, LEGACY_STREAM)
        self.unfenced = []

    def return_finished(self) -> None:
        while self.fenced and not self._gpu.api.cuEventQuery(self.fenced[0][0])[0]:
            self._spare_events.append(self.fenced.popleft()[0])

    def _fence(self, loans: list[Loan], stream: int) -> None:
        if loans:
            event = self._spare_events.pop() if self._spare_events else self._gpu.new_event()
            check(self._gpu.api.cuEventRecord(event, stream))
            self.fenced.append((event, loans))


_loans: dict[Gpu, Loans] = {}


def loans_of(gpu: Gpu) -> Loans:
    return _loans.get(gpu) or _loans.setdefault(gpu, Loans(gpu))
