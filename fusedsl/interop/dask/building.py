"""Turns nodes of a dataflow into arrays: Dask's for the lazy ones, and real ones for the others."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.layers import ArraySliceDep

from fusedsl.backends.library import call_on
from fusedsl.driver.dry_run import DryRun
from fusedsl.driver.options import Options
from fusedsl.driver.segments import Segment
from fusedsl.errors import FusionError, warn_once
from fusedsl.graph.node import Node
from fusedsl.graph.views import Order
from fusedsl.interop.dask import chunking, devices, handover
from fusedsl.interop.dask.dataflow import Dataflow
from fusedsl.interop.dask.detection import is_dask_array
from fusedsl.interop.dask.recipe import LoadedRecipe, Recipe, Task, in_chunk, loaded, only_block
from fusedsl.interop.dask.recipe_writer import Writer
from fusedsl.interop.dask.stages import Grid, Part, Partition, Stage
from fusedsl.interop.dask.states import Reduction, Tree
from fusedsl.runtime.arrays import spec
from fusedsl.support.trees import leaves_of

STATES_IN_A_MERGE = 8


@dataclasses.dataclass
class Setting:
    """What all the builds of one call share."""

    flow: Dataflow
    name: str
    options: Options
    warned_about: set[str]
    segments: list[Segment] | None  # what has been built, if a plan is wanted
    default_device: str = "cpu"
    gpu_kind: str = "fusedsl"

    def device(self, node: Node) -> str:
        return node.device or self.default_device

    def kind(self, device: str) -> str:
        return "numpy" if device == "cpu" else self.gpu_kind

    @property
    def task_options(self) -> dict[str, Any]:
        """Those that matter inside a task."""
        controls, options = self.options.controls, self.options
        return {
            "fastmath": controls.fastmath,
            "max_segment_size": controls.max_segment_size,
            "autotune": options.autotune,
            "cache_size": options.cache_size,
        }


def build(
    setting: Setting,
    wanted: Sequence[Node],
    lazy: Container[Node],
    orders: Mapping[Node, Order] | None = None,
) -> list[Any]:
    built = _Arrays(setting, Partition(setting.flow, wanted, setting.options.controls, lazy), orders or {})
    return [built.array(node) for node in wanted]


class _Arrays:
    def __init__(self, setting: Setting, partition: Partition, orders: Mapping[Node, Order]) -> None:
        self.setting, self.flow, self.partition, self.orders = setting, setting.flow, partition, orders
        self._arrays: dict[Node, Any] = {}
        for step in partition.steps:
            self._stage(step) if isinstance(step, Stage) else self._hand_over(step)

    def array(self, node: Node) -> Any:
        return self.flow.arrays[node.attr] if node.op == "input" else self._arrays[node]

    def _chunked(self, node: Node, chunks: chunking.Chunks | None = None) -> Any:
        array = self.array(node)
        if not is_dask_array(array):
            meta = devices.meta_of("numpy" if array.device == "cpu" else "fusedsl", array.ndim, array.dtype)
            return da.from_array(array, chunks or -1, asarray=False, meta=meta)
        if not array.size:
            kind = devices.kind_of(array._meta) or "numpy"
            chunks = chunks or chunking.without_empty_chunks(array.chunks)
            return devices.off_host(da.zeros(array.shape, dtype=node.dtype, chunks=chunks), kind)
        for axis, cuts in enumerate(array.chunks):
            if 0 in cuts:
                array = array.blocks[(slice(None),) * axis + ([at for at, n in enumerate(cuts) if n],)]
        return array if chunks in (None, array.chunks) else array.rechunk(chunks)

    # Stages

    def _stage(self, stage: Stage) -> None:
        setting = self.setting
        arrays = {node: self.array(node) for node, _ in stage.leaves}
        homes = {n: devices.device_of(x._meta) if is_dask_array(x) else x.device for n, x in arrays.items()}
        writer = Writer(self.partition, stage, homes)
        node = (stage.results or stage.partials)[0].node
        device = setting.device(node) if stage.is_lazy else node.device or "cpu"
        recipe = writer.recipe(self.orders, device, setting.task_options)
        is_single = len(stage.results) == 1 and not stage.partials
        task = Task(recipe, writer.numbers, setting.kind(device), is_single)
        if setting.segments is not None:
            setting.segments += self._segments(stage, recipe, writer.numbers, device)
        if not stage.is_lazy:
            made = loaded(task.pickled).run([arrays[node] for node, _ in stage.leaves], (), writer.numbers)
            self._arrays |= zip((node for node, _ in stage.results), made, strict=True)
            return
        arguments: list[Any] = [ArraySliceDep(stage.grid), _grid_index(stage.grid)] if stage.grid else []
        for part in stage.leaves:
            arguments += [self._chunked(part.node, _chunks(part, stage.grid)), _index(part)]
        if is_single:
            self._blockwise(task, stage.results[0], stage.grid, arguments)
            return
        # Its blocks are tuples. It keeps its operands' whole axes, or Dask would not merge their layers in.
        wholes = sorted({name for part in stage.leaves for name in _index(part)} - {*_grid_index(stage.grid)})
        index = (*_grid_index(stage.grid), *wholes)
        tuples = da.blockwise(
            task, index, *arguments, token=setting.name, meta=np.empty((0,) * len(index)), align_arrays=False
        )
        for at, part in enumerate(stage.results):
            self._blockwise(_pick, part, stage.grid, [tuples, index, at, None])
        families: defaultdict[tuple[int, ...], list[tuple[Part, Reduction]]] = defaultdict(list)
        for (node, axes), reduction in zip(stage.partials, writer.reductions, strict=True):
            kept = tuple(axis for at, axis in enumerate(axes) if at not in node.attr)
            across = tuple(axis for axis in range(len(index)) if axis not in kept)
            families[across].append((Part(node, kept), reduction))
        for across, members in families.items():
            tree = Tree([reduction for _, reduction in members], setting.kind(device))
            merged = self._merged(tuples, across, tree)
            rest = tuple(name for axis, name in enumerate(index) if axis not in across)
            for at, (part, _) in enumerate(members):
                self._blockwise(_pick, part, stage.grid, [merged, rest, at, None])

    def _merged(self, tuples: Any, across: tuple[int, ...], tree: Tree) -> Any:
        cut = sum(tuples.numblocks[axis] > 1 for axis in across)
        return da.reduction(
            tuples,
            tree.chunk,
            tree.aggregate,
            across,
            combine=tree.combine,
            dtype=tuples.dtype,
            split_every=dict.fromkeys(across, max(2, round(STATES_IN_A_MERGE ** (1 / cut)))),
            name=f"{self.setting.name}-merge",
            concatenate=False,
            meta=np.empty((0,) * (tuples.ndim - len(across))),
        )

    def _blockwise(self, function: Any, part: Part, grid: Grid, arguments: list[Any]) -> None:
        node, index, setting = part.node, _index(part), self.setting
        given = {name for names in arguments[1::2] for name in names or ()}
        chunks = dict(zip(index, _chunks(part, grid), strict=True))
        self._arrays[node] = da.blockwise(
            function,
            index,
            *arguments,
            new_axes={name: cuts for name, cuts in chunks.items() if name not in given},
            adjust_chunks=chunks,
            token=setting.name + "-pick" * (function is _pick),
            meta=devices.meta_of(setting.kind(setting.device(node)), len(index), node.dtype),
            align_arrays=False,
        )

    def _segments(self, stage: Stage, recipe: Recipe, numbers: Sequence[Any], device: str) -> list[Segment]:
        """Those of the first chunk's task."""
        worker, lengths = LoadedRecipe(recipe), [cuts[0] for cuts in stage.grid]
        gpu = device if device != "cpu" else "cuda:0"
        specs = [
            spec(
                in_chunk(step.shape, lengths),
                step.dtype,
                gpu if step.attr[1] == "cuda" else "cpu",
            )
            for step in worker.inputs
        ]
        dry_run = DryRun(worker.options, worker.caches)
        dry_run.arch = next((each.arch for each in specs if each.arch), None)
        dry_run.run(worker.program(gpu), [*specs, *lengths, *[0] * len(lengths), *numbers], last=True)
        if dry_run.segments and self.setting.segments:
            dry_run.segments[0] = dataclasses.replace(dry_run.segments[0], reason=self._why_apart(stage))
        return dry_run.segments

    def _why_apart(self, stage: Stage) -> str:
        leaves = {node for node, _ in stage.leaves}
        if leaves & self.partition.merged:
            return "it reads a reduction across chunks, whose partial states are merged in a tree first"
        if leaves & self.partition.handed:
            return "it follows an op that is not fused"
        return "its tasks work on other chunks than those before, or read what those have stored"

    # The rest

    def _hand_over(self, node: Node) -> None:
        setting, call = self.setting, self.partition.call_of(node)
        operation = call.operation if call else self.flow.graph.origins[node.id]
        name, location = (operation.name, operation.location) if operation else (node.op, "")
        if not call:
            reason = f"{name} reaches across chunks, so dask.array runs it"
        else:
            reason = self.partition.excluded.get(call.operation) or f"{name} has no fusion rule"
        if setting.options.strict:
            raise FusionError(f"strict=True, but {reason}" + f", at {location}" * bool(location))
        device = setting.device(node)
        if setting.segments is not None:
            indices, has_rule = (operation.index,) if operation else (), node.op != "library"
            ops = (name,) * len(indices)
            setting.segments.append(
                Segment("fallback", ops, indices, device, reason, location, _has_rule=has_rule)
            )
        operands = self.partition.operands(node)
        if node not in self.partition.lazy:
            assert call
            args, kwargs = handover.Application(call).arguments([self.array(each) for each in operands])
            results = call_on(
                node.device or "cpu", call.call.function, args, kwargs, name, setting.warned_about
            )
            result = leaves_of(results)[call.position]
            self._arrays[node] = (
                np.asarray(result) if isinstance(result, np.generic | int | float) else result
            )
            return
        arrays = [self._operand(node, at, each) for at, each in enumerate(operands)]
        warn_of_host(setting, name, device)
        self._arrays[node] = devices.off_host(handover.handed(node, call, arrays), setting.kind(device))

    def _operand(self, node: Node, position: int, operand: Node) -> Any:
        is_index = node.op == "gather" and position > 0 and not self.partition.call_of(node)
        if is_index and operand not in self.flow.from_dask:  # Dask does far better with indices that it knows
            (known,) = build(dataclasses.replace(self.setting, segments=None), [operand], ())
            return devices.placed(known, "cpu")
        lazy = devices.on_host(self._chunked(operand))
        lazy = lazy if lazy.dtype == operand.dtype else lazy.astype(operand.dtype)
        return (
            devices.off_host(lazy, "cupy") if self.setting.kind(self.setting.device(node)) == "cupy" else lazy
        )


def warn_of_host(setting: Setting, name: str, device: str) -> None:
    if setting.kind(device) == "fusedsl" and setting.segments is None:
        message = f"dask.array cannot run {name} on DeviceArrays, so its chunks go by way of the host"
        warn_once(name, setting.warned_about, message)


def _pick(results: Any, at: int) -> Any:
    return only_block(results)[at]


def _grid_index(grid: Grid) -> tuple[str, ...]:
    return tuple(f"cut{axis}" for axis in range(len(grid)))


def _index(part: Part) -> tuple[str, ...]:
    """Whole axes have one block, so any two can share a name."""
    wholes = iter(reversed(range(part.axes.count(None))))
    return tuple(f"whole{next(wholes)}" if axis is None else f"cut{axis}" for axis in part.axes)


def _chunks(part: Part, grid: Grid) -> chunking.Chunks:
    own = zip(part.axes, chunking.whole(part.node.shape), strict=True)
    return tuple(cuts if axis is None else grid[axis] for axis, cuts in own)
