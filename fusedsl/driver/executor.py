"""Turns a program into something to call: a template for each family of shapes, a plan for each shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fusedsl.backends import backend_for
from fusedsl.backends.interface import Backend, Schedule
from fusedsl.driver.runner import RunnerSource
from fusedsl.errors import FusionError
from fusedsl.graph.facts import Facts
from fusedsl.graph.program import Program
from fusedsl.graph.source import Source
from fusedsl.graph.symbolic import Expr, in_order
from fusedsl.runtime.arrays import alignment_of
from fusedsl.runtime.launching import Allocation, CompileCounts, Launch
from fusedsl.schedule.fusion.controls import Controls
from fusedsl.schedule.fusion.planner import plan_program
from fusedsl.schedule.fusion.steps import KernelStep, LibraryStep, memories_made
from fusedsl.schedule.loops.geometry import simplified_geometry
from fusedsl.schedule.loops.lowering import element_of
from fusedsl.schedule.loops.nest import Nest
from fusedsl.support.lazy import cached_property

Runner = Callable[[Sequence[Any]], tuple[Any, ...]]  # from a program's inputs to its results

MAX_TEMPLATES = 16


class Scheduled(NamedTuple):
    """A kernel step at one call's sizes."""

    step: KernelStep
    backend: Backend
    nest: Nest
    schedule: Schedule
    results: list[Allocation]


class Template:
    """A planned program, good for every call that passes the planner's guards."""

    def __init__(self, program: Program, given: Sequence[Any], controls: Controls) -> None:
        facts = Facts(given)
        self.program = program
        try:
            self.steps, self.results = plan_program(program, facts, controls)
        finally:
            facts.forget_inputs()
        self.segments = [step for step in self.steps if isinstance(step, KernelStep | LibraryStep)]
        self._runner = RunnerSource(program, self.steps, self.results)
        by_numpy = (step for step in self.steps if isinstance(step, LibraryStep) and step.device == "cpu")
        self._unaligned = {memory for step in by_numpy for memory in memories_made(step)}
        source = Source("given")
        source.require(facts.guards)
        sizes = [self._sizes(step, source) for step in self.segments if isinstance(step, KernelStep)]
        fixed = source.numbers(self._runner.fixed)
        # A plan is made for the values of these inputs. The other numbers may change from call to call.
        self.steering = _numbers_among(source.expressions, program)
        kernels = (step for step in self.segments if isinstance(step, KernelStep))
        pairs = (
            f"(*{own}, {self._fixed_scalars(step, source)})" for own, step in zip(sizes, kernels, strict=True)
        )
        source.line(f"return [{', '.join(pairs)}], {fixed}")
        self.measure = source.build()

    def _fixed_scalars(self, step: KernelStep, source: Source) -> str:
        """Those that are the same in every call of one plan. Only the GPU's schedulers read them."""
        scalars = enumerate(step.nest.scalars if step.device != "cpu" else ())
        pairs = (
            f"({at}, {source.number(scalar)}), "
            for at, scalar in scalars
            if set(_numbers_among([scalar], self.program)) <= set(self.steering)
            and not any(expr.op is element_of for expr in in_order([scalar]))
        )
        return f"({''.join(pairs)})"

    @staticmethod
    def _sizes(step: KernelStep, source: Source) -> str:
        nest = step.nest
        accesses = "".join(source.numbers(access) + ", " for access in nest.accesses)
        fresh = "".join(
            f"({source.numbers(m.shape)}, {source.numbers(m.strides)}), " for m in memories_made(step)
        )
        return (
            f"({source.numbers(nest.extents)}, ({accesses}), {source.numbers(nest.displacements)}, ({fresh}))"
        )

    def schedule(
        self, given: Sequence[Any], sizes: list[Any], overrides: Mapping[int, Any], arch: str | None = None
    ) -> list[Scheduled]:
        """`overrides` holds schedules by segment index."""
        scheduled = []
        measured = iter(sizes)
        for index, step in enumerate(self.segments):
            if not isinstance(step, KernelStep):
                if index in overrides:
                    raise FusionError(f"segment {index} is a library call, which takes no schedule")
                continue
            extents, accesses, displacements, layouts, fixed_scalars = next(measured)
            symbolic = step.nest
            alignments = tuple(
                (1 if m in self._unaligned else 16) if m.slot is None else alignment_of(given[m.slot])
                for m in symbolic.memories
            )
            farthest = max(map(abs, displacements), default=0)
            body = symbolic.body
            geometry = simplified_geometry(body, extents, symbolic.reduced, accesses, alignments, farthest)
            nest = Nest(body, geometry._replace(fixed_scalars=fixed_scalars))
            backend = backend_for(step.device, None if step.device == "cpu" else arch)
            if index in overrides and (refusal := backend.refusal(nest, overrides[index])):
                raise FusionError(f"segment {index} cannot take the schedule {overrides[index]!r}: {refusal}")
            schedule = overrides[index] if index in overrides else backend.choose(nest)
            fresh = zip(layouts, memories_made(step), strict=True)
            results = [Allocation(shape, strides, m.dtype, m.zeroed) for (shape, strides), m in fresh]
            scheduled.append(Scheduled(step, backend, nest, schedule, results))
        return scheduled

    def bind(self, scheduled: list[Scheduled], fixed: tuple[Any, ...], counts: CompileCounts) -> Runner:
        launches = [s.backend.prepare(s.nest, s.schedule, s.results, counts) for s in scheduled]
        return self.runner_of(launches, fixed, counts)

    def runner_of(self, launches: list[Launch], fixed: tuple[Any, ...], counts: CompileCounts) -> Runner:
        """`launches` has one for each kernel step."""
        return self._make_runner(launches, fixed, counts.warned_about)  # type: ignore[no-any-return]

    @cached_property
    def _make_runner(self) -> Callable[..., Any]:
        return self._runner.build()


class Measured(NamedTuple):
    template: Template
    sizes: list[Any]
    fixed: tuple[Any, ...]


class Executable:
    """A program with the templates made for it so far, the latest first."""

    def __init__(self, program: Program, controls: Controls) -> None:
        self.program, self.controls = program, controls
        self.templates: list[Template] = []

    def measure(self, given: Sequence[Any]) -> Measured:
        for template in self.templates:
            if found := template.measure(given):
                return Measured(template, *found)
        template = Template(self.program, given, self.controls)
        self.templates = [template, *self.templates[: MAX_TEMPLATES - 1]]
        return Measured(template, *template.measure(given))


def _numbers_among(expressions: Iterable[Expr], program: Program) -> tuple[int, ...]:
    return tuple(e.attr for e in in_order(expressions) if e.op == "given" and e.attr not in program.arrays)
