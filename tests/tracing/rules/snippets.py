"""Runs one line of NumPy code plain and fused, and compares all that a caller could see.

A line is statements separated by "; ", and the last one is its result. It must fuse whole, unless it
starts with "library: " (a library call with no graph break) or "numpy: " (NumPy may run any of it).
"""

import ast
import warnings
from pathlib import Path

import numpy as np
from support.compare import Reference, assert_same, fetched, normal, placed

import fusedsl
from fusedsl.support.trees import leaves_of


def variables(dtype=np.float64, order="C", rows=4, columns=6):
    def data(*shape, seed=0):
        values = normal(*shape, dtype=float, seed=seed) * 3
        if np.dtype(dtype).kind == "c":
            values = values + 1j * normal(*shape, dtype=float, seed=seed + 9)
        return np.array((values > 0 if dtype is bool else values).astype(dtype), order=order)

    matrix = rows, columns
    gaps = [[np.nan, 1, -2, np.inf, 0, 3], [np.nan] * 6, [4, -np.inf, -0.0, 2, 2, np.nan]]
    return {
        **{"x": data(*matrix), "y": data(*matrix, seed=1), "t": data(2, 3, rows), "q": data(rows, rows)},
        **{"v": data(columns), "w": data(columns, seed=1), "c": data(rows, 1), "z": data(), "e": data(0, 3)},
        "g": np.array(gaps),
        "u": np.array([-4, -1.5, 0, 0.25, 2, 5, 5.5, 6, 9, 11])[:columns],
        "cx": normal(*matrix, dtype=float) + 1j * normal(*matrix, seed=1),
        "k": (np.arange(rows * columns).reshape(matrix) * 7 - 63).astype(np.int8),
        "i": np.resize([2, 0, -1, 2], rows),
        "j": np.resize(np.array([1, 5, 0, 3], np.int32), rows),
        "m": np.array(normal(*matrix, seed=2) > 0, order=order),
        "n": rows // 2,
        "r": 3 / rows,
    }


def lines_of(name):
    text = (Path(__file__).parent / "cases" / f"{name}.txt").read_text()
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def function_of(code, known):
    *statements, result = code.split("; ")
    names = sorted({node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)} & set(known))
    scope = {"np": np}
    exec(f"def line({', '.join(names)}): " + "; ".join([*statements, f"return {result}"]), scope)
    return scope["line"], names


def _outcome(function, args):
    try:
        return function(*args)
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        return error


def _memory(result, args):
    """Which arrays share memory, and which views of arguments may be written."""
    arrays, given = (
        [each for each in leaves_of(tree) if isinstance(each, np.ndarray)] for tree in (result, args)
    )
    sharing = [[np.shares_memory(array, other) for other in (*arrays, *given)] for array in arrays]
    views = [array for array in arrays if any(np.shares_memory(array, arg) for arg in given)]
    return sharing, [view.flags.writeable for view in views]


def _orders(result):
    arrays = [each for each in leaves_of(result) if isinstance(each, np.ndarray)]
    return [(array.flags.c_contiguous, array.flags.f_contiguous) for array in arrays]


def _compare(function, fused, args, device, *, orders):
    """Whether the line gave a result, and not an error."""
    theirs, ours = placed(args, "cpu"), placed(args, device)
    want, got = _outcome(function, theirs), _outcome(fused, ours)
    if isinstance(want, Exception) or isinstance(got, Exception):
        assert type(got) is type(want), f"{got!r}, not {want!r}"
        return False
    reference = Reference(lambda *args: (function(*args), args), *args)
    assert_same(
        fetched((got, tuple(ours))), (want, tuple(theirs)), on_host=device == "cpu", reference=reference
    )
    if device == "cpu":
        assert _memory(got, ours) == _memory(want, theirs), "views and copies differ"
        assert not orders or _orders(got) == _orders(want), "memory orders differ"
    return True


def _plan_with_no_data(fused, args):
    """It stops at the first graph break."""
    specs = [
        fusedsl.spec(arg.shape, arg.dtype, strides=arg.strides) if isinstance(arg, np.ndarray) else arg
        for arg in args
    ]
    return fused.plan(*specs)


def check_line(line, device="cpu", *, then=()):
    """`then` holds more sets of variables for the same fused function, which may reuse its trace."""
    route, _, code = line.partition(": ") if line.startswith(("library: ", "numpy: ")) else ("", "", line)
    known = variables()
    function, names = function_of(code, known)
    fused, args = fusedsl.fuse(function), [known[name] for name in names]
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        if _compare(function, fused, args, device, orders=True) and route != "numpy":
            plan = _plan_with_no_data(fused, args)
            assert plan.complete and bool(plan.fallbacks) == (route == "library"), plan
        for others in then:
            _compare(function, fused, [others[name] for name in names], device, orders=False)
