"""The options that steer a call, once they have been checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.schedule.fusion.controls import Controls


@dataclass(frozen=True)
class Options:
    controls: Controls = field(default_factory=Controls)
    strict: bool = False
    cache_size: int = 256
    schedule: Mapping[int, Any] = field(default_factory=dict)  # by the index of a segment
    autotune: bool = False
    is_disabled: bool = False

    def require_segments(self, count: int) -> None:
        for index in self.schedule:
            if index >= count:
                raise FusionError(f"schedule= names segment {index}, but the plan has only {count}")
