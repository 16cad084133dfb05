import json
import subprocess
import sys

import numpy as np
import pytest
from support.compare import assert_same, check, fetched, normal, placed

import fusedsl
from fusedsl import explore, fuse
from fusedsl.exploring.costs import modelled


def centred(x):
    return x - x.mean(-1, keepdims=True)


def layer_norm(x, gain, shift, eps=1e-5):
    """As in the notebook, so that the two share their compiled kernels."""
    return centred(x) / np.sqrt(x.var(-1, keepdims=True) + eps) * gain + shift


ON_GPU = [fusedsl.spec(shape, "float32", device="cuda") for shape in [(8192, 4096), 4096, 4096]]


def test_it_times_and_checks_every_candidate(device):
    x = normal(37, 130)
    found = explore(fuse(centred), placed(x, device))
    assert {row.schedule for row in found} == set(found.plan.segments[0].candidates())
    assert all(row.agrees and row.seconds > 0 and row.traffic == 2 * x.nbytes for row in found)
    assert [row.seconds for row in found] == sorted(row.seconds for row in found)
    assert sum(row.is_current for row in found) == 1 and not found.is_model
    check(centred, x, device=device, options={"schedule": found.best})
    assert list(found.to_pandas()["seconds"]) == [row.seconds for row in found]
    assert repr(found).count("agrees") == found._repr_html_().count("agrees") == len(found)


def test_it_changes_no_argument_and_follows_graph_breaks():
    def update(x, *, by):
        x += by
        if x.max() > 0:
            x *= 2

    x = normal(64)
    found = explore(update, x, by=1.0)
    assert_same(fetched(x), normal(64), exact=True)
    assert list(found.best) == [at for at, segment in enumerate(found.plan.segments) if segment.schedule]
    check(update, x, by=1.0, options={"schedule": found.best})


def test_a_terminal_gets_a_progress_bar_and_a_log_does_not(monkeypatch, capsys):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    explore(centred, normal(37, 130))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    explore(centred, normal(37, 130))
    assert "segment 0" in capsys.readouterr().err


def test_cpu_specs_stand_for_arrays():
    found = explore(centred, fusedsl.spec((37, 130), "float32"))
    assert all(row.seconds and row.agrees for row in found)
    figure = found.plot()
    assert len(figure.axes[0].patches) == len(found) and figure._repr_png_().startswith(b"\x89PNG")


def test_cuda_specs_are_ranked_by_a_model(cuda_compiler):
    found = explore(layer_norm, *ON_GPU)
    assert found.is_model and len(found) > 1
    assert all(row.seconds is None and row.agrees is None and row.registers for row in found)
    assert found.rows[0].traffic == (2 * 8192 + 2) * 4096 * 4 and found.rows[0].modelled_cost >= 1
    for shown in (repr(found), found._repr_html_(), found.plot().get_suptitle()):
        assert "model, not a measurement" in shown


def test_the_model_charges_a_streamed_row_for_each_pass(cuda_compiler):
    segment = fuse(layer_norm).plan(*ON_GPU).segments[0]
    streamed = next(each for each in segment.candidates() if each.storage == "stream")
    kernels = fuse(layer_norm, schedule={0: streamed}).plan(*ON_GPU).kernels
    assert (
        modelled(segment._scheduled.nest, streamed, kernels, kernels[0].device).traffic
        == (3 * 8192 + 2) * 4096 * 4
    )


def test_the_panel_redraws_and_refuses(cuda_compiler):
    found = explore(layer_norm, *ON_GPU)
    panel = found.panel()
    first = panel.view.value
    assert "registers" in first and panel.schedule == found.plan.segments[0].schedule
    other = panel.candidate.value = next(row.schedule for row in found if not row.is_current)
    assert panel.schedule == other and panel.view.value != first
    panel.assembly.value = True
    assert ".entry" in panel.view.value
    panel.fields["threads"].value = 100
    assert "power of two" in panel.view.value and panel.schedule == other


def two_segments(x):
    return fusedsl.cut(np.exp(x)).sum(0)


def test_the_panels_schedule_goes_to_its_own_segment():
    x = normal(37, 130)
    found = explore(two_segments, x)
    panel = found.panel(1)
    other = panel.candidate.value = next(row.schedule for row in found if row.segment and not row.is_current)
    assert "Segment 1" in panel.view.value and "@fuse(schedule={1: LoopSchedule(" in panel.view.value
    plan = check(two_segments, x, options={"schedule": panel.schedule}, again=False)
    assert [segment.schedule for segment in plan.segments] == [found.plan.segments[0].schedule, other]


def test_the_panel_steps_to_legal_values_keeps_its_list_true_and_says_when_it_compiles(cuda_compiler):
    panel, shown = explore(layer_norm, *ON_GPU).panel(), []
    panel.view.observe(lambda change: shown.append(change["new"]), "value")
    threads = panel.schedule.threads
    panel.fields["threads"].value += 1
    assert panel.schedule.threads == panel.fields["threads"].value == 2 * threads
    assert panel.candidate.value == panel.schedule
    assert ["compiling" in page for page in shown] == [True, False]


def test_schedules_that_give_the_same_nans_agree(tuning_folder):
    x = normal(37, 130)
    x[3, 5], x[7] = np.nan, np.inf
    assert all(row.agrees for row in explore(centred, x))
    fuse(centred, autotune=True)(x)
    (stored,) = tuning_folder.glob("*.json")
    assert all(trial["agrees"] for trial in json.loads(stored.read_text())["trials"])


def test_a_function_with_no_kernel_has_nothing_to_explore():
    found = explore(np.sort, normal(99))
    assert not found.best and "No segment" in repr(found) and "No segment" in found._repr_html_()
    with pytest.raises(ValueError, match="no fused segment"):
        found.plot()


def test_importing_fusedsl_loads_no_notebook_library():
    heavy = {"matplotlib", "pandas", "ipywidgets", "rich", "pygments", "fast_sugiyama", "IPython"}
    script = f"import sys, fusedsl; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
