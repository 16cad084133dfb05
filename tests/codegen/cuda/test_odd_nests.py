"""Nests that are legal but rare, under every candidate schedule."""

import numpy as np
import pytest
from support.cuda_cases import layer_norm, scans, statistics
from support.cuda_executor import SMALL_DEVICE, run_in_python, run_on_device
from support.cuda_nests import check
from support.nests import NestBuilder

from fusedsl.schedule.cuda import candidates, choose


def fill():
    b = NestBuilder((3, 8))
    b.store(b.constant(1.5))
    b.store(b.index((8, 1), "int64", offset=-4), "row")
    return b


def every_level_with_no_reduction():
    b = NestBuilder((5, 12), (1,))
    per_row, per_column = b.load(b.random(level="row")), b.load(b.random(level="column"))
    b.store(b.op("add", per_row, per_column))
    b.store(b.op("negative", per_row), "row")
    b.store(b.op("negative", per_column), "column")
    return b


def reduction_of_a_broadcast():
    b = NestBuilder((6, 9), (1,))
    b.store(b.op("sum", b.load(b.random(level="row"))), "row")
    b.store(b.op("sum", b.scalar(np.int64(3))), "row")
    return b


def flags_and_a_gather_from_results():
    b = NestBuilder((5, 12), (1,))
    x = b.load(b.random())
    peak = b.op("max", x)
    b.store(b.op("less", peak, b.constant(-50)), "flag")  # holds only for a row of no elements
    b.store(b.op("equal", x, peak), "flag")
    table = b.access(b.random(shape=(12,)), strides=(0, 0))
    best = b.op("argmax", x, b.index((0, 1)))
    b.store(b.value("gather", "float32", b.constant(True, "bool"), best, attr=table), "row")
    return b


def bools_kept_between_passes():
    b = NestBuilder((3, 16), (1,))
    mask, x = b.load(b.random("bool")), b.load(b.random("float64"))
    chosen = b.op("bitwise_and", mask, b.op("less", x, b.constant(1, "float64")))
    total = b.op("sum", b.op("where", chosen, x, b.constant(0, "float64")))
    b.store(b.op("where", b.op("bitwise_or", chosen, b.scalar(np.False_)), total, x))
    b.store(b.op("bitwise_xor", mask, b.op("any", chosen)))
    return b


ODD = [
    fill,
    every_level_with_no_reduction,
    reduction_of_a_broadcast,
    flags_and_a_gather_from_results,
    bools_kept_between_passes,
    pytest.param(lambda: layer_norm((1, 6), (0,)), id="rows of one"),
    pytest.param(lambda: statistics((1, 1), (1,)), id="one point"),
    pytest.param(lambda: scans((1, 5), (0,)), id="scans of one"),
    pytest.param(
        lambda: statistics((4, 6), (1,), make_input=lambda b: b.random()[::-1, ::-1]), id="reversed"
    ),
]


@pytest.mark.parametrize("make", ODD)
def test_every_candidate(make):
    builder = make()
    for schedule in candidates(builder.nest(), SMALL_DEVICE):
        check(builder, run_in_python, schedule)


@pytest.mark.gpu
@pytest.mark.parametrize("make", ODD)
def test_the_chosen_schedule_compiles_and_runs(make):
    builder = make()
    check(builder, run_on_device, choose(builder.nest(), SMALL_DEVICE))
