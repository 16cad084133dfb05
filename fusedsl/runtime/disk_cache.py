"""Compiled kernels on disk. They are machine code, so only a private folder and whole entries are read."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fusedsl.errors import warn_once
from fusedsl.support.folders import user_folder

MAX_BYTES = 512 << 20

_HEADER = b"fusedsl kernel, format 1\n"
_CHECKSUM_BYTES = 32
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
# The folder is the user's choice and may hold other files: pruning and clearing touch only these names.
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{16})?")

_warned_about: set[Path] = set()
# Listing a full folder costs more than a write, so each process lists it once per this share of the cap.
_PRUNE_SHARE = 16
_written_since_pruning: dict[Path, int] = {}


def folder() -> Path:
    return user_folder("FUSEDSL_CACHE_DIR", "XDG_CACHE_HOME", "~/.cache", "~/Library/Caches")


def read(key: str) -> bytes | None:
    """What was written under `key`; None if it is missing, damaged or not to be trusted."""
    path, name = folder(), _file_name(key)
    try:
        with _private_folder(path) as directory:
            # O_NONBLOCK, because opening a pipe that has an entry's name would wait for ever.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(name, "rb", opener=lambda name, _: os.open(name, flags, dir_fd=directory)) as file:
                status = os.fstat(file.fileno())
                if not (stat.S_ISREG(status.st_mode) and _is_private(status)) or status.st_size > MAX_BYTES:
                    return None
                entry = file.read()
                with suppress(OSError):  # Pruning goes by last use; a read-only cache is still of use.
                    os.utime(file.fileno())
    except OSError:  # The write that follows the recompile reports any fault that lasts.
        return None
    payload = entry[len(_HEADER) + _CHECKSUM_BYTES :]
    return payload if entry == _sealed(name, payload) else None


def write(key: str, payload: bytes) -> None:
    """Keep `payload` if the disk allows. A folder that does not gets one warning."""
    path, name = folder(), _file_name(key)
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _private_folder(path) as directory:
            _replace(directory, name, _sealed(name, payload))
            written = _written_since_pruning.get(path, MAX_BYTES) + len(payload)
            if written >= MAX_BYTES // _PRUNE_SHARE:
                _prune(directory)
                written = 0
            _written_since_pruning[path] = written
    except OSError as error:
        message = (
            f"compiled kernels cannot be kept in {path} ({error.strerror or error}), so each process "
            "compiles its own. Set FUSEDSL_CACHE_DIR to a folder that only you can write."
        )
        warn_once(path, _warned_about, message)


def sizes() -> list[int]:
    """The bytes in each entry. A folder that cannot be used raises OSError, unless it is not there yet."""
    with suppress(FileNotFoundError), _private_folder(folder()) as directory:
        return [size for _, size, _ in _entries(directory)]
    return []


def clear() -> list[int]:
    """Remove every entry and nothing else, and return their sizes."""
    with suppress(FileNotFoundError), _private_folder(folder()) as directory:
        entries = _entries(directory)
        for _, _, name in entries:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=directory)
        return [size for _, size, _ in entries]
    return []


def _file_name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest() + ".kernel"


def _sealed(name: str, payload: bytes) -> bytes:
    # The checksum covers the name, so that a whole entry of another key is refused too.
    return _HEADER + hashlib.sha256(name.encode() + payload).digest() + payload


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & _WRITABLE_BY_OTHERS


@contextmanager
def _private_folder(path: Path) -> Iterator[int]:
    """A descriptor, so that the folder that was checked is the one that is used."""
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(directory)):
            raise PermissionError("other users can write to it")
        yield directory
    finally:
        os.close(directory)


def _replace(directory: int, name: str, entry: bytes) -> None:
    draft = f"{name}.{os.urandom(8).hex()}"
    try:
        with open(
            draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600, dir_fd=directory)
        ) as file:
            file.write(entry)
        os.replace(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=directory)


def _entries(directory: int) -> list[tuple[int, int, str]]:
    """The time of last use, size and name of each."""
    entries = []
    for name in filter(_OUR_FILES.fullmatch, os.listdir(directory)):
        with suppress(FileNotFoundError):  # Another process may be pruning too.
            status = os.stat(name, dir_fd=directory, follow_symlinks=False)
            if stat.S_ISREG(status.st_mode):
                entries.append((status.st_mtime_ns, status.st_size, name))
    return entries


def _prune(directory: int) -> None:
    """Remove the least recently used entries, leaving room for what is written before the next pruning."""
    entries = _entries(directory)
    excess = sum(size for _, size, _ in entries) - (MAX_BYTES - 2 * (MAX_BYTES // _PRUNE_SHARE))
    for _, size, name in sorted(entries):
        if excess <= 0:
            break
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=directory)
        excess -= size
