"""`x[mask]`, kept at full size for as long as nothing needs to know how many elements it has.

So `y[mask] = f(x[mask])` becomes a `where`, and `x[mask].sum()` a masked sum, with no graph break.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import BOOL, DType
from fusedsl.graph.node import Operation
from fusedsl.support.trees import map_leaves
from fusedsl.tracing import breaks, methods
from fusedsl.tracing.arrays import fresh, read
from fusedsl.tracing.lazy import is_untraced
from fusedsl.tracing.numbers import is_number
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.rules import rule_for
from fusedsl.tracing.session import active
from fusedsl.tracing.sites import current_site

_MASKED_REDUCTIONS = (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all)


class Selection(Proxy):
    """It becomes an ordinary proxy, by way of a graph break, when its storage is first asked for."""

    def __init__(self, dense: Any, mask: Any, location: str) -> None:
        self._owner, self._dense, self._mask, self._location = dense._session, dense, mask, location
        self._steps, self._order, self._is_scalar, self._writeable = (), None, False, True

    @property
    def dtype(self) -> DType:
        return self._dense.dtype if is_lazy(self) else super().dtype

    @property
    def ndim(self) -> int:
        return 1 if is_lazy(self) else super().ndim

    def __getattr__(self, name: str) -> Any:
        if name != "_storage":
            return super().__getattr__(name)
        with self._session.lock:
            return self._storage if self._dense is None else self._resolved()

    def _resolved(self) -> Any:
        self._become(self._picked())
        return self._storage

    def _become(self, picked: Proxy) -> None:
        self._storage, self._dense, self._mask = picked._storage, None, None

    def _picked(self) -> Any:
        token = active.set(self._session)
        try:
            operation = Operation(self._session.op_count, "getitem", self._location)
            cause = "the length of a boolean selection depends on the data"
            return breaks.run_by_numpy(operation, cause, operator.getitem, (self._dense, self._mask), {})
        finally:
            active.reset(token)


def is_lazy(value: Any) -> bool:
    return type(value) is Selection and value._dense is not None


def resolve(operands: Iterable[Any]) -> None:
    for operand in operands:
        if is_lazy(operand):
            operand._storage  # noqa: B018


def handed_on(tree: Any) -> Any:
    """With Dask's own arrays for the proxies whose length is unknown, which Dask need not know."""

    def picked(leaf: Any) -> Any:
        array = leaf._picked() if is_lazy(leaf) else leaf
        if is_untraced(array):
            return array._array
        if array is not leaf:
            leaf._become(array)
        return leaf

    return map_leaves(picked, tree)


def lazy_rule(function: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    """How to record this call with no break, if it makes or uses a selection and there is a way."""
    if function is operator.getitem:
        if not _is_mask_of(args[1], args[0]):
            return None
        location = current_site().location
        return lambda: Selection(fresh(read(args[0])), fresh(read(args[1])), location)
    lazy = [arg for arg in args if is_lazy(arg)]
    if not lazy or not all(_same_mask(each._mask, lazy[0]._mask) for each in lazy):
        return None
    first, mask = lazy[0], lazy[0]._mask
    dense = [arg._dense if is_lazy(arg) else arg for arg in args]
    if function is operator.setitem:
        if _is_mask_of(args[1], args[0]) and is_lazy(args[2]) and _same_mask(args[1], mask):
            return lambda: np.copyto(args[0], dense[2], casting="unsafe", where=mask)
        return None
    if function in _MASKED_REDUCTIONS and len(args) == 1 and set(kwargs) <= {"dtype", "ddof"}:
        return (lambda: function(dense[0], where=mask, **kwargs)) if first.dtype.kind != "c" else None
    if not _is_elementwise(function, args, kwargs):
        return None
    if "out" not in kwargs:
        return lambda: Selection(function(*dense, **kwargs), mask, first._location)
    (out,) = kwargs["out"]
    if out is not args[0] or not is_lazy(out):
        return None
    return lambda: (function(*dense, out=(out._dense,)), out)[1]


def _is_elementwise(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether the call gives the same at full size, where unselected elements must raise no error."""
    if function is methods.astype:
        return len(args) == 2 and not kwargs and np.dtype(args[1]).char in "?bBhHiIlLqQefd"
    if not all(is_lazy(arg) or is_number(arg) or (is_proxy(arg) and not arg.ndim) for arg in args):
        return False
    if function in (np.where, np.clip):
        return len(args) == 3 and not kwargs
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    may_raise = function is np.power and is_proxy(args[1]) and args[1].dtype.kind == "i"
    is_fused = rule_for(function) is not None and not {"raise", "call"} & set(np.geterr().values())
    return is_ufunc and is_fused and not may_raise and set(kwargs) <= {"out"}


def _is_mask_of(mask: Any, array: Any) -> bool:
    if not is_proxy(mask) or not is_proxy(array) or is_lazy(mask) or is_lazy(array) or mask.dtype != BOOL:
        return False
    return mask.ndim > 0 and mask.shape == array.shape and not breaks.are_known([mask, array])


def _same_mask(a: Any, b: Any) -> bool:
    return a is b or read(a).node is read(b).node
