"""Device memory that is reused, so that a warm call asks the driver for none."""

from __future__ import annotations

import os
from contextlib import suppress
from sys import is_finalizing

from fusedsl.runtime.cuda.driver import CudaError, Gpu, check, opened
from fusedsl.runtime.cuda.keepalive import loans_of
from fusedsl.runtime.cuda.streams import Stream
from fusedsl.support.rounding import round_up

_SMALLEST_STEP = 512
_STEPS_PER_DOUBLING = 8
_IDLE_SHARE_OF_DEVICE = 4


def block_size(nbytes: int) -> int:
    """Nearby sizes share blocks; past 4 KiB, rounding adds at most an eighth."""
    step = max(_SMALLEST_STEP, (1 << nbytes.bit_length()) // (2 * _STEPS_PER_DOUBLING))
    return max(step, round_up(nbytes, step))


class Shelf:
    """The idle blocks of one size on one stream.

    Work on a stream runs in order, so that stream can take a block that a pending kernel still uses.
    """

    __slots__ = ("pointers", "pool", "size")

    def __init__(self, pool: Pool, size: int) -> None:
        self.pool, self.size = pool, size
        self.pointers: list[int] = []


class Block:
    """Memory that goes back on its shelf with the last array that views it."""

    pointer = 0  # until an allocation succeeds
    reusable = True  # until a stream that we cannot follow may have work on it

    def __init__(self, shelf: Shelf, stream: Stream) -> None:
        self._shelf, self._stream = shelf, stream
        try:
            self.pointer = shelf.pointers.pop()
            shelf.pool.idle_bytes -= shelf.size
        except IndexError:
            self.pointer = shelf.pool.allocate(shelf.size)

    def __del__(self) -> None:
        # The collector can run this anywhere, so it takes no lock: each step on a shelf is atomic.
        if pointer := self.pointer:
            shelf = self._shelf
            pool, size = shelf.pool, shelf.size
            if self.reusable and (pool.idle_bytes + size <= pool.cap or pool.make_room(size)):
                pool.idle_bytes += size
                shelf.pointers.append(pointer)
            else:
                pool.free(pointer)


class Pool:
    """One GPU's idle blocks."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.idle_bytes = 0
        self._shelves: dict[tuple[int, int], Shelf] = {}
        self._capacity = int(check(gpu.api.cuDeviceTotalMem(gpu.handle)))
        megabytes = os.environ.get("FUSEDSL_POOL_MB", "")
        if megabytes and not megabytes.isdecimal():
            raise ValueError(f"FUSEDSL_POOL_MB must be a whole number of mebibytes, not {megabytes!r}")
        self.cap = int(megabytes) << 20 if megabytes else self._capacity // _IDLE_SHARE_OF_DEVICE

    def shelf(self, stream: int, size: int) -> Shelf:
        return self._shelves.get((stream, size)) or self._shelves.setdefault(
            (stream, size), Shelf(self, size)
        )

    def allocate(self, size: int) -> int:
        gpu = self.gpu
        with gpu.current():
            if size < 1 << 63:
                with suppress(MemoryError):
                    return int(check(gpu.api.cuMemAlloc(size)))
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
            with suppress(CudaError), self.gpu.current():
                self.gpu.api.cuMemFree(pointer)

    def make_room(self, size: int) -> bool:
        """Drop every idle block, so that sizes no longer in use cannot crowd out those that are."""
        if size <= self.cap:
            self._free_idle()
        return size <= self.cap

    def empty(self) -> None:
        """Wait for the device, return what was borrowed, and free all idle blocks."""
        gpu, loans = self.gpu, loans_of(self.gpu)
        with gpu.current():
            with gpu.lock:
                loans.fence_all()
            check(gpu.api.cuCtxSynchronize())
            with gpu.lock:
                loans.return_finished()
        self._free_idle()

    def _free_idle(self) -> None:
        for shelf in self._shelves.copy().values():
            with suppress(IndexError):
                while True:
                    pointer = shelf.pointers.pop()
                    self.idle_bytes -= shelf.size
                    self.free(pointer)


_pools: dict[Gpu, Pool] = {}


def pool_of(gpu: Gpu) -> Pool:
    return _pools.get(gpu) or _pools.setdefault(gpu, Pool(gpu))


def empty_pool() -> None:
    """Give the idle memory of every GPU in use back to the driver."""
    for gpu in [*opened.values()]:
        pool_of(gpu).empty()
