"""What the schedulers choose at real sizes. Nothing here runs a kernel."""

from dataclasses import replace

import numpy as np
import pytest
from support.cuda_cases import CASES, statistics
from support.nests import NestBuilder

import fusedsl
from fusedsl.codegen.cuda import launches
from fusedsl.codegen.cuda.layout import magic_numbers
from fusedsl.schedule.cuda import choose, refusal
from fusedsl.schedule.cuda.device import nominal_device
from fusedsl.schedule.cuda.schedules import (
    PointwiseSchedule,
    RowSchedule,
    ShortRowSchedule,
    StencilSchedule,
    TransposeSchedule,
)
from fusedsl.schedule.loops.nest import Access, Nest

H100 = nominal_device()


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm_backward(dy, x):
    centred = x - x.mean(-1, keepdims=True)
    return dy - centred * (dy * centred).mean(-1, keepdims=True), (dy * centred).sum(0)


def plan(function, *shapes, dtype="float32", arch="sm_90"):
    return fusedsl.fuse(function).plan(*(fusedsl.spec(shape, dtype, "cuda", arch=arch) for shape in shapes))


@pytest.mark.parametrize(
    ("shape", "arch", "storage", "in_a_cluster", "kernels"),
    [
        ((100_000, 64), "sm_90", "registers", False, 1),
        ((8192, 8192), "sm_90", "registers", False, 1),
        ((8192, 50_000), "sm_90", "registers", True, 1),
        ((8192, 50_257), "sm_90", "registers", True, 1),
        ((2, 262_144), "sm_90", "registers", True, 1),
        ((8192, 131_072), "sm_120", "registers", True, 1),
        ((8192, 40_000), "sm_80", "shared", False, 1),
        ((8192, 40_000), "sm_75", "stream", False, 1),
        ((8192, 131_072), "sm_80", "stream", False, 1),
        ((4, 1 << 20), "sm_90", "stream", False, 2),
    ],
)
def test_a_row_waits_in_the_nearest_memory_that_holds_it(shape, arch, storage, in_a_cluster, kernels):
    planned = plan(softmax, shape, arch=arch)
    schedule = planned.segments[0].schedule
    assert (schedule.storage, schedule.cluster > 1, len(planned.kernels)) == (storage, in_a_cluster, kernels)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_streamed_softmax_reads_its_row_twice(dtype):
    (kernel,) = plan(softmax, (8192, 1 << 18), dtype=dtype, arch="sm_80").kernels
    assert kernel.source.count("# Pass") == 2


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: (x * x).sum(), (1 << 24,)),
        (lambda x: (x.mean(0), x.var(0), x.argmax(0)), (1 << 18, 100)),
        (lambda x: np.cumsum(x), (1 << 24,)),
        (lambda x: np.cumsum(x, 0), (1 << 16, 256)),
    ],
)
def test_split_reductions_and_scans_take_one_launch(function, shape):
    planned = plan(function, shape)
    assert planned.segments[0].schedule.split and len(planned.kernels) == 1


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (softmax, (1 << 20, 3)),
        (lambda x: x.sum(-1), (500, 400, 7)),
        (lambda x: np.cumsum(x, -1), (1 << 20, 10)),
        (lambda x: x * np.float32([1, 2, 3]), (720, 480, 3)),
    ],
)
def test_a_thread_takes_short_rows_whole(function, shape):
    assert isinstance(plan(function, shape).segments[0].schedule, ShortRowSchedule)


def padded_laplacian(u):
    p = np.pad(u, 1)
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (padded_laplacian, (2048, 2048)),
        (lambda u: np.roll(u, 1, 0) + np.roll(u, -2, 1) - u, (2048, 2048)),
        (lambda u: u[2:, 1:] + u[:-2, :-1] - u[1:-1, 1:], (200, 200, 200)),
        (lambda u: np.roll(u, 1) - u, (1 << 22,)),
    ],
)
def test_the_interior_of_a_stencil_tests_no_edge(function, shape):
    (kernel,) = plan(function, shape).kernels
    interior = kernel.source.partition("# Load what the patch needs")[2]
    assert "_window" in interior and "if " not in interior and "load_if" not in interior


def test_pieces_of_a_join_move_as_vectors_where_they_start_at_one():
    def rotated(width):
        return plan(lambda x: np.concatenate([-x[:, width:], x[:, :width]], 1), (4096, 128)).kernels[0].source

    assert "load_vector_if(" in rotated(64) and "load_if(" not in rotated(64)
    assert "load_vector_if(" not in rotated(63)


def test_a_kernel_reads_as_it_would_be_written():
    source = (
        plan(lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True), (512, 4096))
        .kernels[0]
        .source
    )
    assert source.count("mean = ") == 1 and source.count("row_sum / ") == 1
    assert "# Pass 2: sum of squared deviations." in source and "scalar" not in source


def test_column_statistics_put_neighbouring_threads_on_neighbouring_columns():
    schedule = plan(lambda x: (x.mean(0), x.var(0)), (1 << 16, 256)).segments[0].schedule
    assert (schedule.outer, schedule.vector, schedule.split) == (True, 4, True)


@pytest.mark.parametrize("shape", [(3000, 1000), (50_000, 64), (700_000, 3)])
def test_split_columns_fill_the_chip(shape):
    nest = statistics(shape, (0,), make_input=lambda _: np.empty(shape, np.float32)).nest()
    assert launches(nest, choose(nest, H100), H100).launches[0].grid[0] >= 0.95 * H100.multiprocessors


def test_rows_and_columns_share_one_pass():
    kernels = plan(layer_norm_backward, (8192, 1024), (8192, 1024)).kernels
    assert [kernel.name for kernel in kernels] == ["fused_rows_and_columns", "fused_merge_parts"]


