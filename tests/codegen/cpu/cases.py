"""Nests that between them take every path through the loop generator."""

import numpy as np
from codegen.cpu.nests import Sketch, sample

CASES = {}


def case(*variants):
    def register(build):
        for variant in variants or [()]:
            name = "-".join([build.__name__, *(str(part).replace(" ", "") for part in variant)])
            CASES[name] = lambda variant=variant: build(*variant)
        return build

    return register


def positions(sketch):
    """Each point's place in its row, in C order."""
    strides, step = [], 1
    for axis, extent in reversed(list(enumerate(sketch.shape("column")))):
        strides.insert(0, step * (axis in sketch.reduced))
        step *= extent
    return sketch.index(strides, "int64")


@case(((1,),), ((70001,),), ((300, 3),), ((5, 7, 131),))
def broadcast_product(shape):
    sketch = Sketch(shape)
    row = sketch.op("sqrt", sketch.op("absolute", sketch.load(sample(shape[-1], seed=1))))
    sketch.store(sketch.op("multiply", sketch.load(sample(shape)), row))
    return sketch


@case((-1, "float32"), (2, "float64"), (3, "int16"), (7, "float32"))
def strided_update_in_place(step, dtype):
    array = sample(203 * abs(step), dtype)[::step]
    sketch = Sketch(array.shape)
    x = sketch.load(array)
    sketch.store(sketch.op("add", x, x), into=array)
    sketch.store(sketch.op("less", x, sketch.constant(0, dtype)))
    return sketch


@case()
def unaligned_input():
    array = np.zeros(8 * 100 + 1, np.uint8)[1:].view(np.float64)
    array[...] = sample(100)
    sketch = Sketch([100])
    sketch.store(sketch.op("negative", sketch.load(array)))
    return sketch


@case((2,), (3,))
def interleaved_parts(parts):
    source, result = sample((77, parts)), np.zeros((77, parts), np.float32)
    sketch = Sketch([77])
    for part in range(parts):
        x = sketch.load(source, offset=parts - 1 - part, strides=[parts])
        sketch.store(x, into=result, offset=part, strides=[parts])
    return sketch


@case(((300, 700), "float32"), ((2, 141, 37), "float64"), ((70, 150), "bool"))
def transposed_input(shape, dtype):
    sketch = Sketch(shape)
    turned = sample((*shape[:-2], shape[-1], shape[-2]), dtype, seed=1).swapaxes(-1, -2)
    op = "bitwise_xor" if dtype == "bool" else "add"
    sketch.store(sketch.op(op, sketch.load(sample(shape, dtype)), sketch.load(turned)))
    return sketch


@case(("float32",), ("int8",))
def padding_and_gather(dtype):
    source, sketch = sample((4, 90), dtype), Sketch([4, 101])
    column = sketch.index([0, 1], "int64", offset=-5)
    past_start = sketch.op("less_equal", sketch.constant(0, "int64"), column)
    inside = sketch.op("bitwise_and", past_start, sketch.op("less", column, sketch.constant(90, "int64")))
    sketch.store(sketch.load_if(inside, source, offset=-5, strides=[90, 1]))
    picks = sketch.load(np.arange(101, dtype=np.int32) * 37 % 90)
    sketch.store(sketch.gather(inside, picks, source, strides=[90, 0]))
    rows = sketch.load(np.int64([[270], [0], [90], [90]]))
    sketch.store(sketch.gather(inside, rows, source, offset=-5, strides=[0, 1]))
    return sketch


@case()
def flags():
    sketch = Sketch([37])
    x = sketch.load(np.arange(1, 38))
    for number in (0, 37):  # a lane past the end loads 0
        sketch.store(sketch.op("equal", x, sketch.constant(number, "int64")), "flag")
    return sketch


