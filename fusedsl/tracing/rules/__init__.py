"""How each NumPy function is written in primitives. Importing a module here fills the table."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from fusedsl.tracing import methods
from fusedsl.tracing.rules import (  # noqa: F401
    assignment,
    compositions,
    creation,
    differences,
    draws,
    histograms,
    indexing,
    joining,
    library,
    products,
    reductions,
    scatters,
    searching,
    shapes,
    sorting,
    special,
    statistics,
    ufuncs,
)
from fusedsl.tracing.rules.table import RULES, Rule


class _Mutators:
    """The functions that change an argument with no `out=`."""

    _named = frozenset(
        [
            *(operator.setitem, methods.fill, np.copyto, np.put, np.place, np.putmask),
            *(np.put_along_axis, np.fill_diagonal),
        ]
    )

    def __contains__(self, function: Any) -> bool:
        return function in self._named or (function.__name__ == "at" and _ufunc_behind(function) is not None)


MUTATORS = _Mutators()


def _ufunc_behind(method: Any) -> np.ufunc | None:
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, np.ufunc) else None


def name_of(function: Any) -> str:
    ufunc = _ufunc_behind(function)
    return f"{ufunc.__name__}.{function.__name__}" if ufunc else str(function.__name__)


@functools.lru_cache(maxsize=2048)
def rule_for(function: Any) -> Rule | None:
    if function in RULES:
        return RULES[function]
    if isinstance(function, np.ufunc):
        return functools.partial(ufuncs.call_ufunc, function) if ufuncs.has_rule(function) else None
    if name := special.name_in_scipy(function):
        return special.FUNCTIONS[name]
    ufunc = _ufunc_behind(function)
    methods_by_name: dict[str, Rule] = {
        "reduce": reductions.ufunc_reduce,
        "accumulate": reductions.ufunc_accumulate,
        "outer": ufuncs.ufunc_outer,
        "at": scatters.ufunc_at,
    }
    method = methods_by_name.get(function.__name__)
    return functools.partial(method, ufunc) if ufunc and method else None
