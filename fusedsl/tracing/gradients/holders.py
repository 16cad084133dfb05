"""Outside objects in which the body has put a differentiated value, where untraced code could find it."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from fusedsl.tracing.numbers import SymbolicNumber
from fusedsl.tracing.proxy import is_proxy

_LEAD_EVERYWHERE = (type, ModuleType, FrameType, SymbolicNumber)


class Holders:
    def __init__(self) -> None:
        self._by_id: dict[int, Any] = {}

    def add(self, holder: Any) -> None:
        self._by_id[id(holder)] = holder
        if issubclass(type(holder), ModuleType):
            self.add(vars(holder))

    def are_reached_from(self, values: Iterable[Any]) -> bool:
        pending, visited = list(values) if self._by_id else [], set()
        while pending:
            if id(value := pending.pop()) in self._by_id or id(type(value)) in self._by_id:
                return True
            if id(value) in visited or is_proxy(value) or issubclass(type(value), _LEAD_EVERYWHERE):
                continue
            visited.add(id(value))
            if type(value) is not FunctionType:
                pending += gc.get_referents(value)
                continue
            names = value.__globals__
            if id(names) in self._by_id:
                return True
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            pending += [names[name] for name in _names_in(value.__code__) if name in names]
        return False


def _names_in(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if type(each) is CodeType for name in _names_in(each))
    return [*code.co_names, *inner]
