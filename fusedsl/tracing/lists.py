"""Long lists of numbers. Such an argument is one input array, for as long as the body uses it as one."""

from __future__ import annotations

import dis
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.runtime.arrays import is_traceable
from fusedsl.support.trees import map_leaves, same_items
from fusedsl.tracing.arrays import constant_array, fresh, read
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.rules import MUTATORS

MAX_SYMBOLIC_NUMBERS = 64  # in a list up to this size, each number is traced by itself
_NUMBERS = frozenset([int, float, complex, bool, *(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")])
_ROWS = frozenset([list, tuple])
_MAX_RANK = 32
_CONVERTERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
_READ_LISTS_OTHERWISE = (np.block, np.histogramdd)


def is_long_list(value: Any) -> bool:
    """A list of many numbers, or of rows of one length that hold them."""
    if type(value) is not list:
        return False
    count, first, rank = 1, value, 0
    while type(first) in _ROWS and first and rank < _MAX_RANK:
        count, first, rank = count * len(first), first[0], rank + 1
    if count <= MAX_SYMBOLIC_NUMBERS or type(first) not in _NUMBERS:
        return False
    for _ in range(rank - 1):
        if not _ROWS.issuperset(map(type, value)) or len(set(map(len, value))) > 1:
            return False
        value = list(itertools.chain.from_iterable(value))
    return _NUMBERS.issuperset(map(type, value))


class LongList(list[Any]):
    """What the body gets for such an argument. It is a true list, so code that we cannot see is right.

    Any use of it as a list is reported, for the trace then depends on its values.
    """

    __slots__ = ("_array", "_items", "_on_use")

    def __init__(self, items: Sequence[Any], array: Proxy, on_use: Callable[[], None]) -> None:
        super().__init__(items)
        self._array: Proxy | None = array  # None once the body may have changed the list
        self._items, self._on_use = items, on_use

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def _used(self) -> None:
        if self._array is not None:
            self._array = None
            self._on_use()

    def _as_array(self) -> Proxy | None:
        """Its input array, while that still holds its values. Compiled code changes a list unseen."""
        if self._array is not None and not same_items(list.copy(self), self._items):
            self._used()
        return self._array

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        if isinstance(other, np.ndarray | np.generic):
            return operator.add(self, other)
        self.extend(other)
        return self

    def __imul__(self, other: Any) -> Any:  # type: ignore[misc]
        if isinstance(other, np.ndarray):
            return self * other
        self[:] = self * other
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.copy(),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.copy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        if ufunc is np.multiply and isinstance(inputs[0], np.generic):
            caller = sys._getframe(1)
            if dis.opname[caller.f_code.co_code[caller.f_lasti]] == "BINARY_OP":
                return operator.mul(inputs[0], self.copy())  # `np.int64(2) * items` repeats them
        kwargs = map_leaves(as_list, kwargs)
        if self._array is not None:
            return self._array._session.dispatch(function, inputs, kwargs)
        return function(*map(as_list, inputs), **kwargs)


def _reporting(name: str) -> Callable[..., Any]:
    def method(self: LongList, *args: Any, **kwargs: Any) -> Any:
        self._used()
        return getattr(list, name)(self, *args, **kwargs)

    return method


def _operator(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: LongList, other: Any) -> Any:
        if is_proxy(other):
            return NotImplemented  # the array's own operator takes it
        operands = self.copy(), as_list(other)
        return function(*(operands[::-1] if reflected else operands))

    return method


def _define_methods() -> None:
    special = "contains delitem getitem iter len repr reversed setitem"
    for name in [*(f"__{each}__" for each in special.split()), *(n for n in vars(list) if n[0] != "_")]:
        setattr(LongList, name, _reporting(name))
    for name in ("add", "mul", "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(LongList, f"__{name}__", _operator(getattr(operator, name)))
    for name in ("add", "mul"):
        setattr(LongList, f"__r{name}__", _operator(getattr(operator, name), reflected=True))


_define_methods()
LongList.__name__ = "list"  # as error messages call it


def as_list(value: Any) -> Any:
    return value.copy() if type(value) is LongList else value


def as_operands(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A call's positional arguments, with an array for each long list that NumPy would take for one."""
    is_converter = function in _CONVERTERS
    takes_arrays_only = is_converter or isinstance(function, np.ufunc)
    if function is operator.setitem:
        wanted = {2: args[0].dtype}
    else:
        wanted = {0: args[1] if len(args) > 1 else kwargs.get("dtype")} if is_converter else {}

    def operand(at: int, value: Any) -> Any:
        if function in _READ_LISTS_OTHERWISE or (at == 0 and function in MUTATORS):
            return as_list(value)
        given = value._as_array() if type(value) is LongList else None
        if given is not None and _converts_alike(given, wanted.get(at)):
            return fresh(read(given))
        value = as_list(value)
        if takes_arrays_only and is_long_list(value):
            array = np.array(value)
            if is_traceable(array) and _converts_alike(array, wanted.get(at)):
                return constant_array(array)
        return value

    return tuple(args) if kwargs.get("copy") is False else tuple(itertools.starmap(operand, enumerate(args)))


def _converts_alike(array: Any, dtype: Any) -> bool:
    """Made straight from a list, an array of integers has the range of each number checked."""
    if dtype is None or (target := np.dtype(dtype)) == array.dtype:
        return True
    return target.kind in "fc" and np.can_cast(array.dtype, target, "same_kind")
