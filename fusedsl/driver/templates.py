"""A program's plans: a template for each family of shapes, which one call's sizes fill in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusedsl.backends import backend_for
from fusedsl.backends.interface import Backend, Schedule
from fusedsl.backends.library import library_launch
from fusedsl.driver.runner import Runner, RunnerSource
from fusedsl.errors import FusionError
from fusedsl.graph.facts import Facts
from fusedsl.graph.node import MOVES
from fusedsl.graph.program import Program
from fusedsl.graph.source import Source, tuple_of
from fusedsl.graph.symbolic import Expr, in_order
from fusedsl.runtime.arrays import Spec, alignment_of, is_part
from fusedsl.runtime.launching import Allocation, CompileCounts, Launch
from fusedsl.schedule.fusion.controls import Controls
from fusedsl.schedule.fusion.planner import plan_program
from fusedsl.schedule.fusion.steps import KernelStep, LibraryStep, Operand, memories_made
from fusedsl.schedule.loops.geometry import ordered, simplified_geometry
from fusedsl.schedule.loops.lowering import element_of
from fusedsl.schedule.loops.nest import Nest

MAX_TEMPLATES = 16


class Scheduled(NamedTuple):
    """A kernel step at one call's sizes."""

    segment: int  # its index in the call's whole plan
    step: KernelStep
    backend: Backend
    nest: Nest
    schedule: Schedule
    results: list[Allocation]
    is_untuned: bool = False  # `autotune` has yet to time it

    def prepare(self, schedule: Schedule, counts: CompileCounts) -> Launch:
        return self.backend.prepare(self.nest, schedule, self.results, counts)


class SizedPlan(NamedTuple):
    """A template at one call's sizes, with a schedule for each kernel step."""

    template: Template
    steps: list[Scheduled]
    fixed: tuple[Any, ...]  # the sizes that the other steps need

    def compile(self, counts: CompileCounts) -> Runner:
        return self.runner([step.prepare(step.schedule, counts) for step in self.steps], counts)

    def runner(self, launches: list[Launch], counts: CompileCounts) -> Runner:
        """`launches` has one for each kernel step."""
        kernels, steps = iter(launches), self.template.segments
        calls = [
            next(kernels) if isinstance(step, KernelStep) else library_launch(step, counts.warned_about)
            for step in steps
        ]
        return self.template.runner.make(
            map(counts.probe, steps, calls) if counts.probe else calls, self.fixed
        )


