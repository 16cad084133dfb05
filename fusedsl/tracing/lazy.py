"""Proxies for the lazy arrays that turn up in the middle of a trace.

The body must never hold such an array itself: its operators would keep a proxy for later.
"""

from __future__ import annotations

from typing import Any

from fusedsl.graph.dtypes import DType
from fusedsl.runtime.deferred import Deferred
from fusedsl.tracing.proxy import Proxy
from fusedsl.tracing.session import Session


class Untraced(Proxy):
    """A lazy array of unknown length, or of a type that is not traced. Each use of it breaks the graph.

    If its storage is asked for, its length is computed, and it becomes an ordinary proxy.
    """

    def __init__(self, session: Session, array: Any) -> None:
        self._session, self._array = session, array
        self._steps, self._order, self._is_scalar, self._writeable = (), None, False, True

    @property
    def dtype(self) -> DType:
        return self._array.dtype if is_untraced(self) else super().dtype

    @property
    def ndim(self) -> int:
        return self._array.ndim if is_untraced(self) else super().ndim

    def __getattr__(self, name: str) -> Any:
        if name != "_storage":
            return super().__getattr__(name)
        assert self._session.executor.deferrer
        self._storage = self._session.mirror(self._session.executor.deferrer.measured(self._array))
        self._array = None
        return self._storage


def is_untraced(value: Any) -> bool:
    return type(value) is Untraced and value._array is not None


def is_lazy_array(session: Session, leaf: Any) -> bool:
    deferrer = session.executor.deferrer
    return deferrer is not None and deferrer.is_lazy(leaf)


def proxy_for(session: Session, array: Any, name: str) -> Proxy:
    assert session.executor.deferrer
    deferred = session.executor.deferrer.adopted(array)
    if type(deferred) is not Deferred:
        return Untraced(session, array)
    storage = next((each for each in list(session.storages) if each.real is deferred), None)
    return Proxy(session, storage or session.mirror(deferred, original=array, origin=array, name=name))
