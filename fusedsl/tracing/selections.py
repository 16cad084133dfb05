"""`x[mask]`, kept at full size for as long as nothing needs to know how many elements it has.

So `y[mask] = f(x[mask])` becomes a `where`, and `x[mask].sum(0)` a masked sum, with no graph break.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import BOOL, DType
from fusedsl.graph.node import Operation
from fusedsl.runtime.cpu.selecting import selected
from fusedsl.support.trees import map_leaves
from fusedsl.tracing import breaks, methods, sparse_masks
from fusedsl.tracing.arrays import current, fresh, may_leave_to_numpy, read
from fusedsl.tracing.lazy import is_untraced
from fusedsl.tracing.numbers import is_number, peek
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.rules import indexing, rule_for
from fusedsl.tracing.rules.table import axes_of, is_known
from fusedsl.tracing.session import NotFusable, active
from fusedsl.tracing.sites import current_site

_ALL = slice(None)
_UNKNOWN_LENGTH = "the length of a boolean selection depends on the data"
_EXTREMES = (np.max, np.min, np.amax, np.amin)
_MASKED_REDUCTIONS = (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, *_EXTREMES)
_ROW_REDUCTIONS = (*_MASKED_REDUCTIONS, np.argmin, np.argmax, np.linalg.norm)

Recording = Callable[[], Any]


class Selection(Proxy):
    """It becomes an ordinary proxy, by way of a graph break, when its storage is first asked for.

    Until then `_dense` has the mask's axes in place of the selected one, and `_after` more behind them.
    """

    def __init__(
        self, dense: Any, mask: Any, after: int, location: str, base: Selection | None = None
    ) -> None:
        self._session, self._dense, self._mask, self._after = dense._session, dense, mask, after
        self._session.selections[id(self)] = self
        self._location, self._is_scalar, self._writeable = location, False, True
        self._base = base  # of a view, whose steps are not known until that is resolved
        self._views: list[tuple[weakref.ref[Selection], Any]] = []  # each with its key
        self._source: Any = None  # the array of which `_dense` began as a copy
        if base is None:
            self._steps, self._order = (), None

    @property
    def dtype(self) -> DType:
        return self._dense.dtype if is_lazy(self) else super().dtype

    @property
    def ndim(self) -> int:
        return self._dense.ndim - self._mask.ndim + 1 if is_lazy(self) else super().ndim

    @property
    def _axis(self) -> int:
        return self.ndim - 1 - self._after

    def _like(self, dense: Any, after: int | None = None) -> Selection:
        return Selection(dense, self._mask, self._after if after is None else after, self._location)

    def __getattr__(self, name: str) -> Any:
        if name not in ("_storage", "_steps", "_order"):
            return super().__getattr__(name)
        with self._session.lock:
            if self._base is not None:
                resolve([self._base])
            elif self._dense is not None:
                for each in self._with_its_like():
                    each._become(each._picked())
            return vars(self)[name]

    def _with_its_like(self) -> list[Selection]:
        """As in `points[mask], labels[mask]`: a break for one would store a whole copy for the other."""
        token = active.set(self._session)
        try:
            others = [
                each
                for each in self._session.selections.values()
                if each is not self and is_lazy(each) and each._after and each._is_untouched()
                if _same_mask(each._mask, self._mask) and may_leave_to_numpy(each._source)
            ]
            for each in [self, *others]:
                each._dense = each._source if each._is_untouched() else each._dense
            return [self, *others]
        finally:
            active.reset(token)

    def _is_untouched(self) -> bool:
        return self._source is not None and read(self._source).node is read(self._dense).node

    def _become(self, picked: Proxy) -> None:
        self._storage, self._steps, self._order = picked._storage, picked._steps, picked._order
        self._dense = self._mask = self._base = self._source = None
        if self._steps:
            self._session.views[id(self)] = self
        was_resolving, self._session.is_resolving = self._session.is_resolving, True
        try:
            for reference, key in self._views:
                if (view := reference()) is not None:
                    view._become(self[key])
        finally:
            self._session.is_resolving = was_resolving

    def _picked(self) -> Any:
        token = active.set(self._session)
        try:
            operation = Operation(self._session.op_count, "getitem", self._location)
            if self._is_untouched():
                self._dense = self._source  # so that the break need not make the copy
            key = (*[_ALL] * self._axis, self._mask) if self._axis else self._mask
            is_on_host = may_leave_to_numpy(self._dense) and self._mask.device == "cpu"
            pick = selected if is_on_host and not self._axis else operator.getitem
            is_wasteful = self._dense is not self._source or any(
                each is not self and is_lazy(each) and each._dense is not each._source
                for each in self._session.selections.values()
            )
            picked = breaks.run_by_numpy(operation, _UNKNOWN_LENGTH, pick, (self._dense, key), {})
            if is_on_host and is_wasteful and type(picked) is Proxy and self._session.is_open:
                sparse_masks.note_share(picked, self._dense, self._location)
            return picked
        finally:
            active.reset(token)


def is_lazy(value: Any) -> bool:
    return type(value) is Selection and value._dense is not None


def resolve(operands: Iterable[Any]) -> None:
    for operand in operands:
        if is_lazy(operand):
            operand._storage  # noqa: B018


def handed_on(tree: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """With untraced proxies for the selections whose length is unknown, which Dask need not know."""

    def picked(leaf: Any) -> Any:
        array = leaf._picked() if is_lazy(leaf) else leaf
        if is_untraced(array):
            return array
        if array is not leaf and leaf._base is None:
            leaf._become(array)
        return leaf

    return map_leaves(picked, tree, is_leaf)


def lazy_rule(function: Any, args: Any, kwargs: Any) -> Recording | None:
    """How to record this call with no break, if it makes or uses a selection and there is a way."""
    if function in (operator.getitem, operator.setitem) and not is_lazy(args[0]):
        if (mask := _mask_in(args[1], args[0])) is None:
            return None
        parts = _parts_picked(args[0], args[1], mask)
        is_skipped = parts == "rows" and function is operator.setitem  # by kernels too
        if not is_skipped and sparse_masks.picks_few(args[0], mask):
            return _leave_to_numpy(
                f"it picks so few {parts} that NumPy, which needs no pass over the array, is quicker"
            )
        if function is operator.getitem and sparse_masks.was_sparse(args[0]):
            return _leave_to_numpy("it picked few elements in an earlier call, and their number was needed")
        if function is operator.getitem:
            return lambda: _select(args[0], args[1], mask)
        return (lambda: _put_back(*args)) if is_lazy(args[2]) and _same_mask(mask, args[2]._mask) else None
    lazy = [arg for arg in args if is_lazy(arg)]
    if not lazy or not all(_same_mask(each._mask, lazy[0]._mask) for each in lazy):
        return None
    if function is operator.getitem and is_lazy(args[1]):
        is_mask = args[1].dtype == BOOL and args[1].ndim == 1 and args[0]._axis == 0
        return (lambda: _narrowed(*args)) if is_mask else None
    if function in (operator.getitem, operator.setitem):
        return _indexing(*args)
    if function in _ROW_REDUCTIONS:
        return _reduction(function, args, kwargs) if lazy[0] is args[0] else None
    first = lazy[0]
    if not _is_elementwise(function, args, kwargs):
        return None
    operands = args[:1] if function is methods.astype else args
    if not all(_lines_up(each, first._after) for each in operands):
        return None

    def dense() -> list[Any]:
        return [_at_full_size(each, first._mask, first._after) for each in operands] + [
            *args[len(operands) :]
        ]

    if "out" not in kwargs:
        return lambda: first._like(function(*dense(), **kwargs))
    (out,) = kwargs["out"]
    if out is not args[0] or not is_lazy(out):
        return None
    return lambda: (function(*dense(), out=(out._dense,)), out)[1]


def _items(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _keeps_axis(item: Any) -> bool:
    return item is None or type(item) is slice


def _is_integer(item: Any) -> bool:
    return is_number(item) and isinstance(peek(item), int | np.integer) and type(peek(item)) is not bool


def _mask_in(key: Any, array: Any) -> Any:
    """The one mask of a key that otherwise only makes a view, unless its positions are known."""
    masks = [item for item in _items(key) if not (_keeps_axis(item) or item is ... or _is_integer(item))]
    if len(masks) != 1 or not is_proxy(array) or is_lazy(mask := masks[0]) or not indexing.is_mask(mask):
        return None
    if is_untraced(mask) or is_untraced(array) or not mask.ndim or breaks.are_known([mask, array]):
        return None
    return None if mask.ndim < array.ndim and is_known(mask) else mask


def _parts_picked(array: Any, key: Any, mask: Any) -> str:
    items = _items(key)
    if mask.ndim == array.ndim:
        return "elements"
    is_last = len(items) - 1 + mask.ndim == array.ndim or any(item is ... for item in items)
    return "columns" if is_last and items[-1] is mask else "rows"


def _leave_to_numpy(reason: str) -> Recording:
    def refuse() -> None:
        raise NotFusable(reason)

    return refuse


def _masked_view(array: Any, key: Any, mask: Any) -> tuple[Any, int]:
    """What the rest of the key gives, and how many of its axes follow the mask's."""
    entries = indexing.key_entries(array, key)
    view, (axis,) = indexing.basic_view(array, entries), indexing.array_axes(entries)
    indexing.require_fit(mask, view.shape[axis:])
    if not indexing.stays_in_place(key):
        view, axis = np.moveaxis(view, range(axis, axis + mask.ndim), range(mask.ndim)), 0
    return view, view.ndim - axis - mask.ndim