class Template:
    """A planned program, good for every call that passes the planner's guards."""

    def __init__(self, program: Program, given: Sequence[Any], controls: Controls) -> None:
        facts = Facts(given)
        self.program = program
        try:
            steps, results = plan_program(program, facts, controls)
        finally:
            facts.forget_inputs()
        self.segments = [step for step in steps if isinstance(step, KernelStep | LibraryStep)]
        self.fallbacks = [step for step in steps if isinstance(step, LibraryStep)]
        operands = (leaf for step in self.fallbacks for leaf in step.leaves if type(leaf) is Operand)
        self.handovers = len(self.fallbacks) + sum(each.node.op == "view" for each in operands)
        self.runner = RunnerSource(program, steps, results)
        self._results = results
        self._unaligned = {m for step in self.fallbacks if step.device == "cpu" for m in memories_made(step)}
        source = Source("given")
        source.require(facts.guards)
        sizes = [_sizes(step, source) for step in steps if isinstance(step, KernelStep)]
        fixed = source.numbers(self.runner.fixed)
        # A plan is made for the values of these inputs. The other numbers may change from call to call.
        self.steering = tuple(expr.attr for expr in source.expressions if program.is_number(expr))
        kernels = (step for step in steps if isinstance(step, KernelStep))
        pairs = zip(sizes, kernels, strict=True)
        measured = (f"(*{own}, {self._fixed_scalars(step, source)})" for own, step in pairs)
        source.line(f"return [{', '.join(measured)}], {fixed}")
        self._measure = source.build()
        self.slots_read = {*program.arrays, *self.steering, *self.runner.numbers_read}
        is_one_map = [
            isinstance(s, KernelStep) and not (s.nest.reduced or s.nest.errors) for s in self.segments
        ] == [True]
        self.is_elementwise = is_one_map and not any(node.op in MOVES for node in program.graph.nodes)
        # The GPU on which it only launches kernels, and waits for none.
        devices = {
            s.device if isinstance(s, KernelStep) and not s.nest.errors else "cpu" for s in self.segments
        }
        self.only_gpu = devices.pop() if len(devices) == 1 and "cpu" not in devices else None

    def result_specs(self, given: Sequence[Any], arch: str | None) -> list[Spec]:
        peek = Facts(given).peek_all
        return [
            Spec(peek(m.shape), peek(m.strides), m.dtype, m.device, None if m.device == "cpu" else arch)
            for m in self._results
        ]

    def _fixed_scalars(self, step: KernelStep, source: Source) -> str:
        """Those that are the same in every call of one plan. Only the GPU's schedulers read them."""

        def changes(expr: Expr) -> bool:
            return expr.op is element_of or (self.program.is_number(expr) and expr.attr not in self.steering)

        scalars = enumerate(step.nest.scalars if step.device != "cpu" else ())
        fixed = ((at, scalar) for at, scalar in scalars if not any(map(changes, in_order([scalar]))))
        return tuple_of(f"({at}, {source.number(scalar)})" for at, scalar in fixed)

    def sized(
        self, given: Sequence[Any], first: int, overrides: Mapping[int, Any], arch: str | None
    ) -> SizedPlan | None:
        """None if a guard fails. Segments count from `first`, as do the keys of `overrides`."""
        measured = self._measure(given)
        if measured is None:
            return None
        steps, sizes = [], iter(measured[0])
        for index, step in enumerate(self.segments, first):
            if not isinstance(step, KernelStep):
                if index in overrides:
                    raise FusionError(f"segment {index} is a library call, which takes no schedule")
                continue
            extents, accesses, displacements, layouts, fixed_scalars = next(sizes)
            symbolic = step.nest
            alignments = tuple(
                (1 if m in self._unaligned else 16) if m.slot is None else alignment_of(given[m.slot])
                for m in symbolic.memories
            )
            farthest = max(map(abs, displacements), default=0)
            body = symbolic.body
            geometry = simplified_geometry(body, extents, symbolic.reduced, accesses, alignments, farthest)
            geometry = ordered(geometry, step.direction) if step.direction else geometry
            is_cold = any(is_part(given[m.slot]) for m in symbolic.memories if m.slot is not None)
            nest = Nest(body, geometry._replace(fixed_scalars=fixed_scalars, is_cold=is_cold))
            backend = backend_for(step.device, None if step.device == "cpu" else arch)
            if index in overrides and (refusal := backend.refusal(nest, overrides[index])):
                raise FusionError(f"segment {index} cannot take the schedule {overrides[index]!r}: {refusal}")
            schedule = overrides[index] if index in overrides else backend.choose(nest)
            fresh = zip(layouts, memories_made(step), strict=True)
            results = [Allocation(shape, strides, m.dtype, m.zeroed) for (shape, strides), m in fresh]
            steps.append(Scheduled(index, step, backend, nest, schedule, results))
        return SizedPlan(self, steps, measured[1])


class Templates:
    """Those made for one program so far, the latest first."""

    def __init__(self, program: Program, controls: Controls) -> None:
        self.program, self._controls = program, controls
        self._made: list[Template] = []

    def sized(
        self, given: Sequence[Any], first: int, overrides: Mapping[int, Any], arch: str | None
    ) -> SizedPlan:
        for template in self._made:
            if plan := template.sized(given, first, overrides, arch):
                return plan
        template = Template(self.program, given, self._controls)
        self._made = [template, *self._made[: MAX_TEMPLATES - 1]]
        plan = template.sized(given, first, overrides, arch)
        assert plan, "a template fits the call that it was made for"
        return plan


def _sizes(step: KernelStep, source: Source) -> str:
    nest, numbers = step.nest, source.numbers
    fresh = (tuple_of(map(numbers, (memory.shape, memory.strides))) for memory in memories_made(step))
    accesses = tuple_of(map(numbers, nest.accesses))
    return tuple_of([numbers(nest.extents), accesses, numbers(nest.displacements), tuple_of(fresh)])
