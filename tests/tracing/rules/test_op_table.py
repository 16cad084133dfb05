import runpy
from pathlib import Path


def test_the_page_of_operations_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[3] / "tools" / "op_table.py"))
    assert tool["PAGE"].read_text() == tool["render"](), "run tools/op_table.py"
