"""Pickles a fused function as its plain function would be, and lets equal copies share their traces."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
import sys
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any

from fusedsl.function import FusedFunction
from fusedsl.options import OptionValues
from fusedsl.support.trees import Structure

MAX_LENDERS = 64
MAX_FINGERPRINTED_BYTES = 4 << 20  # past this, tracing again is quicker than comparing
MAX_BORROWED_CALLS = 16  # a copy that lives on does better with traces of its own

_lenders: OrderedDict[tuple[bytes, int], Copy] = OrderedDict()


def reduced(fused: FusedFunction[..., Any]) -> Any:
    """`@fuse` takes over the name by which pickle would look for the plain function.

    So a double of that function goes instead, under a name that leads to it. Each pickler can then do
    as it always does: pickle sends the name, and cloudpickle the code, if a worker could not import it.
    """
    function, name = fused.__wrapped__, getattr(fused, "__qualname__", "")
    owner = _found(fused.__module__, name)
    if not isinstance(owner, FusedFunction) or owner.__wrapped__ is not function:
        return Copy, (function, fused._values)
    if type(function) is not FunctionType:
        return name if owner is fused else (FusedFunction, (owner, fused._values))
    double = owner._double
    double.__code__, double.__dict__ = function.__code__, vars(function)
    double.__defaults__, double.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return _restored, (double, fused.__module__, name, fused._values, owner is fused)


def double_of(function: Any) -> FunctionType:
    double = FunctionType(
        function.__code__, function.__globals__, function.__name__, None, function.__closure__
    )
    functools.update_wrapper(double, function, updated=())
    del double.__wrapped__  # type: ignore[attr-defined]
    double.__qualname__ += "._double"
    return double


def _found(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _restored(double: FunctionType, module: str, name: str, values: OptionValues, is_owner: bool) -> Any:
    owner = _found(module, name)
    if isinstance(owner, FusedFunction) and vars(owner).get("_double") is double:  # it came by name
        return owner if is_owner else Copy(owner.__wrapped__, values)
    double.__qualname__ = name
    return Copy(double, values)


class Copy(FusedFunction[..., Any]):
    """An unpickled function. A Dask worker makes one for each task, and must not trace each anew.

    So its first calls go to an earlier copy, if that pickles to the same bytes at this very moment and
    has a trace for them that changes nothing but its arguments, and returns nothing that it captured.
    """

    _borrowed_calls = 0

    def _miss(
        self,
        key: Hashable,
        args: Any,
        kwargs: Any,
        structure: Structure,
        leaves: Sequence[Any],
        inputs: list[Any],
    ) -> Any:
        is_new = self._borrowed_calls < MAX_BORROWED_CALLS and not self._caches.traces
        fingerprint = self._fingerprint() if is_new else None
        if fingerprint:
            self._borrowed_calls += 1
            for (theirs, _), lender in list(_lenders.items()):
                if (
                    theirs == fingerprint
                    and lender._can_lend(args, structure, leaves, list(inputs))
                    and lender._fingerprint() == fingerprint
                ):
                    return lender(*args, **kwargs)
        result = super()._miss(key, args, kwargs, structure, leaves, inputs)
        if fingerprint and self._caches.traces:
            _lenders[fingerprint, id(self)] = self
            while len(_lenders) > MAX_LENDERS:
                _lenders.popitem(last=False)
        return result

    def _fingerprint(self) -> bytes | None:
        """Of its options and code, and of the values of all that it would take along to another process."""
        pickler: Any = sys.modules.get("cloudpickle", pickle)
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError):
            pickled = pickler.dumps((self.__wrapped__, self._values))
            return hashlib.sha256(pickled).digest() if len(pickled) <= MAX_FINGERPRINTED_BYTES else None
        return None

    def _can_lend(self, args: Any, structure: Structure, leaves: Sequence[Any], inputs: list[Any]) -> bool:
        found = self._known_trace(self._kinds(args, structure, leaves, inputs), leaves, inputs)
        if not found or found[0].returns_captured_array:
            return False
        return all(slot < len(leaves) for piece in found[0].program.pieces for slot, _ in piece.writes)
