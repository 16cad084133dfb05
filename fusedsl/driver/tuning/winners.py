"""The schedules that won, on disk: one JSON file for each kernel, device and size class.

They are measurements, which no compile can bring back, so they lie apart from the kernel cache and
no file is ever replaced or removed.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusedsl.backends.interface import Schedule
from fusedsl.driver.templates import Scheduled
from fusedsl.driver.tuning.trials import Trial
from fusedsl.errors import warn_once
from fusedsl.support.folders import user_folder
from fusedsl.support.rounding import next_power_of_two

VERSION = 1
_WIDEST_VECTOR = 16

# Winners that could not be written still serve the process that found them.
_unwritten: dict[Path, Schedule] = {}
_warned_about: set[Path] = set()


def folder() -> Path:
    homes = "~/.local/share", "~/Library/Application Support"
    return user_folder("FUSEDSL_TUNING_DIR", "XDG_DATA_HOME", *homes, "tuning")


def recall(step: Scheduled) -> Schedule | None:
    """The schedule to use for a step whose class has been tuned; None if it has not."""
    path = _path_of(_class_of(step))
    winner = _unwritten.get(path) or _read(path, step)
    # A class holds many sizes, and its winner may be illegal for some of them.
    return step.schedule if winner and step.backend.refusal(step.nest, winner) else winner


def keep(step: Scheduled, winner: Schedule, trials: Sequence[Trial]) -> None:
    described = _class_of(step)
    path = _path_of(described)
    record = {
        "version": VERSION,
        **described,
        "ops": [operation.name for operation in step.step.operations],
        "winner": _encoded(winner),
        "trials": [{**_encoded(t.schedule), "seconds": t.seconds, "agrees": t.agrees} for t in trials],
    }
    try:
        _create(path, json.dumps(record, indent=1) + "\n")
    except FileExistsError:  # Another process was first, or the file is one that `_read` warned of.
        if _read(path, step) is None:
            _unwritten[path] = winner
    except OSError as error:
        _unwritten[path] = winner
        fault = f"tuning results cannot be kept in {path.parent} ({error.strerror or error})"
        advice = "Set FUSEDSL_TUNING_DIR to a folder that you can write."
        warn_once(path.parent, _warned_about, f"{fault}, so each process tunes again. {advice}")


def _class_of(step: Scheduled) -> dict[str, Any]:
    body, geometry = step.nest
    layout: list[Any] = [
        geometry.reduced,
        [[stride if abs(stride) < 2 else 2 for stride in access.strides] for access in geometry.accesses],
    ]
    if step.backend.device != "cpu":  # A GPU's vectors must be aligned.
        layout += [geometry.alignments, math.gcd(geometry.extents[-1], _WIDEST_VECTOR)]
    return {
        "device": _device_name(step.backend),
        "size_class": [next_power_of_two(extent) for extent in geometry.extents],
        "kernel": _digest(f"{body.description} {layout}"),
    }


def _device_name(backend: Any) -> str:
    if backend.device == "cpu":
        return f"{backend.target.cpu}, {backend.target.vector_bytes}-byte vectors"
    return f"{backend.properties.arch}, {backend.properties.multiprocessors} multiprocessors"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _path_of(described: dict[str, Any]) -> Path:
    return folder() / f"{_digest(json.dumps(described))}.json"


def _encoded(schedule: Any) -> dict[str, Any]:
    return {"type": type(schedule).__name__, "fields": dataclasses.asdict(schedule)}


def _read(path: Path, step: Scheduled) -> Schedule | None:
    try:
        record = json.loads(path.read_bytes())
        if record["version"] == VERSION:
            return _decoded(record["winner"], step)
        fault = f"has format version {record['version']!r}, and this fusedsl reads version {VERSION}"
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        fault = f"cannot be read ({error.strerror or error})"
    except (ValueError, TypeError, KeyError, RecursionError):
        fault = "is damaged"
    advice = "It is left alone; until it is moved, each process tunes."
    warn_once(path, _warned_about, f"the tuning result {path} {fault}. {advice}")
    return None


def _decoded(encoded: Any, step: Scheduled) -> Schedule:
    # Imported here, so that `import fusedsl` loads no scheduler.
    from fusedsl.schedule.cpu.schedules import CpuSchedule
    from fusedsl.schedule.cuda.schedules import CudaSchedule

    union: Any = CpuSchedule if step.backend.device == "cpu" else CudaSchedule
    kinds = {kind.__name__: kind for kind in union.__args__}
    schedule: Schedule = kinds[encoded["type"]](**encoded["fields"])
    if not all(isinstance(value, int | str) for value in encoded["fields"].values()):
        raise TypeError("a schedule's fields are ints, bools and strings")
    return schedule


def _create(path: Path, text: str) -> None:
    """The file appears whole or not at all. Unlike a rename, a link never replaces what is there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise NotADirectoryError("it is not a folder") from error
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, suffix=".draft") as draft:
        draft.write(text)
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)
