"""Builds nests by hand over ndarrays, for the tests of either back end."""

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

from fusedsl.graph.primitives import COMPARISONS
from fusedsl.schedule.loops.nest import Access, Body, Buffer, Geometry, Nest, Store, Value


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

    def access(self, array, name="", offset=0, strides=None):
        if strides is None:
            steps = zip(np.broadcast_to(array, self.extents).strides, self.extents, strict=True)
            strides = [step // array.itemsize * (n > 1) for step, n in steps]
        if array is not None and not any(array is known for known in self.arrays):
            self.arrays.append(array)
            self.names.append(name)
        self.accesses.append(next((at for at, known in enumerate(self.arrays) if known is array), None))
        self.patterns.append(Access(offset, tuple(strides)))
        return len(self.accesses) - 1

    def value(self, op, dtype, *args, attr=None, name=""):
        self.values.append(Value(op, dtype, args, attr, name))
        return len(self.values) - 1

    def dtype(self, at):
        return self.values[at].dtype

    def load(self, array, name="", **place):
        return self.value("load", array.dtype.name, attr=self.access(array, name, **place))

    def load_if(self, mask, array, **place):
        return self.value("load_if", array.dtype.name, mask, attr=self.access(array, **place))

    def gather(self, mask, displacement, array, **place):
        return self.value("gather", array.dtype.name, mask, displacement, attr=self.access(array, **place))

    def index(self, strides, dtype="int32", offset=0):
        return self.value("index", dtype, attr=self.access(None, offset=offset, strides=strides))

    def constant(self, number, dtype="float32"):
        return self.value("constant", dtype, attr=repr(np.dtype(dtype).type(number).item()))

    def scalar(self, number, name="", dtype=None):
        self.scalars.append(number)
        return self.value("scalar", dtype or number.dtype.name, attr=len(self.scalars) - 1, name=name)

    def op(self, op, *args, name=""):
        dtype = "bool" if op in COMPARISONS else self.dtype(args[0 if op == "ldexp" else -1])
        return self.value(op, dtype, *args, name=name)

    def cast(self, at, dtype):
        return at if self.dtype(at) == dtype else self.value("cast", dtype, at)

    def new_output(self, shape, dtype):
        return np.zeros(shape, dtype)

    def store(self, at, level="point", into=None, name="", **place):
        dtype = "int32" if level == "flag" else self.dtype(at)
        into = self.new_output(self.shape(level), dtype) if into is None else into
        self.stores.append(Store(self.access(into, name, **place), at, level))
        return into

    def update(self, loaded, at):
        self.stores.append(Store(self.values[loaded].attr, at, "point"))

    def nest(self):
        buffers = tuple(
            Buffer(array.dtype.name, name) for array, name in zip(self.arrays, self.names, strict=True)
        )
        scalars = tuple(value.dtype for value in self.values if value.op == "scalar")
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
