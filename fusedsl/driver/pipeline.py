"""The way of a call, in order: look up, trace, plan, compile, run.

A `Driver` belongs to one function, and takes a call as far as a trace. An executor serves one call, and
takes each program of that trace from there. Subclasses of it describe programs, or hand them to Dask.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.driver import plain
from fusedsl.driver.caches import Caches, Entry, KnownTrace
from fusedsl.driver.calls import Call
from fusedsl.driver.copies import private_copy, staged, staging_for
from fusedsl.driver.misses import explain_miss
from fusedsl.driver.options import Options
from fusedsl.driver.runner import Runner
from fusedsl.driver.shortcuts import shortcut_to
from fusedsl.driver.templates import SizedPlan, Templates
from fusedsl.driver.tuning.autotune import tuning_runner, with_winners
from fusedsl.errors import FusionError
from fusedsl.graph.program import Program
from fusedsl.runtime.arrays import Spec, signature_of
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.deferred import Deferrer
from fusedsl.runtime.kinds import with_streams_of
from fusedsl.tracing.body import Finished, run_body
from fusedsl.tracing.session import Break, active
from fusedsl.tracing.trace import Trace

_log = logging.getLogger("fusedsl")

# Gives the executor for a call on another library's arrays, or None where kernels serve.
Adapter = Callable[["Driver", Call], "KernelExecutor | None"]


class Driver:
    def __init__(
        self, function: Callable[..., Any], options: Options, adapter: Adapter | None = None
    ) -> None:
        self.function, self.options, self._adapter = function, options, adapter
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._is_generator = inspect.isgeneratorfunction(function)  # its body runs after the call
        self._made_in = active.get()  # a traced body, whose stand-ins this function may have captured
        self.caches = Caches(options)

    # Look up

    def call(self, args: Any, kwargs: Any) -> Any:
        call, caches = Call(args, kwargs), self.caches
        leaves, inputs = call.leaves, call.inputs
        for entry in caches.entries.get(call.key, ()):
            trace: Trace = entry.trace  # type: ignore[assignment]
            if trace.admit(inputs) is None and entry.is_steered_by(inputs):
                caches.hits += 1
                entry.used = caches.clock()
                if call.structure is None:
                    caches.shortcut = entry.shortcut = entry.shortcut or shortcut_to(entry, caches, args)
                return trace.make_outputs(leaves, inputs, entry.run(inputs))
            del inputs[len(leaves) :]
        return self.miss(call)

    def miss(self, call: Call) -> Any:
        """Serves a call for which no plan is ready."""
        function, options, caches = self.function, self.options, self.caches
        if Spec in map(type, call.leaves):
            raise TypeError("a spec has no data: pass it to .plan(), or call with real arrays")
        if self._made_in and self._made_in is active.get() and DeviceArray not in map(type, call.inputs):
            return function(*call.args, **call.kwargs)  # as part of that trace
        if options.is_disabled:
            return plain.run(function, call, "fusion is off", overwrite, strict=False)
        executor = (self._adapter and self._adapter(self, call)) or KernelExecutor(options, caches)
        if obstacle := self.obstacle(call, executor):
            return plain.run(function, call, obstacle, overwrite, strict=options.strict)
        known = caches.known_trace(call)
        if known is None:
            caches.note_miss(explain_miss(caches.traces, call))
            _log.info("tracing %s: %s", self.name, caches.last_miss)
        elif executor.deferrer:  # lazy arrays get no plan, so the trace is all that there is to find
            caches.hits += 1
        else:
            caches.note_miss("these shapes, strides or sizes had no plan yet; the trace was reused")
        found = known or self.trace(call, executor)
        if isinstance(found, Finished):
            caches.last_miss = f"the Python body runs on every call: {found.obstacle}"
            _log.info("%s: %s", self.name, caches.last_miss)
            return found.result
        return executor.replay(found, call)

    # Trace

    def obstacle(self, call: Call, executor: KernelExecutor) -> str | None:
        """Why this call cannot be traced."""
        return "it is a generator" if self._is_generator else executor.admit(self.function, call)

    def trace(self, call: Call, executor: KernelExecutor) -> KnownTrace | Finished:
        """Runs the body. If later calls cannot skip it, `executor` has done all its work on the way."""
        caches, key, structure = executor.caches, call.trace_key(), call.whole_structure()
        caches.body_runs += 1
        arguments = call.args, call.kwargs
        outcome = run_body(self.function, arguments, structure, call.leaves, call.inputs, executor)
        return outcome if isinstance(outcome, Finished) else caches.add_trace(key, outcome)


class KernelExecutor:
    """Runs the programs of one call as kernels."""

    keeps_effects = True
    deferrer: Deferrer | None = None
    arch: str | None = None  # of a GPU to plan for, in place of the one present

    def __init__(self, options: Options, caches: Caches) -> None:
        self.options, self.caches, self.literals = options, caches, caches.literals
        self.fastmath, self.keeps_calls = options.controls.fastmath, options.controls.can_exclude
        self.warned_about = caches.counts.warned_about
        self.segment_count = 0  # so far in this call: `schedule=` counts across graph breaks

    # Plan

    def plan(self, templates: Templates, inputs: Sequence[Any]) -> SizedPlan:
        overrides = self.options.schedule
        plan = templates.sized(staged(templates.program, inputs), self.segment_count, overrides, self.arch)
        for step in plan.template.fallbacks if self.options.strict else ():
            raise FusionError(f"strict=True, but {step.reason.text}, at {step.operation.location}")
        return with_winners(plan, overrides) if self.options.autotune else plan

    # Compile

    def compile(self, plan: SizedPlan, key: Hashable, inputs: Sequence[Any], trace: Trace | None) -> Entry:
        """The plan, ready to launch, and cached under `key`."""
        template, counts = plan.template, self.caches.counts
        _log.debug("planned %d kernel segment(s): %s", len(plan.steps), [s.schedule for s in plan.steps])
        for step in template.fallbacks:
            _log.info("fallback at %s: %s", step.operation.location, step.reason.text)
        stage, kinds = staging_for(template.program, inputs), trace.kinds if trace else {}

        def install(runner: Runner) -> None:
            entry.run = with_streams_of(kinds, stage(runner))

        entry = Entry(key, template, inputs, trace)
        is_tuned = not any(step.is_untuned for step in plan.steps)
        install(plan.compile(counts) if is_tuned else tuning_runner(plan, counts, install))
        self.caches.add(entry)
        return entry

    # Run

    def replay(self, known: KnownTrace, call: Call) -> Any:
        """Does what a trace recorded, and leaves an entry by which the next such call goes straight there."""
        plan = self.plan(known.templates, call.inputs)
        self.options.require_segments(len(plan.template.segments))
        entry = self.compile(plan, call.key, call.inputs, known.trace)
        return known.trace.make_outputs(call.leaves, call.inputs, entry.run(call.inputs))

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        """Runs a program that no kept trace leads to: one up to a graph break, or that of a Dask task."""
        templates = self.caches.templates_for(program)
        place = self.segment_count if self.options.schedule else 0
        key = templates, place, *(signature_of(inputs[slot]) for slot in program.arrays)
        found = (entry for entry in self.caches.entries.get(key, ()) if entry.is_steered_by(inputs))
        entry = next(found, None) or self.compile(self.plan(templates, inputs), key, inputs, None)
        entry.used = self.caches.clock()
        self.segment_count += entry.segment_count
        return entry.run(inputs)

    # What tracing asks on the way

    def admit(self, function: Callable[..., Any], call: Call) -> str | None:
        """Makes `call.inputs` fit to be traced, or says why they cannot be."""
        return plain.obstacle(call.inputs)

    def allow_break(self, event: Break) -> None:
        if self.options.strict:
            raise FusionError(f"strict=True, but the graph breaks at {event.location}: {event.cause}")

    def note_break(self, event: Break) -> None:
        _log.info("graph break at %s: %s", event.location, event.cause)
        self.segment_count += 1

    def workable(self, array: Any) -> Any:
        return array if self.keeps_effects else private_copy(array)


def overwrite(target: Any, values: np.ndarray[Any, Any]) -> None:
    """`target[...] = values`, from the host to an array with any strides, on any device."""
    Driver(np.copyto, Options()).call((target, backend_for(target.device).upload(values)), {})
