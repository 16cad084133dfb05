"""Maps object code into this process. The code is unmapped when nothing refers to it.

Neither class locks: `compiler` does.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm

# An unloaded library leaves 8 KB in its JIT, which are freed only with the JIT's last library.
_LIBRARIES_PER_JIT = 32
_library_numbers = itertools.count()


class CompactLibrary:
    """Linked by JITLink, which keeps sections together, as the small code model needs."""

    def __init__(self, object_code: bytes, imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for symbol, address in imports.items():
            builder.import_symbol(symbol, address)
        number = next(_library_numbers)
        self._name, self._jit = f"fusedsl.{number}", _jit(number // _LIBRARIES_PER_JIT)
        # Dropping any one tracker unloads the whole library.
        self._trackers = [builder.link(self._jit, self._name)]

    def find(self, symbol: str) -> int:
        self._trackers.append(self._jit.lookup(self._name, symbol))
        return int(self._trackers[-1][symbol])


class PortableLibrary:
    """Linked by MCJIT, as Numba does on every system that it supports."""

    def __init__(self, object_code: bytes, imports: Mapping[str, int], machine: Any) -> None:
        """The library takes `machine` over."""
        for symbol, address in imports.items():
            llvm.add_symbol(symbol, address)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()

    def find(self, symbol: str) -> int:
        if address := self._engine.get_global_value_address(symbol):
            return int(address)
        raise RuntimeError(f"Symbols not found: [ {symbol} ]")


@lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    return llvm.create_lljit_compiler(use_jit_link=True)
