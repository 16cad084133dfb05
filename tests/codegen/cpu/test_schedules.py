"""What the scheduler picks, refuses and shares, and the back end's views."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from codegen.cpu.cases import CASES
from codegen.cpu.nests import TARGETS, Sketch, sample

from fusedsl.backends.cpu import CpuBackend
from fusedsl.schedule.cpu.program import bind_sizes
from fusedsl.schedule.cpu.schedules import LoopSchedule, TransposeSchedule

AVX2 = CpuBackend(TARGETS["avx2"])


def normalization(shape, reduced):
    sketch = Sketch(shape, reduced)
    x = sketch.load(np.empty(shape, np.float32))
    scaled = sketch.op(
        "divide", sketch.op("subtract", x, sketch.op("sum", x)), sketch.op("squared_deviations", x)
    )
    sketch.store(scaled, into=np.empty(shape, np.float32))
    return sketch


@pytest.mark.parametrize(
    ("shape", "reduced", "expected"),
    [
        ((4096, 4096), [1], {"across": False, "split": False, "prefetch": True, "stream": True}),
        ((2, 1 << 20), [1], {"across": False, "split": True}),
        ((4096, 1024), [0], {"across": True, "tiled": True, "split": True}),
        ((100_000, 3), [1], {"across": True, "tiled": False, "split": False}),
        ((100_000, 10), [1], {"across": True, "turned": True}),
        ((30, 100), [1], {"prefetch": False, "stream": False}),
    ],
)
def test_the_schedule_follows_the_shape(shape, reduced, expected):
    schedule = AVX2.choose(normalization(shape, reduced).nest())
    assert {field: getattr(schedule, field) for field in expected} == expected


def test_exp_is_computed_once_in_a_softmax():
    assert AVX2.choose(CASES["softmax_in_place-(20,333)-(1,)"]().nest()).save


def test_rows_that_share_a_line_are_reduced_together():
    assert AVX2.choose(CASES["pairwise_products"]().nest()).row_tile > 1


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_sizes_share_kernels(target):
    backend, keys = CpuBackend(target), set()
    for rows in range(200, 5001, 400):
        for columns in range(520, 1001, 60):
            nest = normalization((rows, columns), [1]).nest()
            keys.add(bind_sizes(nest, backend.choose(nest), target).program.key)
    assert len(keys) <= 4


@pytest.mark.parametrize(
    ("name", "schedule", "reason"),
    [
        ("flags", "fast", "not str"),
        ("flags", LoopSchedule(0.0), "vector_axis must be of type int"),
        ("flags", LoopSchedule(1), "1 axes"),
        ("flags", LoopSchedule(0, unroll=3), "unroll"),
        ("flags", LoopSchedule(0, across=True), "two axes"),
        ("flags", LoopSchedule(0, row_tile=4), "row_tile"),
        ("flags", TransposeSchedule(0, 0), "no input is dense"),
        ("pairwise_products", LoopSchedule(0), "along a reduced axis"),
        ("pairwise_products", LoopSchedule(2, tiled=True), "across rows are tiled"),
        ("pairwise_products", TransposeSchedule(2, 1), "only pointwise"),
        ("scans-(1,99)-1-int64", LoopSchedule(1, split=True), "scan"),
        ("pairwise_products", LoopSchedule(2, turned=True), "vectors across"),
        ("statistics-(500,83)-(0,)-float32", LoopSchedule(1, across=True, turned=True), "nothing to turn"),
        ("statistics-(3,40,70)-(1,)-int32", LoopSchedule(2, True, tiled=True, turned=True), "untiled"),
        ("softmax_in_place-(20,333)-(1,)", LoopSchedule(0, across=True, turned=True), "4 to 256"),
        ("column_sums-(41,5)-float64", LoopSchedule(0, across=True), "column sums"),
    ],
)
def test_a_refusal_says_why(name, schedule, reason):
    assert reason in AVX2.refusal(CASES[name]().nest(), schedule)


def test_a_view_shares_memory_and_keeps_it_alive():
    array = sample((4, 6))[::-1]
    view = CpuBackend().view(array, (2, 3), (-48, 8), 4, np.dtype("int32"))
    assert np.shares_memory(view, array)
    expected = array[::2, 1::2].view(np.int32).copy()
    del array
    np.testing.assert_array_equal(view, expected)


def test_bits_do_not_depend_on_threads_and_a_warm_process_builds_no_ir(tmp_path):
    script = """
import hashlib, sys
from codegen.cpu.cases import column_sums, scans, statistics
sums = statistics((1, 1 << 20), [1], "float32"), column_sums((3000, 300), "float32")
for sketch in *sums, scans((1, 1 << 20), 1, "float32"):
    sketch.run()
    print(hashlib.sha256(b"".join(output.tobytes() for output in sketch.outputs)).hexdigest())
print("fusedsl.codegen.cpu.module" in sys.modules)
"""
    outputs = []
    for threads in ("1", "3"):
        settings = {"FUSEDSL_NUM_THREADS": threads, "FUSEDSL_CACHE_DIR": str(tmp_path)}
        run = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | settings,
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            check=True,
        )
        outputs.append(run.stdout.split())
    cold, warm = outputs
    assert cold[:-1] == warm[:-1]
    assert (cold[-1], warm[-1]) == ("True", "False")
