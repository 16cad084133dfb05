"""Gives `Plan` the methods that draw it. The drawing code loads on first use."""

from __future__ import annotations

from fusedsl.api.plan import Plan


def to_html(plan: Plan, assembly: bool = False) -> str:
    """The picture, and each kernel's schedule, traffic and source; with `assembly`, its PTX or assembly.

    Without the `notebook` extra, a table takes the picture's place. A notebook shows the result.
    """
    from fusedsl.exploring.page import plan_html

    return plan_html(plan, assembly)


def to_svg(plan: Plan) -> str:
    """The picture alone, as the text of an SVG file. It needs the `notebook` extra."""
    from fusedsl.exploring.picture import plan_svg

    return plan_svg(plan, standalone=True)


Plan.to_html, Plan.to_svg = to_html, to_svg  # type: ignore[method-assign,assignment]
