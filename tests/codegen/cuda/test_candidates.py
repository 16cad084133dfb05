"""Every schedule on offer must compute what the nest means."""

from functools import partial

import pytest
from support.cuda_cases import CASES, layer_norm, rows_and_columns, scans, searches, softmax, statistics
from support.cuda_executor import SMALL_DEVICE, run_in_python
from support.cuda_nests import check

from fusedsl.codegen.cuda import launches
from fusedsl.schedule.cuda import candidates, choose, refusal
from fusedsl.schedule.cuda.device import nominal_device
from fusedsl.schedule.cuda.schedules import RowSchedule
from fusedsl.schedule.loops.nest import Nest

H100 = nominal_device()


@pytest.mark.parametrize("name", CASES)
def test_the_chosen_schedule(name, run):
    builder = CASES[name]()
    check(builder, run, choose(builder.nest(), SMALL_DEVICE))


SLOW_TO_SIMULATE = ("softmax of short rows", "layer norm of short rows in place")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.heavy] * (name in SLOW_TO_SIMULATE)) for name in CASES]
)
def test_the_other_candidates(name):
    builder = CASES[name]()
    chosen, *others = candidates(builder.nest(), SMALL_DEVICE)
    assert chosen == choose(builder.nest(), SMALL_DEVICE)
    assert refusal(builder.nest(), chosen, SMALL_DEVICE) is None
    for schedule in others:
        check(builder, run_in_python, schedule)


LONG_ROWS = {
    "statistics": partial(statistics, (1, 1301), (1,)),
    "statistics over two axes": partial(statistics, (5, 2, 140), (0, 2), "float64"),
    "searches": partial(searches, (2, 700), (1,)),
    "softmax": partial(softmax, (2, 600), (1,)),
    "layer norm in place": partial(layer_norm, (3, 700), (1,), in_place=True),
    "rows and columns": partial(rows_and_columns, (2, 600), (1,)),
    "scans": partial(scans, (2, 600), (1,)),
}
LONG_COLUMNS = {
    "statistics": partial(statistics, (150, 12), (0,)),
    "softmax": partial(softmax, (150, 6), (0,)),
    "batch norm": partial(layer_norm, (2, 140, 6), (1,)),
    "scans": partial(scans, (40, 34), (0,)),
}


def check_split(builder, run, schedule):
    assert refusal(builder.nest(), schedule, SMALL_DEVICE) is None
    sequence = launches(builder.nest(), schedule, SMALL_DEVICE)
    assert sequence.launches[0].grid[0] > -(-builder.nest().geometry.rows // schedule.rows_per_block)
    check(builder, run, schedule)


@pytest.mark.parametrize("name", LONG_ROWS)
def test_rows_split_over_blocks(name, run):
    check_split(
        LONG_ROWS[name](),
        run,
        RowSchedule(threads=32, team=16, vector=2, steps=2, split=True, peel=name != "scans"),
    )


@pytest.mark.parametrize("name", LONG_COLUMNS)
def test_columns_split_over_blocks(name, run):
    team = 1 if name == "scans" else 8
    schedule = RowSchedule(threads=32, team=team, vector=2, steps=2, outer=True, split=True)
    check_split(LONG_COLUMNS[name](), run, schedule)


@pytest.mark.parametrize(
    ("make", "schedule"),
    [
        (partial(scans, (1, 2300), (1,)), RowSchedule(32, 32, 2, 1, split=True)),
        (partial(scans, (2, 2300), (1,)), RowSchedule(128, 64, 4, 3, split=True)),
        (partial(scans, (3, 90), (1,)), RowSchedule(32, 2, 1, 1, split=True)),
        (partial(scans, (700, 6), (0,)), RowSchedule(64, 16, 2, 2, outer=True, split=True)),
        (partial(scans, (70, 34), (0,)), RowSchedule(64, 2, 1, 3, outer=True, split=True)),
    ],
)
def test_a_scan_looks_back_through_each_level_of_totals(make, schedule, run):
    check_split(make(), run, schedule)


@pytest.mark.parametrize(
    "name", ["statistics", "statistics over two axes", "searches", "softmax", "layer norm in place"]
)
@pytest.mark.parametrize(("threads", "team"), [(32, 512), (64, 256)])
def test_rows_in_a_cluster(name, threads, team, run):
    builder, schedule = LONG_ROWS[name](), RowSchedule(threads, team, 2, 3, storage="registers")
    assert refusal(builder.nest(), schedule, H100) is None
    (launch,) = launches(builder.nest(), schedule, H100).launches
    assert launch.cluster == team // threads
    check(builder, run, schedule)


@pytest.mark.parametrize(
    "schedule",
    [
        RowSchedule(32, 8, 4, 2, split=True, peel=True, skew=True),
        RowSchedule(64, 64, 4, 2, storage="shared", skew=True),
        RowSchedule(32, 128, 4, 2, storage="registers", skew=True),
    ],
)
def test_skewed_rows(schedule, run):
    builder = layer_norm((5, 1021), (1,), in_place=True)
    assert refusal(builder.nest(), schedule, H100) is None
    check(builder, run, schedule)


@pytest.mark.parametrize("outer", [False, True])
def test_rows_in_shared_memory(outer, run):
    builder = layer_norm((300, 4), (0,)) if outer else layer_norm((3, 600), (1,), in_place=True)
    check(
        builder,
        run,
        RowSchedule(threads=128, team=64, vector=4, steps=2, outer=outer, storage="shared", peel=True),
    )


@pytest.mark.parametrize(
    "name",
    [
        "pointwise on short rows",
        "transpose of odd batches",
        "batch norm",
        "rolls of long rows",
        "many short rows",
    ],
)
def test_64_bit_indices(name, run):
    builder = CASES[name]()
    body, geometry = builder.nest()
    nest = Nest(body, geometry._replace(reach=1 << 31))
    schedule = choose(nest, SMALL_DEVICE)
    (launch,) = launches(nest, schedule, SMALL_DEVICE).launches
    assert {dtype for kind, dtype, _ in launch.parameters if kind == "size"} <= {"int64", "uint64"}
    check(builder, run, schedule, nest)
