"""How many threads and how much memory this process may use."""

import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

MAX_THREADS = 1024
_ASSUMED_MEMORY = 8 << 30  # where the system does not say


@cache
def thread_count() -> int:
    """Threads for a parallel kernel, the caller included. Read once, and again after a fork."""
    setting = os.environ.get("FUSEDSL_NUM_THREADS", "").strip()
    if not setting:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        share = worker.state.nthreads if (worker := _dask_worker()) else cores
        return min(cores, cpu_quota() or cores, share, MAX_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise ValueError(f"FUSEDSL_NUM_THREADS must be an integer from 1 to {MAX_THREADS}, not {setting!r}")
    return int(setting)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=thread_count.cache_clear)


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest control-group quota in cores, rounded up; None if there is none."""
    quotas = []
    for group in _control_groups(root, "cpu"):
        fields = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(fields) == 2 and all(fields):
            quotas.append(math.ceil(fields[0] / fields[1]))
    return min(quotas, default=None)


def memory_bytes(root: Path = Path("/")) -> int:
    """Physical memory, or the tightest limit of a control group or a Dask worker if that is less."""
    limits = [_ASSUMED_MEMORY]
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    if (worker := _dask_worker()) and worker.memory_manager.memory_limit:
        limits.append(worker.memory_manager.memory_limit)
    return min(limits)


def _dask_worker() -> Any:
    """The worker whose task is running, unless it shares its client's process."""
    try:
        worker = sys.modules["distributed"].get_worker()
    except (KeyError, AttributeError, ValueError):
        return None
    return None if worker.address.startswith("inproc:") else worker


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups of either version and their ancestors, whose limits bind it too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """The file's fields, without those that stand for no limit: "max" and -1."""
    return [int(field) for field in _read(path).split() if field.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
