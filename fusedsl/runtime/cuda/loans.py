"""Keep other libraries' arrays alive until the kernels that use them have run, without waiting."""

from __future__ import annotations

from collections import deque
from typing import Any

from fusedsl.runtime.cuda.driver import LEGACY_STREAM, Gpu, check


class Loans:
    """The arrays that one GPU has borrowed. Callers hold its lock and have it current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._fenced: deque[tuple[Any, list[object]]] = deque()  # an event, and who waits for it
        self._spare_events: list[Any] = []
        # A loop over the same arrays records no events: one, when it ends, covers all its launches.
        self._latest_ids: list[int] = []
        self._unfenced: list[object] = []

    def note_launch(self, owners: list[object], stream: int) -> None:
        """Call after each launch, with the foreign objects whose memory it uses."""
        if stream != LEGACY_STREAM:
            self._fence(owners, stream)
        elif (ids := [*map(id, owners)]) == self._latest_ids:
            self._unfenced = owners
        else:
            self._latest_ids = ids
            self._unfenced += owners
            self.fence_all()
        if self._fenced:
            self.return_finished()

    def fence_all(self) -> None:
        self._fence(self._unfenced, LEGACY_STREAM)
        self._unfenced = []

    def return_finished(self) -> None:
        while self._fenced and not self._gpu.api.cuEventQuery(self._fenced[0][0])[0]:
            self._spare_events.append(self._fenced.popleft()[0])

    def _fence(self, owners: list[object], stream: int) -> None:
        if owners:
            event = self._spare_events.pop() if self._spare_events else self._gpu.new_event()
            check(self._gpu.api.cuEventRecord(event, stream))
            self._fenced.append((event, owners))


_loans: dict[Gpu, Loans] = {}


def loans_of(gpu: Gpu) -> Loans:
    return _loans.get(gpu) or _loans.setdefault(gpu, Loans(gpu))
