"""The way of a call, or a plan, that has Dask arrays among its arguments."""

from __future__ import annotations

import re
from typing import Any

from fusedsl import plain
from fusedsl.chunked import is_dask_array
from fusedsl.chunked.host import Deferring, Describing, obstacle
from fusedsl.chunked.reach import use_of_dask
from fusedsl.errors import FusionError
from fusedsl.function import FusedFunction
from fusedsl.hosts import NoValues, plan_observer
from fusedsl.plan import Plan
from fusedsl.runtime.arrays import Spec
from fusedsl.tracing.arguments import converted, flatten_call
from fusedsl.tracing.body import Finished
from fusedsl.tracing.session import active


class _Call:
    def __init__(self, fused: FusedFunction[..., Any], args: Any, kwargs: Any, kind: type[Deferring]) -> None:
        self.fused, self.args, self.kwargs = fused, args, kwargs
        self.name = getattr(fused, "__name__", type(fused.__wrapped__).__name__)
        if fused._options.schedule:
            raise FusionError(
                "schedule= does not apply to Dask arrays, whose chunks may differ in shape; "
                "use autotune=True, or pass the fused function to map_blocks"
            )
        self.host = kind(re.sub(r"\W", "", self.name) or "fused", fused._options, fused._caches)
        self.leaves: list[Any] = []
        self.structure = flatten_call(args, kwargs, self.leaves)
        self.inputs = [converted(self.host.adopted(leaf))[0] for leaf in self.leaves]
        reasons = (obstacle(leaf) for leaf in self.inputs if is_dask_array(leaf))
        self.obstacle = (
            next(reasons, None) or plain.obstacle(self.inputs) or use_of_dask(fused.__wrapped__, self.leaves)
        )

    def result(self) -> Any:
        """With Deferreds in it, unless it is a Finished."""
        found = self.fused._traced(
            self.args, self.kwargs, self.structure, self.leaves, self.inputs, self.host
        )
        if isinstance(found, Finished):
            return found
        trace, _ = found
        return trace.make_outputs(
            self.leaves, self.inputs, self.host.run(trace.program, self.inputs, last=True)
        )


def call(fused: FusedFunction[..., Any], args: Any, kwargs: Any) -> Any:
    work = _Call(fused, args, kwargs, Deferring)
    if work.obstacle:
        if fused._options.strict and active.get() is None:
            raise FusionError(f"strict=True for {work.name}, but {work.obstacle}")
        return plain.run(fused.__wrapped__, args, kwargs, strict=False)
    caches, last_miss = fused._caches, fused.last_miss
    body_runs = caches.body_runs
    result = work.result()
    if caches.body_runs == body_runs:
        caches.hits, fused.last_miss = caches.hits + 1, last_miss
    else:
        caches.misses += 1
    if isinstance(result, Finished):
        fused.last_miss = f"the Python body runs on every call: {result.obstacle}"
        return result.result
    return work.host.delivered(result)


def plan(fused: FusedFunction[..., Any], args: Any, kwargs: Any) -> Plan:
    if plan_observer.get():
        raise TypeError("explore times one chunk's kernels: pass it a chunk, such as x.blocks[0].compute()")
    work = _Call(fused, args, kwargs, Describing)
    if Spec in map(type, work.leaves):
        raise TypeError("specs cannot be mixed with Dask arrays: dask.array.empty needs no data either")
    if work.obstacle:
        return plain.plan(work.name, work.obstacle)
    host = work.host
    assert isinstance(host, Describing)
    try:
        result = work.result()
    except NoValues:
        host.list_breaks()
        return Plan(work.name, host.segments, complete=False, reruns_body="it needs Dask's values")
    host.list_breaks()
    reruns = result.obstacle if isinstance(result, Finished) else None
    host.delivered(host.last_results if reruns else result)
    return Plan(work.name, host.segments, reruns_body=reruns)
