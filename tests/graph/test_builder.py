"""A pass can write formulas with no trace in progress, and what it builds runs like any program."""

import numpy as np
import pytest
from support.compare import Reference, assert_same, fetched, normal, placed

import fusedsl
from fusedsl.driver.caches import Caches
from fusedsl.driver.options import Options
from fusedsl.driver.pipeline import KernelExecutor
from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import FLOAT32
from fusedsl.graph.facts import Facts
from fusedsl.graph.terms import Term
from fusedsl.graph.views import along
from fusedsl.tracing.session import active


def terms_like(*arrays):
    builder = Builder()
    return builder, *(Term(builder, builder.new_array(array, f"x{at}")) for at, array in enumerate(arrays))


def softmax_gradient(y, dy, scale):
    return y * (dy - (y * dy).sum(-1, keepdims=True)) * scale


def test_a_formula_runs_at_other_sizes_and_numbers(device):
    like = fusedsl.spec((4, 24), np.float32, device)
    builder, y, dy = terms_like(like, like)
    scale = Term.number(builder, builder.new_input(0.5), FLOAT32)
    dot = (y * dy).reduced("sum", (1,)).moved("view", y.node.shape, (along(0),))
    builder.end_piece([((y * (dy - dot) * scale).node, None)])
    program, caches = builder.finish(like.device), Caches(Options())
    assert active.get() is None
    for rows, number in ((4, 0.5), (7, -2.0)):
        args = normal(rows, 24), normal(rows, 24, seed=1), number
        (got,) = KernelExecutor(Options(), caches).run(program, list(placed(args, device)))
        assert_same(fetched(got), softmax_gradient(*args), reference=Reference(softmax_gradient, *args))


def test_equal_formulas_are_one_node():
    _, x = terms_like(normal(3))
    assert (x * x + 1).node is (x * x + 1).node is not (x * x + 2).node


def test_broadcasting_leaves_guards_and_refuses_what_numpy_does():
    builder, x, y, z = terms_like(normal(3, 4), normal(4), normal(5))
    assert builder.facts.peek_all((x + y).node.shape) == (3, 4)
    other = Facts([normal(3, 4), normal(1), normal(5)])
    assert any(other.peek(guard) != value for guard, value in builder.facts.guards.items())
    with pytest.raises(ValueError, match=r"\(3,4\) \(5,\)"):
        x + z


def test_arrays_on_two_devices_do_not_mix():
    _, x, y = terms_like(normal(3), fusedsl.spec(3, np.float32, "cuda"))
    with pytest.raises(fusedsl.DeviceMismatchError, match="'x0' on cpu and 'x1' on cuda:0"):
        x + y
