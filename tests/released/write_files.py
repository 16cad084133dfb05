"""Writes what a user of the installed fusedsl could store. Run it once for each release, with a GPU:

PYTHONPATH=tests python tests/released/write_files.py tests/released/COMMIT
"""

import dataclasses
import functools
import json
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import dask.array as da
import numpy as np

import fusedsl
from fusedsl.driver.tuning import trials
from fusedsl.runtime.cpu.compiler import host_target
from released import functions


def last_wins(launches, arguments, device):
    """In place of the clock, so that each winner differs from the default, and shows that it was read."""
    return [1 / (at + 1) for at in range(len(launches))]


def tune(host):
    winners, schedules = {}, []
    for function in functions.TUNED:
        for device, x in (("cpu", host), ("cuda", fusedsl.to_device(host))):
            fused = fusedsl.fuse(function, autotune=True)
            fused(x)
            (segment,) = fused.plan(x).segments
            schedules.append(segment.schedule)
            winners[f"{function.__name__} {device}"] = dataclasses.asdict(segment.schedule)
            schedules += segment.candidates()[:1]
    return winners, schedules


def main(folder):
    os.environ["FUSEDSL_TUNING_DIR"] = str(folder / "tuning")
    host = np.random.default_rng(0).standard_normal(functions.SHAPE, np.float32)
    with mock.patch.object(trials, "time_launches", last_wins):
        winners, schedules = tune(host)
    described = {
        "cpu": dataclasses.asdict(host_target()),
        "winners": winners,
        "schedules": [[type(each).__name__, dataclasses.asdict(each)] for each in schedules],
    }
    (folder / "expected.json").write_text(json.dumps(described) + "\n")
    other = functions.softmax.plan(host).segments[0].candidates()[-1]
    lazy = fusedsl.fuse(functions.scaled)(da.from_array(host[:4, :6], chunks=(2, 6)))
    stored = {
        "schedules": schedules,
        "by_name": functions.softmax,
        "with_options": functions.softmax.with_options(schedule={0: other}, blocklist=["sin"]),
        "undecorated": fusedsl.fuse(functions.scaled, fastmath=True),
        "partial": fusedsl.fuse(functools.partial(functions.scaled, factor=5.0)),
        "method": functions.Layer().apply,
        "spec": fusedsl.spec((3, 4), "float32", "cuda"),
        "device_array": fusedsl.to_device(np.arange(3.0)),
        "dask_task": task_of(lazy),
    }
    for name, value in stored.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


def task_of(lazy):
    """Our part of a Dask graph. The rest is in Dask's own format, which changes with its version."""
    (task,) = (layer.task.func for layer in lazy.dask.layers.values() if hasattr(layer, "task"))
    return task


if __name__ == "__main__":
    main(Path(sys.argv[1]))
