"""The kernel for running sums, products and extremes: each tile carries on from the last."""

from __future__ import annotations

from collections.abc import Callable

from fusedsl.codegen.combiners import combiner_for
from fusedsl.codegen.cuda.kernel import Kernel
from fusedsl.codegen.cuda.printer import Term
from fusedsl.codegen.cuda.spelling import ATOM, COMPARISON, Spelling
from fusedsl.codegen.cuda.teams import Team
from fusedsl.codegen.cuda.tiles import Tile
from fusedsl.codegen.cuda.walk import Walk
from fusedsl.schedule.cuda.device import WARP
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.loops.nest import ancestors


class Scan:
    """One scan's variables. A second operand, if it has one, is what the parts before this one came to."""

    def __init__(self, kernel: Kernel, at: int, lanes: int) -> None:
        self.kernel, self.at, self.value = kernel, at, kernel.body.values[at]
        self.combiner = combiner_for(kernel, kernel.body, at)
        self.name = self.value.name or self.value.op
        wish = f"{self.name}_carry"
        self.carry = (
            kernel.fresh(wish) if lanes == 1 else f"{kernel.declare(wish, self.value.dtype, lanes)}[lane]"
        )
        self.running, self.before = kernel.fresh("running"), kernel.fresh("before")

    @property
    def identity(self) -> Term:
        return self.combiner.start()[0]

    def get(self, text: str) -> Term:
        return self.kernel.reference(text, self.value.dtype)

    def call(self, text: str) -> Term:
        return self.kernel.term(Spelling(text), self.value.dtype)

    def joined(self, earlier: Term, later: Term) -> Term:
        return self.combiner.merge((earlier,), (later,))[0]

    def choice(self, test: str, yes: Term, no: Term) -> Term:
        return self.kernel.apply(
            "where", self.value.dtype, self.kernel.reference(test, "bool", COMPARISON), yes, no
        )

    def put(self, place: str, term: Term) -> None:
        self.kernel.assign([place], [term])


class ScanKernel:
    def __init__(self, kernel: Kernel, schedule: RowSchedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        self.walk, self.team = Walk(kernel, schedule), Team(kernel, schedule)
        self.scans: list[Scan] = []

    def write(self) -> None:
        kernel, walk, body = self.kernel, self.walk, self.kernel.body
        walk.place_thread()
        walk.place_row()
        (only,) = walk.plan.passes
        walk.prepare_row_values(only.roots)
        self.scans = [Scan(kernel, at, self.team.lanes) for at in body.scans]
        with self.team.each_row():
            for scan in self.scans:
                first = scan.identity
                if len(scan.value.args) > 1:
                    first = scan.choice("part > 0", scan.get(kernel.known[scan.value.args[1]][0]), first)
                scan.put(scan.carry, first)
        kernel.paragraph("Scan the row, a tile at a time.")
        alone = self.schedule.team == 1
        for tile in walk.tiles(only.roots, only.stores, last=True, in_step=not alone):
            tile.load(tile.early_loads(ancestors(body, only.roots, kernel.known)))
            with tile.step_loop():
                if alone:
                    self._scan_alone(tile)
                else:
                    self._scan_together(tile)
            if self.schedule.team > WARP and tile.steps == 1:
                kernel.line("barrier()  # the next tile reuses the shared memory")
        walk.store_row(walk.plan.row_stores)

    def _finish_step(self, tile: Tile, prepare: Callable[[], None]) -> None:
        """`prepare` makes the scans' values known at a lane, and the stores follow."""
        stores = self.walk.plan.passes[0].stores
        with tile.in_bounds(), tile.points((), stores, prepare):
            pass

    def _scan_alone(self, tile: Tile) -> None:
        def advance() -> None:
            terms = tile.compute(scan.value.args[0] for scan in self.scans)
            for scan in self.scans:
                scan.put(scan.carry, scan.joined(scan.get(scan.carry), terms[scan.value.args[0]]))
                self.kernel.known[scan.at] = (scan.carry, ATOM)

        self._finish_step(tile, advance)

    def _scan_together(self, tile: Tile) -> None:
        kernel, lane = self.kernel, "lane" if tile.lanes > 1 else "0"
        local = {}
        for scan in self.scans:
            local[scan] = f"{kernel.declare(f'{scan.name}_local', scan.value.dtype, tile.lanes)}[{lane}]"
            scan.put(scan.running, scan.identity)
        with tile.in_bounds(), tile.points([scan.value.args[0] for scan in self.scans], ()) as terms:
            for scan in self.scans:
                scan.put(scan.running, scan.joined(scan.get(scan.running), terms[scan.value.args[0]]))
                scan.put(local[scan], scan.get(scan.running))
        self._scan_warp()
        if self.schedule.team > WARP:
            self._join_warps(tile)
        else:
            for scan in self.scans:
                scan.put(scan.before, scan.joined(scan.get(scan.carry), scan.get(scan.before)))
                total = scan.call(f"shuffle({scan.running}, thread | {self.schedule.team - 1})")
                scan.put(scan.carry, scan.joined(scan.get(scan.carry), total))

        def combine() -> None:
            for scan in self.scans:
                name = kernel.named(scan.at, scan.name)
                scan.put(name, scan.joined(scan.get(scan.before), scan.get(local[scan])))
                kernel.known[scan.at] = (name, ATOM)

        self._finish_step(tile, combine)

    def _scan_warp(self) -> None:
        """Make `running` cover the team's lower lanes of this warp too, and `before` only those."""
        width = min(self.schedule.team, WARP)
        rank = "member" if width == self.schedule.team else f"member & {WARP - 1}"
        with self.kernel.under(f"for level in unrolled({width.bit_length() - 1})"):
            for scan in self.scans:
                longer = scan.joined(
                    scan.call(f"shuffle_up({scan.running}, 1 << level)"), scan.get(scan.running)
                )
                scan.put(scan.running, scan.choice(f"{rank} >= 1 << level", longer, scan.get(scan.running)))
        for scan in self.scans:
            scan.put(
                scan.before,
                scan.choice(f"{rank} > 0", scan.call(f"shuffle_up({scan.running}, 1)"), scan.identity),
            )

    def _join_warps(self, tile: Tile) -> None:
        kernel, schedule = self.kernel, self.schedule
        warps, all_warps = schedule.team // WARP, schedule.threads // WARP
        # Each step has slots of its own, so one barrier a step is enough.
        own = f"step * {all_warps} + " if tile.steps > 1 else ""
        shared = {
            scan: self.team.shared_array(f"{scan.name}_shared", scan.value.dtype, all_warps * tile.steps)
            for scan in self.scans
        }
        with kernel.under(f"if thread & {WARP - 1} == {WARP - 1}"):
            for scan in self.scans:
                scan.put(f"{shared[scan]}[{own}(thread >> 5)]", scan.get(scan.running))
        kernel.line("barrier()")
        with kernel.under(f"for group in unrolled({warps})"):
            for scan in self.scans:
                carried = scan.joined(scan.get(scan.carry), scan.get(scan.before))
                scan.put(scan.before, scan.choice("group == member >> 5", carried, scan.get(scan.before)))
                total = scan.call(f"{shared[scan]}[{own}slot * {warps} + group]")
                scan.put(scan.carry, scan.joined(scan.get(scan.carry), total))
