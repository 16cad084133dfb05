"""Plots one segment's candidates: cost by schedule, and a roofline."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fusedsl.api.plan import Plan
from fusedsl.exploring.costs import RIDGE
from fusedsl.exploring.extra import required
from fusedsl.exploring.roofs import Roofs, measure_roofs
from fusedsl.exploring.rows import Row

_CURRENT, _OTHER, _DIFFERS, _ROOF = "#2f6fde", "#a9b4c2", "#d6453d", "#444444"
_MAX_BAR_RATIO = 3.5


@cache
def _figure_type() -> Any:
    """A figure that shows itself in a notebook without pyplot, whose global state is the user's."""

    class Figure(required("matplotlib.figure", "plotting").Figure):  # type: ignore[misc]
        def _repr_png_(self) -> bytes:
            image = io.BytesIO()
            self.savefig(image, format="png")
            return image.getvalue()

    return Figure


def figure_of(plan: Plan, rows: Sequence[Row], is_model: bool) -> Any:
    index = rows[0].segment
    segment = plan.segments[index]
    # One above the other, so that a narrow window need not shrink them.
    heights = 0.7 + 0.4 * len(rows), 3
    figure = _figure_type()(figsize=(6.8, sum(heights) + 0.4), dpi=90, layout="constrained")
    bars, roofline = (part.subplots() for part in figure.subfigures(2, 1, height_ratios=heights))
    where = "a model, not a measurement" if is_model else f"timed on {segment.device}"
    figure.suptitle(f"{plan.name}, segment {index} ({segment.kind}): {where}", parse_math=False, fontsize=10)
    colours = [_DIFFERS if row.agrees is False else _CURRENT if row.is_current else _OTHER for row in rows]
    _draw_bars(bars, rows, colours, is_model)
    if is_model:
        least = min(row.traffic for row in rows)
        # The model's unit of time is what full bandwidth needs for one byte.
        rates = [100 * row.operations / (row.cost * least) / RIDGE for row in rows]
        _draw_roofline(roofline, rows, rates, colours, Roofs(100 / RIDGE, 100))
        roofline.set_ylabel("modelled % of peak arithmetic")
    else:
        roofs = Roofs(*(roof / 1e9 for roof in measure_roofs(segment.device, rows[0].traffic)))
        _draw_roofline(roofline, rows, [row.operations / row.cost / 1e9 for row in rows], colours, roofs)
        roofline.set_ylabel("billion operations a second")
        roofline.set_title(f"roofs measured here: {roofs[0]:.0f} GB/s, {roofs[1]:.0f} Gop/s", fontsize=9)
    for axes in (bars, roofline):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_bars(axes: Any, rows: Sequence[Row], colours: Sequence[str], is_model: bool) -> None:
    costs = [row.cost * (1 if is_model else 1e6) for row in rows]
    names = [
        row.schedule.describe() + " (current)" * row.is_current + " (DIFFERS)" * (row.agrees is False)
        for row in rows
    ]
    # One hopeless schedule would flatten all the others, so its bar is cut short.
    limit = _MAX_BAR_RATIO * next(cost for cost, row in zip(costs, rows, strict=True) if row.is_current)
    drawn = axes.barh(range(len(rows)), [min(cost, limit) for cost in costs], color=colours, height=0.7)
    labels = ["… " * (cost > limit) + (f"{cost:.3g}" if cost < 100 else f"{cost:,.0f}") for cost in costs]
    axes.bar_label(drawn, labels, padding=3, fontsize=8)
    for bar, cost in zip(drawn, costs, strict=True):
        if cost > limit:
            bar.set(hatch="//", edgecolor="white")
    axes.set_yticks(range(len(rows)), [textwrap.fill(name, 56) for name in names], fontsize=8.5)
    axes.set_xlabel("modelled cost (1 is the least possible)" if is_model else "microseconds")
    axes.margins(x=0.2, y=0.02)
    axes.invert_yaxis()


def _draw_roofline(
    axes: Any, rows: Sequence[Row], rates: Sequence[float], colours: Sequence[str], roofs: Roofs
) -> None:
    bandwidth, peak = roofs
    axes.set(xscale="log", yscale="log", xlabel="operations for each byte")
    intensities = [row.operations / row.traffic for row in rows]
    ridge = peak / bandwidth
    ends = [ridge, *filter(None, intensities)]
    along = np.array([min(ends) / 4, ridge, max(ends) * 4])
    axes.plot(along, np.minimum(along * bandwidth, peak), color=_ROOF, linewidth=1.2)
    for row, intensity, rate, colour in zip(rows, intensities, rates, colours, strict=True):
        if row.operations:  # A plain copy has no place on logarithmic axes.
            label = "current" if row.is_current else None
            axes.scatter(
                intensity, rate, color=colour, edgecolor="white", zorder=3 + row.is_current, label=label
            )
    if rows[0].operations:
        axes.legend(loc="lower right")
    ticker = required("matplotlib.ticker", "plotting")
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(ticker.NullLocator())
    axes.grid(alpha=0.25)
