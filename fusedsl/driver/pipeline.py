"""The way of a call, in order: look up, trace, plan, compile, run.

A `Driver` belongs to one function. It replays the function's tree of traces, and runs the body where that
stops. An executor serves one run of the body, and takes each program that it records from there.
Subclasses of it describe programs, or hand them to Dask.
"""

from __future__ import annotations

import functools
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.backends import backend_for
from fusedsl.driver import plain
from fusedsl.driver.caches import Caches, Entry, signatures_of
from fusedsl.driver.copies import private_copy, staged, staging_for
from fusedsl.driver.lookups import Lookup
from fusedsl.driver.loops import LoopRunner
from fusedsl.driver.options import Options
from fusedsl.driver.runner import Runner
from fusedsl.driver.templates import SizedPlan, Templates
from fusedsl.driver.trees import Tree
from fusedsl.driver.tuning.autotune import tuning_runner, with_winners
from fusedsl.errors import FusionError, warn_once
from fusedsl.graph.program import Program
from fusedsl.graph.symbolic import Expr
from fusedsl.runtime.arrays import Spec
from fusedsl.runtime.deferred import Deferrer
from fusedsl.runtime.kinds import ResultKinds
from fusedsl.support.keys import exact_key
from fusedsl.tracing.bytecode.outlining import Loop
from fusedsl.tracing.bytecode.rewriter import IS_KNOWN_VERSION
from fusedsl.tracing.capture.body import RunPlain, body_of, joined, run_body
from fusedsl.tracing.effort import SEARCH_COST, Effort
from fusedsl.tracing.gradients.autograd import Recorded
from fusedsl.tracing.replay.steps import MISS, Miss
from fusedsl.tracing.replay.tree import Handback, Stop, resumed
from fusedsl.tracing.session import Break, Surroundings, untraced

_log = logging.getLogger("fusedsl")
_warned_about: set[str] = set()

ALLOWANCE = 150_000_000  # for a function's misses, as `Tree` counts them
_UNFINISHED = frozenset([Miss, Stop, Handback, RunPlain, Recorded])
_NOT_FUNCTIONS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# Gives the executor to start again with, once this one has met an array that it cannot serve.
Adapter = Callable[["KernelExecutor", Any], "KernelExecutor | None"]


class Driver:
    def __init__(
        self, function: Callable[..., Any], options: Options, adapter: Adapter | None = None
    ) -> None:
        self.function, self.options, self.adapter = function, options, adapter
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.caches = Caches(options)

    # Look up

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caches = self.caches
        tree = caches.trees.get((len(args), *kwargs) if kwargs else len(args)) or self.tree_for(args, kwargs)
        registers = (*args, *kwargs.values()) if kwargs else args
        if tree.pause and tree.is_paused_for(registers):
            tree.pause -= 1
            caches.last_miss = f"the function runs plain: {tree.why_plain}"
            return self.function(*args, **kwargs)
        caches.calls += 1
        tree.runs += 1
        outcome = children[0].run(registers) if (children := tree.root.children) else MISS
        if type(outcome) not in _UNFINISHED:
            return outcome
        if outcome is MISS:  # of the trace that served last
            outcome = tree.root.follow(registers, children[0] if children else None)
        return self._concluded(tree, outcome, args, kwargs)

    def _concluded(self, tree: Tree, outcome: Any, args: Any, kwargs: Any) -> Any:
        if type(outcome := resumed(outcome)) is Stop:
            outcome = self.miss(tree, outcome, args, kwargs)
        if type(outcome) is RunPlain:
            return self._run_plain(outcome.reason, args, kwargs)
        return self.caches.attach(outcome) if type(outcome) is Recorded else outcome

    def tree_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
        key = (len(args), *kwargs) if kwargs else len(args)
        trees = self.caches.trees
        return trees.get(key) or trees.setdefault(
            key, Tree(body_of(self.function, len(args), tuple(kwargs)), ALLOWANCE)
        )

    # Trace

    def miss(self, tree: Tree, stop: Stop, args: Any, kwargs: Any) -> Any:
        """Serves a call that no trace could take to its end."""
        caches = self.caches
        if (gate := joined(args, kwargs)) is not None:
            caches.calls -= 1
            return gate.call(self.function, *args, **kwargs)
        if reason := self.obstacle():
            return RunPlain(reason)
        caches.note_miss(stop.why)
        arguments = stop.registers[: len(tree.body.labels)]
        caches.body_runs += 1
        _log.info("tracing %s: %s", self.name, stop.why)
        try:
            outcome = KernelExecutor(self.options, caches, self).trace(tree, stop)
        finally:
            tree.size = size if (size := tree.size_for(arguments)) < math.inf else tree.size
        if type(outcome) is RunPlain:
            caches.misses, caches.body_runs = caches.misses - 1, caches.body_runs - 1
            caches.last_miss = f"the function runs plain: {outcome.reason}"
        elif tree.effort.obstacle:
            caches.last_miss = f"the Python body runs on every call: {tree.effort.obstacle}"
            _log.info("%s: %s", self.name, caches.last_miss)
        return outcome

    def obstacle(self) -> str | None:
        """Why no call of this function is traced."""
        if self.options.is_disabled:
            return "fusion is off"
        if not IS_KNOWN_VERSION:
            message = "fusedsl does not know the bytecode of this Python, so fused functions run plain"
            warn_once("bytecode", _warned_about, message)
            return message
        flags = getattr(getattr(self.function, "__code__", None), "co_flags", 0)
        return "it is a generator or a coroutine" if flags & _NOT_FUNCTIONS else None  # its body runs later

    def _run_plain(self, reason: str, args: Any, kwargs: Any) -> Any:
        self.caches.calls -= 1
        strict = self.options.strict and not self.options.is_disabled
        return plain.run(self.function, args, kwargs, reason, overwrite, strict=strict)


