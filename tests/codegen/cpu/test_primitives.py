"""Each primitive on each type, on special values, for every target that runs here."""

import itertools
import re

import numpy as np
import pytest
from codegen.cpu.nests import TARGETS, Sketch, runs_here

from fusedsl.backends.cpu import CpuBackend
from fusedsl.codegen.cpu.elementary import FUNCTIONS
from fusedsl.graph.primitives import BITS, COMPUTED, ELEMENTWISE, FLOATS, INTEGERS, ITEMSIZE
from fusedsl.runtime.cpu.compiler import host_target
from fusedsl.schedule.cpu.schedules import LoopSchedule

# The host, and the plainest x86-64, which emulates the most.
RUNNABLE = {"host": host_target()} | {name: TARGETS[name] for name in ["x86-64"] if runs_here(TARGETS[name])}
each_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)
PLAIN = [LoopSchedule(0)]


def special_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        small = np.array([0, 1, 2, 3, 7, 12, 100, -1, -2, -7, -100]).astype(dtype)
        return np.concatenate(
            [small, np.array([limits.min, limits.max, limits.max - 1, limits.max // 3], dtype)]
        )
    limits = np.finfo(dtype)
    sizes = [
        0,
        0.3,
        0.5,
        1,
        1.5,
        2.5,
        2**23 + 1,
        2**31,
        2**52 + 1,
        2**63,
        limits.smallest_subnormal,
        limits.max,
    ]
    return np.array([np.nan, np.inf, -np.inf, *sizes, *(-float(size) for size in sizes)], dtype)


@each_target
@pytest.mark.parametrize("dtype", COMPUTED)
def test_exact_primitives_match_numpy(dtype, target):
    left, right = (grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * 2))
    sketch = Sketch(left.shape)
    x, y = sketch.load(left), sketch.load(right)
    for op, (arity, types, _) in ELEMENTWISE.items():
        if dtype not in types or op in FUNCTIONS or op in ("cast", "bitcast"):
            continue
        operands = [x, y][:arity]
        if op == "where":
            operands = [sketch.load(np.arange(left.size) % 3 == 0), x, y]
        elif op in ("left_shift", "right_shift"):
            operands[1] = sketch.op("bitwise_and", y, sketch.constant(8 * ITEMSIZE[dtype] - 1, dtype))
        elif op in ("quotient", "modulo"):
            traps = sketch.op("less_equal", sketch.op("absolute", y), sketch.constant(1, dtype))
            operands[1] = sketch.op("where", traps, sketch.constant(1, dtype), y)
            sketch.store(sketch.op(op, x, sketch.constant(7, dtype)))
        elif op == "integer_power":
            operands[1] = sketch.op("maximum", y, sketch.constant(0, dtype))
        elif op.startswith("philox"):
            sketch.store(sketch.value(op, op.replace("philox", "uint"), x, y, x))
            continue
        result = sketch.op(op, *operands)
        if op == "copysign":
            result = sketch.op("where", sketch.op("equal", y, y), result, x)
        if op in ("minimum", "maximum") and dtype in FLOATS:
            # NumPy's answer between signed zeros depends on the CPU.
            result = sketch.op("add", result, sketch.constant(0.0, dtype))
        sketch.store(result)
    sketch.check(PLAIN, target)


@each_target
def test_casts_match_numpy(target):
    sketch = Sketch([40])
    for source in COMPUTED:
        x = sketch.load(np.resize(special_values(source), 40))
        for dtype in ("bool", *FLOATS, *(INTEGERS if source in BITS else ("int32", "int64"))):
            sketch.store(sketch.value("cast", dtype, x))
        if source in FLOATS:
            sketch.store(sketch.value("bitcast", source.replace("float", "int"), x))
    sketch.check(PLAIN, target)


@each_target
def test_every_float16_converts_and_rounds_once(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        exact = halves.astype(np.float64)
        ties = np.where(np.abs(exact) == 65504, exact * (65520 / 65504), (exact + np.roll(exact, -1)) / 2)
    sketch = Sketch(halves.shape)
    sketch.store(sketch.value("cast", "float32", sketch.load(halves)))
    for dtype, nudge in itertools.product(FLOATS, (-1, 0, 1)):
        with np.errstate(invalid="ignore"):
            near = ties.astype(dtype) * (1 + nudge * np.finfo(dtype).eps)
        sketch.store(sketch.value("cast", "float16", sketch.load(near)))
    sketch.check(PLAIN, target)


def test_bfloat16_rounds_to_nearest_even():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    bits = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) + np.uint32([0, 0x7FFF, 0x8000, 0x8001])
    sketch = Sketch([bits.size])
    half = sketch.value("cast", "bfloat16", sketch.load(bits.ravel().view(np.float32)))
    sketch.store(sketch.value("cast", "float32", half))
    sketch.store(sketch.value("cast", "float32", sketch.load(np.arange(bits.size).astype(bfloat16))))
    sketch.check(PLAIN)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_halves_and_roundings_need_no_library(target):
    sketch = Sketch([100])
    single = sketch.value("cast", "float32", sketch.load(np.zeros(100, np.float16)))
    for x in (single, sketch.load(np.zeros(100))):
        for op in ("floor", "ceil", "trunc", "rint", "sqrt"):
            sketch.store(sketch.value("cast", "float16", sketch.op(op, x)))
    (kernel,) = CpuBackend(target).kernels(sketch.nest(), PLAIN[0])
    assert not re.search(r"\s(callq?|bl)\s", kernel.assembly())


def test_long_division_of_small_numbers_is_exact():
    numbers = np.random.default_rng(0).integers(-(2**31) + 1, 2**31, (2, 999))
    numbers[1] = (numbers[1] >> np.arange(999) % 29) | 2
    sketch = Sketch([999])
    x, y = sketch.load(numbers[0]), sketch.load(np.where(numbers[1] == -1, 1, numbers[1]))
    sketch.store(sketch.op("quotient", x, y))
    sketch.store(sketch.op("modulo", x, y))
    sketch.check(PLAIN)


def test_scalars_and_constants_keep_their_types():
    sketch = Sketch([5])
    numbers = {
        "bool": True,
        "int8": -3,
        "uint64": 2**64 - 1,
        "int64": -(2**63),
        "float32": 0.5,
        "float64": -0.0,
    }
    for dtype, number in numbers.items():
        sketch.store(sketch.scalar(number, dtype=dtype))
        sketch.store(sketch.constant(number, dtype))
    sketch.store(sketch.constant(-1.5, "float16"))
    sketch.store(sketch.constant(float("nan")))
    sketch.check()


def test_arithmetic_is_not_contracted():
    values = np.random.default_rng(0).random(1000)
    sketch = Sketch(values.shape)
    a, b = sketch.load(values), sketch.load(values.copy())
    difference = sketch.store(sketch.op("subtract", sketch.op("multiply", a, a), sketch.op("multiply", b, b)))
    sketch.run()
    assert not difference.any()
