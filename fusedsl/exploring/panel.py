"""Widgets that change a segment's schedule, and redraw its source and resources."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin, get_type_hints

import ipywidgets

from fusedsl.backends.interface import Schedule
from fusedsl.driver.segments import Segment
from fusedsl.exploring import markup


class Panel:
    """`schedule` is the latest legal one, ready for `schedule=`. `widget` holds the controls and `view`."""

    def __init__(self, segment: Segment, candidates: Sequence[Schedule]) -> None:
        assert segment._scheduled
        self._step = segment._scheduled
        self.schedule: Schedule = self._step.schedule
        self.fields: dict[str, Any] = {}
        self.candidate = ipywidgets.Dropdown(
            options=[(each.describe(), each) for each in candidates],
            value=self.schedule,
            description="candidate",
            layout={"width": "auto", "max_width": "720px"},
        )
        self.assembly = ipywidgets.Checkbox(
            description="show assembly" if segment.device == "cpu" else "show PTX"
        )
        self.view = ipywidgets.HTML()
        self._controls = ipywidgets.HBox(layout={"flex_flow": "row wrap"})
        self._switches = ipywidgets.HBox(layout={"flex_flow": "row wrap", "margin": "0 0 0 88px"})
        self.widget = ipywidgets.VBox(
            [self.candidate, self._controls, self._switches, self.assembly, self.view]
        )
        self.candidate.observe(lambda change: self._start_from(change["new"]), "value")
        self.assembly.observe(self._redraw, "value")
        self._start_from(self.schedule)

    def _start_from(self, schedule: Any) -> None:
        for control in self.fields.values():
            control.close()
        self._kind, types = type(schedule), get_type_hints(type(schedule))
        self.fields = {
            name: _control(name, value, types[name]) for name, value in dataclasses.asdict(schedule).items()
        }
        for control in self.fields.values():
            control.observe(self._redraw, "value")
        self._controls.children = [each for name, each in self.fields.items() if types[name] is not bool]
        self._switches.children = [each for name, each in self.fields.items() if types[name] is bool]
        self._redraw()

    def _redraw(self, _change: Any = None) -> None:
        schedule = self._kind(**{name: control.value for name, control in self.fields.items()})
        backend, nest = self._step.backend, self._step.nest
        if refusal := backend.refusal(nest, schedule):
            self.view.value = str(markup.page([markup.paragraph(refusal, lead="Refused:")]))
            return
        self.schedule = schedule
        kernels = backend.kernels(nest, schedule)
        reports = [dataclasses.asdict(kernel.resources()) for kernel in kernels]
        heads = ["kernel", *(name.replace("_", " ") for name in reports[0])]
        rows = [
            [
                kernel.name,
                *(f"{value:.0%}" if name == "occupancy" else value for name, value in report.items()),
            ]
            for kernel, report in zip(kernels, reports, strict=True)
        ]
        part: Literal["source", "assembly"] = "assembly" if self.assembly.value else "source"
        listings = [markup.listing(kernel, backend.device, part, unfolded=True) for kernel in kernels]
        heading = markup.paragraph(repr(schedule))
        self.view.value = str(markup.page([heading, markup.table(heads, rows, heads[1:]), *listings]))

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return {**self.widget._repr_mimebundle_(**options), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<panel at {self.schedule!r}; its controls need a running notebook>"


def _control(name: str, value: Any, kind: Any) -> Any:
    if kind is bool:
        return ipywidgets.Checkbox(value, description=name, indent=False, layout={"width": "100px"})
    if get_origin(kind) is Literal:
        return ipywidgets.Dropdown(
            options=get_args(kind), value=value, description=name, layout={"width": "200px"}
        )
    return ipywidgets.IntText(value, description=name, layout={"width": "170px"})
