"""The pointwise kernel for inputs that run across the result: they turn in shared memory."""

from __future__ import annotations

from collections.abc import Collection

from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.spelling import storage_type
from fusedsl.codegen.cuda.tiles import Tile
from fusedsl.graph.primitives import ITEMSIZE
from fusedsl.schedule.cuda.schedules import TransposeSchedule
from fusedsl.schedule.loops.nest import ancestors


class TransposeKernel:
    """The last two axes are tiled. `crossing` accesses are dense down a tile, and the result along it."""

    def __init__(self, kernel: Kernel, schedule: TransposeSchedule, crossing: Collection[int]) -> None:
        self.kernel, self.schedule = kernel, schedule
        values = kernel.body.values
        self.crossing = [
            at for at, value in enumerate(values) if value.op == "load" and value.attr in crossing
        ]
        self.batch = range(kernel.layout.across)
        self.down, self.along = self.batch.stop, self.batch.stop + 1
        self.per_line = schedule.edge // schedule.vector
        self.lines = schedule.threads // self.per_line  # of a tile, in one step
        self.steps = schedule.edge // self.lines
        self.corner = {self.down: kernel.fresh("top"), self.along: kernel.fresh("side")}
        self.line, self.offset = kernel.fresh("line"), kernel.fresh("offset")

    def write(self) -> None:
        kernel, body = self.kernel, self.kernel.body
        self._place_thread()
        turned, upright = self._tile(self.down, self.along), self._tile(self.along, self.down)
        kernel.paragraph("Load each input along its own dense axis.")
        arrays = turned.load(self.crossing)
        roots = [store.value for store in body.stores]
        early = upright.early_loads(ancestors(body, roots, kernel.known))
        # A gather whose index comes from a crossing input has to wait until that has turned.
        upright.load([at for at in early if set(ancestors(body, [at])).isdisjoint(self.crossing)])

        kernel.paragraph("Turn the tile. A spare slot in each line keeps lanes out of each other's banks.")
        pitch, taken, shared = self.schedule.edge + 1, 0, {}
        for at in sorted(self.crossing, key=lambda at: -ITEMSIZE[body.values[at].dtype]):
            dtype = storage_type(body.values[at].dtype)
            shared[at] = kernel.fresh(f"{kernel.array(body.values[at].attr)}_shared")
            kernel.line(
                f"{shared[at]} = shared_memory({dtype if ITEMSIZE[dtype] >= 4 else 'int32'}, {taken})"
            )
            taken += self.schedule.edge * pitch * max(ITEMSIZE[dtype], 4)
        line = f"({self._line})" if self.steps > 1 else self.line
        offset = f"{self.offset} + lane" if self.schedule.vector > 1 else self.offset
        with turned.step_loop(), turned.in_bounds(addressed=False), turned.lane_loop():
            for at in self.crossing:
                kernel.line(f"{shared[at]}[{line} * {pitch} + {offset}] = {arrays[at]}[{turned.slot}]")
        kernel.line("barrier()")
        for at in self.crossing:
            dtype = storage_type(body.values[at].dtype)
            text = f"{shared[at]}[({offset}) * {pitch} + {self._line}]"
            kernel.know_stored(at, text if ITEMSIZE[dtype] >= 4 else f"{dtype}({text})")
        with upright.step_loop(), upright.in_bounds(), upright.points((), body.stores):
            pass

    @property
    def _line(self) -> str:
        return f"{self.line} + step * {self.lines}" if self.steps > 1 else self.line

    def _place_thread(self) -> None:
        kernel, schedule = self.kernel, self.schedule
        kernel.line("thread = thread_index()")
        kernel.line(f"{self.line} = int32(thread >> {self.per_line.bit_length() - 1})")
        kernel.line(f"{self.offset} = int32({times(f'(thread & {self.per_line - 1})', schedule.vector)})")
        kernel.divide("block_index()", "tiles_wide", "block", "column")
        if self.batch:
            kernel.divide("block", "tiles_high", "row", "block")
            kernel.unravel("row", self.batch)
        for axis, tile in ((self.down, "block"), (self.along, "column")):
            kernel.line(f"{self.corner[axis]} = {kernel.index}({tile} * {schedule.edge})")

    def _tile(self, lane_axis: int, line_axis: int) -> Tile:
        kernel = self.kernel
        coordinates = kernel.coordinates("row", self.batch)
        coordinates |= {axis: kernel.named(("axis", axis), f"i{axis}") for axis in (self.down, self.along)}
        sums = {
            lane_axis: f"{self.corner[lane_axis]} + {self.offset}",
            line_axis: f"{self.corner[line_axis]} + {self._line}",
        }
        limits = {self.down: kernel.sizes["height"], self.along: kernel.sizes["width"]}

        def locate() -> None:
            for axis in sorted(sums):
                kernel.line(f"{coordinates[axis]} = {kernel.index}({sums[axis]})")

        def position(access: int) -> str:
            return kernel.narrowed(kernel.origin(access) + kernel.displacement(access, coordinates))

        guard = " and ".join(f"{kernel.index}({sums[axis]}) < {limits[axis]}" for axis in sorted(sums))
        return Tile(kernel, self.steps, self.schedule.vector, lane_axis, position, locate, guard)
