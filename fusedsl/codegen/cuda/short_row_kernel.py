"""The kernel for short rows: a block's rows move through shared memory, and a thread takes each whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.row_kernel import RowKernel
from fusedsl.codegen.cuda.scan_kernel import ScanKernel
from fusedsl.codegen.cuda.spelling import storage_type
from fusedsl.graph.primitives import ITEMSIZE
from fusedsl.schedule.cuda.schedules import RowSchedule, ShortRowSchedule
from fusedsl.schedule.cuda.survey import WORD_BYTES
from fusedsl.support.rounding import ceil_div


class Staged(NamedTuple):
    access: int
    vector: int  # elements that move at once between global and shared memory


class ShortRowKernel:
    def __init__(
        self, kernel: Kernel, schedule: ShortRowSchedule, one_thread: RowSchedule, staged: Sequence[Staged]
    ) -> None:
        self.kernel, self.schedule, self.staged = kernel, schedule, staged
        self.length = one_thread.tile_length
        self.rows = ScanKernel(kernel, one_thread) if kernel.body.scans else RowKernel(kernel, one_thread, ())
        # Neighbouring threads must start a whole number of banks apart, or two would meet in one.
        piece = one_thread.vector * max(ITEMSIZE[kernel.body.dtype_of(each.access)] for each in staged)
        self.together = max(WORD_BYTES // piece, 1) if schedule.rows * piece % WORD_BYTES == 0 else 1
        self.first, self.count = kernel.fresh("first"), kernel.fresh("count")
        self.shared: dict[int, str] = {}

    def write(self) -> None:
        kernel, body, rows = self.kernel, self.kernel.body, self.schedule.rows_per_block
        kernel.line("thread = thread_index()")
        kernel.define("member", "0")
        kernel.define("row_length", f"int32({self.length})")
        kernel.line(f"{self.first} = {kernel.index}(block_index() * {rows})")
        kernel.line(
            f"{self.count} = int32(minimum({kernel.index}(rows - {self.first}), {kernel.index}({rows})))"
        )
        taken = 0
        for access, _ in self.staged:
            self.shared[access] = kernel.fresh(f"{kernel.array(access)}_rows")
            kernel.line(
                f"{self.shared[access]} = shared_memory({storage_type(body.dtype_of(access))}, {taken})"
            )
            taken += rows * self.length * ITEMSIZE[body.dtype_of(access)]
        loaded = {value.attr for value in body.values if value.op == "load"}
        if incoming := [each for each in self.staged if each.access in loaded]:
            kernel.paragraph("Bring the block's rows into shared memory.")
            self._copy(incoming, inward=True)
            kernel.line("barrier()")
        self._take_rows()
        stored = {store.access for store in body.stores}
        if outgoing := [each for each in self.staged if each.access in stored]:
            kernel.paragraph("Write the block's rows out.")
            kernel.line("barrier()")
            self._copy(outgoing, inward=False)

    def _take_rows(self) -> None:
        kernel, (threads, rows), run = self.kernel, (self.schedule.threads, self.schedule.rows), self.together
        turn = kernel.fresh("turn")
        kernel.paragraph("Each thread takes whole rows.")
        with kernel.under(f"for {turn} in unrolled({rows})" if rows > 1 else None):
            if run > 1:
                kernel.line(
                    f"slot = int32({turn} // {run} * {run * threads} + thread * {run} + {turn} % {run})"
                )
            else:
                kernel.line(f"slot = int32({turn} * {threads} + thread)" if rows > 1 else "slot = thread")
            with kernel.under(f"if slot < {self.count}"):
                kernel.define("row", f"{kernel.index}({self.first} + slot)")
                for access, shared in self.shared.items():
                    kernel.staged[access] = kernel.fresh(f"{kernel.array(access)}_own")
                    kernel.line(f"{kernel.staged[access]} = advance({shared}, int32(slot * {self.length}))")
                self.rows.walk.locate_row()
                self.rows.write_passes()

    def _copy(self, arrays: Sequence[Staged], inward: bool) -> None:
        kernel, threads = self.kernel, self.schedule.threads
        ends: dict[int, tuple[str, str]] = {}
        for access, _ in arrays:
            name = kernel.named(("block", access), f"{kernel.array(access)}_block")
            start = kernel.narrowed([*kernel.origin(access), f"{self.first} * {self.length}"])
            kernel.line(f"{name} = advance({kernel.array(access)}, {start})")
            ends[access] = (name, self.shared[access]) if inward else (self.shared[access], name)
        with kernel.under(f"if {self.count} == {self.schedule.rows_per_block}"):
            tiles = [self._read(each, ends[each.access][0], inward) for each in arrays]
            for each, tile in zip(arrays, tiles, strict=True):
                self._each_vector(each, "store_vector", ends[each.access][1], tile)
        with kernel.under("else"):
            kernel.line("column = thread")
            with kernel.under(f"while column < {self.count} * {self.length}"):
                for source, target in ends.values():
                    kernel.line(f"{target}[column] = {source}[column]")
                kernel.line(f"column = int32(column + {threads})")

    def _steps(self, staged: Staged) -> int:
        return ceil_div(self.schedule.rows * self.length, staged.vector)

    def _read(self, staged: Staged, source: str, is_global: bool) -> str:
        kernel, access = self.kernel, staged.access
        size = self._steps(staged) * staged.vector
        tile = kernel.declare(f"{kernel.array(access)}_moving", kernel.body.dtype_of(access), size)
        is_constant = is_global and kernel.body.accesses[access] not in kernel.body.written
        self._each_vector(staged, "load_vector" if is_constant else "read_vector", source, tile)
        return tile

    def _each_vector(self, staged: Staged, function: str, array: str, tile: str) -> None:
        kernel, threads, vector = self.kernel, self.schedule.threads, staged.vector
        whole, rest = divmod(self.schedule.rows_per_block * self.length // vector, threads)
        position = f"{times('thread', vector)} + step * {threads * vector}"
        with (
            kernel.under(f"for step in unrolled({self._steps(staged)})"),
            kernel.under(f"if step < {whole} or thread < {rest}" if rest else None),
        ):
            if vector > 1:
                kernel.line(f"{function}({array}, {position}, {tile}, step * {vector}, {vector})")
            else:
                sides = [f"{array}[{position}]", f"{tile}[step]"]
                kernel.line(" = ".join(sides if function == "store_vector" else reversed(sides)))
