"""Runs CPython's own library tests twice: as they are, and with all their Python calls rewritten.

    python tools/check_rewriter.py [--roll] [test.test_functools ...]

The hooks do only what the instructions would have done, so a test that fails in the second run alone shows a
fault of the rewriter. With --roll, each loop also runs turn by turn through its outlined functions.
The tests are read from this interpreter's installation, which must include the `test` package.
"""

from __future__ import annotations

import argparse
import functools
import sys
import unittest
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

from fusedsl.tracing.bytecode import operations
from fusedsl.tracing.bytecode.outlining import AGAIN
from fusedsl.tracing.bytecode.rewriter import Rewriter

MODULES = """
    argparse bisect collections contextlib copy csv dataclasses enum fractions functools graphlib heapq
    keywordonlyarg patma positional_only_arg pprint scope shlex statistics string textwrap unpack with
"""


class PlainHooks:
    def __init__(self, *, rolls: bool) -> None:
        self.rewriter, self._rolls = Rewriter(self._perform), rolls

    def rewritten(self, callee: Any) -> Any:
        if type(callee) is MethodType:
            return MethodType(self.rewritten(callee.__func__), callee.__self__)
        return (type(callee) is FunctionType and self.rewriter.function(callee)) or callee

    def _perform(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if operation is operations.call:
            return operation(self.rewritten(operands[0]), *operands[1:])
        if operation is operations.should_roll:
            return self._rolls
        return (self._by_turns if operation is operations.roll else operation)(*operands)

    def _by_turns(self, names: Any, stack: Any, cells: Any, values: Any, loop: Any) -> Any:
        """Three turns one by one, and then the rest at once."""
        turn, fixed = self.rewritten(loop.turn(names, cells)), values[len(loop.carried) :]
        for _ in range(3):
            item = [next(stack[-1], operations.MISSING)] if loop.is_for else []
            if item and item[0] is operations.MISSING:
                break
            way_out, changed = turn(*stack[:-1], *item, *values)
            if way_out != AGAIN:
                return way_out, changed
            values = *changed, *fixed
        return operations.roll(names, stack, cells, values, loop)


def failures(modules: Sequence[str]) -> tuple[int, dict[str, str]]:
    result = unittest.TestResult()
    result.buffer = True
    unittest.defaultTestLoader.loadTestsFromNames(modules).run(result)
    return result.testsRun, {test.id(): text for test, text in result.failures + result.errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modules", nargs="*", default=[f"test.test_{name}" for name in MODULES.split()])
    parser.add_argument("--roll", action="store_true")
    options = parser.parse_args()
    _, before = failures(options.modules)
    hooks = PlainHooks(rolls=options.roll)
    call = functools.partialmethod(lambda _, method: hooks.rewritten(method)())
    unittest.TestCase._callTestMethod = call  # type: ignore[attr-defined]
    count, after = failures(options.modules)
    new = sorted(after.keys() - before.keys())
    for name in new:
        print(f"{name}: {after[name].strip().splitlines()[-1][:200]}")
    print(f"{len(new)} new failures in {count} tests, on Python {sys.version.split()[0]}")
    sys.exit(bool(new))


if __name__ == "__main__":
    main()