def _select(array: Any, key: Any, mask: Any) -> Selection:
    view, after = _masked_view(array, key, mask)
    selection = Selection(fresh(read(view)), fresh(read(mask)), after, current_site().location)
    selection._source = view
    return selection


def _narrowed(selection: Selection, chosen: Selection) -> Selection:
    """As in `y[y > 0]`, where `y` is `x[mask]`."""
    both = fresh(read(selection._mask & chosen._dense))
    narrowed = Selection(fresh(read(selection._dense)), both, selection._after, selection._location)
    narrowed._source = selection._source
    return narrowed


def _put_back(array: Any, key: Any, value: Selection) -> None:
    view, after = _masked_view(array, key, value._mask)
    if after != value._after or value._dense.ndim > view.ndim:
        raise NotFusable(_UNKNOWN_LENGTH)
    np.copyto(view, value._dense, casting="unsafe", where=value._mask[(..., *[None] * after)])


def _indexing(selection: Selection, key: Any, *value: Any) -> Recording | None:
    """A read or a write that takes all of the selected axis."""
    items = list(_items(key))
    arrays = [item for item in items if not (_keeps_axis(item) or item is ... or _is_integer(item))]
    is_table = [
        (is_proxy(x) and not is_lazy(x) and x.dtype.kind in "iu" and x.ndim > 0)
        or (type(x) is list and all(map(_is_integer, x)))
        for x in arrays
    ]
    ellipses = [at for at, item in enumerate(items) if item is ...]
    spare = selection.ndim - sum(item is not None and item is not ... for item in items)
    if (
        not all(is_table)
        or (arrays and (value or not indexing.stays_in_place(key)))
        or len(ellipses) > 1
        or spare < 0
    ):
        return None
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [_ALL] * spare
    at = [at for at, item in enumerate(items) if item is not None][selection._axis]
    whole = items[at]
    if type(whole) is not slice or not all(part is None for part in (whole.start, whole.stop, whole.step)):
        return None
    before, after = (sum(map(_keeps_axis, side)) for side in (items[:at], items[at + 1 :]))
    mask, dense_key = selection._mask, (*items[:at], *[_ALL] * selection._mask.ndim, *items[at + 1 :])

    def pick() -> Selection:
        dense = selection._dense[dense_key]
        if arrays:
            follow = any(item is arrays[0] for item in items[at:])
            return selection._like(dense, dense.ndim - before - mask.ndim if follow else after)
        view = Selection(dense, mask, after, selection._location, selection)
        selection._views.append((weakref.ref(view), key))
        return view

    if not value:
        return pick
    if not _lines_up(value[0], after):
        return None
    return lambda: operator.setitem(selection._dense, dense_key, _at_full_size(value[0], mask, after))


