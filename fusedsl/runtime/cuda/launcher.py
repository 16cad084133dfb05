"""Launch a nest's kernels straight through the driver. A warm call spends its time here."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from fusedsl.codegen.cuda.launch import KernelLaunch, LaunchSequence
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.driver import LEGACY_STREAM, Gpu, check
from fusedsl.runtime.cuda.keepalive import loans_of
from fusedsl.runtime.cuda.kernel import Cubin
from fusedsl.runtime.cuda.pool import Block, Shelf, block_size, pool_of
from fusedsl.runtime.cuda.streams import DEFAULT, chosen
from fusedsl.runtime.launching import Allocation
from fusedsl.schedule.cuda.device import DeviceProperties

_SLOT_BYTES = 8
# Each parameter takes one slot, padded after its value.
_SLOT_FORMATS = {
    "bool": "?7x",
    "int8": "b7x",
    "uint8": "B7x",
    "int16": "h6x",
    "uint16": "H6x",
    "int32": "i4x",
    "uint32": "I4x",
    "int64": "q",
    "uint64": "Q",
    "float32": "f4x",
    "float64": "d",
}


@lru_cache(256)
def _packer(pointers: int, dtypes: tuple[str, ...]) -> struct.Struct:
    return struct.Struct(f"<{pointers}Q" + "".join(_SLOT_FORMATS[dtype] for dtype in dtypes))


def _cluster_config(api: Any, launch: KernelLaunch) -> Any:
    if launch.cluster == 1:
        return None
    attribute, config = api.CUlaunchAttribute(), api.CUlaunchConfig()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape = attribute.value.clusterDim
    shape.x, shape.y, shape.z = launch.cluster, 1, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes, config.attrs, config.numAttrs = launch.shared_bytes, [attribute], 1
    return config


class Launcher:
    """Binds a nest's kernels to their sizes. They all read their parameters from one row of slots.

    The row holds the given buffers, the results, the scratch and the scalars, which each call
    writes, and then the sizes, which are written once. The driver copies them as it launches.
    """

    def __init__(
        self,
        gpu: Gpu,
        device: DeviceProperties,
        sequence: LaunchSequence,
        cubins: Sequence[Cubin],
        given: int,
        results: Sequence[Allocation],
        scalars: tuple[str, ...],
    ) -> None:
        self._gpu, self._pool, self._loans = gpu, pool_of(gpu), loans_of(gpu)
        self._cubins, self._given = cubins, given  # A cubin is unloaded when nothing holds it.
        result_bytes = [prod(result.shape) * result.dtype.itemsize for result in results]
        self._results = [
            (result.shape, result.strides, result.dtype, self._shelf_for(nbytes))
            for result, nbytes in zip(results, result_bytes, strict=True)
        ]
        self._zeroed = [(at, result_bytes[at]) for at, result in enumerate(results) if result.zeroed]
        self._scratch = [
            (self._shelf_for(np.dtype(each.dtype).itemsize * each.size), each.zeroed)
            for each in sequence.scratch
        ]

        buffers = given + len(results)
        pointers = buffers + len(sequence.scratch)
        sizes = [each for launch in sequence.launches for each in launch.parameters if each.kind == "size"]
        first_size = pointers + len(scalars)
        self._slots = array("Q", bytes(_SLOT_BYTES * (first_size + len(sizes))))
        self._pack = partial(_packer(pointers, scalars).pack_into, self._slots, 0)
        self._success = (gpu.api.CUresult.CUDA_SUCCESS,)
        _packer(0, tuple(size.dtype for size in sizes)).pack_into(
            self._slots, _SLOT_BYTES * first_size, *(size.value for size in sizes)
        )

        first_slot = {"buffer": 0, "scratch": buffers, "scalar": pointers}
        size_slots, start = iter(range(first_size, len(self._slots))), self._slots.buffer_info()[0]
        self._tables, self._launches = [], []  # The driver is given each table's address.
        for launch, cubin in zip(sequence.launches, cubins, strict=True):
            slots = [
                next(size_slots) if kind == "size" else first_slot[kind] + value
                for kind, _, value in launch.parameters
            ]
            self._tables.append(table := array("Q", [start + _SLOT_BYTES * slot for slot in slots]))
            shape = (*launch.grid, *launch.block, launch.shared_bytes)
            self._launches.append(
                (
                    cubin.function_on(gpu, device, launch.cluster),
                    *shape,
                    table.buffer_info()[0],
                    _cluster_config(gpu.api, launch),
                )
            )

    def _shelf_for(self, nbytes: int) -> Shelf:
        return self._pool.shelf(LEGACY_STREAM, block_size(nbytes))

    def launch(self, *arguments: Any) -> tuple[DeviceArray, ...]:
        gpu, given = self._gpu, self._given
        stream = chosen.by_device.get(gpu.index, DEFAULT)
        handle = stream.handle
        row, borrowed = [], []
        other_streams: tuple[int, ...] = ()
        for argument in arguments[:given]:
            row.append(argument.pointer)
            if type(argument.owner) is not Block:
                borrowed.append(argument.owner)
            if argument.stream != handle and argument.stream not in other_streams:
                other_streams += (argument.stream,)
        results: tuple[DeviceArray, ...] = ()
        for shape, strides, dtype, shelf in self._results:
            block = Block(shelf if stream is DEFAULT else self._pool.shelf(handle, shelf.size), stream)
            row.append(block.pointer)
            results += (DeviceArray(shape, strides, dtype, gpu.name, block.pointer, handle, block),)
        scratch = []
        for shelf, _ in self._scratch:
            scratch.append(
                Block(shelf if stream is DEFAULT else self._pool.shelf(handle, shelf.size), stream)
            )
            row.append(scratch[-1].pointer)
        row += arguments[given:]

        api, loans = gpu.api, self._loans
        before = api.cuCtxGetCurrent()[1]
        switched = before != gpu.context
        try:
            if switched:
                check(api.cuCtxSetCurrent(gpu.context))
            with gpu.lock:
                for other in other_streams:
                    gpu.order(other, handle)
                for at, nbytes in self._zeroed:
                    check(api.cuMemsetD8Async(results[at].pointer, 0, nbytes, handle))
                for block, (shelf, zeroed) in zip(scratch, self._scratch, strict=True):
                    if zeroed:
                        check(api.cuMemsetD8Async(block.pointer, 0, shelf.size, handle))
                try:
                    self._pack(*row)
                    for function, gx, gy, gz, bx, by, bz, shared, table, config in self._launches:
                        if config:
                            config.hStream = handle
                            check(api.cuLaunchKernelEx(config, function, table, 0))
                            continue
                        reply = api.cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, handle, table, 0)
                        if reply != self._success:
                            check(reply)
                finally:  # Even after Ctrl-C, a kernel that was queued will run.
                    for other in other_streams:
                        gpu.order(handle, other)
                    if borrowed != loans.unfenced or loans.fenced or stream is not DEFAULT:
                        loans.note_launch(borrowed, handle)
        finally:
            if switched and before is not None:
                api.cuCtxSetCurrent(before)
        return results
