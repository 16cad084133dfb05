"""Every schedule on offer must compute what the nest means."""

import pytest
from support.cuda_cases import CASES
from support.cuda_executor import SMALL_DEVICE, run_in_python
from support.cuda_nests import check

from fusedsl.schedule.cuda import candidates, choose, refusal


@pytest.mark.parametrize("name", CASES)
def test_the_chosen_schedule(name, run):
    builder = CASES[name]()
    check(builder, run, choose(builder.nest(), SMALL_DEVICE))


@pytest.mark.parametrize("name", CASES)
def test_the_other_candidates(name):
    builder = CASES[name]()
    chosen, *others = candidates(builder.nest(), SMALL_DEVICE)
    assert chosen == choose(builder.nest(), SMALL_DEVICE)
    assert refusal(builder.nest(), chosen, SMALL_DEVICE) is None
    for schedule in others:
        check(builder, run_in_python, schedule)
