"""Small nests that between them reach every path of the CUDA generator."""

from functools import partial

import numpy as np

from support.nests import NestBuilder


def affine(extents, make_input=None, dtype="float32"):
    """x * scale + bias, with the bias along the last axis."""
    b = NestBuilder(extents)
    x = b.load(make_input(b) if make_input else b.random(dtype), "x")
    bias = b.load(b.random(dtype, shape=extents[-1:]), "bias")
    wide = "float32" if dtype.endswith("float16") else dtype
    scaled = b.op("multiply", b.cast(x, wide), b.scalar(np.dtype(wide).type(3), "scale"), name="scaled")
    b.store(b.cast(b.op("add", scaled, b.cast(bias, wide)), dtype))
    return b


def transposed(extents, dtype="float32"):
    return affine(
        extents, lambda b: b.random(dtype, shape=(*extents[:-2], *extents[:-3:-1])).swapaxes(-1, -2), dtype
    )


def in_place_with_flags(extents):
    b = NestBuilder(extents)
    x = b.load(np.abs(b.random()) + 1, "x")
    b.update(x, b.op("add", x, b.load(b.random(shape=(extents[0], 1)))))
    b.store(b.op("less", x, b.constant(1)), "flag")  # holds only for the zeros of a lane past the end
    b.store(b.op("less", b.constant(2), x), "flag")
    b.store(b.op("less", b.constant(2), x))
    return b


def padded_and_gathered(extents):
    rows, length = extents
    b = NestBuilder(extents)
    inside = b.op("less", b.constant(1, "int32"), b.index((0, 1)))
    padded = b.load_if(inside, b.random(shape=(rows, length - 2)), offset=-2, strides=(length - 2, 1))
    picks = b.load(b.rng.integers(-1, 5, (rows, 1)))
    valid = b.op("less_equal", b.constant(0, "int64"), picks)
    offset = b.op("multiply", picks, b.constant(length, "int64"))
    table = b.access(b.random(shape=(5, length)), "table", strides=(0, 1))
    b.store(b.op("add", padded, b.value("gather", "float32", valid, offset, attr=table)))
    each = b.load(b.rng.integers(0, 4, extents).astype("int32"))
    b.store(b.value("gather", "float32", b.constant(True, "bool"), each, attr=table))
    return b


def statistics(extents, reduced, dtype="float32", make_input=None):
    b = NestBuilder(extents, reduced)
    x = b.load(make_input(b) if make_input else b.random(dtype), "x")
    ops = ("sum", "max", "squared_deviations") if "float" in dtype else ("sum", "min", "prod")
    for op in ops:
        b.store(b.op(op, x), "row")
    return b


