"""The pure-Python primitives stand in for the compiled ones, also on numba's own simulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fusedsl.codegen.cuda import simulator, vocabulary

ON_THE_SIMULATOR = """
from numba import cuda
from support.cuda_cases import layer_norm
from support.cuda_executor import run_in_python
from support.cuda_nests import check
from fusedsl.schedule.cuda.schedules import RowSchedule

def simulate(launch, arguments):
    namespace = {}
    exec(launch.source, namespace)
    cuda.jit(namespace[launch.name])[launch.grid, launch.block, 0, launch.shared_bytes](*arguments)

schedule = RowSchedule(threads=64, team=64, vector=4, steps=1, storage="registers")
check(layer_norm((1, 200), (1,)), lambda *job: run_in_python(*job, run_launch=simulate), schedule)
"""


def test_both_modules_define_the_whole_vocabulary():
    pytest.importorskip("cuda.core")
    from fusedsl.codegen.cuda import primitives

    assert vars(simulator).keys() & vars(primitives).keys() >= vocabulary.NAMES


def test_generated_source_runs_on_numbas_simulator():
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    tests = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-c", ON_THE_SIMULATOR], cwd=tests, env=environment, check=True, timeout=120
    )
