"""Merges the states of those that share a row.

A warp's meet by shuffles, a block's and a cluster's in shared memory, and a split row's in global memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from fusedsl.codegen.cuda.accumulators import Accumulator, State
from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.spelling import Spelling
from fusedsl.schedule.cuda.device import WARP
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.cuda.shared_memory import array_bytes

ARRIVALS = "arrivals"  # the workspace that counts, for each block of rows, its parts that are done


class Team:
    def __init__(self, kernel: Kernel, schedule: RowSchedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        self.lanes = schedule.vector if schedule.outer else 1
        self.shared_bytes = 0  # handed out so far
        self._has_met = False

    def shared_array(self, wish: str, dtype: str, slots: int) -> str:
        name = self.kernel.fresh(wish)
        self.kernel.line(f"{name} = shared_memory({dtype}, {self.shared_bytes})")
        self.shared_bytes += array_bytes(dtype, slots)
        return name

    def told_by_first_thread(self, wish: str, text: str) -> str:
        """One thread works out an integer, and all get it."""
        word = self.shared_array(wish, "int32", 1)
        with self.kernel.under("if thread == 0"):
            self.kernel.line(f"{word}[0] = int32({text})")
        self.kernel.line("barrier()")
        return f"{word}[0]"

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

    def merge_parts(self, accumulators: Sequence[Accumulator], row: Sequence[str]) -> None:
        """All blocks of a split row end here but the last to arrive. `row` counts from the block's first."""
        kernel, schedule = self.kernel, self.schedule
        place = kernel.narrowed([times("(block * parts + part)", schedule.rows_per_block), *row])

        def fields(accumulator: Accumulator) -> list[str]:
            arrays = (kernel.workspace[accumulator.at, field] for field in range(len(accumulator.fields)))
            return [f"{array}[{place}]" for array in arrays]

        kernel.paragraph(
            "Leave this part's states. The last block to do so merges all parts, in their order."
        )
        with kernel.under("if member == 0" if schedule.team > 1 else None), self.each_row():
            for accumulator in accumulators:
                kernel.assign(fields(accumulator), accumulator.state.get())
        kernel.line("barrier()")
        is_last = self.told_by_first_thread(
            "is_last", f"arrives_last({kernel.workspace[ARRIVALS]}, block, parts)"
        )
        with kernel.under(f"if {is_last} == 0"):
            kernel.line("return")
        with self.each_row():
            for accumulator in accumulators:
                accumulator.state.set(accumulator.combiner.start())
        kernel.line(f"part = {kernel.index}(member)")
        with kernel.under("while part < parts"):
            with self.each_row():
                for accumulator in accumulators:
                    typed = zip(fields(accumulator), accumulator.state.dtypes, strict=True)
                    accumulator.merge(tuple(kernel.term(Spelling(text), dtype) for text, dtype in typed))
            kernel.line(f"part = {kernel.index}(part + {schedule.team})")
        self.merge(accumulators, for_all=False)

    def _merge_cluster(self, accumulators: Sequence[Accumulator]) -> None:
        """Each block writes its state to all. So none is reached past the barrier, when it may be gone."""
        kernel, blocks = self.kernel, self.schedule.cluster
        if not self._has_met:
            kernel.line("cluster_wait()")
            self._has_met = True
        own = f"block_index() & {blocks - 1}"
        read = self._exchange(
            accumulators, blocks, f"thread < {blocks}", own, "in_block({}, thread)", "cluster_barrier()"
        )
        for accumulator in accumulators:
            accumulator.state.set(read(accumulator, f"thread & {blocks - 1}"))
        self._butterfly(accumulators, 1, blocks)

    def _merge_inner(self, accumulators: Sequence[Accumulator], for_all: bool) -> None:
        threads = self.schedule.threads
        team = min(self.schedule.team, threads)
        self._butterfly(accumulators, 1, min(team, WARP))
        if team > WARP:
            warps = team // WARP
            read = self._exchange(accumulators, threads // WARP, f"thread & {WARP - 1} == 0", "thread >> 5")
            at = f"member & {warps - 1}" if team == threads else f"slot * {warps} + (member & {warps - 1})"
            for accumulator in accumulators:
                accumulator.state.set(read(accumulator, at))
            self._butterfly(accumulators, 1, warps)
        if self.schedule.cluster > 1:
            self._broadcast(accumulators, "0")
            self._merge_cluster(accumulators)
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
        self,
        accumulators: Sequence[Accumulator],
        slots: int,
        writer: str | None,
        own: str,
        target: str = "{}",
        barrier: str = "barrier()",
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
                kernel.assign(
                    [f"{target.format(array)}[{own}]" for array in arrays[accumulator]],
                    accumulator.state.get(),
                )
        kernel.line(barrier)

        def read(accumulator: Accumulator, at: str) -> State:
            fields = zip(arrays[accumulator], accumulator.state.dtypes, strict=True)
            return tuple(kernel.term(Spelling(f"{array}[{at}]"), dtype) for array, dtype in fields)

        return read