def searches(extents, reduced):
    b = NestBuilder(extents, reduced)
    data = np.round(b.random())
    data.flat[len(data.flat) // 3] = np.nan
    x = b.load(data, "x")
    lengths = np.array(b.shape("column"))
    position = b.index([int(lengths[axis + 1 :].prod()) * (axis in reduced) for axis in range(len(extents))])
    b.store(b.op("argmax", x, position), "row")
    large = b.op("less", b.constant(2), x)
    b.store(b.op("any", large), "row")
    b.store(b.op("all", b.op("invert", large)), "row")
    b.store(b.op("negative", x))
    return b


def softmax(extents, reduced, dtype="float32", data=None):
    b = NestBuilder(extents, reduced)
    x = b.cast(
        b.load(b.random(dtype) if data is None else data, "x"), "float32" if dtype == "float16" else dtype
    )
    e = b.op("exp", b.op("subtract", x, b.op("max", x, name="peak")), name="e")
    b.store(b.cast(b.op("divide", e, b.op("sum", e, name="total")), dtype))
    return b


def _normalised(b):
    x = b.load(b.random() + 5, "x")
    count = b.scalar(np.float32(np.prod(b.shape("column"))), "count")
    mean = b.op("divide", b.op("sum", x), count, name="mean")
    variance = b.op("divide", b.op("squared_deviations", x), count, name="variance")
    b.store(mean, "row")
    spread = b.op("sqrt", b.op("add", variance, b.constant(1e-5)))
    return x, b.op("divide", b.op("subtract", x, mean), spread, name="normal")


def layer_norm(extents, reduced, in_place=False):
    b = NestBuilder(extents, reduced)
    x, normal = _normalised(b)
    result = b.op("multiply", normal, b.load(b.random(level="column"), "gain"))
    if in_place:
        b.update(x, result)
    else:
        b.store(result)
    return b


def rows_and_columns(extents, reduced):
    b = NestBuilder(extents, reduced)
    _, normal = _normalised(b)
    dy = b.load(b.random(), "dy")
    product = b.op("multiply", dy, normal)
    b.store(b.op("subtract", dy, b.op("sum", product)), name="dx")
    b.store(b.op("column_sum", product), "column")
    b.store(b.op("add", b.op("column_sum", dy), b.load(b.random(level="column"))), "column")
    return b


def scans(extents, reduced):
    b = NestBuilder(extents, reduced)
    x = b.load(b.random(), "x")
    b.store(b.op("subtract", b.op("cummax", x), x))
    b.store(b.op("cumsum", b.cast(b.load(b.random("int32")), "int64")))
    return b


def stencil(extents, cells, dtype="float32", gap=0):
    """A weighted sum of the elements that lie at `cells` from each point, and a row's own factor."""
    b = NestBuilder(extents)
    shape = [n + most for n, most in zip(extents, np.max(cells, 0), strict=True)]
    u = b.random(dtype, shape=(*shape[:-1], shape[-1] + gap))
    strides = [step // u.itemsize for step in u.strides]
    total = b.load(b.random(shape=(extents[0], *[1] * (len(extents) - 1))), "source")
    for weight, cell in enumerate(cells, 1):
        term = b.load(u, "u", offset=int(np.dot(cell, strides)), strides=strides)
        total = b.op("add", total, b.op("multiply", b.cast(term, "float32"), b.constant(weight)))
    b.store(total)
    return b


CROSS = [(1, 1), (0, 1), (2, 1), (1, 0), (1, 2)]
STAR = [(1, 1, 1), (0, 1, 1), (2, 1, 1), (1, 0, 1), (1, 2, 1), (1, 1, 0), (1, 1, 2)]


def _joined(b, axis, pieces):
    """As lowering writes a concatenation. A piece is an array, its first element, and its length."""
    along = [int(each == axis) for each in range(len(b.extents))]
    start, value = 0, None
    for array, first, length in pieces:
        strides = [step // array.itemsize for step in array.strides]
        position = b.index(along, offset=-start)
        lower = b.op("less_equal", b.constant(0, "int32"), position)
        inside = b.op("bitwise_and", lower, b.op("less", position, b.constant(length, "int32")))
        taken = b.load_if(inside, array, offset=(first - start) * strides[axis], strides=strides)
        value = taken if value is None else b.op("where", inside, taken, value)
        start += length
    return value


def rolled(extents, shifts=(1, -2)):
    """The sum of rolls along each axis, and a flag."""
    b = NestBuilder(extents)
    u = b.random()
    total = b.load(u, "u")
    for axis, extent in enumerate(extents):
        for shift in shifts:
            turn = shift % extent
            total = b.op("add", total, _joined(b, axis, [(u, extent - turn, turn), (u, 0, extent - turn)]))
    b.store(total)
    b.store(b.op("less", b.constant(3), total), "flag")
    return b


def joined(rows, lengths, dtype="float32", summed=False):
    b = NestBuilder((rows, sum(lengths)), (1,) * summed)
    pieces = [(b.random(dtype, shape=(rows, -(-length // 8) * 8)), 0, length) for length in lengths]
    value = _joined(b, 1, pieces)
    b.store(b.op("sum", value) if summed else value, "row" if summed else "point")
    return b


def rows_of_a_table(extents):
    b = NestBuilder(extents)
    picks = b.load(b.rng.integers(0, 5, (extents[0], 1)), "tokens")
    start = b.op("multiply", picks, b.constant(extents[1], "int64"))
    b.store(b.gather(b.constant(True, "bool"), start, b.random(shape=(5, extents[1])), strides=(0, 1)))
    return b


def interleaved(size, dtype="float32"):
    """A complex number squared, with its parts side by side."""
    b = NestBuilder((size,))
    z, out = b.random(dtype, shape=(size, 2)), np.zeros((size, 2), dtype)
    real, imag = (b.load(z, "z", offset=part, strides=(2,)) for part in (0, 1))
    b.store(b.op("multiply", real, imag), into=out, offset=1, strides=(2,))
    b.store(b.op("subtract", real, imag), into=out, strides=(2,))
    return b


CASES = {
    "pointwise with a tail": partial(affine, (1031,)),
    "pointwise by rows": partial(affine, (3, 500)),
    "pointwise on short rows": partial(affine, (5, 7, 12), dtype="float64"),
    "pointwise on halves": partial(affine, (9, 40), dtype="float16"),
    "pointwise on one element": partial(affine, (1,), dtype="int8"),
    "pointwise reversed": partial(affine, (6, 130), lambda b: b.random(shape=(6, 260))[::-1, ::-2]),
    "pointwise unaligned": partial(affine, (4, 128), lambda b: b.random(shape=(4, 132))[:, 1:-3]),
    "in place, with flags": partial(in_place_with_flags, (3, 250)),
    "padded and gathered": partial(padded_and_gathered, (7, 100)),
    "pointwise on triples": partial(affine, (9, 131, 3)),
    "pointwise on triples of halves": partial(affine, (1100, 3), dtype="float16"),
    "pointwise on odd rows of halves": partial(affine, (5, 1001), dtype="float16"),
    "stencil along a line": partial(stencil, (9001,), [(0,), (1,), (5,)]),
    "stencil": partial(stencil, (35, 130), CROSS),
    "stencil of bytes": partial(stencil, (35, 132), CROSS, "int8", gap=2),
    "stencil in three dimensions": partial(stencil, (17, 9, 33), STAR, "float64"),
    "rolls of long rows": partial(rolled, (31, 520)),
    "rolls in three dimensions": partial(rolled, (21, 6, 36), (1,)),
    "join of whole vectors": partial(joined, 5, (64, 16, 48), "float16"),
    "join that ends inside a vector": partial(joined, 1, (512, 131)),
    "join inside vectors": partial(joined, 5, (63, 17)),
    "sum of a join": partial(joined, 5, (32, 64), summed=True),
    "rows of a table": partial(rows_of_a_table, (50, 24)),
    "interleaved": partial(interleaved, 4500),
    "transpose": partial(transposed, (36, 44)),
    "transpose of odd batches": partial(transposed, (2, 17, 35), "int16"),
    "transpose of halves": partial(transposed, (40, 24), "float16"),
    "transpose of doubles": partial(transposed, (18, 34), "float64"),
    "tiny rows": partial(statistics, (50, 3), (1,)),
    "many short rows": partial(statistics, (1100, 6), (1,)),
    "short rows with gaps": partial(
        statistics, (600, 3), (1,), make_input=lambda b: b.random(shape=(600, 4))[:, :3]
    ),
    "odd rows far from zero": partial(statistics, (3, 1301), (1,), make_input=lambda b: b.random() + 1000),
    "rows of small integers": partial(statistics, (9, 48), (1,), "int8"),
    "rows that end inside a vector": partial(
        statistics, (3, 301), (1,), make_input=lambda b: b.random(shape=(3, 304))[:, :301]
    ),
    "full reduction": partial(statistics, (1, 1101), (1,)),
    "columns": partial(statistics, (70, 40), (0,), "float64"),
    "few long columns": partial(statistics, (900, 4), (0,)),
    "mixed axes": partial(statistics, (3, 5, 2, 20), (0, 3)),
    "searches in rows": partial(searches, (5, 3, 60), (0, 2)),
    "searches in columns": partial(searches, (2, 90, 6), (1,)),
    "softmax": partial(softmax, (5, 20), (1,)),
    "softmax of halves": partial(softmax, (2, 520), (1,), "float16"),
    "softmax of a long row": partial(softmax, (1, 520), (1,)),
    "softmax of short rows": partial(softmax, (530, 5), (1,)),
    "softmax of odd rows of halves": partial(softmax, (9, 263), (1,), "float16"),
    "layer norm of short rows in place": partial(layer_norm, (520, 10), (1,), in_place=True),
    "softmax of columns": partial(softmax, (50, 12), (0,), "float64"),
    "layer norm": partial(layer_norm, (3, 521), (1,)),
    "layer norm in place": partial(layer_norm, (7, 24), (1,), in_place=True),
    "batch norm": partial(layer_norm, (4, 3, 64), (0, 2)),
    "batch norm, channels last": partial(layer_norm, (150, 8), (0,)),
    "rows and columns": partial(rows_and_columns, (9, 132), (1,)),
    "outer rows and columns": partial(rows_and_columns, (20, 36), (0,)),
    "scan of short rows": partial(scans, (11, 20), (1,)),
    "scan of many short rows": partial(scans, (520, 3), (1,)),
    "scan of long columns": partial(scans, (600, 36), (0,)),
    "scan of a long row": partial(scans, (1, 1101), (1,)),
    "scan of columns": partial(scans, (70, 36), (0,)),
}
