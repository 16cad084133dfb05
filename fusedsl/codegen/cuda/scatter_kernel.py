"""A scatter into few bins: each block folds into a copy in shared memory, and adds that to the whole."""

from __future__ import annotations

from collections.abc import Iterator

from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.row_kernel import RowKernel
from fusedsl.graph.primitives import ITEMSIZE
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.loops.nest import Body, Store

MAX_SHARED_BYTES = 48 << 10


def _bin_stores(body: Body) -> list[Store]:
    """The widest first, which keeps each array aligned."""
    stores = (store for store in body.stores if store.level == "bins")
    return sorted(stores, key=lambda store: -ITEMSIZE[body.dtype_of(store.access)])


def bytes_per_bin(body: Body) -> int:
    return sum(ITEMSIZE[body.dtype_of(store.access)] for store in _bin_stores(body))


def write_with_shared_bins(kernel: Kernel, schedule: RowSchedule) -> None:
    body, bins, taken = kernel.body, kernel.sizes["bins"], 0
    place, stores = kernel.fresh("place"), _bin_stores(body)

    def each_bin() -> Iterator[Store]:
        kernel.line(f"{place} = thread_index()")
        with kernel.under(f"while {place} < {bins}"):
            yield from stores
            kernel.line(f"{place} = int32({place} + {schedule.threads})")

    for access, _, _ in stores:
        dtype, name = body.dtype_of(access), kernel.fresh(f"{kernel.array(access)}_of_block")
        kernel.line(f"{name} = shared_memory({dtype}, {f'int32({times(bins, taken)})' if taken else 0})")
        kernel.staged[access] = name
        taken += ITEMSIZE[dtype]
    for access, _, _ in each_bin():
        kernel.line(f"{kernel.staged[access]}[{place}] = {body.dtype_of(access)}(0)")
    kernel.line("barrier()")
    RowKernel(kernel, schedule, ()).write()
    kernel.paragraph("Fold this block's bins into the whole.")
    kernel.line("barrier()")
    for access, at, _ in each_bin():
        kernel.line(
            f"{body.values[at].op}({kernel.array(access)}, {place}, {kernel.staged[access]}[{place}])"
        )
