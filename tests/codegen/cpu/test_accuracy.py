"""Sums, variances and extrema on hard inputs."""

import math
from fractions import Fraction

import numpy as np
import pytest
from codegen.cpu.nests import Sketch, sample

# A long row, many short rows, and columns.
LAYOUTS = [((1, 70_000), 1), ((40, 5000), 1), ((5000, 40), 0)]


def reduce(op, array, axis):
    sketch = Sketch(array.shape, [axis])
    operands = [sketch.load(array)]
    if op.startswith("arg"):
        operands.append(sketch.index([int(at == axis) for at in range(array.ndim)], "int64"))
    result = sketch.store(sketch.op(op, *operands), "row")
    sketch.run()
    return result.ravel()


def test_a_hundred_million_float32_values_sum_within_two_ulp():
    line = np.full(10_000, 0.1, np.float32)
    sketch = Sketch([1, 10_000, 10_000], [1, 2])
    total = sketch.store(sketch.op("sum", sketch.load(line)), "row")
    sketch.run()
    # Equal terms round the same way each time, so that errors add up rather than cancel.
    assert total.item() == pytest.approx(
        float(line[0]) * 1e8, abs=2 * float(np.spacing(total.item(0), dtype="f4"))
    )


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_are_within_an_ulp(shape, axis, dtype):
    array = np.abs(sample(shape, dtype))
    exact = [math.fsum(row) for row in np.moveaxis(array, axis, -1).tolist()]
    np.testing.assert_allclose(reduce("sum", array, axis), exact, rtol=1.01 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
@pytest.mark.parametrize(("dtype", "mean"), [("float32", 1e4), ("float64", 1e12)])
def test_variance_survives_a_large_mean(shape, axis, dtype, mean):
    array = sample(shape, dtype) + mean
    row = [Fraction(x) for x in (np.moveaxis(array, axis, -1)[0] - mean).tolist()]
    exact = float(sum(x * x for x in row) - sum(row) ** 2 / len(row))
    assert reduce("squared_deviations", array, axis)[0] == pytest.approx(
        exact, rel=2 * float(np.finfo(dtype).eps)
    )


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("place", [0, -1])
def test_special_values_come_through(shape, axis, dtype, place):
    for special in (np.nan, np.inf, -np.inf):
        array = sample(shape, dtype)
        np.moveaxis(array, axis, 0)[place] = special
        assert np.isnan(reduce("squared_deviations", array, axis)).all()
        np.testing.assert_array_equal(reduce("sum", array, axis), array.sum(axis))
        np.testing.assert_array_equal(reduce("max", array, axis), array.max(axis))
        np.testing.assert_array_equal(reduce("argmax", array, axis), array.argmax(axis))


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_variance_that_overflows_is_infinite(shape, axis):
    assert np.isposinf(reduce("squared_deviations", sample(shape, "float64") * 1e200, axis)).all()


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_the_first_of_a_tie_wins(shape, axis):
    coarse = np.round(sample(shape))
    for array in (coarse, np.where(coarse > 2, np.nan, coarse), np.full(shape, -np.inf, np.float32)):
        np.testing.assert_array_equal(reduce("argmax", array, axis), array.argmax(axis))


def test_running_sums_round_as_numpy_does():
    array = sample((1, 1000))
    array[0, 0] = -0.0
    sketch = Sketch(array.shape, [1])
    result = sketch.store(sketch.op("cumsum", sketch.load(array)))
    sketch.run()
    assert result.tobytes() == array.cumsum(1).tobytes()
