"""Turns a scheduled nest into launches, and gives each the geometry of the scratch that it uses."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from fusedsl.codegen.cuda import stages
from fusedsl.codegen.cuda.launch import KernelLaunch, LaunchSequence
from fusedsl.codegen.cuda.single import Parts, Sources, row_launch, transpose_launch
from fusedsl.codegen.cuda.stages import Scratch
from fusedsl.schedule.cuda import choose
from fusedsl.schedule.cuda.device import DeviceProperties
from fusedsl.schedule.cuda.facts import facts_of
from fusedsl.schedule.cuda.pointwise import as_rows, pointwise_axes
from fusedsl.schedule.cuda.rewrites import with_algorithms
from fusedsl.schedule.cuda.rows import column_blocks, merge_schedule, part_span
from fusedsl.schedule.cuda.schedules import CudaSchedule, PointwiseSchedule, RowSchedule, TransposeSchedule
from fusedsl.schedule.cuda.survey import VECTOR_BYTES, Axes, row_axes, varying_accesses
from fusedsl.schedule.loops.nest import Access, Geometry, Nest
from fusedsl.support.rounding import ceil_div, round_up


def launches(nest: Nest, schedule: CudaSchedule, device: DeviceProperties) -> LaunchSequence:
    """The launches that run `nest`, in order. `schedule` must be one that `refusal` accepts."""
    sequence = _Sequence(device)
    sequence.add(nest, [("buffer", at) for at in range(len(nest.body.buffers))], schedule)
    return LaunchSequence(tuple(sequence.scratch), tuple(sequence.launches))


class _Sequence:
    def __init__(self, device: DeviceProperties) -> None:
        self.device = device
        self.scratch: list[tuple[str, int]] = []
        self.launches: list[KernelLaunch] = []

    def add(self, nest: Nest, sources: Sources, schedule: CudaSchedule) -> None:
        if facts_of(nest.body).has_columns:
            held = (
                isinstance(schedule, RowSchedule) and schedule.storage == "registers" and not schedule.outer
            )
            if held and nest.body.column_sums:
                assert isinstance(schedule, RowSchedule)
                self._add_rows_with_columns(nest, sources, schedule)
            else:
                self._add_rows_then_columns(nest, sources, schedule)
        elif isinstance(schedule, TransposeSchedule):
            self.launches.append(transpose_launch(nest, sources, schedule))
        elif isinstance(schedule, PointwiseSchedule):
            axes, tiled = pointwise_axes(nest, schedule.flat), as_rows(schedule)
            count = ceil_div(prod([nest.geometry.extents[axis] for axis in axes[1]]), tiled.tile_length)
            self.launches.append(row_launch("pointwise", nest, sources, tiled, axes, Parts(count)))
        else:
            name = nest.body.kind
            nest = Nest(with_algorithms(nest.body, schedule.storage == "registers"), nest.geometry)
            if schedule.split:
                self._add_split(nest, sources, schedule)
            else:
                self.launches.append(
                    row_launch(name, nest, sources, schedule, row_axes(nest.geometry), Parts())
                )

    def _add_split(self, nest: Nest, sources: Sources, schedule: RowSchedule) -> None:
        body, geometry = nest
        axes = row_axes(geometry)
        rows, length = geometry.rows, geometry.row_length
        span = part_span(rows, length, schedule, self.device)
        count = ceil_div(length, span)
        cut = (
            stages.split_scans(body)
            if body.scans
            else stages.split_reductions(body, varying_accesses(nest, axes[1]))
        )
        geometry, sources, by_part = self._with_scratch(geometry, sources, cut.scratch, axes[0], count)
        for walks, stage in cut.bodies:
            if walks == "points":
                name = "fold_parts" if stage.reductions else "finish_parts"
                parts = Parts(count, span, by_part, self._part_stride(geometry, axes[0]))
                self.launches.append(row_launch(name, Nest(stage, geometry), sources, schedule, axes, parts))
            else:
                self._add_merge(Nest(stage, geometry), sources, axes[0], by_part, count)

    def _add_rows_with_columns(self, nest: Nest, sources: Sources, schedule: RowSchedule) -> None:
        cut = stages.split_column_sums(with_algorithms(nest.body, True))
        axes = row_axes(nest.geometry)
        blocks = column_blocks(nest.geometry.rows, schedule, self.device)
        count = blocks * schedule.rows_per_block
        geometry, sources, by_part = self._with_scratch(nest.geometry, sources, cut.scratch, axes[1], count)
        (_, rows), (_, columns) = cut.bodies
        parts = Parts(blocks, 0, by_part, self._part_stride(geometry, axes[1]))
        self.launches.append(
            row_launch("rows_and_columns", Nest(rows, geometry), sources, schedule, axes, parts)
        )
        self._add_merge(Nest(columns, geometry), sources, axes[1], by_part, count)

    def _add_rows_then_columns(self, nest: Nest, sources: Sources, schedule: CudaSchedule) -> None:
        rows, columns, scratch = stages.rows_then_columns(nest.body)
        geometry, sources, _ = self._with_scratch(
            nest.geometry, sources, scratch, row_axes(nest.geometry)[0], 1
        )
        if rows.stores:
            self.add(Nest(rows, geometry), sources, schedule)
        turned = Nest(columns, geometry._replace(reduced=tuple(not folded for folded in geometry.reduced)))
        self.add(turned, sources, choose(turned, self.device))

    def _add_merge(
        self, nest: Nest, sources: Sources, kept: Axes, by_part: Sequence[int], count: int
    ) -> None:
        """A launch whose rows are the indices along `kept`, and whose one reduced axis is the parts."""
        body, geometry = nest
        stride = self._part_stride(geometry, kept)
        accesses = tuple(
            [
                Access(offset, (*strides, stride if access in by_part else 0))
                for access, (offset, strides) in enumerate(geometry.accesses)
            ]
        )
        merged = Nest(body, geometry._replace(extents=(*geometry.extents, count), accesses=accesses))
        schedule = merge_schedule(prod([geometry.extents[axis] for axis in kept]), bool(body.scans))
        axes = (kept, (len(geometry.extents),))
        self.launches.append(row_launch("merge_parts", merged, sources, schedule, axes, Parts()))

    @staticmethod
    def _part_stride(geometry: Geometry, axes: Axes) -> int:
        """Elements from one part's copy to the next. A long copy is padded, to keep vectors aligned."""
        size = prod([geometry.extents[axis] for axis in axes])
        return size if size == 1 else round_up(size, VECTOR_BYTES)

    def _with_scratch(
        self, geometry: Geometry, sources: Sources, scratch: Sequence[Scratch], axes: Axes, count: int
    ) -> tuple[Geometry, Sources, list[int]]:
        """Allocate `scratch`, dense over `axes`. Also returns the accesses that have a copy per part."""
        strides, size = [0] * len(geometry.extents), 1
        for axis in reversed(axes):
            strides[axis], size = size, size * geometry.extents[axis]
        stride = self._part_stride(geometry, axes)
        accesses, sources, by_part = list(geometry.accesses), list(sources), []
        for item in scratch:
            if item.by_part:
                by_part.append(len(accesses))
            accesses.append(Access(-stride if item.lag else 0, tuple(strides)))
            if not item.lag:
                sources.append(("scratch", len(self.scratch)))
                self.scratch.append((item.dtype, stride * count if item.by_part else size))
        alignments = geometry.alignments + (VECTOR_BYTES,) * (len(sources) - len(geometry.alignments))
        reach = max(geometry.reach, stride * count)
        return (
            geometry._replace(accesses=tuple(accesses), alignments=alignments, reach=reach),
            sources,
            by_part,
        )
