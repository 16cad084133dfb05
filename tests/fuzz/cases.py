"""A generated program and its calls, as plain data whose repr can be pasted into a test."""

import re
from typing import NamedTuple

import numpy as np
import scipy.special
from tracing.rules.samples import awkward

import fusedsl

NAMES = {"np": np, "special": scipy.special, "cut": fusedsl.cut, "default_rng": fusedsl.random.default_rng}
ARRAYS = ("x", "y", "z")
SCALARS = ("n", "r", "k")  # an int, a float and a NumPy scalar
LAYOUTS = ("C", "F", "offset", "padded", "spaced", "reversed", "rolled", "broadcast")
ALIASES = ("same", "shifted", "flipped")  # of the argument before
FILLS = ("normal", "small", "special", "wide", "normal", "small", "special", "one value")
OPERAND = re.compile(r"\{(.*?)\}")


class Statement(NamedTuple):
    """Braces in `code` mark the operands that a reference of higher precision widens."""

    target: str | None  # None for a write
    code: str
    family: str | None = None  # the tolerance of a result that need not be NumPy's to the bit

    @property
    def line(self):
        code = OPERAND.sub(r"\1", self.code)
        return f"{self.target} = {code}" if self.target else code


class Argument(NamedTuple):
    dtype: str
    axes: tuple[int | None, ...]  # each picks one of the call's extents, or 1


class Call(NamedTuple):
    extents: tuple[int, ...]
    layouts: tuple[str, ...] = ("C", "C", "C")
    fill: str = "normal"
    n: int = 2
    r: str = "0.5"
    seed: int = 0


class Case(NamedTuple):
    arguments: tuple[Argument, ...]
    statements: tuple[Statement, ...]
    results: tuple[str, ...]
    calls: tuple[Call, ...]
    options: tuple[tuple[str, object], ...] = ()
    schedule: int = 0  # which of each segment's candidates to run

    @property
    def source(self):
        """Beside its results, the program returns a copy of each value that has a tolerance."""
        lines = [f"def program({', '.join(ARRAYS[: len(self.arguments)] + SCALARS)}):", "seen = []"]
        for statement in self.statements:
            lines.append(statement.line)
            if statement.family:
                lines.append(f"seen.append(np.copy({statement.target}))")
        return "\n    ".join([*lines, f"return [{', '.join(self.results)}], seen"])

    def function(self):
        scope = dict(NAMES)
        exec(self.source, scope)
        return scope["program"]


def arguments_of(arguments, call):
    """The arguments by name, and the whole buffers that they are views of."""
    rng, named, buffers, previous = np.random.default_rng([call.seed, *call.extents]), {}, [], None
    for name, argument, layout in zip(ARRAYS, arguments, call.layouts, strict=False):
        shape = tuple(1 if axis is None else call.extents[axis] for axis in argument.axes)
        if (
            layout in ALIASES
            and previous is not None
            and (previous.shape, previous.dtype) == (shape, argument.dtype)
        ):
            array = _alias(previous, buffers[-1], layout)
        else:
            buffer, array = _laid_out(shape, np.dtype(argument.dtype), layout)
            buffer[...] = _values(rng, buffer.size, buffer.dtype, call.fill)
            buffers.append(buffer)
        named[name] = previous = array
    return named | {"n": call.n, "r": float(call.r), "k": np.float32(call.n / 4)}, buffers


def _laid_out(shape, dtype, layout):
    order = list(range(len(shape)))
    order = {"F": order[::-1], "rolled": order[1:] + order[:1]}.get(layout, order)
    strides, size = [0] * len(shape), 2 if layout == "spaced" else 1
    for axis in reversed(order):
        strides[axis] = size * dtype.itemsize
        size *= max(shape[axis], 1) + 3 * (layout == "padded" and axis == order[-1])
    # The spare elements show a write past the end.
    buffer = np.empty(size + 17, dtype)
    array = np.ndarray(shape, dtype, buffer, dtype.itemsize * (layout == "offset"), strides)
    if layout == "broadcast" and shape:
        return buffer, np.broadcast_to(array[:1], shape)
    return buffer, np.flip(array) if layout == "reversed" and shape else array


def _alias(array, buffer, how):
    if how == "same" or not array.size or not array.ndim:
        return array
    if how == "flipped":
        return array.T if array.shape == array.T.shape and array.ndim > 1 else array[::-1]
    offset = array.ctypes.data - buffer.ctypes.data + array.itemsize
    shifted = np.ndarray(array.shape, array.dtype, buffer, offset, array.strides)
    shifted.flags.writeable = array.flags.writeable
    return shifted


def _values(rng, size, dtype, fill):
    if fill == "one value":
        edges = (
            np.array([-0.0, np.inf, -np.inf, np.nan]).astype(dtype) if dtype.kind == "f" else awkward(dtype)
        )
        return rng.choice(edges if rng.random() < 0.5 else awkward(dtype))
    if dtype.kind == "b":
        return rng.random(size) < {"small": 0.02, "wide": 0.98}.get(fill, 0.5)
    if dtype.kind in "iu":
        info, most = np.iinfo(dtype), 3 if fill == "small" else 60
        low, high = (info.min, info.max) if fill == "wide" else (max(info.min, -most), most)
        values = rng.integers(low, high, size, dtype, endpoint=True)
    else:
        parts = rng.standard_normal((2, size)) * 3
        parts = {"small": np.rint(parts), "wide": parts + 300}.get(fill, parts)
        values = (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)
    if fill == "special":
        chosen = rng.random(size) < rng.choice([0.003, 0.05, 0.5])
        values[chosen] = rng.choice(awkward(dtype), chosen.sum())
    return values
