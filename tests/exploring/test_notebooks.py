import re
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path, monkeypatch, request):
    if "explore(" in path.read_text(encoding="utf-8"):
        request.getfixturevalue("cuda_compiler")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    # IPython prints a fault in `_repr_html_` as an output, and lets the cell pass.
    assert not [output for output in outputs if output.output_type == "error"]
    # A widget that was shown and closed again is saved as "model not found".
    widgets = [output for output in outputs if WIDGET in output.get("data", {})]
    assert len(widgets) == path.read_text("utf-8").count(".panel(")
    assert any("<svg" in output.get("data", {}).get("text/html", "") for output in outputs)


def test_all_six_are_saved_with_outputs_and_no_local_path():
    assert len(NOTEBOOKS) == 6
    for path in NOTEBOOKS:
        cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
        assert all(cell.execution_count for cell in cells) and any(cell.outputs for cell in cells)
        assert not re.search(r"ipykernel_\d|site-packages|[ \"(]/(tmp|home|Users)/", path.read_text("utf-8"))
