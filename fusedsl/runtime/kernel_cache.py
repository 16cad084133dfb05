"""From a kernel's description to its loaded code: memory first, then disk, then the compiler."""

from __future__ import annotations

import hashlib
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from fusedsl.runtime import disk_cache
from fusedsl.runtime.launching import CompileCounts
from fusedsl.support.folders import PACKAGE
from fusedsl.support.locks import fork_safe_lock

MAX_KERNELS = 1024

T = TypeVar("T")

_log = logging.getLogger("fusedsl")

_loaded: OrderedDict[str, Any] = OrderedDict()
# Held for a miss only. The compilers run one thread at a time in any case, and threads that miss
# on one key then compile it once. A fork waits, or the child would inherit the compilers' locks held.
_miss_lock = fork_safe_lock()


def compiled(key: str, build: Callable[[], bytes], load: Callable[[bytes], T], counts: CompileCounts) -> T:
    """`load(build())`, remembered under `key`.

    `key` names everything outside this package that changes the code: the kernel, the target and
    the versions of the tools. An evicted result lives on for as long as a caller holds it.
    """
    with suppress(KeyError):
        return _recall(key)  # type: ignore[no-any-return]
    with _miss_lock:
        with suppress(KeyError):
            return _recall(key)  # type: ignore[no-any-return]
        kernel = _loaded[key] = _read_or_build(f"{_package_fingerprint()}\n{key}", build, load, counts)
        while len(_loaded) > MAX_KERNELS:
            _loaded.popitem(last=False)
        return kernel


def is_loaded(key: str) -> bool:
    return key in _loaded


def clear() -> None:
    """Forget the kernels in memory, as a new process would."""
    with _miss_lock:
        _loaded.clear()


def _recall(key: str) -> Any:
    # Each step is atomic, and an eviction between them is one more KeyError.
    _loaded.move_to_end(key)
    return _loaded[key]


def _read_or_build(
    key: str, build: Callable[[], bytes], load: Callable[[bytes], T], counts: CompileCounts
) -> T:
    code = disk_cache.read(key)
    if code is not None:
        with suppress(RuntimeError, ValueError):  # Whole, but refused by the loader: build it anew.
            kernel = load(code)
            counts.disk_hits += 1
            _log.debug("read a kernel of %d bytes from %s", len(code), disk_cache.folder())
            return kernel
    start = time.perf_counter()
    code = build()
    counts.compiles += 1
    _log.info("compiled a kernel of %d bytes in %.2f s", len(code), time.perf_counter() - start)
    kernel = load(code)
    disk_cache.write(key, code)
    return kernel


@cache
def _package_fingerprint() -> str:
    """Changes with any source file, so that none with a say in the generated code can be missed."""
    sources = [path.read_bytes() for path in sorted(PACKAGE.rglob("*.py"))]
    # A zipped or frozen package has none to read, and must not take another version's kernels for its own.
    return hashlib.sha256(b"".join(sources) or os.urandom(16)).hexdigest()