class KernelExecutor:
    """Runs the programs of one run of a body as kernels."""

    keeps_effects = True
    deferrer: Deferrer | None = None
    arch: str | None = None  # of a GPU to plan for, in place of the one present

    def __init__(self, options: Options, caches: Caches, driver: Driver | None = None) -> None:
        self.options, self.caches, self.driver = options, caches, driver
        self.fastmath, self.keeps_calls = options.controls.fastmath, options.controls.can_exclude
        self.may_run_plain = not (options.strict or options.schedule)
        self.warned_about = caches.counts.warned_about
        self.segment_count = 0  # so far in this call: `schedule=` counts across graph breaks
        self.effort = Effort()
        self.long_loops: dict[Any, int] = {}
        self._tree: Tree | None = None

    def trace(self, tree: Tree, stop: Stop) -> Any:
        """Runs the body on from `stop`. The result is the call's, or says that it is to run plain."""
        self._tree = tree
        try:
            outcome = run_body(tree.body, stop, tree.history, self)
        finally:
            tree.note_trace(self.effort, stop.why, is_whole=stop.stretch is tree.root)
        return outcome.trace(tree, stop) if isinstance(outcome, KernelExecutor) else outcome

    def successor(self, array: Any) -> KernelExecutor | None:
        if type(array) is Spec:
            raise TypeError("a spec has no data: pass it to .plan(), or call with real arrays")
        return self.driver.adapter(self, array) if self.driver and self.driver.adapter else None

    def loop_runner(self, loop: Loop, names: dict[str, Any], surroundings: Surroundings) -> Any:
        options, caches, place, long_loops = self.options, self.caches, self.segment_count, self.long_loops

        def trace(tree: Tree, stop: Stop) -> Any:
            caches.note_miss(f"in the loop at {loop.location}, {stop.why}")
            executor = KernelExecutor(options, caches)
            executor.segment_count, executor.long_loops = place, long_loops
            return executor.trace(tree, stop)

        key = loop, id(names), surroundings, place if options.schedule else 0
        return caches.loops.get(key) or caches.loops.setdefault(
            key, LoopRunner(loop, names, surroundings, trace, _copy, caches.attach)
        )

    # Plan

    def plan(self, templates: Templates, inputs: Sequence[Any], place: int) -> SizedPlan:
        """`place` is the index of its first segment."""
        overrides = self.options.schedule
        plan = templates.sized(staged(templates.program, inputs), place, overrides, self.arch)
        for step in plan.template.fallbacks if self.options.strict else ():
            raise FusionError(f"strict=True, but {step.reason.text}, at {step.operation.location}")
        return with_winners(plan, overrides) if self.options.autotune else plan

    # Compile

    def compile(self, plan: SizedPlan, key: tuple[Any, ...], inputs: Sequence[Any]) -> Entry:
        """The plan, ready to launch, and cached under `key`."""
        template, counts = plan.template, self.caches.counts
        _log.debug("planned %d kernel segment(s): %s", len(plan.steps), [s.schedule for s in plan.steps])
        for step in template.fallbacks:
            _log.info("fallback at %s: %s", step.operation.location, step.reason.text)
        stage = staging_for(template.program, inputs)

        def install(runner: Runner) -> None:
            entry.run = stage(runner)

        entry = Entry(
            key, [(slot, exact_key(inputs[slot])) for slot in template.steering], len(template.segments)
        )
        entry.slots_read, entry.only_gpu = template.slots_read, template.only_gpu
        entry.is_elementwise, entry.handovers = template.is_elementwise, template.handovers
        entry.points = sum(math.prod(step.nest.geometry.extents) for step in plan.steps)
        is_tuned = not any(step.is_untuned for step in plan.steps)
        install(plan.compile(counts) if is_tuned else tuning_runner(plan, counts, install))
        self.caches.add(entry)
        return entry

    def _entry(
        self, templates: Templates, place: int, on_miss: Callable[..., None], inputs: Sequence[Any]
    ) -> Entry:
        key = templates, place if self.options.schedule else 0, signatures_of(templates.program, inputs)
        entry = next((each for each in self.caches.entries.get(key, ()) if each.is_steered_by(inputs)), None)
        if entry is None:
            entry = self.compile(self.plan(templates, inputs, place), key, inputs)
            on_miss(entry, inputs)
        entry.used = self.caches.calls
        return entry

    def plans(
        self, program: Program, inputs: list[Any], guards: dict[Expr, Any], kinds: ResultKinds
    ) -> Lookup:
        templates = self.caches.templates_for(program)
        prepare = functools.partial(
            untraced, self._entry, templates, self.segment_count, self._note_new_shapes
        )
        is_turn = self._tree and self._tree.body.surroundings  # the whole loop is on the libraries' streams
        return Lookup(
            self.caches,
            templates,
            inputs,
            guards,
            {} if is_turn else kinds,
            prepare,
            self._note_search if is_turn else None,
        )

    def _note_search(self) -> None:
        assert self._tree
        self._tree.charge(SEARCH_COST, "its shapes keep changing")

    def _note_new_shapes(self, entry: Entry, inputs: Sequence[Any]) -> None:
        self.caches.note_miss("these shapes, strides or sizes had no plan yet; the trace was reused")
        if self._tree:
            arrays, labels = entry.key[0].program.arrays, self._tree.body.labels
            # A window has the name of its array, and a later slot.
            slots = {array.name: slot for slot, array in sorted(arrays.items(), reverse=True)}
            shapes = tuple(inputs[slots[label]].shape for label in labels if label in slots)
            self._tree.note_plan(entry.segment_count, entry.points, plain.host_size(tuple(inputs)), shapes)

    # Run

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        """Runs a program that was just recorded, or that of a Dask task."""
        entry = self._entry(self.caches.templates_for(program), self.segment_count, lambda *_: None, inputs)
        self.segment_count += entry.segment_count
        self.effort.count_program(entry.segment_count, entry.handovers)
        if last and self._tree and not self._tree.body.surroundings and not self.caches.loops:
            self.options.require_segments(self.segment_count)
        return entry.run(inputs)

    # What tracing asks on the way

    def allow_break(self, event: Break) -> None:
        if self.options.strict:
            raise FusionError(f"strict=True, but the graph breaks at {event.location}: {event.cause}")

    def note_break(self, event: Break) -> None:
        _log.info("graph break at %s: %s", event.location, event.cause)
        self.segment_count += 1

    def note_host_draw(self, location: str) -> None:
        _log.info("the random numbers at %s are drawn on the host", location)

    def note_branch(self, location: str, taken: bool) -> None:
        _log.debug("the test at %s is %s", location, taken)

    def stop_short(self, reason: str) -> None:
        if self.options.strict:
            raise FusionError(f"strict=True, but {reason}")

    def overwrite(self, target: Any, values: np.ndarray[Any, Any]) -> None:
        overwrite(target, values)

    def workable(self, array: Any) -> Any:
        return array if self.keeps_effects else private_copy(array)


def overwrite(target: Any, values: np.ndarray[Any, Any]) -> None:
    """`target[...] = values`, from the host to an array with any strides, on any device."""
    _copy(target, backend_for(target.device).upload(values))


def _copy(target: Any, source: Any) -> None:
    _copier.call((target, source), {})


_copier = Driver(np.copyto, Options())
