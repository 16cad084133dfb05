"""The kernel for stencils: the first blocks make the edges, and the others the interior, with no test."""

from __future__ import annotations

from itertools import groupby

from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.tiles import Tile
from fusedsl.schedule.cuda.schedules import StencilSchedule
from fusedsl.schedule.cuda.stencils import Window
from fusedsl.schedule.loops.nest import ancestors


class StencilKernel:
    """The body has each store twice: first as it is at the edges, and then as it is in the interior."""

    def __init__(
        self,
        kernel: Kernel,
        schedule: StencilSchedule,
        down: int | None,
        loads: tuple[Window, ...],
        stores: tuple[Window, ...],
    ) -> None:
        self.kernel, self.schedule, self.down, self.loads, self.stores = kernel, schedule, down, loads, stores
        self.along = kernel.layout.across
        self.indices = {axis: kernel.named(("axis", axis), f"i{axis}") for axis in range(self.along + 1)}
        half = len(kernel.body.stores) // 2
        self.at_edges, self.in_interior = kernel.body.stores[:half], kernel.body.stores[half:]

    def write(self) -> None:
        kernel, known = self.kernel, dict(self.kernel.known)
        kernel.line("thread = thread_index()")
        with kernel.under(f"if block_index() < {kernel.sizes['edge_blocks']}"):
            self._write_edges()
            kernel.line("return")
        kernel.known = known
        self._place_patch()
        self._write_patch()

    def _size(self, name: str, axis: int) -> str:
        return self.kernel.sizes[f"{name}{axis}"]

    def _write_edges(self) -> None:
        """Slab n lies outside the interior along axis n, and inside it along the axes before."""
        kernel, index = self.kernel, self.kernel.index
        point, slab, size = map(kernel.fresh, ("point", "slab", "size"))
        kernel.paragraph("The edges, a point to a thread, in one slab for each axis.")
        kernel.line(f"{point}, {slab} = {index}(int64(block_index()) * {self.schedule.threads} + thread), 0")
        for axis in self.indices:
            with kernel.under(f"if {slab} == {axis} and {point} >= {self._size('slab', axis)}"):
                is_last = axis == self.along
                kernel.line(
                    "return"
                    if is_last
                    else f"{point}, {slab} = {index}({point} - {self._size('slab', axis)}), {axis + 1}"
                )
        for axis, name in reversed(self.indices.items()):
            extent, first, inner = (self._size(each, axis) for each in ("length", "first", "inner"))
            rest = f"where({slab} == {axis}, {index}({extent} - {inner}), {extent})"
            kernel.line(f"{size} = where({slab} > {axis}, {inner}, {rest})")
            kernel.line(f"{name}, {point} = modulo({point}, {size}), quotient({point}, {size})")
            with kernel.under(f"if {slab} > {axis}"):
                kernel.line(f"{name} = {index}({name} + {first})")
            with kernel.under(f"if {slab} == {axis} and {name} >= {first}"):
                kernel.line(f"{name} = {index}({name} + {inner})")
        with Tile(kernel, 1, 1, self.along, self._corner, is_single=True).points((), self.at_edges):
            pass

    def _place_patch(self) -> None:
        kernel, index, schedule = self.kernel, self.kernel.index, self.schedule
        teams, column = schedule.threads // schedule.team, self.indices[self.along]
        member = f"(thread & {schedule.team - 1})" if teams > 1 else "thread"
        place = f"int32(block_index() - {kernel.sizes['edge_blocks']})"
        kernel.paragraph("The interior: find this thread's patch.")
        if self.down is None:
            first = f"int64({place}) * {schedule.team * schedule.vector * schedule.steps}"
            lead = times(member, schedule.vector)
            kernel.line(f"{column} = {index}({self._size('first', 0)} + {first} + {lead})")
            return
        kernel.divide(place, "parts", "block", "part")
        # Counted from the row's start, so that a warp covers whole lines of an aligned array.
        kernel.line(f"{column} = {index}({times(f'(part * {schedule.team} + {member})', schedule.vector)})")
        slot = f" * {teams} + (thread >> {schedule.team.bit_length() - 1})" * (teams > 1)
        kernel.line(f"row = {index}(block{slot})")
        first, inner = self._size("first", self.along), self._size("inner", self.along)
        outside = f"u{index}({column} - {first}) >= u{index}({inner})"
        with kernel.under(f"if {outside}{' or row >= rows' * (teams > 1)}"):
            kernel.line("return")
        kernel.unravel("row", range(self.along))
        for axis, name in kernel.coordinates("row", range(self.along)).items():
            start = times(name, schedule.steps if axis == self.down else 1)
            kernel.line(f"{self.indices[axis]} = {index}({self._size('first', axis)} + {start})")

    def _corner(self, access: int) -> str:
        return self.kernel.narrowed(
            self.kernel.origin(access) + self.kernel.displacement(access, self.indices)
        )

    def _below(self, access: int, lines: str) -> str:
        """The position so many lines below the patch's corner. With one axis, a line is the team's width."""
        kernel = self.kernel
        if self.down is None:
            lines = times(lines, self.schedule.team * self.schedule.vector)
        step = kernel.displacement(access, {self.down or 0: lines})
        return kernel.narrowed(kernel.origin(access) + kernel.displacement(access, self.indices) + step)

    def _write_patch(self) -> None:
        kernel, body, schedule = self.kernel, self.kernel.body, self.schedule
        step = "step" if schedule.steps > 1 else "0"
        tile = Tile(
            kernel, schedule.steps, schedule.vector, self.along, lambda access: self._below(access, step)
        )
        roots = [store.value for store in self.in_interior]
        kernel.paragraph("Load what the patch needs, each element once.")
        loads = {body.values[at].attr: at for at in ancestors(body, roots) if body.values[at].op == "load"}
        for window in self.loads:
            for access, cell in self._load(window).items():
                kernel.know_stored(loads[access], cell)
        tile.load(tile.early_loads(ancestors(body, roots, kernel.known)))
        kernel.paragraph("Make the patch.")
        with tile.step_loop():
            arrays = {window: self._declare(window, window.spacing * tile.lanes) for window in self.stores}
            cells = {
                access: f"{arrays[window]}[{self._lane(window)} + {along - self._left(window)}]"
                for window in self.stores
                for access, _, along in window.members
            }
            woven = [store for store in self.in_interior if store.access in cells]
            apart = [store for store in self.in_interior if store.access not in cells]
            with tile.points([store.value for store in woven], apart) as terms:
                for store in woven:
                    kernel.assign([cells[store.access]], [tile.as_stored(terms[store.value])])
            for window, array in arrays.items():
                columns = range(self._left(window), self._left(window) + window.spacing * tile.lanes)
                self._move(window, tuple(columns), step, array, "0", "store_vector")

    def _lane(self, window: Window) -> str:
        return times("lane", window.spacing) if self.schedule.vector > 1 else "0"

    @staticmethod
    def _left(window: Window) -> int:
        return min(along for *_, along in window.members)

    def _declare(self, window: Window, size: int) -> str:
        kernel, first = self.kernel, window.members[0][0]
        return kernel.declare(f"{kernel.array(first)}_window", kernel.body.dtype_of(first), size)

    def _load(self, window: Window) -> dict[int, str]:
        """Returns the cell of each access, at a `step` and a `lane`."""
        cells = window.cells(self.schedule)
        top, left = min(cells), self._left(window)
        width = max(map(max, cells.values())) - left + 1
        array = self._declare(window, (max(cells) - top + 1) * width)
        # Neighbouring lines that use the same columns share a loop.
        for (columns, _), group in groupby(
            enumerate(cells), lambda each: (cells[each[1]], each[1] - each[0])
        ):
            lines = [line for _, line in group]
            with self.kernel.under(f"for step in unrolled({len(lines)})" if len(lines) > 1 else None):
                line, slot = (
                    (f"({_plus('step', lines[0])})", _plus(f"step * {width}", (lines[0] - top) * width))
                    if len(lines) > 1
                    else (str(lines[0]), str((lines[0] - top) * width))
                )
                self._move(window, columns, line, array, slot, "load_vector")
        point = [times("step", width)] * (self.schedule.steps > 1) + [self._lane(window)] * (
            self.schedule.vector > 1
        )
        return {
            access: f"{array}[{_plus(' + '.join(point) or '0', (down - top) * width + along - left)}]"
            for access, down, along in window.members
        }

    def _move(
        self, window: Window, columns: tuple[int, ...], line: str, array: str, slot: str, function: str
    ) -> None:
        """Move these columns of one line between the buffer and `array`, whose line starts at `slot`."""
        kernel, first = self.kernel, window.members[0][0]
        pointer = kernel.named(("line", first), f"{kernel.array(first)}_line")
        kernel.line(f"{pointer} = advance({kernel.array(first)}, {self._below(first, line)})")
        for column, count in window.pieces(columns, self.schedule.vector):
            place = _plus(slot, column - self._left(window))
            if count > 1:
                kernel.line(f"{function}({pointer}, {column}, {array}, {place}, {count})")
            elif function == "load_vector":
                kernel.line(f"{array}[{place}] = load({pointer}, {column})")
            else:
                kernel.line(f"{pointer}[{column}] = {array}[{place}]")


def _plus(text: str, number: int) -> str:
    if text.isdecimal():
        return str(int(text) + number)
    return f"{text} {'-' if number < 0 else '+'} {abs(number)}" if number else text
