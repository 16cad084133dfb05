"""Merges the states of a team's members: by shuffles within a warp, and shared memory between warps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from fusedsl.codegen.cuda.accumulators import Accumulator, State
from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.spelling import Spelling
from fusedsl.schedule.cuda.device import WARP
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.cuda.shared_memory import array_bytes


class Team:
    def __init__(self, kernel: Kernel, schedule: RowSchedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        self.lanes = schedule.vector if schedule.outer else 1
        self.shared_bytes = 0  # handed out so far

    def shared_array(self, wish: str, dtype: str, slots: int) -> str:
        name = self.kernel.fresh(wish)
        self.kernel.line(f"{name} = shared_memory({dtype}, {self.shared_bytes})")
        self.shared_bytes += array_bytes(dtype, slots)
        return name

    def each_row(self) -> AbstractContextManager[None]:
        return self.kernel.under(f"for lane in unrolled({self.lanes})" if self.lanes > 1 else None)

    def merge(self, accumulators: Sequence[Accumulator], for_all: bool) -> None:
        """Afterwards member 0 has each result and, if `for_all`, every member has the same."""
        if self.schedule.team == 1 or not accumulators:
            return
        self.kernel.paragraph(f"Merge the team's {self.schedule.team} states.")
        if self.schedule.outer:
            self._merge_outer(accumulators, for_all)
        else:
            self._merge_inner(accumulators, for_all)

    def _merge_inner(self, accumulators: Sequence[Accumulator], for_all: bool) -> None:
        team, threads = self.schedule.team, self.schedule.threads
        self._butterfly(accumulators, 1, min(team, WARP))
        if team > WARP:
            warps = team // WARP
            read = self._exchange(accumulators, threads // WARP, f"thread & {WARP - 1} == 0", "thread >> 5")
            at = f"member & {warps - 1}" if team == threads else f"slot * {warps} + (member & {warps - 1})"
            for accumulator in accumulators:
                accumulator.state.set(read(accumulator, at))
            self._butterfly(accumulators, 1, warps)
        if for_all:
            self._broadcast(accumulators, "0" if team >= WARP else f"thread & {WARP - team}")

    def _merge_outer(self, accumulators: Sequence[Accumulator], for_all: bool) -> None:
        kernel, team, threads = self.kernel, self.schedule.team, self.schedule.threads
        width, groups = threads // team, min(team, threads // WARP)
        self._butterfly(accumulators, width, max(WARP // width, 1))
        if groups == 1:
            if for_all:
                self._broadcast(accumulators, "slot")
            return

        def place(group: str) -> str:
            lane = f"lane * {groups * width}" if self.lanes > 1 else ""
            return " + ".join(filter(None, (lane, group and times(group, width), "slot")))

        writer = f"thread & {WARP - 1} < {width}" if width < WARP else None
        own = place("(thread >> 5)" if width < WARP else "member")
        read = self._exchange(accumulators, self.lanes * groups * width, writer, own)
        with kernel.under(None if for_all else "if member == 0"), self.each_row():
            for accumulator in accumulators:
                accumulator.state.set(read(accumulator, place("")))
            with kernel.under(f"for group in unrolled({groups - 1})"):
                for accumulator in accumulators:
                    accumulator.merge(read(accumulator, place("(group + 1)")))

    def _butterfly(self, accumulators: Sequence[Accumulator], spacing: int, count: int) -> None:
        """Merge `count` lanes that are `spacing` apart."""
        if count == 1:
            return
        with self.each_row(), self.kernel.under(f"for level in unrolled({count.bit_length() - 1})"):
            for accumulator in accumulators:
                accumulator.merge(self._shuffled(accumulator, f"shuffle_xor({{0}}, {spacing} << level)"))

    def _broadcast(self, accumulators: Sequence[Accumulator], lane: str) -> None:
        with self.each_row():
            for accumulator in accumulators:
                if not accumulator.commutes:
                    accumulator.state.set(self._shuffled(accumulator, f"shuffle({{0}}, {lane})"))

    def _shuffled(self, accumulator: Accumulator, template: str) -> State:
        state = accumulator.state.get()
        return tuple(self.kernel.term(Spelling(template), field.dtype, field) for field in state)

    def _exchange(
        self, accumulators: Sequence[Accumulator], slots: int, writer: str | None, own: str
    ) -> Callable[[Accumulator, str], State]:
        """Put the states in shared memory at `own`. Returns a function that reads them back."""
        kernel = self.kernel
        arrays = {
            accumulator: [
                self.shared_array(f"{field}_shared", dtype, slots)
                for field, dtype in zip(accumulator.fields, accumulator.state.dtypes, strict=True)
            ]
            for accumulator in accumulators
        }
        with kernel.under(writer and f"if {writer}"), self.each_row():
            for accumulator in accumulators:
                kernel.assign([f"{array}[{own}]" for array in arrays[accumulator]], accumulator.state.get())
        kernel.line("barrier()")

        def read(accumulator: Accumulator, at: str) -> State:
            fields = zip(arrays[accumulator], accumulator.state.dtypes, strict=True)
            return tuple(kernel.term(Spelling(f"{array}[{at}]"), dtype) for array, dtype in fields)

        return read
