"""Reads the masks of joins, rolls and pads: where along an axis each one changes its answer."""

from __future__ import annotations

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from fusedsl.schedule.loops.nest import ADDRESSED, Nest
from fusedsl.support.rounding import ceil_div

NESTS_REMEMBERED = 32  # enough for the many questions about the one that is being scheduled


class EdgeTest(NamedTuple):
    """A comparison that gives one answer where the index along `axis` is below `cut`, and else the other."""

    axis: int
    cut: int
    holds_below: bool


def _known_integer(nest: Nest, at: int) -> int | None:
    value = nest.body.values[at]
    if "int" not in value.dtype or value.op not in ("constant", "scalar"):
        return None
    number = value.number if value.op == "constant" else dict(nest.geometry.fixed_scalars).get(value.attr)
    return None if number is None else int(number)


@lru_cache(NESTS_REMEMBERED)
def edge_tests(nest: Nest) -> dict[int, EdgeTest]:
    """By their positions in the body."""
    values, geometry = nest.body.values, nest.geometry
    tests = {}
    for at, value in enumerate(values):
        if value.op not in ("less", "less_equal"):
            continue
        # Lowering writes `index < bound`, and its opposite `bound <= index`.
        index, limit = value.args if value.op == "less" else value.args[::-1]
        if values[index].op != "index" or (bound := _known_integer(nest, limit)) is None:
            continue
        offset, strides = geometry.accesses[values[index].attr]
        moving = [axis for axis, stride in enumerate(strides) if stride and geometry.extents[axis] > 1]
        if len(moving) == 1:
            stride = strides[moving[0]]
            cut = ceil_div(bound - offset, stride) if stride > 0 else (offset - bound) // -stride + 1
            tests[at] = EdgeTest(moving[0], cut, (stride > 0) == (value.op == "less"))
    return tests


@lru_cache(NESTS_REMEMBERED)
def steady_runs(nest: Nest, axis: int) -> list[int]:
    """For each value, a number such that it changes along `axis` only at its multiples; 0 if never."""
    tests, runs = edge_tests(nest), list[int]()
    for at, value in enumerate(nest.body.values):
        if at in tests:
            inside = tests[at].axis == axis and 0 < tests[at].cut < nest.geometry.extents[axis]
            runs.append(tests[at].cut if inside else 0)
        elif at in nest.body.folds or (
            value.op in ADDRESSED and nest.geometry.accesses[value.attr].strides[axis]
        ):
            runs.append(1)
        else:
            runs.append(gcd(*(runs[arg] for arg in value.args)))
    return runs


def masked_run(nest: Nest, access: int, axis: int) -> int:
    """A number such that vectors that divide it are wholly in or out of each mask, and stay aligned."""
    runs, run = steady_runs(nest, axis), 0
    for value in nest.body.values:
        if value.op in ("load_if", "gather") and value.attr == access:
            run = gcd(run, *(runs[arg] for arg in value.args), *(_factor(nest, at) for at in value.args[1:]))
    return run


def _factor(nest: Nest, at: int) -> int:
    """A known factor of a gather's displacement, which is a sum of indices times strides."""
    value = nest.body.values[at]
    if value.op == "add":
        return gcd(*(_factor(nest, arg) for arg in value.args))
    stride = _known_integer(nest, value.args[1]) if value.op == "multiply" else None
    return 1 if stride is None else stride


def steady_indices(nest: Nest, axis: int, vector: int) -> list[int]:
    """The accesses of indices that only feed tests whose answers hold for a whole vector."""
    values, tests = nest.body.values, edge_tests(nest)
    if not tests:
        return []
    runs = steady_runs(nest, axis)
    exact = {
        arg for at, value in enumerate(values) if at not in tests or runs[at] % vector for arg in value.args
    }
    exact |= {store.value for store in nest.body.stores}
    indices = {at: value.attr for at, value in enumerate(values) if value.op == "index"}
    needed = {access for at, access in indices.items() if at in exact}
    return [
        access for access in indices.values() if access not in needed and nest.body.accesses[access] is None
    ]
