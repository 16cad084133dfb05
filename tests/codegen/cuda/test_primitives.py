"""Every primitive at every type, on awkward values. One kernel takes all the ops of a type."""

import numpy as np
import pytest
from support.cuda_executor import SMALL_DEVICE
from support.cuda_nests import check, outcomes
from support.nests import NestBuilder

from fusedsl.graph.primitives import BITS, COMPUTED, ELEMENTWISE, FLOATS, INTEGERS, REDUCTIONS, SCANS
from fusedsl.schedule.cuda import choose
from fusedsl.schedule.cuda.schedules import PointwiseSchedule

SCALAR = PointwiseSchedule(threads=128, team=128, vector=1, steps=1, flat=True)
FLOAT_SAMPLES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.7, 1e-40, 70000.0, 3e9, -1e19, np.inf, -np.inf, np.nan]
ROUNDED_ONCE = ("fmod", "nextafter")


def samples(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        return np.array(FLOAT_SAMPLES, dtype)
    info = np.iinfo(dtype)
    return np.array(
        [info.min, info.min + 1, info.max, info.max // 3, 0, 1, 2, 6, 100, -7 if info.min else 9], dtype
    )


def cast_targets(dtype):
    integers = INTEGERS if dtype in BITS else ("int32", "int64")
    halves = {"float32": ("float16", "bfloat16"), "float64": ("float16",)}.get(dtype, ())
    return ("bool", *FLOATS, *integers, *halves)


def all_ops(dtype):
    """A builder, and the op that each stored array comes from."""
    first, second = (grid.ravel() for grid in np.meshgrid(samples(dtype), samples(dtype)))
    b = NestBuilder(first.shape)
    x, y, choice = b.load(first), b.load(second), b.load(b.random("bool"))
    seconds = {"ldexp": b.load(b.random("int32"))} if dtype in FLOATS else {}
    if dtype in INTEGERS:
        divisor = b.load(np.where(second == 0, 3, second).astype(dtype))
        count = b.load((second % (8 * second.itemsize)).astype(dtype))
        seconds |= {"quotient": divisor, "modulo": divisor, "left_shift": count, "right_shift": count}
        seconds["integer_power"] = count
    results = [(f"cast to {target}", b.cast(x, target)) for target in cast_targets(dtype)]
    results += [("cast back", b.cast(at, "float32")) for _, at in results if b.dtype(at).endswith("float16")]
    for op, (arity, types, _) in ELEMENTWISE.items():
        if op == "bitcast" and dtype in types:
            results.append((op, b.value(op, f"{'int' if dtype in FLOATS else 'float'}{dtype[-2:]}", x)))
        elif op.startswith("philox") and dtype in types:
            results.append((op, b.value(op, op.replace("philox", "uint"), x, y, x)))
        elif op != "cast" and dtype in types:
            results.append((op, b.op(op, *[(x,), (x, seconds.get(op, y)), (choice, x, y)][arity - 1])))
    results.append(
        ("constant", b.op("where", choice, b.constant(first[2 % len(first)], dtype), b.scalar(first[-1])))
    )
    return b, {id(b.store(at)): op for op, at in results}


@pytest.mark.parametrize("dtype", COMPUTED)
def test_elementwise_primitives(dtype, run):
    builder, ops = all_ops(dtype)
    for array, (got, wanted) in zip(builder.arrays, outcomes(builder, run, SCALAR), strict=True):
        op = ops.get(id(array), "input")
        if got.dtype.kind not in "fV":
            np.testing.assert_array_equal(got, wanted, err_msg=op)
            continue
        exact = op not in ELEMENTWISE or ELEMENTWISE[op].cost < 16 or op in ROUNDED_ONCE
        slack = 0 if exact else 6 * np.finfo(got.dtype).eps  # NumPy has an error of its own
        with np.errstate(invalid="ignore"):
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        np.testing.assert_allclose(got, wanted, rtol=slack, atol=0 if exact else 3e-45, err_msg=op)
        if op != "nextafter":  # for two zeros, C libraries disagree
            np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]), op)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "bfloat16", "uint64"])
@pytest.mark.parametrize("length", [64, 2])
def test_vectors_keep_their_elements_in_order(dtype, length, run):
    b = NestBuilder((3, length))
    b.store(b.load(b.random(dtype, shape=(3, 2 * length))[:, :length]))
    schedule = choose(b.nest(), SMALL_DEVICE)
    assert schedule.vector == min(16 // np.dtype(dtype).itemsize, length)
    check(b, run, schedule)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64", "uint64", "float64"])
def test_reductions_and_scans(dtype, run):
    for ops in (REDUCTIONS, SCANS):
        b = NestBuilder((3, 70), (1,))
        x = b.load(b.random(dtype) | 1 if dtype in INTEGERS else b.random(dtype))
        for op in ops:
            if op in SCANS:
                b.store(b.op(op, x))
            elif dtype in REDUCTIONS[op]:
                b.store(b.op(op, x, *[b.index((0, 1), "int64")] * op.startswith("arg")), "row")
        check(b, run, choose(b.nest(), SMALL_DEVICE))


def test_fastmath_stays_close(run):
    b = NestBuilder((40,), fastmath=True)
    x = b.load(np.abs(b.random()) + 2)
    b.store(b.op("divide", b.op("exp", x), b.op("log", x)))
    check(b, run, SCALAR)