@case(
    ((1, 70001), (1,), "float64"),
    ((37, 100), (1,), "float32"),
    ((301, 5), (1,), "float32"),
    ((500, 83), (0,), "float32"),
    ((20000, 3), (0,), "float64"),
    ((9, 4, 2500), (0, 2), "float32"),
    ((3, 40, 70), (1,), "int32"),
)
def statistics(shape, reduced, dtype):
    sketch = Sketch(shape, reduced)
    x = sketch.load(sample(shape, dtype))
    for op in ("sum", "max", "prod" if dtype == "int32" else "squared_deviations"):
        sketch.store(sketch.op(op, x), "row")
    sketch.store(sketch.op("argmin", x, positions(sketch)), "row")
    sketch.store(sketch.op("all", sketch.op("less", x, sketch.constant(3, dtype))), "row")
    return sketch


@case(((20, 333), (1,)), ((2, 40000), (1,)), ((150, 6), (1,)), ((2, 50, 70), (1,)))
def softmax_in_place(shape, reduced):
    array, sketch = sample(shape), Sketch(shape, reduced)
    x = sketch.load(array)
    weights = sketch.op("exp", sketch.op("subtract", x, sketch.op("max", x)))
    total = sketch.op("sum", weights)
    sketch.store(sketch.op("divide", weights, total), into=array)
    sketch.store(total, "row")
    return sketch


@case(((700, 203), "float32"), ((41, 5), "float64"))
def column_sums(shape, dtype):
    sketch = Sketch(shape, [1])
    x = sketch.load(sample(shape, dtype))
    centred = sketch.op("subtract", x, sketch.op("min", x))
    sketch.store(centred)
    scale = sketch.load(sample(shape[1], dtype))
    sketch.store(sketch.op("multiply", sketch.op("column_sum", centred), scale), "column")
    return sketch


@case(((3, 203), 1, "float32"), ((50, 83), 0, "float64"), ((1, 99), 1, "int64"))
def scans(shape, axis, dtype):
    sketch = Sketch(shape, [axis])
    x = sketch.load(sample(shape, dtype))
    sketch.store(sketch.op("subtract", sketch.op("cumsum", x), x))
    sketch.store(sketch.op("cummin", x))
    return sketch


@case((1, "int32"), (3, "float64"))
def long_scans(rows, dtype):
    """Of whole numbers, whose sums are exact in any order."""
    array = np.round(sample((rows, 140_001)) * 9).astype(dtype)
    sketch = Sketch(array.shape, [1])
    x = sketch.load(array)
    sketch.store(sketch.op("cumsum", x), into=array)
    sketch.store(sketch.op("subtract", sketch.op("cummax", x), x))
    return sketch


@case((37, 9, "float32"), (530, 5, "float64"), (70, 23, "int8"))
def short_rows_with_gaps(rows, length, dtype):
    array, sketch = sample((rows, length + 2), dtype)[::-1, 1:-1], Sketch([rows, length], [1])
    x, chosen = sketch.load(array), sketch.load(sample((rows, length), "bool", seed=1))
    peak = sketch.op("max", x)
    sketch.store(sketch.op("where", chosen, peak, sketch.load(sample((rows, 1), dtype, seed=2))), into=array)
    sketch.store(sketch.op("less", x, peak))
    return sketch


@case((), (41, 7))
def pairwise_products(count=11, width=150):
    sketch = Sketch([5, count, width], [2])
    left, right = sample((5, 1, width)), sample((count, width), seed=1)
    product = sketch.op("multiply", sketch.load(left), sketch.load(right))
    sketch.store(sketch.op("sum", product), "row")
    return sketch


@case()
def nearest_of_unrolled_distances(width=13):
    points, centres, sketch = sample((99, width)), sample((7, width), seed=1), Sketch([99, 7], [1])
    distance = sketch.constant(0.0)
    for at in range(width):
        point = sketch.load(points, offset=at, strides=[width, 0])
        gap = sketch.op("subtract", point, sketch.load(centres, offset=at, strides=[0, width]))
        distance = sketch.op("add", distance, sketch.op("multiply", gap, gap))
    sketch.store(sketch.op("argmin", distance, positions(sketch)), "row")
    return sketch