def test_a_transpose_is_tiled_unless_it_is_thin():
    assert plan(lambda x, y: x + y.T, (512, 640), (640, 512)).segments[0].kind == "transpose"
    assert plan(lambda x, y: x + y.T, (512, 3), (3, 512)).segments[0].kind == "pointwise"


def test_indices_are_64_bit_only_past_2_to_the_31():
    narrow, wide = (plan(lambda x: x + 1, (size,)).kernels[0].source for size in (2_000_000_000, 1 << 31))
    assert "int64" not in narrow
    assert "int64" in wide


def test_sizes_in_a_class_share_kernels():
    body, geometry = CASES["layer norm"]().nest()
    keys = set()
    for rows in (200, 700, 2000, 5000):
        for length in range(520, 1001, 8):
            accesses = [Access(0, (length if a > 1 else a, b)) for _, (a, b) in geometry.accesses]
            nest = Nest(body, geometry._replace(extents=(rows, length), accesses=tuple(accesses)))
            keys |= {launch.key for launch in launches(nest, choose(nest, H100), H100).launches}
    assert len(keys) <= 6


def test_names_show_in_the_source_but_not_in_the_key():
    def launch(*names):
        b = NestBuilder((4, 8), (1,))
        total = b.op("sum", b.op("exp", b.load(b.random(), names[0]), name=names[1]), name=names[2])
        b.store(total, "row", name=names[3])
        (only,) = launches(b.nest(), RowSchedule(32, 8, 1, 1, split=True), H100).launches[:1]
        return only

    plain, awkward = launch("logits", "odds", "total", "out"), launch("lambda", "exp", "row", "exp")
    assert plain.key == awkward.key
    assert "odds = exp(logits" in plain.source
    assert "exp_3 = exp(lambda_2" in awkward.source


@pytest.mark.parametrize(
    ("case", "schedule", "reason"),
    [
        ("softmax", "fast", "not a CUDA schedule"),
        ("softmax", PointwiseSchedule(128, 128, 1, 1, True), "cannot run a normalization"),
        ("transpose", RowSchedule(128, 32, 1, 1), "cannot run a pointwise"),
        ("softmax", RowSchedule(96, 32, 1, 1), "power of two"),
        ("softmax", RowSchedule(2048, 32, 1, 1), "from 32 to 1024"),
        ("softmax", RowSchedule(64, 128, 1, 1), "must hold its row in registers"),
        (
            "softmax",
            RowSchedule(32, 1024, 1, 1, storage="registers"),
            "cluster of 32 blocks, and sm_90 allows 16",
        ),
        ("softmax", RowSchedule(64, 8, 1, 4, skew=True), "can be skewed"),
        ("scan of a long row", RowSchedule(64, 8, 2, 4, skew=True), "no scan"),
        ("pointwise by rows", PointwiseSchedule(64, 128, 1, 1, True), "team must be"),
        ("pointwise by rows", ShortRowSchedule(128, 1), "at most 64 elements"),
        ("short rows with gaps", ShortRowSchedule(128, 1), "end to end"),
        ("softmax", ShortRowSchedule(1024, 32), "bytes of shared memory"),
        ("pointwise by rows", StencilSchedule(128, 128, 1, 4), "share no load"),
        ("stencil along a line", StencilSchedule(128, 32, 1, 4), "whole block"),
        ("stencil in three dimensions", StencilSchedule(128, 32, 1, 32), "no whole patch"),
        ("softmax", RowSchedule(64, 8, 1, 1.0), "steps must be"),
        ("softmax", RowSchedule(64, 8, 1, 1, outer="yes"), "True or False"),
        ("softmax", RowSchedule(64, 8, 1, 1, storage="disk"), "no storage"),
        ("softmax", RowSchedule(64, 8, 1, 2, storage="registers"), "does not fit"),
        ("softmax", RowSchedule(64, 8, 4, 1, storage="shared", split=True), "must be streamed"),
        ("softmax", RowSchedule(64, 8, 2, 1, outer=True), "do not divide"),
        ("scan of columns", RowSchedule(64, 8, 1, 1, outer=True, storage="shared"), "must be streamed"),
        ("pointwise by rows", TransposeSchedule(128, 32, 1), "no input runs across"),
        ("transpose", TransposeSchedule(512, 32, 4), "whole lines"),
        ("transpose of odd batches", TransposeSchedule(128, 32, 4), "do not divide"),
    ],
)
def test_each_refusal_has_a_reason(case, schedule, reason):
    assert reason in refusal(CASES[case]().nest(), schedule, H100)


def test_a_row_too_long_for_shared_memory_is_refused():
    small = replace(H100, shared_bytes_per_block=1024)
    schedule = RowSchedule(64, 64, 1, 1, storage="shared")
    assert "bytes of shared memory" in refusal(CASES["layer norm"]().nest(), schedule, small)


@pytest.mark.parametrize("arch", ["sm_70", "hopper", "sm_", 90])
def test_a_bad_architecture_is_an_error(arch):
    with pytest.raises(ValueError, match="sm_90"):
        nominal_device(arch)


@pytest.mark.parametrize("bits", [32, 64])
def test_magic_division_is_exact(bits):
    top = (1 << bits - 1) - 1
    for divisor in (1, 2, 3, 7, 641, 1021, 4096, top // 2 + 2, top):
        multiplier, shift = magic_numbers(divisor, bits)
        assert multiplier < 1 << bits
        for number in (0, divisor - 1, divisor, top - top % divisor - 1, top):
            assert ((number * multiplier >> bits) + number) >> shift == number // divisor
