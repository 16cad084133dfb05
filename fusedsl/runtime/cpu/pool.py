"""The idle blocks of the pool that large host arrays come from. Asking about them compiles nothing."""

from __future__ import annotations

from fusedsl.runtime.cpu import native


def empty_pool() -> None:
    """Give the idle blocks back to the system. Live arrays are not affected."""
    if native.is_loaded():
        native.runtime().empty_pool()


def idle_bytes() -> int:
    """Memory that the pool holds for later arrays."""
    return native.runtime().idle_bytes if native.is_loaded() else 0
