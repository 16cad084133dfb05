"""Special values and accuracy, in each of the forms that a reduction can take."""

import numpy as np
import pytest
from support.cuda_cases import softmax, statistics
from support.cuda_nests import check, outcomes
from support.nests import NestBuilder

from fusedsl.schedule.cuda.schedules import RowSchedule

FORMS = {
    "registers": RowSchedule(64, 64, 4, 3, storage="registers"),
    "stream": RowSchedule(64, 8, 4, 2, peel=True),
    "split": RowSchedule(64, 8, 4, 2, split=True),
    "outer": RowSchedule(64, 8, 1, 4, outer=True),
}
forms = pytest.mark.parametrize("schedule", FORMS.values(), ids=FORMS)


def special_rows():
    data = np.random.default_rng(1).standard_normal((8, 600)).astype(np.float32)
    data[0, 0], data[1, 301], data[2, -1] = np.inf, -np.inf, np.nan
    data[3, :400] = -np.inf
    data[4] = -np.inf
    data[5, 7], data[5, 500] = np.inf, -np.inf
    data[6] = np.linspace(-300, 300, 600)
    data[7] = 3.25
    return data


@forms
def test_softmax_of_infinities_and_nans(schedule, run):
    check(softmax((8, 600), (1,), data=special_rows()), run, schedule)


@forms
def test_statistics_of_infinities_and_nans(schedule, run):
    check(statistics((8, 600), (1,), make_input=lambda _: special_rows()), run, schedule)


@forms
def test_variance_far_from_zero_and_beyond_float32(schedule, run):
    data = np.random.default_rng(2).standard_normal((8, 600)).astype(np.float32)
    data[0] += 1e4
    data[1] *= 1e30
    data[2] = 1024
    builder = statistics((8, 600), (1,), make_input=lambda _: data)
    got, wanted = outcomes(builder, run, schedule)[-1]
    np.testing.assert_allclose(got, wanted, rtol=2e-6)


def test_a_long_serial_sum_does_not_drift(run):
    b = NestBuilder((1, 4000), (1,))
    b.store(b.op("sum", b.load(np.full((1, 4000), 0.1, np.float32))), "row")
    got, wanted = outcomes(b, run, RowSchedule(32, 1, 4, 2))[-1]
    np.testing.assert_allclose(got, wanted, rtol=2e-7)


def test_a_running_sum_keeps_a_negative_zero(run):
    b = NestBuilder((1, 50), (1,))
    b.store(b.op("cumsum", b.load(np.full((1, 50), -0.0))))
    got, _ = outcomes(b, run, RowSchedule(32, 8, 2, 2))[-1]
    assert np.signbit(got).all()
