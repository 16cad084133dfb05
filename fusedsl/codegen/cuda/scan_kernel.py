"""The kernel for running sums, products and extremes.

A tile carries on from the one before it. Where a row is split, each block takes one tile, and *looks back*
at the totals that earlier blocks have published.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from fusedsl.codegen.combiners import combiner_for
from fusedsl.codegen.cuda.accumulators import Variables
from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.printer import Term
from fusedsl.codegen.cuda.spelling import ATOM, COMPARISON, Spelling
from fusedsl.codegen.cuda.teams import Team
from fusedsl.codegen.cuda.tiles import Tile
from fusedsl.codegen.cuda.walk import Walk
from fusedsl.schedule.cuda.device import WARP
from fusedsl.schedule.cuda.passes import words_of
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.loops.nest import Body, ancestors

BOARD = "board"  # the workspace of a split scan: the next ticket, and then the published totals


def board_words(body: Body, rows: int, parts: int) -> int:
    """Each level of totals has at most half as many as the one below."""
    return 1 + 2 * parts * rows * _words(body, body.scans)


def _words(body: Body, scans: tuple[int, ...]) -> int:
    return sum(words_of(body.values[at].dtype) for at in scans)


class Scan:
    """One scan's variables.

    carry    what the earlier tiles come to
    running  this thread's total, which `_scan_warp` and `_join_warps` widen to its warp's and its team's
    before   what the lower members come to, which they widen likewise
    """

    def __init__(self, kernel: Kernel, at: int, lanes: int, alone: bool) -> None:
        self.kernel, self.at, self.value, self.lanes = kernel, at, kernel.body.values[at], lanes
        self.combiner = combiner_for(kernel, kernel.body, at)
        self.name = self.value.name or self.value.op
        self.carry = self.variable(f"{self.name}_carry")
        self.running, self.before = ("", "") if alone else map(self.variable, ("running", "before"))

    def variable(self, wish: str) -> str:
        return Variables(self.kernel, [wish], [self.value.dtype], self.lanes).places[0]

    @property
    def identity(self) -> Term:
        return self.combiner.start()[0]

    def _term(self, operand: Term | str) -> Term:
        return self.kernel.reference(operand, self.value.dtype) if isinstance(operand, str) else operand

    def call(self, text: str) -> Term:
        return self.kernel.term(Spelling(text), self.value.dtype)

    def joined(self, earlier: Term | str, later: Term | str) -> Term:
        return self.combiner.merge((self._term(earlier),), (self._term(later),))[0]

    def choice(self, test: str, yes: Term | str, no: Term | str) -> Term:
        holds = self.kernel.reference(test, "bool", COMPARISON)
        return self.kernel.apply("where", self.value.dtype, holds, self._term(yes), self._term(no))

    def put(self, place: str, value: Term | str) -> None:
        self.kernel.assign([place], [self._term(value)])


class ScanKernel:
    def __init__(self, kernel: Kernel, schedule: RowSchedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        self.walk, self.team = Walk(kernel, schedule), Team(kernel, schedule)
        self.spacing = schedule.teams if schedule.outer else 1  # from one member's thread to the next's
        self.in_warp = min(schedule.team, max(WARP // self.spacing, 1))  # members
        self.alone = schedule.team == 1 and not schedule.split
        self.scans: list[Scan] = []
        self._shared: dict[Scan, str] = {}

    def write(self) -> None:
        kernel, place = self.kernel, "block_index()"
        kernel.line("thread = thread_index()")
        if self.schedule.split:
            kernel.paragraph("Places go by ticket, so that a block waits only for blocks that have started.")
            place = self.team.told_by_first_thread("ticket", f"take_ticket({kernel.workspace[BOARD]})")
        self.walk.place_thread(place)
        self.walk.place_row()
        self.write_passes()

    def write_passes(self) -> None:
        kernel, walk, body = self.kernel, self.walk, self.kernel.body
        (only,) = walk.plan.passes
        walk.start_held_row()
        walk.prepare_row_values(only.roots)
        self.scans = [Scan(kernel, at, self.team.lanes, self.alone) for at in body.scans]
        for scan in self._each():
            scan.put(scan.carry, scan.identity)
        kernel.paragraph(
            "Scan this block's tile." if self.schedule.split else "Scan the row, a tile at a time."
        )
        for tile in walk.tiles(only.roots, only.stores, last=True, in_step=not self.alone):
            tile.load(tile.early_loads(ancestors(body, only.roots, kernel.known)))
            finish = partial(self._advance_alone, tile) if self.alone else self._scan_together(tile)
            with tile.step_loop(), tile.in_bounds(), tile.points((), only.stores, finish):
                pass
        walk.store_row(walk.plan.row_stores)

    def _each(self) -> Iterator[Scan]:
        """Each scan, for each of the thread's rows."""
        with self.team.each_row():
            yield from self.scans

    def _advance_alone(self, tile: Tile) -> None:
        terms = tile.compute(scan.value.args[0] for scan in self.scans)
        for scan in self.scans:
            scan.put(scan.carry, scan.joined(scan.carry, terms[scan.value.args[0]]))
            self.kernel.known[scan.at] = (scan.carry, ATOM)

    def _scan_together(self, tile: Tile) -> Callable[[], None]:
        """Returns what makes the scans' values known at a point."""
        kernel, size = self.kernel, tile.steps * tile.lanes
        local = {
            scan: f"{kernel.declare(f'{scan.name}_local', scan.value.dtype, size)}[{tile.slot}]"
            for scan in self.scans
        }
        leads = self._scan_steps(tile, local)
        self._join_warps()
        ahead = {scan: scan.variable("ahead") for scan in self.scans}
        if self.schedule.split:
            for scan in self._each():
                scan.put(ahead[scan], scan.before)
            self._look_back()
        for scan in self._each():
            scan.put(
                ahead[scan], scan.joined(scan.carry, ahead[scan] if self.schedule.split else scan.before)
            )
            if not self.schedule.split:
                scan.put(scan.carry, scan.joined(scan.carry, scan.running))

        def finish() -> None:
            for scan in self.scans:
                name = kernel.named(scan.at, scan.name)
                start = scan.joined(ahead[scan], leads[scan]) if leads else ahead[scan]
                scan.put(name, scan.joined(start, local[scan]))
                kernel.known[scan.at] = (name, ATOM)

        return finish

    def _scan_steps(self, tile: Tile, local: dict[Scan, str]) -> dict[Scan, str]:
        """Scan a warp's share of the tile. Returns what precedes each step there, if steps interleave."""

        def fold_step() -> None:
            with tile.in_bounds(), tile.points([scan.value.args[0] for scan in self.scans], ()) as terms:
                for scan in self.scans:
                    scan.put(scan.running, scan.joined(scan.running, terms[scan.value.args[0]]))
                    scan.put(local[scan], scan.running)

        if self.schedule.outer or tile.steps == 1:
            for scan in self._each():
                scan.put(scan.running, scan.identity)
            with tile.step_loop():
                fold_step()
            self._scan_warp()
            return {}
        declare = self.kernel.declare
        leads = {scan: f"{declare('lead', scan.value.dtype, tile.steps)}[step]" for scan in self.scans}
        so_far = {scan: scan.variable("so_far") for scan in self.scans}
        for scan in self.scans:
            scan.put(so_far[scan], scan.identity)
        with tile.step_loop():
            for scan in self.scans:
                scan.put(scan.running, scan.identity)
            fold_step()
            self._scan_warp()
            for scan in self.scans:
                scan.put(leads[scan], scan.joined(so_far[scan], scan.before))
                scan.put(so_far[scan], scan.joined(so_far[scan], scan.running))
        for scan in self.scans:
            scan.put(scan.running, so_far[scan])
            scan.put(scan.before, scan.identity)
        return leads

    def _scan_warp(self) -> None:
        width, spacing = self.in_warp, self.spacing
        rank = "member" if width == self.schedule.team else f"member & {width - 1}"
        for scan in self._each():
            if width == 1:
                scan.put(scan.before, scan.identity)
                continue
            with self.kernel.under(f"for level in unrolled({width.bit_length() - 1})"):
                longer = scan.joined(
                    scan.call(f"shuffle_up({scan.running}, {spacing} << level)"), scan.running
                )
                scan.put(scan.running, scan.choice(f"{rank} >= 1 << level", longer, scan.running))
            lower = scan.call(f"shuffle_up({scan.running}, {spacing})")
            scan.put(scan.before, scan.choice(f"{rank} > 0", lower, scan.identity))
            scan.put(scan.running, scan.call(f"shuffle({scan.running}, thread | {(width - 1) * spacing})"))

    def _join_warps(self) -> None:
        kernel, schedule, width = self.kernel, self.schedule, self.in_warp
        groups, rows = schedule.team // width, schedule.rows_per_block
        if groups == 1:
            return
        for scan in self.scans:
            if scan not in self._shared:
                wish = f"{scan.name}_shared"
                self._shared[scan] = self.team.shared_array(wish, scan.value.dtype, groups * rows)

        def place(scan: Scan, group: str) -> str:
            lane = [f"lane * {schedule.teams}"] * (self.team.lanes > 1)
            return f"{self._shared[scan]}[{' + '.join([times(group, rows), *lane, *self.walk.slot])}]"

        own = f"(member >> {width.bit_length() - 1})" if width > 1 else "member"
        with kernel.under(f"if member & {width - 1} == 0" if width > 1 else None):
            for scan in self._each():
                scan.put(place(scan, own), scan.running)
        kernel.line("barrier()")
        for scan in self._each():
            scan.put(scan.running, scan.identity)
            lower = kernel.named((scan.at, "lower"), "lower")
            scan.put(lower, scan.identity)
            with kernel.under(f"for group in unrolled({groups})"):
                scan.put(lower, scan.choice(f"group == {own}", scan.running, lower))
                scan.put(scan.running, scan.joined(scan.running, scan.call(place(scan, "group"))))
            scan.put(scan.before, scan.joined(lower, scan.before))
        kernel.line("barrier()  # before the shared memory is used again")

    def _look_back(self) -> None:
        """Set `carry` from a tree of totals, whose shape alone decides the order of the additions."""
        kernel, schedule, body = self.kernel, self.schedule, self.kernel.body
        board, radix = kernel.workspace[BOARD], schedule.team + 1
        place, count, first, closes, digit = map(kernel.fresh, ("place", "count", "first", "closes", "digit"))
        totals = {scan: scan.variable("total") for scan in self.scans}

        def entry(scan: Scan, position: str) -> str:
            row = " + ".join(
                [times(f"({first} + {position})", schedule.rows_per_block), *self.walk.row_in_block]
            )
            earlier = _words(body, body.scans[: body.scans.index(scan.at)])
            return (
                f"{scan.value.dtype}, {board}, {1 + earlier} + {times(f'({row})', _words(body, body.scans))}"
            )

        kernel.paragraph(f"Look back. The last of each {radix} totals also publishes their sum, a level up.")
        for scan in self._each():
            scan.put(totals[scan], scan.running)
        kernel.line(f"{place}, {count}, {first}, {closes} = part, parts, int64(block) * 2 * parts, True")
        with kernel.under(f"while {place} > 0 or {closes}"):
            with kernel.under(f"if {closes} and member == 0"):
                for scan in self._each():
                    kernel.line(f"publish({entry(scan, place)}, {totals[scan]})")
            kernel.line(f"{digit} = modulo(int32({place}), int32({radix}))")
            for scan in self._each():
                scan.put(scan.running, scan.identity)
            with kernel.under(f"if member < {digit}"):
                for scan in self._each():
                    scan.put(
                        scan.running, scan.call(f"wait_for({entry(scan, f'{place} - {digit} + member')})")
                    )
            self._scan_warp()
            self._join_warps()
            for scan in self._each():
                scan.put(scan.carry, scan.joined(scan.running, scan.carry))
                scan.put(totals[scan], scan.joined(scan.running, totals[scan]))
            kernel.line(f"{closes} = {closes} and {digit} == {radix - 1}")
            kernel.line(f"{first} += {count}")
            for name in (place, count):
                kernel.line(f"{name} = quotient(int32({name}), int32({radix}))")
