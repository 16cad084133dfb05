"""Names that a release's pickles hold, beyond those in the stored files, still lead somewhere."""

import pickle

import pytest

DASK_GRAPHS = """
    building._pick devices.moved devices.placed handover.Application
    recipe.Along recipe.Recipe recipe.Step recipe.Task states.Reduction states.Tree
"""
OTHERS = "function.FusedFunction function.FusedMethod pickling.Copy pickling._restored plan.Plan plan.Segment"


@pytest.mark.parametrize("name", [*(f"chunked.{name}" for name in DASK_GRAPHS.split()), *OTHERS.split()])
def test_an_old_name_loads(name):
    module, _, attribute = name.rpartition(".")
    found = pickle.loads(f"cfusedsl.{module}\n{attribute}\n.".encode())
    assert found.__name__ == attribute
    assert pickle.loads(pickle.dumps(found)) is found