def _reduction(function: Any, args: Any, kwargs: Any) -> Recording | None:
    selection, options = args[0], {name: x for name, x in kwargs.items() if name != "axis"}
    most = 1 if function is np.linalg.norm or "axis" in kwargs else 2
    axis = args[1] if len(args) > 1 else kwargs.get("axis")
    if len(args) > most or set(options) - {"dtype", "ddof", "keepdims", "ord"} or selection.dtype.kind == "c":
        return None
    if axis is not None and not all(map(_is_integer, _items(axis))):
        return None
    own, mask, keepdims = selection._axis, selection._mask, options.get("keepdims", False)

    def record() -> Any:
        axes = axes_of(axis, selection.ndim)
        dense_axes = tuple(at if at < own else at + mask.ndim - 1 for at in axes)
        if own not in axes:
            sparse_masks.note_row_reduction(selection._dense, mask, selection._location)
            result = function(
                selection._dense, axis=dense_axes if type(axis) is tuple else dense_axes[0], **options
            )
            return selection._like(result, selection._after - (not keepdims) * sum(at > own for at in axes))
        if function not in _MASKED_REDUCTIONS:
            raise NotFusable(_UNKNOWN_LENGTH)
        extra = tuple(range(own, own + mask.ndim - 1))
        result = _masked(function, selection, (*dense_axes, *extra), options)
        return fresh(read(np.squeeze(result, extra))) if keepdims else result

    return record


