import json

import numpy as np
import pytest
from support.compare import check, normal, placed

from fusedsl import FusionWarning, fuse
from fusedsl.driver.tuning import autotune, trials, winners

pytestmark = pytest.mark.usefixtures("tuning_folder")


def scaled(x):
    return x * 2 + 1


@pytest.fixture
def timings(monkeypatch):
    """In place of the clock: the last candidate always wins. It lists the candidates of each tuning."""
    calls = []

    def time_launches(launches, arguments, device):
        calls.append(len(launches))
        for launch in launches:
            launch(*arguments())
        return [1 / (at + 1) for at in range(len(launches))]

    monkeypatch.setattr(trials, "time_launches", time_launches)
    return calls


def test_the_winner_is_kept_and_used_again(timings, tuning_folder, device):
    x = normal(1000)
    last = fuse(scaled).plan(placed(x, device)).segments[0].candidates()[-1]
    for _ in range(2):
        plan = check(scaled, x, device=device, options={"autotune": True}, again=False)
        assert plan.segments[0].schedule == last
    assert len(timings) == 1
    (file,) = tuning_folder.iterdir()
    record = json.loads(file.read_text())
    assert (record["version"], record["size_class"], record["ops"]) == (1, [1024], ["multiply", "add"])
    assert fuse(scaled).plan(placed(x, device)).segments[0].schedule != last


def test_each_size_class_is_tuned_once(timings):
    f = fuse(scaled, autotune=True)
    for size, tunings in ((1000, 1), (1000, 1), (900, 1), (3000, 2)):
        check(f, normal(size))
        assert len(timings) == tunings


def test_a_plan_does_not_tune_and_an_override_is_not_tuned(timings):
    x = normal(1000)
    chosen = fuse(scaled, autotune=True).plan(x).segments[0].schedule
    plan = check(scaled, x, options={"autotune": True, "schedule": {0: chosen}})
    assert plan.segments[0].schedule == chosen and not timings


def test_arguments_are_updated_exactly_once(device):
    def update(x, y):
        x += 1
        y[1:] = y[:-1] * 2

    check(update, normal(41)[:0:-2], normal(33), device=device, exact=True, options={"autotune": True})


def test_a_wrong_candidate_never_wins(timings, monkeypatch):
    monkeypatch.setattr(trials, "_agree", lambda got, want, tolerance: got is want)
    x = normal(1000)
    with pytest.warns(FusionWarning, match="passed over"):
        plan = check(scaled, x, options={"autotune": True})
    assert plan.segments[0].schedule == fuse(scaled).plan(x).segments[0].schedule


@pytest.mark.parametrize(
    ("got", "tolerance", "agrees"),
    [
        ([1, np.nan, np.inf], 0, True),
        ([1.00001, np.nan, np.inf], 0, False),
        ([1.00001, np.nan, np.inf], 1e-4, True),
        ([1.1, np.nan, np.inf], 1e-4, False),
        ([1, 0, np.inf], 1e-4, False),
        ([1, np.nan, -np.inf], 1e-4, False),
    ],
)
def test_results_are_compared(got, tolerance, agrees):
    assert trials._agree(np.array(got), np.array([1, np.nan, np.inf]), tolerance) is agrees


def test_noise_does_not_unseat_the_default():
    tried = [trials.Trial("default", 1.0, True), trials.Trial("rival", 0.99, True)]
    assert autotune.fastest(tried).schedule == "default"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"version": 2, "winners": []}', "version 2"),
        (b'{"version": 1, "winn', "damaged"),
        (b'{"version": 1, "winner": {"type": "LoopSchedule", "fields": {"speed": 9}}}', "damaged"),
        (b"[]", "damaged"),
        (b"\xff\x00\x01", "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_left_alone(text, words, timings, tuning_folder):
    x = normal(1000)
    fuse(scaled, autotune=True)(x)
    (file,) = tuning_folder.iterdir()
    file.write_bytes(text)
    with pytest.warns(FusionWarning, match=words):
        check(scaled, x, options={"autotune": True})
    check(scaled, x, options={"autotune": True})
    assert list(tuning_folder.iterdir()) == [file] and file.read_bytes() == text and len(timings) == 2


def test_an_illegal_winner_gives_way_to_the_default(timings, tuning_folder):
    x = normal(1000)
    fuse(scaled, autotune=True)(x)
    (file,) = tuning_folder.iterdir()
    record = json.loads(file.read_text())
    record["winner"]["fields"]["unroll"] = 3
    file.write_text(json.dumps(record))
    plan = check(scaled, x, options={"autotune": True})
    assert plan.segments[0].schedule == fuse(scaled).plan(x).segments[0].schedule


def test_a_folder_that_cannot_be_made_costs_only_a_warning(timings, tuning_folder):
    tuning_folder.write_text("a file of the user's")
    with pytest.warns(FusionWarning, match="FUSEDSL_TUNING_DIR"):
        check(scaled, normal(1000), options={"autotune": True})
    assert tuning_folder.read_text() == "a file of the user's"


def test_results_lie_apart_from_the_kernel_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSEDSL_TUNING_DIR")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert winners.folder() == tmp_path / "fusedsl" / "tuning"
