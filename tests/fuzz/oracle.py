"""Runs a case fused, and statement by statement under NumPy.

A result that may differ from NumPy's in its last bits is judged on its own, and NumPy then goes on
from the fused value. So no error builds up, and everything else must be the same to the bit.
"""

import contextlib
import itertools
import re
import warnings
from unittest import mock

import numpy as np
from fuzz.cases import NAMES, arguments_of
from fuzz.tolerances import is_inexact, wrong_elements
from support.compare import fetched, placed
from tracing.rules.samples import mismatches

import fusedsl
from fusedsl.backends import backend_for
from fusedsl.runtime.strides import is_c_contiguous

ERRORS = (ValueError, TypeError, IndexError, ArithmeticError)


@contextlib.contextmanager
def quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def check_case(case, device="cpu"):
    fused = fusedsl.fuse(case.function(), **dict(case.options))
    with quietly(), _choosing(case.schedule, device):
        for call in case.calls:
            try:
                _check_call(case, fused, call, device)
            except Exception as error:
                if isinstance(error, AssertionError) and _may_view_what_numpy_copies(case, call, device):
                    continue
                error.add_note(f"{case.source}\n{call}")
                raise


@contextlib.contextmanager
def _choosing(number, device):
    """`schedule=` would hold for every call, though what is legal depends on the shapes."""
    backend = type(backend_for("cuda:0" if device == "cuda" else device))
    usual, listing = backend.choose, []

    def choose(self, nest):
        if listing or not number:
            return usual(self, nest)
        listing.append(nest)
        candidates = self.candidates(listing[0])
        listing.clear()
        return candidates[number % len(candidates)]

    with mock.patch.object(backend, "choose", choose):
        yield


def _check_call(case, fused, call, device):
    theirs, their_buffers = arguments_of(case.arguments, call)
    ours, our_buffers = placed((theirs, their_buffers), device)
    scope = NAMES | theirs
    try:
        results, seen = fused(*ours.values())
    except ERRORS as error:
        expected = _errors_under_numpy(case, scope)
        if not isinstance(error, expected):
            raise AssertionError(f"NumPy raises {expected or 'nothing'}") from error
        return
    seen = iter(fetched(seen))
    for statement in case.statements:
        try:
            exec(statement.line, scope)
        except ERRORS as error:
            return _require_error_if_used(case, call, device, statement, error)
        if statement.family:
            _judge_and_adopt(statement, scope, np.asarray(next(seen)))
    wanted = [scope[name] for name in case.results]
    for name, got, want in zip(case.results, fetched(results), wanted, strict=True):
        assert device != "cpu" or type(got) is type(want), f"{name} is a {type(got)}, not a {type(want)}"
        _require_same(name, np.asarray(got), np.asarray(want))
    for got, want in zip(fetched(our_buffers), their_buffers, strict=True):
        _require_same("an argument", got, want)
    if device == "cpu":
        assert _sharing([*results, *our_buffers]) == _sharing([*wanted, *their_buffers]), "views differ"


def _all_values(case, call, device):
    """What each statement gives, in a program that returns them all."""
    names = tuple(statement.target for statement in case.statements if statement.target)
    arguments = placed(arguments_of(case.arguments, call), device)[0].values()
    fused = fusedsl.fuse(case._replace(results=names).function(), **dict(case.options))
    return dict(zip(names, fused(*arguments)[0], strict=True))


def _require_error_if_used(case, call, device, statement, error):
    """An unused result may be dropped with its error, if that is a library's."""
    so_far = case.statements[: case.statements.index(statement) + 1]
    try:
        _all_values(case._replace(statements=so_far), call, device)
    except type(error):
        if "op_range" in dict(case.options):
            return
    raise AssertionError(f"only NumPy raises at {statement.line}") from error


def _may_view_what_numpy_copies(case, call, device):
    """A new array may be in C order where NumPy picks another, and that decides if a reshape copies it."""
    code = " ".join(statement.code for statement in case.statements)
    if not re.search("reshape|ravel|ascontiguous|asfortran", code):
        return False
    scope = NAMES | arguments_of(case.arguments, call)[0]
    with contextlib.suppress(*ERRORS):
        ours = _all_values(case, call, device)
        for statement in case.statements:
            arrays = [each for each in scope.values() if isinstance(each, np.ndarray)]
            exec(statement.line, scope)
            result = np.asarray(scope.get(statement.target))
            is_new = not any(np.may_share_memory(result, each) for each in arrays)
            # These have no order that all the inputs agree on.
            is_open = re.search(r"concatenate|stack|block|append|einsum|\[.*(cumsum|arange)", statement.code)
            if is_new and not result.flags.c_contiguous and (is_open or any(0 in x.strides for x in arrays)):
                return is_c_contiguous(ours[statement.target])
    return False


def _errors_under_numpy(case, scope):
    """The first, and those that may overtake it: an error that data decides comes when kernels run."""
    for statement in case.statements:
        try:
            exec(statement.line, scope)
        except ERRORS as error:
            is_late = re.search("out of bounds|negative integer powers|All-NaN", str(error))
            return ERRORS if is_late and statement is not case.statements[-1] else (type(error),)
    return ()


def _judge_and_adopt(statement, scope, got):
    want = scope[statement.target]
    if not is_inexact(want.dtype):  # a branch has gone the other way in this call
        return _require_same(statement.line, got, np.asarray(want))
    _require_like(statement.line, got, want)
    _require_none(
        wrong_elements(statement, scope, got, np.asarray(want)), statement.line, got, np.asarray(want)
    )
    if isinstance(want, np.generic):
        scope[statement.target] = got[()]
    elif want.flags.writeable:
        want[...] = got


def _require_same(what, got, want):
    _require_like(what, got, want)
    _require_none(mismatches(got, want), what, got, want)


def _require_like(what, got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (
        f"{what} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    )


def _require_none(wrong, what, got, want):
    assert not wrong.any(), (
        f"{what} is wrong in {wrong.sum()} of {wrong.size} elements, first at {np.argwhere(wrong)[0]}: "
        f"{got[wrong][:4].tolist()}, not {want[wrong][:4].tolist()}"
    )


def _sharing(arrays):
    return [np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2)]
