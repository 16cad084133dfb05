"""Runs a function fused on Dask arrays and plain on NumPy's, and compares the two."""

import contextlib
import warnings

import dask
import dask.array as da
import numpy as np
from dask.callbacks import Callback

import fusedsl
from fusedsl.support.trees import leaves_of, map_leaves
from support.compare import Reference, assert_same, fetched, placed


@contextlib.contextmanager
def nothing_computed():
    def refuse(graph):
        raise AssertionError("the call computed something")

    with Callback(start=refuse):
        yield


def computed(tree):
    """With NumPy arrays in place of the Dask arrays, each block of which must be as it was declared."""
    lazy = {id(leaf): leaf for leaf in leaves_of(tree) if isinstance(leaf, da.Array)}
    persisted = dict(zip(lazy, dask.persist(*lazy.values(), scheduler="synchronous"), strict=True))
    values = {}
    for key, array in lazy.items():
        grid = np.empty(array.numblocks, object)
        for place in np.ndindex(array.numblocks):
            block = persisted[key].dask[(persisted[key].name, *place)]
            grid[place] = block = np.asarray(fetched(block))
            declared = [cuts[at] for cuts, at in zip(array.chunks, place, strict=True)]
            assert block.dtype == array.dtype
            assert all(np.isnan(n) or n == own for n, own in zip(declared, block.shape, strict=True))
        values[key] = np.block(grid.tolist()) if array.ndim else grid[()]
    return map_leaves(lambda leaf: values.get(id(leaf), leaf), tree)


def check(function, *args, is_lazy=True, **options):
    """Compare results and arguments with NumPy's, and return the results and the plan."""
    fused = function if hasattr(function, "plan") else fusedsl.fuse(function, **options)
    values = map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, computed(args))
    theirs = placed(values, "cpu")
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        want = fused.__wrapped__(*theirs)
    with nothing_computed():
        plan = fused.plan(*args)
    with nothing_computed() if is_lazy else contextlib.nullcontext():
        got = fused(*args)
    reference = Reference(lambda *args: (fused.__wrapped__(*args), args), *values)
    assert_same((computed(got), computed(args)), (want, theirs), on_host=False, reference=reference)
    return got, plan
