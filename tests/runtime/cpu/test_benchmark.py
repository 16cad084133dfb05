"""The CPU benchmark runs and checks its results. Its times are not looked at."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "cpu.py"


def test_the_size_sweep_runs_on_tiny_arrays():
    command = [sys.executable, SCRIPT, "--only", "sizes", "--scale", "1e-5", "--rounds", "1"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "\n| 64 | " in process.stdout
