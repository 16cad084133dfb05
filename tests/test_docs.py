"""The Python in the README and the manual runs, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_A_GPU = {"gpu.md"}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.gpu] * (page.name in NEEDS_A_GPU))
        for page in PAGES
        if code_of(page)
    ],
)
def test_code_runs(page, tmp_path):
    if "import torch" in code_of(page) and not find_spec("torch"):
        pytest.skip("needs PyTorch")
    script = tmp_path / "page.py"
    script.write_text(code_of(page))
    environment = os.environ | {"FUSEDSL_TUNING_DIR": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
