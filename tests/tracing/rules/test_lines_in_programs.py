"""The lines in cases/ again, in the midst of stores, handlers, branches and loops."""

import functools
import math
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from support.compare import ERRORS, Reference, assert_same, fetched, placed
from tracing.rules.snippets import function_of, lines_of, variables
from tracing.rules.test_lines import FILES, NEEDS, ON_EACH_DEVICE

from fusedsl import fuse
from fusedsl.driver import loops, trees
from fusedsl.tracing.capture import releasing

LINES = [
    line.removeprefix("library: ").removeprefix("numpy: ")
    for name in FILES + ON_EACH_DEVICE
    for line in lines_of(name)
    if all(is_there or word not in line for word, is_there in NEEDS.items())
]
untraced = functools.lru_cache(0)(lambda value: value)


def between_stores(line, state, *args):
    state.level = state.level + 1
    state.first = line(*args)
    state.log.append(line(*args))
    state.level = state.level * 0.5


def in_a_handler(line, state, *args):
    state.level = state.level + 1
    try:
        state.first = line(*args)
    except ERRORS:
        state.log.append("failed")
    return line(*args)


def across_branches(line, state, *args):
    before = line(*args)
    state.log.append(line(*args) if state.signs[0].sum() > 0 else state.level + 1)
    state.first = line(*args)
    del before
    return line(*args) if state.signs[1].sum() > 0 else None


def around_untraced_code(line, state, *args):
    state.log.append(untraced(line(*args)))
    untraced(line(*args))
    if state.signs[0].sum() > 0:
        state.first = untraced(line(*untraced(args)))
    return line(*args) if state.signs[1].sum() > 0 else None


def in_a_rolled_loop(line, state, *args):
    result = None
    for sign in state.signs.ravel()[:6]:
        state.log.append(result)
        result = line(*args) if sign > 0 else state.level * sign
    return result


PROGRAMS = [between_stores, in_a_handler, across_branches, around_untraced_code, in_a_rolled_loop]


def outcome(program, line, signs, *args, device="cpu"):
    level, signs, args = placed((np.ones(3), np.outer(signs, np.ones(3)), args), device)
    state = SimpleNamespace(level=level, signs=signs, log=[])
    try:
        result = program(line, state, *args)
    except (*ERRORS, AttributeError) as error:
        result = type(error).__name__
    return fetched((result, vars(state), args))


def check_in_program(program, code, device, monkeypatch):
    print(code)  # the last line that a failure shows
    monkeypatch.setattr(loops, "why_plain", lambda effort: None)
    monkeypatch.setattr(trees, "MAX_LOOP_LOSS", math.inf)
    monkeypatch.setattr(trees, "MIN_GRACE", 99)
    monkeypatch.setattr(releasing, "MAX_NEW_BYTES", 0)
    monkeypatch.setattr(releasing, "MIN_BYTES", 0)
    known = variables()
    line, names = function_of(code, known)
    fused, args = fuse(program), [known[name] for name in names]
    for signs in [(1, 1), (1, 1), (1, -1), (-1, 1), (1, -1)]:
        plain = functools.partial(outcome, program, line, signs)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            got = outcome(fused, line, signs, *args, device=device)
            assert_same(got, plain(*args), on_host=device == "cpu", reference=Reference(plain, *args))


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_sample_of_the_lines(program, monkeypatch):
    for code in LINES[PROGRAMS.index(program) :: 40]:
        check_in_program(program, code, "cpu", monkeypatch)


@pytest.mark.heavy
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_line(program, device, monkeypatch):
    for code in LINES:
        check_in_program(program, code, device, monkeypatch)
