"""What `explore` returns: its rows as a table, a plot or a panel."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fusedsl.api.plan import Plan, aligned
from fusedsl.backends.interface import Schedule
from fusedsl.exploring import markup
from fusedsl.exploring.extra import required
from fusedsl.exploring.rows import Row
from fusedsl.support.units import shown_bytes

if TYPE_CHECKING:
    from fusedsl.exploring.panel import Panel

MODEL_NOTE = (
    "A model, not a measurement: ranked by traffic and occupancy. Nothing ran, so no result was checked."
)
TIMED_NOTE = "Timed here, one segment at a time. Each result was checked against the current schedule's."


class Exploration:
    """`rows` are in the order of the segments and, within each, from the best schedule to the worst."""

    def __init__(self, plan: Plan, rows: Sequence[Row], is_model: bool) -> None:
        self.plan, self.is_model = plan, is_model
        # The sort is stable, so the current schedule wins a tie.
        self.rows = sorted(rows, key=lambda row: (row.segment, row.agrees is False, row.cost))
        self._current = {row.segment: row for row in rows if row.is_current}

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    @property
    def best(self) -> dict[int, Schedule]:
        """Ready for `schedule=`."""
        best: dict[int, Schedule] = {}
        for row in self.rows:
            best.setdefault(row.segment, row.schedule)
        return best

    def to_pandas(self) -> Any:
        """A DataFrame, with a column for each field of the rows and of their schedules."""
        records = [
            {name: value for name, value in vars(row).items() if value is not None}
            | dataclasses.asdict(row.schedule)  # type: ignore[call-overload]
            for row in self.rows
        ]
        return required("pandas", "to_pandas").DataFrame(records)

    def plot(self, segment: int | None = None) -> Any:
        """A matplotlib figure of cost by schedule, and a roofline. By default, for the costliest segment."""
        from fusedsl.exploring.plots import figure_of

        index = self._chosen(segment)
        rows = [row for row in self.rows if row.segment == index]
        return figure_of(self.plan, rows, self.is_model)

    def panel(self, segment: int | None = None) -> Panel:
        """Widgets that change a segment's schedule, and show its source and resources."""
        required("ipywidgets", "the panel")
        from fusedsl.exploring.panel import Panel

        index = self._chosen(segment)
        return Panel(
            index, self.plan.segments[index], [row.schedule for row in self.rows if row.segment == index]
        )

    def _chosen(self, segment: int | None) -> int:
        if not self._current:
            raise ValueError(f"{self.plan.name} has no fused segment, so it has no schedules")
        if segment is None:
            return max(self._current.values(), key=lambda row: row.seconds or row.cost * row.traffic).segment
        if segment not in self._current:
            raise ValueError(f"segment {segment!r} has no schedules; these have: {list(self._current)}")
        return segment

    def _cells(self, row: Row) -> dict[str, str]:
        cells = {"#": str(row.segment), "schedule": row.schedule.describe() + " (current)" * row.is_current}
        if row.seconds is None:
            cells |= {"modelled cost": f"{row.cost:.2f}", "traffic": shown_bytes(row.traffic)}
        else:
            cells |= {
                "time": f"{row.seconds * 1e6:,.1f} µs",
                "speed-up": f"{self._current[row.segment].cost / row.seconds:.2f}",
                "GB/s": f"{row.traffic / row.seconds / 1e9:.1f}",
                "result": "agrees" if row.agrees else "DIFFERS",
            }
        if row.occupancy is not None:
            cells |= {
                "registers": str(row.registers),
                "shared": shown_bytes(row.shared_bytes or 0),
                "spills": shown_bytes(row.spill_bytes or 0),
                "occupancy": f"{row.occupancy:.0%}",
            }
        return cells

    def _table(self) -> tuple[list[str], list[list[str]]]:
        rows = [self._cells(row) for row in self.rows]
        heads = list(dict.fromkeys(head for cells in rows for head in cells))
        return heads, [[cells.get(head, "") for head in heads] for cells in rows]

    def _notes(self) -> list[str]:
        note = "No segment has a schedule." if not self.rows else MODEL_NOTE if self.is_model else TIMED_NOTE
        return [note] if self.plan.complete else [note, *self.plan.notes()[:1]]

    def __repr__(self) -> str:
        heads, rows = self._table()
        return "\n".join([f"{self.plan.name}: {' '.join(self._notes())}", *aligned([heads, *rows])]).rstrip()

    def _repr_html_(self) -> str:
        heads, rows = self._table()
        heading = markup.paragraph(" ".join(self._notes()), lead=self.plan.name)
        return str(markup.page([heading, markup.table(heads, rows, numbers=heads[2:])]))
