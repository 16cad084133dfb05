"""Small kernels, written as IR, that show what the runtime hands to a phase."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from fusedsl.runtime.cpu.launch import bind
from fusedsl.runtime.launching import Allocation, CompileCounts


def phase(name, body):
    """`body` runs once a task. %a and %b are the frame's first two slots, as addresses."""
    return f"""
define void @{name}(ptr %frame, i64 %first, i64 %end, ptr %scratch, ptr %private) {{
entry:
  %a = load ptr, ptr %frame
  %b_at = getelementptr ptr, ptr %frame, i64 1
  %b = load ptr, ptr %b_at
  br label %loop
loop:
  %task = phi i64 [%first, %entry], [%next, %step]
  %a_task = getelementptr i64, ptr %a, i64 %task
  %b_task = getelementptr i64, ptr %b, i64 %task
  %scratch_task = getelementptr i64, ptr %scratch, i64 %task
  br label %body
body:
  {body}
  br label %step
step:
  %next = add i64 %task, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""


PHASES = {
    "copy_frame": """
        %slot = getelementptr i64, ptr %frame, i64 %task
        %word = load i64, ptr %slot
        store i64 %word, ptr %b_task""",
    "add": """
        %word = load i64, ptr %a_task
        atomicrmw add ptr %b_task, i64 %word monotonic""",
    "stash": """
        %word = load i64, ptr %a_task
        store volatile i64 %word, ptr %private
        %kept = load volatile i64, ptr %private
        store i64 %kept, ptr %scratch_task""",
    "unstash_reversed": """
        %last_at = getelementptr i64, ptr %frame, i64 2
        %last = load i64, ptr %last_at
        %mirror = sub i64 %last, %task
        %mirror_at = getelementptr i64, ptr %scratch, i64 %mirror
        %word = load i64, ptr %mirror_at
        store i64 %word, ptr %b_task""",
    # Counts itself in a[0], waits until that reaches a[1], and reports its private scratch.
    "meet": """
        store ptr %private, ptr %b_task
        atomicrmw add ptr %a, i64 1 seq_cst
        %quorum_at = getelementptr i64, ptr %a, i64 1
        br label %wait
      wait:
        %present = load atomic i64, ptr %a seq_cst, align 8
        %quorum = load atomic i64, ptr %quorum_at seq_cst, align 8
        %is_short = icmp slt i64 %present, %quorum
        br i1 %is_short, label %wait, label %met
      met:""",
}
MODULE = "".join(phase(name, body) for name, body in PHASES.items())


def kernel(phases, length, *, sizes=(), scratch=(0, 0), scalars=(), results=None):
    """A launch from one int64 array to a zeroed one of `length`."""
    results = results or [Allocation((length,), (8,), np.dtype("int64"), zeroed=True)]
    return bind(MODULE, lambda: MODULE, phases, sizes, scratch, 1, scalars, results, CompileCounts())


@pytest.fixture(name="kernel")
def kernel_fixture():
    return kernel


@pytest.fixture
def module_text():
    return MODULE


@pytest.fixture
def run_script():
    """Runs code, which may use `kernel`, in a new interpreter. The time limit only ends a deadlock."""

    def run(code, threads="4"):
        prelude = "import os, runpy, threading, time\nimport numpy as np\n"
        prelude += f"kernel = runpy.run_path({os.fspath(Path(__file__))!r})['kernel']\n"
        process = subprocess.run(
            [sys.executable, "-c", prelude + textwrap.dedent(code)],
            env=os.environ | {"FUSEDSL_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run