def _masked(function: Any, selection: Selection, axes: tuple[int, ...], options: dict[str, Any]) -> Any:
    dense, chosen = selection._dense, selection._mask[(..., *[None] * selection._after)]
    if function not in _EXTREMES:
        return function(dense, axes, where=chosen, **options)
    if dense.size == 0 or dense.dtype.kind not in "iuf":
        raise NotFusable(_UNKNOWN_LENGTH)
    kind, is_max = dense.dtype, function in (np.max, np.amax)
    least, most = (-np.inf, np.inf) if kind.kind == "f" else (np.iinfo(kind).min, np.iinfo(kind).max)
    best = function(dense, axes, where=chosen, initial=least if is_max else most, **options)
    message = (
        f"zero-size array to reduction operation {'maximum' if is_max else 'minimum'} which has no identity"
    )
    return fresh(read(best).checked(read(~selection._mask.any()), ValueError, message), scalar=True)


def _lines_up(operand: Any, after: int) -> bool:
    """Whether it broadcasts against a selection in the same way whatever the length of that is."""
    if is_lazy(operand):
        return bool(operand._after == after)
    if type(operand) in (list, tuple):
        return after > 0 and all(map(is_number, operand))
    if not is_proxy(operand) or is_untraced(operand):
        return is_number(operand)
    return operand.ndim <= after or bool(operand.shape[-1 - after] == 1)


def _at_full_size(operand: Any, mask: Any, after: int) -> Any:
    if is_lazy(operand):
        return operand._dense
    if not is_proxy(operand) or operand.ndim <= after:
        return operand
    return operand[(..., *[None] * (mask.ndim - 1), *[_ALL] * after)]


def _is_elementwise(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether the call gives the same at full size, where unselected elements must raise no error."""
    if function is methods.astype:
        return len(args) == 2 and not kwargs and np.dtype(args[1]).char in "?bBhHiIlLqQefd"
    if function in (np.where, np.clip):
        return len(args) == 3 and not kwargs
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    may_raise = (
        function is np.power
        and not is_number(args[1])
        and getattr(args[1], "dtype", np.dtype(int)).kind == "i"
    )
    is_fused = rule_for(function) is not None and not current().outside.reports_float_errors()
    return is_ufunc and is_fused and not may_raise and set(kwargs) <= {"out"}


def _same_mask(a: Any, b: Any) -> bool:
    return a is b or read(a).node is read(b).node
