"""What a nest means, written with whole-array NumPy. Back ends are tested against it."""

import numpy as np

from fusedsl.codegen.combiners import scatter_identity
from fusedsl.graph.philox import stream_word
from fusedsl.graph.primitives import REDUCTIONS, SCANS, SCATTERS
from fusedsl.schedule.loops.nest import LOADS

FOLDS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}


def cast(x, dtype):
    if x.dtype.kind == "f" and dtype.kind == "i":
        least = np.iinfo(dtype).min
        return np.where((x >= least) & (x < -float(least)), x.astype(dtype), least)
    return x.astype(dtype)


def elementwise(op, dtype, args):
    if op == "cast":
        return cast(args[0], dtype)
    if op == "bitcast":
        return args[0].view(dtype)
    if op in ("quotient", "modulo"):
        assert not np.any((args[1] == 0) | (args[1] == -1))
        rest = np.fmod(*args)
        return rest if op == "modulo" else (args[0] - rest) // args[1]
    if op.startswith("philox"):
        return stream_word(*args, 8 * dtype.itemsize)
    if op == "integer_power":
        return np.power(args[0], np.maximum(args[1], 0))
    if op in ("erf", "erfc"):
        import scipy.special

        return getattr(scipy.special, op)(*args)
    return getattr(np, op)(*args)


def reduce(op, axes, x, position=None):
    wide = x.astype(np.float64) if x.dtype.kind == "f" else x
    if op == "squared_deviations":
        return ((wide - wide.mean(axes, keepdims=True)) ** 2).sum(axes, keepdims=True)
    if op in FOLDS:
        return FOLDS[op].reduce(wide, axes, keepdims=True)
    best = FOLDS[op.removeprefix("arg")].reduce(x, axes, keepdims=True)
    return np.where((x == best) | (x != x), position, np.iinfo(position.dtype).max).min(axes, keepdims=True)


def span_of(array):
    """All the bytes that `array` spans, and how far into them its first element lies."""
    upright = array[(*(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides), None)]
    low, high = np.lib.array_utils.byte_bounds(array)
    span = np.lib.stride_tricks.as_strided(upright.view(np.uint8), (high - low,), (1,))
    return span, array.ctypes.data - low


def interpret(nest, buffers, scalars=()):
    """Run `nest` on ndarrays, one for each of its buffers. Positions count from each first element."""
    body, geometry = nest
    extents, grid = geometry.extents, np.indices(geometry.extents, sparse=True)
    reduced = tuple(axis for axis, folded in enumerate(geometry.reduced) if folded)
    kept = tuple(axis for axis in range(len(extents)) if axis not in reduced)

    def positions(access):
        offset, strides = geometry.accesses[access]
        return np.broadcast_to(offset + sum(s * i for s, i in zip(strides, grid, strict=True)), extents)

    def memory(access):
        """All that the buffer spans as a flat array, and where its first element lies in that."""
        (span, first), dtype = span_of(buffers[body.buffer_of(access)]), np.dtype(body.dtype_of(access))
        return span.view(dtype), first // dtype.itemsize

    def evaluate(value, args):
        if value.op == "constant":
            return value.number
        if value.op == "scalar":
            return scalars[value.attr]
        if value.op == "index":
            return positions(value.attr)
        if value.op in LOADS:
            flat, first = memory(value.attr)
            wanted = args[0] if args else True
            at = np.where(wanted, first + positions(value.attr) + (args[1] if args[1:] else 0), 0)
            assert at.min() >= 0
            return np.where(wanted, flat[at], flat.dtype.type(0))
        if value.op in SCATTERS:
            return args[1]
        if value.op == "column_sum":
            return reduce("sum", kept, *args)
        if value.op in REDUCTIONS:
            return reduce(value.op, reduced, *args)
        if value.op in SCANS:
            return FOLDS[SCANS[value.op]].accumulate(args[0], *reduced)
        return elementwise(value.op, np.dtype(value.dtype), args)

    values = []
    with np.errstate(all="ignore"):
        for value in body.values:
            result = evaluate(value, [values[arg] for arg in value.args])
            values.append(np.broadcast_to(np.asarray(result).astype(value.dtype), extents))
    for access, value, level in body.stores:
        flat, first = memory(access)
        if level == "bins":
            scatter, is_sum = body.values[value], body.values[value].op == "scatter_sum"
            bins, amounts = (values[arg] for arg in scatter.args)
            flat[first:] = scatter_identity(scatter.op, scatter.dtype)
            with np.errstate(all="ignore"):
                (np.add if is_sum else np.maximum).at(flat[first:], bins[bins >= 0], amounts[bins >= 0])
        elif level != "flag":
            flat[first + positions(access)] = values[value]
        elif values[value].any():
            flat[first + geometry.accesses[access].offset] = 1
