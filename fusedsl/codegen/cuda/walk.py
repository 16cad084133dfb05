"""Places a thread in its row, and walks the row a tile at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.tiles import Tile
from fusedsl.schedule.cuda.device import WARP
from fusedsl.schedule.cuda.passes import plan_passes
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.loops.nest import LOADS, Store, ancestors


class Walk:
    """In the kernel, `slot` is the team's number in its block, and `member` the thread's in its team.

    `start` is the column of the thread's first element in this tile, and `left` how far the row
    goes on from there.
    """

    def __init__(self, kernel: Kernel, schedule: RowSchedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        layout = kernel.layout
        self.across = range(layout.across)
        self.along = range(layout.across, layout.across + layout.along)
        varying = (pattern.access for pattern in layout.patterns if any(pattern.strides[layout.across :]))
        self.plan = plan_passes(kernel.body, frozenset(varying))
        self.teams = schedule.teams
        self.step_length = schedule.tile_length // schedule.steps
        if kernel.body.scans:  # A warp, or across outer rows a thread, takes a stretch of its own.
            self.step_length = 1 if schedule.outer else min(schedule.team, WARP) * schedule.vector
        self.is_one_tile = schedule.storage == "registers" or (schedule.split and bool(kernel.body.scans))
        self.end = "end" if schedule.split and not self.is_one_tile else "row_length"
        self.bases: dict[int, list[str]] = {}  # each access's position at the row's start, as terms
        lanes = schedule.vector if schedule.outer else 1
        self.row_tile = Tile(
            kernel,
            1,
            lanes,
            layout.across - 1,
            lambda access: kernel.narrowed(self.bases[access]),
            is_single=lanes == 1,
        )

    @property
    def has_spare_teams(self) -> bool:
        """Whether the last block may have teams beyond the last row."""
        return self.teams > 1

    @property
    def slot(self) -> list[str]:
        """The team's number in its block, as terms."""
        return ["slot"] * (self.teams > 1)

    @property
    def row_in_block(self) -> list[str]:
        lanes = self.row_tile.lanes
        return [times(slot, lanes) for slot in self.slot] + ["lane"] * (lanes > 1)

    def place_thread(self, place: str = "block_index()") -> None:
        """`place` is the block's among all."""
        kernel, schedule = self.kernel, self.schedule
        inner, outer, count = (
            ("slot", "member", self.teams) if schedule.outer else ("member", "slot", schedule.team)
        )
        if schedule.cluster > 1:
            kernel.line(f"member = int32(({place} & {schedule.cluster - 1}) * {schedule.threads} + thread)")
            place = f"int32({place} >> {schedule.cluster.bit_length() - 1})"
        else:
            is_all = count == schedule.threads
            kernel.define(inner, "thread" if is_all else f"int32(thread & {count - 1})")
            kernel.define(outer, "0" if is_all else f"int32(thread >> {count.bit_length() - 1})")
        if not schedule.split:
            kernel.define("block", place)
        elif schedule.outer:  # neighbouring blocks take neighbouring memory
            kernel.divide(place, "row_blocks", "part", "block")
        elif self.across:
            kernel.divide(place, "parts", "block", "part")
        else:
            kernel.define("block", "0")
            kernel.define("part", place)

    def place_row(self) -> None:
        kernel, schedule = self.kernel, self.schedule
        lanes = self.row_tile.lanes
        if self.has_spare_teams:
            kernel.line(f"row = {kernel.index}(block * {schedule.rows_per_block} + {times('slot', lanes)})")
            kernel.define("live", "row < rows")
            kernel.line(
                f"row = minimum(row, {kernel.index}(rows - {lanes}))  # spare teams repeat the last, unseen"
            )
        elif self.across:
            kernel.define("row", f"{kernel.index}({times('block', lanes)})")
        self.locate_row()

    def locate_row(self) -> None:
        """Find where each access has `row`."""
        kernel, schedule = self.kernel, self.schedule
        kernel.unravel("row", self.across)
        coordinates = kernel.coordinates("row", self.across)
        names: dict[str, str] = {}
        for access in kernel.patterns:
            terms = kernel.origin(access) + kernel.displacement(access, coordinates)
            base = kernel.narrowed(terms)
            if terms and not base.isidentifier():
                if base not in names:
                    names[base] = kernel.fresh(f"{kernel.array(access)}_row")
                    kernel.define(names[base], base)
                terms = [names[base]]
            self.bases[access] = terms
        if schedule.skew:
            leader = next(access for access, pattern in kernel.patterns.items() if pattern.vectorised)
            kernel.line(
                f"skew = {kernel.index}({kernel.narrowed(self.bases[leader])} & {schedule.vector - 1})"
            )
        if self.end == "end":
            end = f"int64(part + 1) * span{' - skew' * schedule.skew}"
            kernel.define("end", f"{kernel.index}(minimum({end}, int64(row_length)))")

    @property
    def lead(self) -> str:
        """How far the thread's elements are from those of member 0."""
        schedule = self.schedule
        if schedule.outer:
            return times("member", schedule.steps if self.kernel.body.scans else 1)
        if self.step_length * schedule.steps == schedule.tile_length:
            return times("member", schedule.vector)
        own = times(f"(member & {WARP - 1})", schedule.vector)
        return f"((member >> 5) * {self.step_length * schedule.steps} + {own})"

    def start_held_row(self) -> None:
        """Where there is only one tile, all passes share its `start` and `left`."""
        if self.is_one_tile:
            self._start_row(self.schedule.tile_length)
            self.kernel.define("left", f"{self.kernel.index}(row_length - start)")

    def _start_row(self, span: int | str) -> None:
        kernel, schedule = self.kernel, self.schedule
        first = f"{f'part * {span} + ' * schedule.split}{self.lead}{' - skew' * schedule.skew}"
        kernel.define("start", f"{kernel.index}({first})")

    def tiles(
        self, roots: Sequence[int], stores: Sequence[Store], last: bool, in_step: bool = False
    ) -> Iterator[Tile]:
        """The tiles to print code for, in a pass with these `roots` and `stores`.

        Spare teams sit out the `last` pass. With `in_step`, all threads of a block take the same
        number of tiles, and so may meet in each.
        """
        kernel, schedule = self.kernel, self.schedule
        left = f"{kernel.index}({self.end} - start)"
        idle = last and self.has_spare_teams
        if idle and in_step:
            left, idle = f"where(live, {left}, {kernel.index}(0))", False
        advance = f"start = {kernel.index}(start + {schedule.tile_length})"
        with kernel.under("if live" if idle else None):
            if self.is_one_tile:
                if in_step and self.has_spare_teams:
                    kernel.line(f"left = {left}")
                yield self._point_tile(kernel.layout.sure_steps, roots, stores)
                return
            self._start_row("span")
            known = kernel.known
            if schedule.peel:
                furthest = (
                    schedule.tile_length - self.step_length + (0 if schedule.outer else schedule.vector - 1)
                )
                with kernel.under(f"while {kernel.index}(start + {furthest}) < {self.end}"):
                    kernel.known = dict(known)
                    yield self._point_tile(schedule.steps, roots, stores)
                    kernel.line(advance)
            test = f"start{f' - {self.lead}' if in_step else ''} < {self.end}"
            with kernel.under(f"{'if' if schedule.peel else 'while'} {test}"):
                kernel.line(f"left = {left}")
                kernel.known = dict(known)
                yield self._point_tile(0, roots, stores)
                if not schedule.peel:
                    kernel.line(advance)
            kernel.known = known  # what a tile loads is gone with it

    def _point_accesses(self, roots: Sequence[int], stores: Sequence[Store]) -> set[int]:
        body = self.kernel.body
        needed = [body.values[at] for at in ancestors(body, roots, self.kernel.known)]
        moving = {value.attr for value in needed if value.op in LOADS} | {store.access for store in stores}
        return moving - {value.attr for value in needed if value.op == "index"}

    def _point_tile(self, sure: int, roots: Sequence[int], stores: Sequence[Store]) -> Tile:
        kernel, schedule = self.kernel, self.schedule
        skipped = times("step", self.step_length) if schedule.steps > 1 else "0"
        column = ["start", skipped] if schedule.steps > 1 else ["start"]
        coordinates = kernel.coordinates("column", self.along)

        def is_dense(access: int) -> bool:
            return len(self.along) == 1 and kernel.stride(access, self.along[0]) == "1"

        pointers = {}
        for access in sorted(self._point_accesses(roots, stores)):
            if access in kernel.staged:
                pointers[access] = kernel.staged[access]
            elif is_dense(access) and schedule.steps > 1:
                pointers[access] = kernel.named(("pointer", access), f"{kernel.array(access)}_at")
                first = kernel.narrowed([*self.bases[access], "start"])
                kernel.define(pointers[access], f"advance({kernel.array(access)}, {first})")

        def position(access: int) -> str:
            if is_dense(access):
                return skipped if access in pointers else kernel.narrowed(self.bases[access] + column)
            return kernel.narrowed(self.bases[access] + kernel.displacement(access, coordinates))

        def locate() -> None:
            if any(
                kernel.displacement(access, coordinates) and not is_dense(access)
                for access in kernel.patterns
            ):
                kernel.define("column", kernel.narrowed(column))
                kernel.unravel("column", self.along)

        lane_axis = self.across.stop - 1 if schedule.outer else self.along.stop - 1
        may_end, unless_sure = sure < schedule.steps, f"step < {sure} or " * (sure > 0)
        guard = unless_sure + (f"{skipped} < left" if schedule.steps > 1 else "left > 0") if may_end else None
        whole, lane = [], []
        if kernel.layout.ragged and may_end:
            remaining = f"left - {skipped}".removesuffix(" - 0")
            whole.append(f"{unless_sure}{remaining} >= {schedule.vector}")
            lane.append(f"{unless_sure}lane < {remaining}")
        if schedule.skew:
            unless_later = "step > 0 or " * (schedule.steps > 1)
            whole.append(f"{unless_later}start >= 0")
            lane.append(f"{unless_later}start + lane >= 0")
        guards = guard, _all_of(whole), _all_of(lane)
        return Tile(
            kernel, schedule.steps, schedule.vector, lane_axis, position, locate, *guards, pointers=pointers
        )

    def prepare_row_values(self, roots: Iterable[int]) -> None:
        """Compute, once for the row, all that the points of `roots` need and do not vary in."""
        kernel, tile = self.kernel, self.row_tile
        values, roots = kernel.body.values, list(roots)
        needed = [at for at in ancestors(kernel.body, roots, kernel.known) if at in self.plan.row_values]
        if not needed:
            return
        tile.load(tile.early_loads(needed))
        inside = set(needed)
        used = {arg for at, value in enumerate(values) if at not in inside for arg in value.args}
        used |= {store.value for store in kernel.body.stores}
        places = tile.hold(at for at in needed if at in used and at not in kernel.known)
        with tile.points(list(places), ()) as terms:
            tile.keep(places, terms)
        tile.publish(places)

    def store_row(self, stores: Sequence[Store]) -> None:
        if not stores:
            return
        kernel, tile = self.kernel, self.row_tile
        tests = ["live"] * self.has_spare_teams + ["member == 0"] * (self.schedule.team > 1)
        kernel.paragraph("Store the row's results.")
        with kernel.under(f"if {' and '.join(tests)}" if tests else None), tile.points((), stores):
            pass


def _all_of(tests: Sequence[str]) -> str | None:
    return " and ".join(f"({test})" if len(tests) > 1 and " or " in test else test for test in tests) or None
