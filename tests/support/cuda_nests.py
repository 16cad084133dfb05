"""Checks a way of running a nest's CUDA kernels against the interpreter."""

import numpy as np

from support.interpreter import interpret, span_of

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-13}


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
