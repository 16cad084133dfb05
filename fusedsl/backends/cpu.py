"""The CPU as a back end: it joins the schedulers, the code generator and the launcher."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from fusedsl.backends.interface import Kernel, Schedule
from fusedsl.errors import FusionError
from fusedsl.runtime.cpu import compiler, launch, limits
from fusedsl.runtime.launching import Allocation, CompileCounts, Launch
from fusedsl.schedule.cpu import choose
from fusedsl.schedule.cpu.costs import profile
from fusedsl.schedule.cpu.program import Binding, Program, bind_sizes
from fusedsl.schedule.cpu.schedules import CpuSchedule
from fusedsl.schedule.cpu.target import CpuTarget
from fusedsl.schedule.loops.nest import Nest
from fusedsl.support.lazy import cached_property

Array = np.ndarray[Any, Any]
MAX_BRIEF_WORK = 8000  # points times instructions, in a kernel that takes about as long as its launch


@dataclass(frozen=True)
class CpuResources:
    vector_bytes: int
    spills: int  # instructions that save a register to the stack
    object_bytes: int
    shared_scratch_bytes: int
    private_scratch_bytes: int  # for each thread


@dataclass(frozen=True)
class CpuKernel:
    binding: Binding

    @property
    def name(self) -> str:
        program = self.binding.program
        return f"fused_{getattr(program.schedule, 'kind', program.body.kind)}"

    @cached_property
    def source(self) -> str:
        return _print(self.binding.program)

    def assembly(self, arch: str | None = None) -> str:
        return compiler.assembly(self.source, self._target(arch))

    def resources(self, arch: str | None = None) -> CpuResources:
        target = self._target(arch)
        spills = len(re.findall(r"-byte (?:Folded )?Spill", self.assembly()))
        object_bytes = len(compiler.compile_ir(self.source, target))
        return CpuResources(target.vector_bytes, spills, object_bytes, *self.binding.scratch_bytes)

    def _target(self, arch: str | None) -> CpuTarget:
        target = self.binding.program.target
        if arch not in (None, target.cpu):
            raise ValueError(f"this kernel is scheduled for the CPU {target.cpu!r}, not for {arch!r}")
        return target


class CpuBackend:
    """`target` schedules for another CPU; its kernels run here only if this one has its features."""

    device = "cpu"

    def __init__(self, target: CpuTarget | None = None) -> None:
        self.target = target or compiler.host_target()

    def choose(self, nest: Nest) -> Schedule:
        return choose.choose(nest, self.target)

    def candidates(self, nest: Nest) -> Sequence[Schedule]:
        return choose.candidates(nest, self.target)

    def refusal(self, nest: Nest, schedule: object) -> str | None:
        return choose.refusal(nest, schedule)

    def kernels(self, nest: Nest, schedule: Schedule) -> Sequence[Kernel]:
        binding = self._bind(nest, schedule)
        # The shared program may hold an equal body with another function's names.
        return [CpuKernel(binding._replace(program=replace(binding.program, body=nest.body)))]

    def prepare(
        self, nest: Nest, schedule: Schedule, results: Sequence[Allocation], counts: CompileCounts
    ) -> Launch:
        program, phases, sizes, scratch = self._bind(nest, schedule)
        given, scalars = len(nest.body.buffers) - len(results), nest.body.scalars
        make_ir = functools.partial(_print, program)
        is_brief = math.prod(nest.geometry.extents) * profile(nest.body).instructions <= MAX_BRIEF_WORK
        return launch.bind(
            program.key, make_ir, phases, sizes, scratch, given, scalars, results, counts, is_brief=is_brief
        )

    def empty(self, allocation: Allocation) -> Any:
        return launch.allocator(allocation)()[0]

    def view(
        self,
        array: Array,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        dtype: np.dtype[Any],
    ) -> Array:
        if array.flags.forc:
            try:  # this way is several times as quick, and `suppress` would undo that
                return np.ndarray(shape, dtype, array, offset, strides)
            except ValueError:  # the view reaches outside `array`
                pass
        address, read_only = array.__array_interface__["data"]
        # Raw bytes, for extension types such as bfloat16 have no type string of their own.
        window = {"version": 3, "shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
        window["data"] = address + offset, read_only
        return np.asarray(SimpleNamespace(__array_interface__=window, base=array)).view(dtype)

    def upload(self, array: Array) -> Array:
        return np.array(array, order="C")

    def download(self, array: Array) -> Array:
        return array

    def _bind(self, nest: Nest, schedule: Schedule) -> Binding:
        if not isinstance(schedule, CpuSchedule):
            raise FusionError(choose.refusal(nest, schedule))
        return bind_sizes(nest, schedule, self.target, limits.thread_count())


def _print(program: Program) -> str:
    # Imported on a cache miss only: a process whose kernels are all on disk never builds IR.
    from fusedsl.codegen.cpu.module import print_module

    return print_module(program)
