"""An op that raises for some data leaves the effects before it done, and those after it undone."""

import types

import numpy as np
import pytest
from support.compare import assert_same, fetched, placed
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
