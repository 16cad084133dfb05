"""An op that raises for some data leaves the effects before it done, and those after it undone."""

import types

import numpy as np
import pytest
from support.compare import assert_same, check, fetched, placed
from support.marks import heavy_on_cuda

from fusedsl import fuse

FAILING = [
    "x[mask] = w[:3]",
    "x[mask] = []",
    "x[mask] += w[:3]",
    "table[mask] = table[:3]",
    "x[at + 20] = 0",
    "np.add.at(x, at + 20, 1)",
    "at[0] = x[1] * 1e300",
    "at **= at - 5",
    "t = x * 2; t[mask] = w[:3]; x += t",
]


@pytest.mark.filterwarnings("ignore::fusedsl.errors.FusionWarning")
@pytest.mark.parametrize("is_handled", [False, True])
@pytest.mark.parametrize("earlier", ["w += 1", "x[2:5] = 7; state.n += 1"])
@pytest.mark.parametrize("failing", FAILING)
@heavy_on_cuda
def test_earlier_effects_stand(failing, earlier, is_handled, device):
    statement = f"try: {failing}\n    except errors: pass" if is_handled else failing
    names = {"np": np, "errors": (ValueError, IndexError, OverflowError)}
    exec(f"def body(x, w, mask, at, table, state):\n    {earlier}\n    {statement}\n    w += 10", names)

    def outcome(function, where):
        at, state, raised = np.arange(10), types.SimpleNamespace(n=0), None
        arrays = placed((at * 1.0, at * 0.0, at > 3, at, np.ones((10, 10))), where)
        try:
            function(*arrays, state)
        except names["errors"] as error:
            raised = type(error).__name__
        return fetched(arrays), state.n, raised

    fused, wanted = fuse(names["body"]), outcome(names["body"], "cpu")
    for _ in range(2):
        got = outcome(fused, device)
        assert_same(got[0], wanted[0], exact=True)
        assert got[1:] == wanted[1:]


MISFITS = {
    "add": lambda u, v: (u + v).max(),
    "an unused result": lambda u, v: (u + v, None)[1],
    "element": lambda u, v: u.__setitem__(0, v),
    "mask": lambda u, v: u.__setitem__(u > 3, v),
    "scatter": lambda u, v: u.__setitem__(u[:2].astype(int), v),
    "fill": lambda u, v: u.fill(v),
    "full": lambda u, v: np.full(3, v, u.dtype),
    "initial": lambda u, v: u.max(initial=v),
    "array": lambda u, v: np.array([v, 1], u.dtype) + u[:2],
    "shift": lambda u, v: u >> v,
    "wide": lambda u, v: u.astype(int) + v,
    "float": lambda u, v: u * 1.0 * v,
}


@pytest.mark.parametrize("name", MISFITS)
@pytest.mark.parametrize(
    "numbers", [(1, 2, 300, 3, -1, 10**21, 10**360, 4), (1.0, np.nan, 2.0, np.inf, 300.0, 3.5)]
)
@pytest.mark.parametrize("handled", [(OverflowError, ValueError, TypeError), ()])
def test_a_number_that_stops_fitting_raises_at_its_line(name, numbers, handled):
    use = MISFITS[name]

    def body(log, total, u, v):
        log.append("before")
        total += 1
        try:
            return use(u, v)
        except handled:
            return "handled"

    runs = []
    for function in (fuse(body), body):
        log, total, u = [], np.zeros(3), np.arange(6, dtype=np.uint8)
        for v in numbers:
            try:
                with np.errstate(all="ignore"):
                    log.append(function(log, total, u, v))
            except (OverflowError, ValueError, TypeError) as error:
                log.append(type(error).__name__)
            log.append(u.copy())
        runs.append((log, total))
    assert_same(*runs)


def test_a_counter_that_stops_fitting_ends_a_rolled_loop():
    def body(y, u):
        try:
            for i in range(300):
                y = y + 1
                u[i] = i
        except OverflowError:
            return y, i
        return None

    check(body, np.zeros(20_000), np.zeros(300, np.uint8), again=False)
