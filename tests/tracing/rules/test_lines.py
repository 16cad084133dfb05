"""Each line in cases/ against NumPy, and then again at other sizes with the same fused function."""

import numpy as np
import pytest
from tracing.rules.snippets import check_line, lines_of, variables

FILES = ("elementwise", "reductions", "indexing", "shapes", "creation", "library")
ON_EACH_DEVICE = ("scatters", "selections", "products", "sorting")
NEEDS = {"cumulative_": hasattr(np, "cumulative_sum")}


@pytest.mark.parametrize("line", [line for name in FILES + ON_EACH_DEVICE for line in lines_of(name)])
def test_a_line_does_what_numpy_does(line):
    if any(word in line and not is_there for word, is_there in NEEDS.items()):
        pytest.skip("this version of NumPy lacks the function")
    check_line(line)


@pytest.mark.parametrize("line", lines_of("resized"))
def test_a_trace_holds_for_other_sizes_and_numbers(line):
    check_line(line, then=[variables(rows=6, columns=9), {**variables(), "n": -1, "r": 0.0}])


@pytest.mark.parametrize("line", lines_of("primitives"))
def test_each_kind_of_node_runs_on_each_device(line, device):
    check_line(line, device)


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("line", [line for name in ON_EACH_DEVICE for line in lines_of(name)])
def test_a_line_does_the_same_on_a_gpu(line):
    check_line(line, "cuda")
