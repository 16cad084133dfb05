"""Runs random Python programs with and without `fuse`, and compares all that can be reached after each call.

PYTHONPATH=tests python -m fuzz.python_oracle --first 1000 --programs 5000
"""

import argparse
import collections
import contextlib
import io
import math
import sys
import types
from unittest import mock

import numpy as np
from fuzz.python_programs import PARAMETERS, WORLD, program

import fusedsl
from fusedsl.driver import loops, trees
from fusedsl.tracing.capture import gate, releasing

STATE = f"{PARAMETERS}, G, GA, LOG, TABLE, SHARED, QUEUE, Box.rate, "
STATE += "TICK.__closure__[0].cell_contents, RNG.random(), next(FEED)"


def snapshot(value, seen):
    """Values, types, and which places hold one and the same object."""
    if isinstance(value, int | float | str | np.generic | None):
        return type(value).__name__, value
    if not isinstance(value, tuple):
        if id(value) in seen:
            return "the same as", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if type(value) is np.ndarray:
        return value.dtype.name, value.tolist()
    if isinstance(value, tuple | list | collections.deque):
        return type(value).__name__, [snapshot(item, seen) for item in value]
    attributes = value if isinstance(value, dict) else vars(value) | {"args": getattr(value, "args", None)}
    return type(value).__name__, {name: snapshot(item, seen) for name, item in attributes.items()}


def history(source, changes, decorate):
    module = sys.modules["drawn"] = types.ModuleType("drawn")
    names = vars(module)
    exec(compile(WORLD + source, "drawn.py", "exec"), names)
    function, states = decorate(names["f"]), []
    for change in changes:
        exec(change, names)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                result = function(*eval(PARAMETERS, names))
            except names["Refused"] as error:
                result = error
            except (IndexError, ZeroDivisionError, np.linalg.LinAlgError) as error:
                result = type(error).__name__
        states.append(snapshot((result, printed.getvalue(), *eval(STATE, names)), {}))
    return states


def limits_for(seed):
    """Odd seeds compile their loops, though arrays so small would leave them plain.

    Of every five, one gives up tracing at some step of Python, and one after some op. One in three frees its
    dead arrays, as if they were large.
    """
    point = seed // 10
    if seed % 2:
        yield loops, "why_plain", lambda effort: None
        yield trees, "MAX_LOOP_LOSS", math.inf
    if seed % 3 == 0:
        yield releasing, "MAX_NEW_BYTES", point % 4 * 100
        yield releasing, "MIN_BYTES", 0
    if seed % 5 == 0:
        yield gate, "MAX_HOOKS", 1 + point % 150
    elif seed % 5 == 1:
        yield gate.Gate, "why_plain_from_here", lambda self: gives_up(self, 1 + point % 25)


def gives_up(self, ops):
    return self.session.is_open and self.session.op_count >= ops and not self.recorder.is_behind and "a test"


def check_program(seed):
    source, changes = program(seed)
    want = history(source, changes, lambda function: function)
    with contextlib.ExitStack() as patches:
        for limit in limits_for(seed):
            patches.enter_context(mock.patch.object(*limit))
        got = history(source, changes, fusedsl.fuse)
    names = ["the result", "what it printed", *STATE.split(", ")]
    for call, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        for name, a, b in zip(names, ours[1], theirs[1], strict=True):
            assert a == b, (
                f"{source}\nafter {changes[: call + 1]}, {name} is\n{a!s:.600}\nand not\n{b!s:.600}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--programs", type=int, default=1000)
    options, failures = parser.parse_args(), 0
    for seed in range(options.first, options.first + options.programs):
        try:
            check_program(seed)
        except Exception as error:  # noqa: BLE001  # each is reported
            failures += 1
            print(f"FAILED seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{failures} of {options.programs} programs failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
