"""Pickles a fused function as its plain function would be."""

from __future__ import annotations

import copyreg
import sys
from types import FunctionType
from typing import Any

from fusedsl.api.function import FusedFunction
from fusedsl.api.options import OptionValues
from fusedsl.driver.borrowing import BorrowingDriver


class Copy(FusedFunction[..., Any]):
    """An unpickled function, which shares the traces of equal ones."""

    _driver_type = BorrowingDriver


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


copyreg.pickle(FusedFunction, reduced)
copyreg.pickle(Copy, reduced)
