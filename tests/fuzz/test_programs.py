"""A short, seeded run of random programs, and proof that such a run catches faults."""

import itertools
import re

import pytest
from fuzz.faults import FAULTS
from fuzz.reduce import failure_of
from fuzz.run import different_cases, report
from fuzz.strategies import GROUPS

from fusedsl.tracing.rules import name_of
from fusedsl.tracing.rules.table import LIBRARY_FUNCTIONS, RULES

PROGRAMS = {"cpu": 100, "cuda": 15}


@pytest.mark.parametrize("seed", range(2))
def test_random_programs_do_what_numpy_does(seed, device):
    for case in itertools.islice(different_cases(device, seed), PROGRAMS[device]):
        if error := failure_of(case, device):
            pytest.fail(report(case, error, device), pytrace=False)


@pytest.mark.parametrize("fault", ["wrong_tail", "missing_guard"])
def test_a_planted_fault_is_caught(fault):
    cases = itertools.islice(different_cases("cpu", 0), PROGRAMS["cpu"])
    with FAULTS[fault]():
        caught = next((case for case in cases if failure_of(case, "cpu")), None)
    assert caught is not None
    assert failure_of(caught, "cpu") is None


def test_programs_are_drawn_from_the_whole_op_table():
    questions = "can_cast common_type iscomplexobj isrealobj ndim result_type shape size strides"
    undefined = "empty empty_like"
    operators = "getitem setitem"
    used = set(re.findall(r"\w+", " ".join(code for lines in GROUPS.values() for _, code in lines)))
    fused = {name_of(function) for function in RULES.keys() - LIBRARY_FUNCTIONS}
    assert fused - used - set(f"{questions} {undefined} {operators}".split()) == set()
