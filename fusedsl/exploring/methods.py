"""Gives plans the methods that draw them, and fused functions `profile`. Their code loads on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fusedsl.api.function import FusedFunction, FusedMethod
from fusedsl.api.plan import Plan

if TYPE_CHECKING:
    from fusedsl.exploring.profile import Profile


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


def profile(fused: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Time each segment of a warm call, and the undecorated function. It runs on copies of the arguments."""
    from fusedsl.exploring.profiling import profile_of

    return profile_of(fused, args, kwargs)


FusedFunction.profile = FusedMethod.profile = profile  # type: ignore[method-assign,assignment]
Plan.to_html, Plan.to_svg = to_html, to_svg  # type: ignore[method-assign,assignment]
