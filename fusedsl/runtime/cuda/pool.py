"""Device memory that is reused, so that a warm call asks the driver for none."""

from __future__ import annotations

import os
from contextlib import suppress
from sys import is_finalizing

from fusedsl.runtime.cuda.captures import Capture, beside_captures, forget_ended
from fusedsl.runtime.cuda.driver import CudaError, Gpu, check, opened
from fusedsl.runtime.cuda.keepalive import keepalive_of
from fusedsl.runtime.cuda.streams import Stream
from fusedsl.support.rounding import round_up

_SMALLEST_STEP = 512
_STEPS_PER_DOUBLING = 8
_IDLE_SHARE_OF_DEVICE = 4
# So many exported blocks, or this share of the idle memory allowed, are worth one wait for the device.
_MAX_EXPORTED, _EXPORTED_SHARE = 64, 4


def block_size(nbytes: int) -> int:
    """Nearby sizes share blocks; past 4 KiB, rounding adds at most an eighth."""
    step = max(_SMALLEST_STEP, (1 << nbytes.bit_length()) // (2 * _STEPS_PER_DOUBLING))
    return max(step, round_up(nbytes, step))


class Shelf:
    """The idle blocks of one size on one stream, or in one graph.

    Work on a stream runs in order, so that stream can take a block that a pending kernel still uses.
    A graph writes to its blocks at each replay, so nothing else ever takes them.
    """

    __slots__ = ("capture", "counted", "pointers", "pool", "size")

    def __init__(self, pool: Pool, size: int, capture: Capture | None) -> None:
        self.pool, self.size, self.capture = pool, size, capture
        self.counted = 0 if capture else size  # what each block adds to the pool's idle bytes
        self.pointers: list[int] = []


class Block:
    """Memory that goes back on its shelf with the last array that views it."""

    pointer = 0  # until an allocation succeeds
    is_exported = False  # to a stream that we cannot follow, and which may be gone by the time we are

    def __init__(self, shelf: Shelf, stream: Stream) -> None:
        self.shelf, self._stream = shelf, stream
        try:
            self.pointer = shelf.pointers.pop()
            shelf.pool.idle_bytes -= shelf.counted
        except IndexError:
            self.pointer = shelf.pool.allocate(shelf)

    def __del__(self) -> None:
        # The collector can run this anywhere, so it takes no lock: each step on a shelf is atomic.
        if pointer := self.pointer:
            shelf = self.shelf
            pool, size = shelf.pool, shelf.counted
            if pool.idle_bytes + size > pool.cap and size and not pool.make_room(size):
                pool.free(pointer)
                return
            pool.idle_bytes += size
            if self.is_exported and size:
                pool.exported.append((shelf, pointer))
            else:
                shelf.pointers.append(pointer)


class Pool:
    """One GPU's idle blocks."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.idle_bytes = 0
        self.exported: list[tuple[Shelf, int]] = []  # idle once all work so far on the device has ended
        self._shelves: dict[tuple[int | Capture, int], Shelf] = {}
        self._capacity = int(check(gpu.api.cuDeviceTotalMem(gpu.handle)))
        megabytes = os.environ.get("FUSEDSL_POOL_MB", "")
        if megabytes and not megabytes.isdecimal():
            raise ValueError(f"FUSEDSL_POOL_MB must be a whole number of mebibytes, not {megabytes!r}")
        self.cap = int(megabytes) << 20 if megabytes else self._capacity // _IDLE_SHARE_OF_DEVICE

    def shelf(self, user: int | Capture, size: int) -> Shelf:
        """`user` is a stream's handle, or the graph that is being captured."""
        return self._shelves.get((user, size)) or self._shelves.setdefault(
            (user, size), Shelf(self, size, user if isinstance(user, Capture) else None)
        )

    def allocate(self, shelf: Shelf) -> int:
        """A block for a shelf that is empty."""
        gpu, size = self.gpu, shelf.size
        if not shelf.capture:
            self._free_idle(only_of_graphs=True)
            waiting = sum(each.size for each, _ in self.exported.copy())
            if len(self.exported) >= _MAX_EXPORTED or waiting > self.cap // _EXPORTED_SHARE:
                self._reclaim_exported()
                with suppress(IndexError):
                    pointer = shelf.pointers.pop()
                    self.idle_bytes -= size
                    return pointer
        with beside_captures(gpu):
            if size < 1 << 63:
                with suppress(MemoryError):
                    return int(check(gpu.api.cuMemAlloc(size)))
                if not shelf.capture:
                    self.empty()
                with suppress(MemoryError):
                    return int(check(gpu.api.cuMemAlloc(size)))
            available = check(gpu.api.cuMemGetInfo())
        raise MemoryError(
            f"cannot allocate {size:,} bytes on {gpu.name}: {available:,} of {self._capacity:,} are free"
        )

    def free(self, pointer: int) -> None:
        """The driver waits for pending work first. It fails only where the memory is gone already."""
        if not is_finalizing():
            with suppress(CudaError), beside_captures(self.gpu):
                self.gpu.api.cuMemFree(pointer)

    def make_room(self, size: int) -> bool:
        """Drop every idle block, so that sizes no longer in use cannot crowd out those that are."""
        if size <= self.cap:
            self._free_idle()
        return size <= self.cap

    def empty(self) -> None:
        """Wait for the device, let go of foreign arrays, and free all idle blocks."""
        gpu, keepalive = self.gpu, keepalive_of(self.gpu)
        with gpu.current():
            with gpu.lock:
                keepalive.fence_all()
            check(gpu.api.cuCtxSynchronize())
            with gpu.lock:
                keepalive.release_finished()
        self._free_idle()

    def _taken_exports(self) -> list[tuple[Shelf, int]]:
        taken = []
        with suppress(IndexError):
            while True:
                taken.append(self.exported.pop())
        return taken

    def _reclaim_exported(self) -> None:
        taken = self._taken_exports()
        with self.gpu.current():
            check(self.gpu.api.cuCtxSynchronize())
        for shelf, pointer in taken:
            shelf.pointers.append(pointer)

    def _free_idle(self, only_of_graphs: bool = False) -> None:
        forget_ended()
        for shelf, pointer in () if only_of_graphs else self._taken_exports():
            self.idle_bytes -= shelf.counted
            self.free(pointer)
        for shelf in self._shelves.copy().values():
            if shelf.capture.has_ended if shelf.capture else not only_of_graphs:
                with suppress(IndexError):
                    while True:
                        pointer = shelf.pointers.pop()
                        self.idle_bytes -= shelf.counted
                        self.free(pointer)


_pools: dict[Gpu, Pool] = {}


def pool_of(gpu: Gpu) -> Pool:
    return _pools.get(gpu) or _pools.setdefault(gpu, Pool(gpu))


def empty_pool() -> None:
    """Give the idle memory of every GPU in use back to the driver."""
    for gpu in [*opened.values()]:
        pool_of(gpu).empty()
