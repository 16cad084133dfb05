"""Widgets that change a segment's schedule, and redraw its source and resources."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args, get_origin, get_type_hints

import ipywidgets

from fusedsl.backends.interface import Schedule
from fusedsl.driver.segments import Segment
from fusedsl.exploring import markup

_VALUES_TRIED = sorted({*range(33), *(1 << power for power in range(15))})


class Panel:
    """`schedule` is the latest legal one, ready for `schedule=`. `widget` holds the controls and `view`."""

    def __init__(self, index: int, segment: Segment, candidates: Sequence[Schedule]) -> None:
        assert segment._scheduled
        self._step, self._candidates = segment._scheduled, candidates
        self._index, self._title = index, f"Segment {index} ({segment.kind})"
        self.schedule: Schedule = self._step.schedule
        self.fields: dict[str, Any] = {}
        self._is_drawing = False
        self.candidate = ipywidgets.Dropdown(
            description="candidate", layout={"width": "auto", "max_width": "720px"}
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
        self.candidate.observe(self._picked, "value")
        self.assembly.observe(self._redraw, "value")
        self._start_from(self.schedule)

    def _picked(self, change: Any) -> None:
        if not self._is_drawing:
            self._start_from(change["new"])

    def _start_from(self, schedule: Any) -> None:
        for control in self.fields.values():
            control.close()
        self._kind, types = type(schedule), get_type_hints(type(schedule))
        self.fields = {
            name: _control(name, value, types[name]) for name, value in dataclasses.asdict(schedule).items()
        }
        for name, control in self.fields.items():
            control.observe(partial(self._stepped, name) if types[name] is int else self._redraw, "value")
        self._controls.children = [each for name, each in self.fields.items() if types[name] is not bool]
        self._switches.children = [each for name, each in self.fields.items() if types[name] is bool]
        self._redraw()

    def _stepped(self, name: str, change: Any) -> None:
        """The arrows go on to the next value that some schedule allows. A typed one stays as it is."""
        old, new = change["old"], change["new"]
        if abs(new - old) == 1 and not self._is_drawing:
            legal = self._legal_values(name)
            onward = [value for value in legal if (value - old) * (new - old) > 0]
            self._is_drawing = True
            self.fields[name].value = min(onward, key=lambda value: abs(value - old), default=old)
            self._is_drawing = False
        if not self._is_drawing:
            self._redraw()

    def _legal_values(self, name: str) -> list[int]:
        models: list[Any] = [each for each in (self.schedule, *self._candidates) if type(each) is self._kind]
        refusal = partial(self._step.backend.refusal, self._step.nest)
        return [
            value
            for value in _VALUES_TRIED
            if not all(refusal(dataclasses.replace(model, **{name: value})) for model in models)
        ]

    def _redraw(self, _change: Any = None) -> None:
        schedule = self._kind(**{name: control.value for name, control in self.fields.items()})
        refusal = self._step.backend.refusal(self._step.nest, schedule)
        self._list(schedule, "refused" if refusal else "your own")
        if refusal:
            self._show(markup.paragraph(refusal, lead=f"{self._title} refuses it:"))
            return
        object.__setattr__(schedule, "_segment", self._index)  # so that `schedule=` takes it as it is
        self.schedule = schedule
        self._show(markup.paragraph("compiling…", lead=self._title))
        self._show(*self._report())

    def _list(self, schedule: Schedule, label: str) -> None:
        """The list shows what the fields say, also where that is no candidate."""
        options = [(each.describe(), each) for each in self._candidates]
        self._is_drawing = True
        self.candidate.options = options + [(f"({label})", schedule)] * (schedule not in self._candidates)
        self.candidate.value = schedule
        self._is_drawing = False

    def _show(self, *parts: str) -> None:
        self.view.value = str(markup.page(parts))

    def _report(self) -> list[str]:
        backend, schedule = self._step.backend, self.schedule
        kernels = backend.kernels(self._step.nest, schedule)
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
        code = (
            f"from {self._kind.__module__} import {self._kind.__name__}\n"
            f"@fuse(schedule={{{self._index}: {schedule!r}}})"
        )
        return [
            markup.paragraph(
                "To keep this schedule, pass schedule=panel.schedule, or copy:", lead=self._title
            ),
            markup.code(code),
            markup.table(heads, rows, heads[1:]),
            *(markup.listing(kernel, backend.device, part, unfolded=True) for kernel in kernels),
        ]

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """Where widgets cannot run, as in a notebook that is not trusted, the report alone shows."""
        return {
            **self.widget._repr_mimebundle_(**options),
            "text/plain": repr(self),
            "text/html": self.view.value,
        }

    def __repr__(self) -> str:
        return f"<panel of segment {self._index} at {self.schedule!r}; its controls need a running notebook>"


def _control(name: str, value: Any, kind: Any) -> Any:
    if kind is bool:
        return ipywidgets.Checkbox(value, description=name, indent=False, layout={"width": "100px"})
    if get_origin(kind) is Literal:
        return ipywidgets.Dropdown(
            options=get_args(kind), value=value, description=name, layout={"width": "200px"}
        )
    return ipywidgets.IntText(value, description=name, layout={"width": "170px"})
