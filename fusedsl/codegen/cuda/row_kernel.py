"""The kernel for pointwise nests, reductions and normalisations: a team makes passes over each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusedsl.codegen.cuda.accumulators import Accumulator, accumulator_for
from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.spelling import ATOM, literal, storage_type
from fusedsl.codegen.cuda.teams import Team
from fusedsl.codegen.cuda.tiles import Tile
from fusedsl.codegen.cuda.walk import Walk
from fusedsl.graph.primitives import ITEMSIZE
from fusedsl.schedule.cuda.passes import Pass
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.cuda.shared_memory import exchange_bytes
from fusedsl.schedule.loops.nest import ADDRESSED, ancestors

_FORMS = {"squares": "sum of squared deviations", "exp": "sum of exponentials, scaled by the maximum"}


class RowKernel:
    def __init__(self, kernel: Kernel, schedule: RowSchedule, cached_loads: Sequence[int]) -> None:
        self.kernel, self.schedule, self.body = kernel, schedule, kernel.body
        self.walk, self.team = Walk(kernel, schedule), Team(kernel, schedule)
        self.cached_loads = cached_loads
        self.caches: dict[int, str] = {}  # shared arrays, for the loads that wait there
        self.filled: set[int] = set()
        self.column_totals: dict[int, str] = {}

    def write(self) -> None:
        kernel, walk = self.kernel, self.walk
        kernel.define("thread", "thread_index()")
        if self.schedule.cluster > 1 and self.body.reductions:
            kernel.line("cluster_started()")
        walk.place_thread()
        self._declare_caches()
        if not self.body.column_sums:
            walk.place_row()
            self.write_passes()
            return
        self._zero_column_totals()
        kernel.paragraph("Each block takes many rows, and adds up their columns as it goes.")
        with kernel.under("while block < row_blocks"):
            walk.place_row()
            self.write_passes()
            if self.team.shared_bytes:
                kernel.line("barrier()  # the next row reuses the shared memory")
            kernel.line("block = int32(block + block_count())")
        self._store_column_totals()

    def write_passes(self) -> None:
        self.walk.start_held_row()
        passes = self.walk.plan.passes
        for number, each in enumerate(passes, 1):
            if each.roots:
                self._write_pass(
                    each, f"Pass {number}: " if len(passes) > 1 else "", last=number == len(passes)
                )
        self.walk.store_row(self.walk.plan.row_stores)

    def _write_pass(self, each: Pass, title: str, last: bool) -> None:
        kernel, walk, values = self.kernel, self.walk, self.body.values
        streamed = self.schedule.storage != "registers"
        reductions = [at for at in each.folds if at not in self.column_totals]
        work = [_FORMS.get(values[at].attr) or values[at].op.replace("_", " ") for at in each.folds]
        work += [f"store {kernel.array(store.access)}" for store in each.stores]
        summary = f"{title}{', '.join(dict.fromkeys(work))}."
        kernel.paragraph(summary[0].upper() + summary[1:])
        walk.prepare_row_values(each.roots)
        accumulators = [accumulator_for(kernel, at, self.schedule) for at in reductions]
        self._each(accumulators, lambda accumulator: accumulator.begin_row())
        if self.caches:
            kernel.line(f"cached = int32({times('thread', self.schedule.vector)})")
        for tile in walk.tiles(
            each.roots, each.stores, last=last and bool(each.stores or self.column_totals)
        ):
            self._write_tile(tile, each, accumulators, streamed)
        self.filled.update(at for at in each.loads if at in self.caches)
        self._each(accumulators, lambda accumulator: accumulator.end_row())
        self.team.merge(accumulators, for_all=not last)
        if self.schedule.split and accumulators:
            self.team.merge_parts(accumulators, walk.row_in_block)
        for accumulator in accumulators:
            kernel.known[accumulator.at] = (accumulator.state.places[-1], ATOM)

    def _each(self, accumulators: Sequence[Accumulator], action: Callable[[Accumulator], None]) -> None:
        with self.team.each_row():
            for accumulator in accumulators:
                action(accumulator)

    def _write_tile(
        self, tile: Tile, each: Pass, accumulators: Sequence[Accumulator], streamed: bool
    ) -> None:
        kernel, values = self.kernel, self.body.values
        self._fetch(tile, each)
        if streamed:
            self._each(accumulators, lambda accumulator: accumulator.begin_tile())
        places = {} if streamed else tile.hold(at for at in each.held if at not in kernel.known)
        roots = (*each.roots, *places)  # a held value may feed only a load that has been made by now
        late = ancestors(self.body, roots, kernel.known)
        addressed = bool(each.stores) or any(values[at].op in ADDRESSED for at in late)
        with tile.step_loop(), tile.in_bounds(addressed), tile.points(roots, each.stores) as terms:
            tile.keep(places, terms)
            for accumulator in accumulators:
                accumulator.take([terms[arg] for arg in accumulator.value.args], tile.steps)
            for at in each.folds:
                if at in self.column_totals:
                    total = kernel.reference(f"{self.column_totals[at]}[{tile.slot}]", values[at].dtype)
                    kernel.assign(
                        [total.text], [kernel.apply("add", total.dtype, total, terms[values[at].args[0]])]
                    )
        tile.publish(places)
        if streamed:
            self._each(accumulators, lambda accumulator: accumulator.end_tile())
        if self.caches:
            kernel.line(f"cached = int32(cached + {tile.steps * tile.lanes * self.schedule.threads})")

    def _fetch(self, tile: Tile, each: Pass) -> None:
        """Load the tile, from shared memory where an earlier pass has left it there."""
        kernel, values = self.kernel, self.body.values
        loads = tile.early_loads(ancestors(self.body, each.roots, kernel.known))
        arrays = tile.load([at for at in loads if at not in self.filled], whole=self.caches)
        for at in loads:
            if at in self.filled:
                wish = f"{kernel.array(values[at].attr)}_tile"
                arrays[at] = kernel.declare(wish, values[at].dtype, tile.steps * tile.lanes)
                kernel.know_stored(at, f"{arrays[at]}[{tile.slot}]")
        position = f"cached + step * {tile.lanes * self.schedule.threads}" if tile.steps > 1 else "cached"
        # A thread reads back only what it wrote itself, so this needs no barrier.
        with tile.step_loop(), tile.in_bounds(addressed=False):
            for at in loads:
                if at in self.caches:
                    tile.copy_vector(
                        self.caches[at], position, arrays[at], values[at].dtype, at not in self.filled
                    )
        # Rows of a table, whose numbers have only now been loaded.
        later = tile.early_loads(ancestors(self.body, each.roots, kernel.known))
        tile.load([at for at in later if tile.is_vector(values[at].attr)])

    def _declare_caches(self) -> None:
        kernel, values = self.kernel, self.body.values
        reserved, taken = exchange_bytes(self.body, self.schedule), 0
        for at in self.cached_loads:
            self.caches[at] = kernel.fresh(f"{kernel.array(values[at].attr)}_cache")
            offset = f"{reserved} + {times('cache_slots', taken)}" if taken else str(reserved)
            kernel.line(f"{self.caches[at]} = shared_memory({storage_type(values[at].dtype)}, {offset})")
            taken += ITEMSIZE[values[at].dtype]

    def _zero_column_totals(self) -> None:
        kernel, values = self.kernel, self.body.values
        count = self.schedule.steps * self.schedule.vector
        for at in self.body.column_sums:
            self.column_totals[at] = kernel.declare(values[at].name or "column_sum", values[at].dtype, count)
        with kernel.under(f"for lane in unrolled({count})"):
            for at, array in self.column_totals.items():
                kernel.line(f"{array}[lane] = {literal(0, values[at].dtype)}")

    def _store_column_totals(self) -> None:
        kernel, walk = self.kernel, self.walk
        kernel.paragraph("Leave this team's column sums for the next launch to add up.")
        first = f"block_index() * {walk.teams} + slot" if walk.teams > 1 else "block_index()"
        kernel.line(f"part = {kernel.index}({first})")
        stores = [store for store in self.body.stores if store.level == "column"]
        for store in stores:
            walk.bases[store.access] = ["part * part_stride"]
        totals = {store.access: self.column_totals[store.value] for store in stores}
        walk.start_held_row()
        for tile in walk.tiles((), stores, last=False):
            with tile.step_loop(), tile.in_bounds():
                tile.store_vectors(totals, tile.step_slot)
