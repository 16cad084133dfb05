"""Builds nests from ndarrays, and checks a way of running them against the interpreter."""

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

from fusedsl.graph.primitives import COMPARISONS
from fusedsl.schedule.nest import Access, Body, Buffer, Geometry, Nest, Store, Value
from support.interpreter import interpret

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-13}


class NestBuilder:
    """Arrays broadcast to `extents`. Values are positions, and `reduced` lists axes."""

    def __init__(self, extents, reduced=(), seed=0, fastmath=False):
        self.extents, self.reduced, self.fastmath = tuple(extents), reduced, fastmath
        self.rng = np.random.default_rng(seed)
        self.arrays, self.names, self.accesses, self.patterns = [], [], [], []
        self.values, self.stores, self.scalars = [], [], []

    def shape(self, level):
        keep = {"point": (True, False), "row": (False,), "column": (True,), "flag": ()}[level]
        return tuple(n if (axis in self.reduced) in keep else 1 for axis, n in enumerate(self.extents))

    def random(self, dtype="float32", level="point", shape=None):
        shape = shape or self.shape(level)
        if "int" in dtype:
            return self.rng.integers(-100, 100, shape).astype(dtype)
        noise = self.rng.standard_normal(shape)
        return noise > 0 if dtype == "bool" else noise.astype(dtype)

    def raw_access(self, array, offset, strides, name=""):
        if array is not None and not any(array is known for known in self.arrays):
            self.arrays.append(array)
            self.names.append(name)
        self.accesses.append(next((at for at, known in enumerate(self.arrays) if known is array), None))
        self.patterns.append(Access(offset, tuple(strides)))
        return len(self.accesses) - 1

    def access(self, array, name=""):
        strides = np.broadcast_to(array, self.extents).strides
        steps = [stride // array.itemsize * (n > 1) for stride, n in zip(strides, self.extents, strict=True)]
        return self.raw_access(array, 0, steps, name)

    def value(self, op, dtype, *args, attr=None, name=""):
        self.values.append(Value(op, dtype, args, attr, name))
        return len(self.values) - 1

    def dtype(self, at):
        return self.values[at].dtype

    def load(self, array, name=""):
        return self.value("load", array.dtype.name, attr=self.access(array, name))

    def index(self, strides, dtype="int32", offset=0):
        return self.value("index", dtype, attr=self.raw_access(None, offset, strides))

    def constant(self, number, dtype="float32"):
        return self.value("constant", dtype, attr=repr(np.dtype(dtype).type(number).item()))

    def scalar(self, number, name=""):
        self.scalars.append(number)
        return self.value("scalar", number.dtype.name, attr=len(self.scalars) - 1, name=name)

    def op(self, op, *args, name=""):
        dtype = "bool" if op in COMPARISONS else self.dtype(args[0 if op == "ldexp" else -1])
        return self.value(op, dtype, *args, name=name)

    def cast(self, at, dtype):
        return at if self.dtype(at) == dtype else self.value("cast", dtype, at)

    def store(self, at, level="point", into=None, name=""):
        dtype = "int32" if level == "flag" else self.dtype(at)
        into = np.zeros(self.shape(level), dtype) if into is None else into
        self.stores.append(Store(self.access(into, name), at, level))
        return into

    def update(self, loaded, at):
        self.stores.append(Store(self.values[loaded].attr, at, "point"))

    def nest(self):
        buffers = tuple(
            Buffer(array.dtype.name, name) for array, name in zip(self.arrays, self.names, strict=True)
        )
        scalars = tuple(number.dtype.name for number in self.scalars)
        body = Body(
            buffers, tuple(self.accesses), scalars, tuple(self.values), tuple(self.stores), self.fastmath
        )
        reach = max(
            abs(offset) + sum(abs(stride) * (n - 1) for stride, n in zip(strides, self.extents, strict=True))
            for offset, strides in self.patterns
        )
        alignments = tuple(min(array.ctypes.data & -array.ctypes.data, 16) for array in self.arrays)
        reduced = tuple(axis in self.reduced for axis in range(len(self.extents)))
        reach = max(reach, *(array.size for array in self.arrays))
        return Nest(body, Geometry(self.extents, reduced, tuple(self.patterns), alignments, reach))


def span_of(array):
    """All the bytes that `array` spans, and how far into them its first element lies."""
    upright = array[(*(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides), None)]
    low, high = np.lib.array_utils.byte_bounds(array)
    return np.lib.stride_tricks.as_strided(
        upright.view(np.uint8), (high - low,), (1,)
    ), array.ctypes.data - low


def clone(array):
    """A copy with the same strides, gaps and alignment."""
    span, first = span_of(array)
    memory = np.empty(len(span) + 16, np.uint8)
    skip = (span.ctypes.data - memory.ctypes.data) % 16
    memory[skip : skip + len(span)] = span
    return np.ndarray(array.shape, array.dtype, memory, skip + first, array.strides)


def outcomes(builder, run, schedule, nest=None):
    """What `run(nest, schedule, arrays, scalars)` leaves in each buffer, and what it should."""
    nest = nest or builder.nest()
    got, wanted = ([clone(array) for array in builder.arrays] for _ in range(2))
    run(nest, schedule, got, builder.scalars)
    interpret(nest, wanted, builder.scalars)
    return [
        (span_of(a)[0].view(a.dtype), span_of(b)[0].view(b.dtype)) for a, b in zip(got, wanted, strict=True)
    ]


def check(builder, run, schedule, nest=None):
    for number, (got, wanted) in enumerate(outcomes(builder, run, schedule, nest)):
        message = f"buffer {number} under {schedule}"
        if (tolerance := TOLERANCES.get(got.dtype.name)) is None:
            np.testing.assert_array_equal(got, wanted, err_msg=message)
        else:
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(
                got, wanted, rtol=tolerance, atol=tolerance * scale / 8, err_msg=message
            )
