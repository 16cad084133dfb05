"""Random programs that are mostly Python, always the same ones."""

import pytest
from fuzz.python_oracle import check_program
from fuzz.python_programs import FIRST_WIDE_SEED

from fusedsl.tracing.capture.objects import Objects
from fusedsl.tracing.replay.recorder import Recorder

WIDE = range(FIRST_WIDE_SEED, FIRST_WIDE_SEED + 100)
FOUND = [260, 295, 308, 374, 429, 563, 621, 631, 20617, 601101]


@pytest.mark.parametrize("seeds", [range(100), WIDE, FOUND], ids=["first", "wide", "found"])
def test_all_that_can_be_reached_is_as_without_the_decorator(seeds):
    for seed in seeds:
        check_program(seed)


@pytest.mark.parametrize(("owner", "name"), [(Recorder, "guard"), (Objects, "guard_distinct")])
def test_a_missing_guard_is_caught(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *args: None)
    with pytest.raises(AssertionError):
        for seed in [295, 374, *range(20)]:
            check_program(seed)
