"""The views in JupyterLab itself, where styles, the sanitiser and saving act on them."""

import shutil

import nbformat
import pytest

pytestmark = pytest.mark.heavy

CELLS = [
    """
import numpy as np, fusedsl

@fusedsl.fuse
def ranked(x):
    return np.tanh(np.argsort(x - x.mean(-1, keepdims=True)) * 0.01)

x = np.random.default_rng(0).random((64, 512))
ranked.plan(x)""",
    "ranked.profile(x)",
    "found = fusedsl.explore(ranked, x)\nfound",
    "found.plot()",
    "found.panel(0)",
]
WIDEST_OVERFLOW = """
    const outputs = [...document.querySelectorAll('.jp-OutputArea-output')];
    return Math.max(...outputs.map(each => each.scrollWidth - each.clientWidth));
"""


@pytest.fixture
def lab(tmp_path):
    for module in ("jupyterlab", "selenium"):
        pytest.importorskip(module, reason="needs the browser extra")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    from support.lab import running_lab

    with running_lab(tmp_path) as lab:
        yield lab


def test_the_views_show_when_run_and_when_sent_to_someone_else(lab, tmp_path):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "own.ipynb")
    lab.open("own.ipynb")
    lab.run_all()
    lab.until(lambda: "To keep this schedule" in lab.outputs() and lab.find(".widget-dropdown"))
    assert len(lab.find(".fusedsl svg")) == 2 and not lab.find(".fusedsl img") and not lab.find("progress")
    for theme in ("Dark", "Light"):
        lab.set_theme(theme)
        for width in (700, 1300):
            lab.resize(width)
            lab.browser.save_screenshot(tmp_path / f"{theme}-{width}.png")
            assert lab.browser.execute_script(WIDEST_OVERFLOW) <= 1
    lab.command("docmanager:save")

    saved = nbformat.read(tmp_path / "own.ipynb", as_version=4)
    saved.cells[0].source += "  # Once changed, it is no longer trusted."
    nbformat.write(saved, tmp_path / "sent.ipynb")
    lab.open("sent.ipynb")
    lab.until(lambda: "To keep this schedule" in lab.outputs())
    lab.browser.save_screenshot(tmp_path / "untrusted.png")
    pictures, text = lab.find(".jp-OutputArea-output img[alt^='The plan']"), lab.outputs()
    assert len(pictures) == 2 and all(each.get_property("naturalWidth") for each in pictures)
    assert "agrees" in text and "model not found" not in text
    assert all(bar.size["height"] for bar in lab.browser.find_elements("css selector", ".fusedsl div > span"))
    assert "f64[64,512]" not in text  # which is a label in the pictures
