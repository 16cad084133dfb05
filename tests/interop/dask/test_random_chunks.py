"""The random programs of tests/fuzz, on random chunks."""

import itertools
import random

import dask.array as da
import numpy as np
import pytest
from fuzz.cases import NAMES, arguments_of
from fuzz.oracle import ERRORS, _judge_and_adopt, _require_same, quietly
from fuzz.run import different_cases
from support.lazy import computed

from fusedsl import fuse
from fusedsl.interop.dask import handover


def chunked(rng, array):
    def cuts(extent):
        ends = sorted(rng.randint(0, extent) for _ in range(rng.choice([0, 0, 1, 1, 2])))
        return tuple(stop - start for start, stop in itertools.pairwise([0, *ends, extent]))

    return da.from_array(array, tuple(map(cuts, array.shape)))


def fresh_arguments(case):
    """Dask arrays share no memory."""
    named, _ = arguments_of(case.arguments, case.calls[0])
    return {name: x.copy() if type(x) is np.ndarray else x for name, x in named.items()}


def check_case(case, rng):
    """Whether it was compared: NumPy may refuse it, and at a graph break Dask's own function decides."""
    theirs, ours = fresh_arguments(case), fresh_arguments(case)
    fused = fuse(case.function())
    try:
        fused.__wrapped__(*fresh_arguments(case).values())
    except ERRORS:
        return False
    if any("graph break" in each.reason for each in fused.plan(*ours.values()).fallbacks):
        return False
    for name, value in ours.items():
        if type(value) is np.ndarray and (name == "x" or rng.random() < 0.7):
            ours[name] = chunked(rng, value)
    (results, seen), after = computed((fused(*ours.values()), ours))
    scope, seen = NAMES | theirs, iter(seen)
    for statement in case.statements:
        exec(statement.line, scope)
        if statement.family:
            _judge_and_adopt(statement, scope, np.asarray(next(seen)))
    for name, got in [*zip(case.results, results, strict=True), *after.items()]:
        _require_same(name, np.asarray(got), np.asarray(scope[name]))
    return True


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.heavy)])
def test_programs_do_what_numpy_does(count, monkeypatch):
    compared = 0
    for number, case in enumerate(itertools.islice(different_cases("cpu", count), count)):
        monkeypatch.setattr(handover, "LARGEST_TABLE", number % 2 * 100)
        try:
            with quietly():
                compared += check_case(case, random.Random(number))
        except Exception as error:
            error.add_note(f"program {number}:\n{case.source}\n{case.calls[0]}")
            raise
    assert compared > count // 2
