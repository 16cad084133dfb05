"""The executors of a call on Dask arrays. They add each program to a dataflow, where others would run it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import dask
import numpy as np
from dask.array.core import Array, handle_out

from fusedsl.driver.copies import with_private_copies
from fusedsl.driver.dry_run import DryRun, NoValues
from fusedsl.driver.pipeline import Driver, KernelExecutor, overwrite
from fusedsl.driver.segments import Segment, segment_of_break
from fusedsl.errors import FusionError, warn_once
from fusedsl.graph.dtypes import is_fusable, native
from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Node
from fusedsl.graph.program import Piece, Program
from fusedsl.graph.symbolic import in_order
from fusedsl.interop.dask import devices, handover
from fusedsl.interop.dask.building import Setting, build, warn_of_host
from fusedsl.interop.dask.dataflow import Dataflow, LibraryResult
from fusedsl.interop.dask.detection import is_dask_array
from fusedsl.runtime.arrays import Spec, snapshot
from fusedsl.runtime.deferred import Deferred
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tracing.session import Break


def obstacle(array: Any) -> str | None:
    """Why a Dask array cannot be traced."""
    if not isinstance(array, Array):
        return "Dask's experimental array.query-planning is on, whose arrays are not traced"
    if any(math.isnan(extent) for extent in array.shape):
        return "a Dask array has unknown chunk sizes, which compute_chunk_sizes() would find"
    if devices.kind_of(array._meta) is None:
        return f"a Dask array with chunks of type {type(array._meta).__name__} is not traced"
    if not is_fusable(native(array.dtype)):
        return f"a Dask array of type {array.dtype} is not traced"
    return None


def _for_dask(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return snapshot(leaf)  # it may change before Dask reads it
    return devices.on_host(leaf) if is_dask_array(leaf) else leaf


class DaskExecutor(KernelExecutor):
    """Serves one call."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver.options, driver.caches, driver)
        self.deferrer = self
        self.flow = Dataflow()
        name = re.sub(r"\W", "", driver.name) or "fused"
        self.setting = Setting(self.flow, name, driver.options, self.warned_about, None)
        # By id: each Dask array, its stand-in, and the node of the values that the array itself holds.
        self._adopted: dict[int, tuple[Any, Deferred, Node]] = {}
        self.last_results: Sequence[Any] = ()
        if self.options.schedule:
            raise FusionError(
                "schedule= does not apply to Dask arrays, whose chunks may differ in shape; "
                "use autotune=True, or pass the fused function to map_blocks"
            )

    def successor(self, array: Any) -> None:
        if type(array) is Spec:
            raise TypeError("specs cannot be mixed with Dask arrays: dask.array.empty needs no data either")

    # Programs

    def plans(self, *args: Any) -> Any:
        """No trace is kept: Dask builds a new graph for each call all the same."""

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        flow, facts = self.flow, Facts(inputs)
        self.setting.default_device = program.default_device
        known: dict[Node, Node] = {}
        done = 0
        for node in program.graph.nodes:
            origin = flow.graph.recording = program.graph.origins[node.id]
            if node.op == "input":
                slot, writes = node.attr
                for piece in program.pieces[done:writes]:
                    self._finish(piece, known, inputs)
                done = max(done, writes)
                known[node] = self._node_of(inputs[slot], node.device)
                continue
            sized_by = (inputs[each.attr] for each in in_order(node.shape) if each.op == "given")
            follows_lazy = not flow.lazy.isdisjoint(known[arg] for arg in node.args)
            is_lazy, newest = not follows_lazy and Deferred in map(type, sized_by), len(flow.graph.nodes)
            made = known[node] = flow.translated(node, known, facts, is_lazy=is_lazy)
            is_new = made.id >= newest and 0 not in made.shape
            if is_new and origin and origin.call and node in origin.results:
                leaves = tuple(known[x] if type(x) is Node else facts.peek(x) for x in origin.call.leaves)
                call = origin.call._replace(leaves=leaves)
                flow.calls[made] = LibraryResult(origin, call, origin.results.index(node))
        flow.graph.recording = None
        for piece in program.pieces[done:]:
            self.last_results = self._finish(piece, known, inputs, piece is program.pieces[-1])
        return self.last_results

    def _node_of(self, array: Any, device: str | None) -> Node:
        if type(array) is Deferred:
            return array.node
        copy = snapshot(array)  # it may change before Dask reads it
        return self.flow.input(copy, native(array.dtype), device)

    def _finish(
        self, piece: Piece, known: dict[Node, Node], inputs: list[Any], has_results: bool = False
    ) -> list[Any]:
        """Carry out the writes, and compute at once all that no Dask array has a part in."""
        flow, setting = self.flow, self.setting
        results = [(known[node], order) for node, order in piece.results if has_results]
        own = {  # each needs memory of its own, in the order that its views expect
            at: flow.graph.copy(node) for at, (node, _) in enumerate(results) if node not in flow.lazy
        }
        checks = [known[node] for node in piece.checks if known[node] not in flow.lazy]
        stores = {slot: known[node] for slot, node in piece.writes if type(inputs[slot]) is not Deferred}
        waited_for = [node for node in stores.values() if node in flow.from_dask]
        if waited_for and self.options.strict:
            raise FusionError(f"strict=True, but {setting.name} stores Dask's values in an array in memory")
        eager = [*own.values(), *checks, *(node for node in stores.values() if node not in flow.from_dask)]
        orders = {node: results[at][1] for at, node in own.items()}
        made = dict(zip(eager, build(setting, eager, (), orders), strict=True))
        made |= {node: self._values(node) for node in waited_for}
        for slot, node in piece.writes:
            target = inputs[slot]
            if slot not in stores:
                target.node = self.flow.made_lazy(known[node], target.device)
            else:
                store = np.copyto if type(target) is np.ndarray else overwrite
                store(target, devices.placed(made[stores[slot]], "cpu"))
        return [
            made[own[at]] if at in own else Deferred(self, node, setting.device(node))
            for at, (node, _) in enumerate(results)
        ]

    def _values(self, node: Node) -> np.ndarray[Any, Any]:
        (lazy,) = build(self.setting, [node], self.flow.lazy)
        return np.array(devices.placed(lazy.compute(), "cpu"), node.dtype)

    # What a trace asks of a Deferrer

    def is_lazy(self, leaf: Any) -> bool:
        return is_dask_array(leaf)

    def obstacle(self, array: Any) -> str | None:
        return obstacle(array)

    def has_attribute(self, name: str) -> bool:
        return hasattr(Array, name)

    def adopted(self, leaf: Any) -> Any:
        if not is_dask_array(leaf) or obstacle(leaf):
            return leaf
        _, deferred, node = self._adopted.get(id(leaf), (None, None, None))
        if not node or self.flow.arrays[node.attr].name != leaf.name:
            device = devices.device_of(leaf._meta)
            if device != "cpu":
                self.setting.default_device, self.setting.gpu_kind = device, str(devices.kind_of(leaf._meta))
            node = self.flow.input(leaf.copy(), native(leaf.dtype), device)
            deferred = Deferred(self, node, device)
            self._adopted[id(leaf)] = leaf, deferred, node
        return deferred

    def measured(self, lazy: Any) -> Deferred:
        sized = lazy.copy().compute_chunk_sizes() if math.isnan(lazy.size) else lazy
        if reason := obstacle(sized):
            raise FusionError(f"{self.setting.name} needs the shape or values of an array, but {reason}")
        deferred: Deferred = self.adopted(sized)
        return deferred

    def viewed(self, array: Deferred, steps: Sequence[Any]) -> Deferred:
        node = array.node
        for op, attr, shape, dtype in steps:
            node = self.flow.add(op, [node], tuple(map(int, shape)), dtype, attr, node.device)
        return Deferred(self, node, array.device)

    def computed(self, array: Deferred) -> np.ndarray[Any, Any]:
        return self._values(array.node)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        device = max((x.device for x in leaves_of((args, kwargs)) if type(x) is Deferred), default="cpu")
        warn_of_host(self.setting, getattr(function, "__name__", "a call"), device)
        args, kwargs = map_leaves(_for_dask, self._built((args, kwargs)))
        if handover.needs_numpy(function, args, kwargs):
            return self._by_numpy(function, args, kwargs)
        result, kind = handover.on_dask(function, args, kwargs), self.setting.kind(device)
        return map_leaves(lambda leaf: devices.off_host(leaf, kind) if is_dask_array(leaf) else leaf, result)

    def _by_numpy(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = function.__name__
        message = f"dask.array cannot run {name} as NumPy does, so its operands are computed at once, whole"
        warn_once(name, self.warned_about, message)
        values = iter(dask.compute(*filter(is_dask_array, leaves_of((args, kwargs)))))
        args, kwargs = map_leaves(lambda leaf: next(values) if is_dask_array(leaf) else leaf, (args, kwargs))
        return function(*args, **kwargs)

    def delivered(self, tree: Any) -> Any:
        """Arguments that were written get their new graphs too, as after Dask's own `x[...] = y`."""
        written = [entry for entry in self._adopted.values() if entry[1].node is not entry[2]]
        tree, contents = self._built((tree, [deferred for _, deferred, _ in written]))
        for (array, _, _), new in zip(written, contents, strict=True):
            self._overwrite(array, new)
            del self._adopted[id(array)]
        return tree

    def _overwrite(self, array: Any, new: Any) -> None:
        handle_out(array, new.astype(array.dtype))

    def _built(self, tree: Any) -> Any:
        deferred = {id(leaf): leaf for leaf in leaves_of(tree) if type(leaf) is Deferred}
        nodes = [self.flow.made_lazy(each.node, each.device) for each in deferred.values()]
        built = zip(deferred, build(self.setting, nodes, self.flow.lazy), strict=True)
        arrays = {key: array.copy() for key, array in built}  # separate objects, for Dask assigns in place
        return map_leaves(lambda leaf: arrays.get(id(leaf), leaf), tree)


class DaskDryRun(DaskExecutor, DryRun):
    """Serves one `plan`. It builds the Dask arrays, and stops where their values would be needed."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        self.setting.segments = self.segments
        self._breaks: list[Segment] = []

    def describe(self, args: Any, kwargs: Any) -> DryRun:
        super().describe(args, kwargs)
        self._list_breaks()
        if self.is_complete:
            self.delivered(self.last_results)
        return self

    def note_break(self, event: Break) -> None:
        self._breaks.append(segment_of_break(event))

    def _list_breaks(self) -> None:
        """A break follows the work that it needs, which is built only after the break is noted."""
        self.segments += self._breaks
        self._breaks = []

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = super().call(function, args, kwargs)
        self._list_breaks()
        return result

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        self._list_breaks()
        return super().run(program, with_private_copies(inputs, program.written if last else ()), last=last)

    def _values(self, node: Node) -> np.ndarray[Any, Any]:
        build(self.setting, [node], self.flow.lazy)
        raise NoValues

    def measured(self, lazy: Any) -> Deferred:
        raise NoValues

    def _by_numpy(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NoValues

    def _overwrite(self, array: Any, new: Any) -> None:
        pass
