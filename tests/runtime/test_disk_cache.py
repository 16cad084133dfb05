"""The kernel cache, with plain bytes standing for compiled code."""

import errno
import os
import resource
import subprocess
import sys
import threading
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.compare import check, normal

from fusedsl import fuse
from fusedsl.errors import FusionWarning
from fusedsl.runtime import disk_cache, kernel_cache
from fusedsl.runtime.launching import CompileCounts


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDSL_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(kernel_cache, "_loaded", OrderedDict())
    return tmp_path / "kernels"


def fetch(key, load=bytes):
    """Where the code came from, once it is seen to be right."""
    counts = CompileCounts()
    assert kernel_cache.compiled(key, key.encode, load, counts) == key.encode()
    return {(0, 0): "memory", (0, 1): "disk", (1, 0): "compiler"}[counts.compiles, counts.disk_hits]


def fetch_as_new_process(key):
    kernel_cache.clear()
    return fetch(key)


def test_each_level_serves_in_turn():
    assert [fetch("a"), fetch("a"), fetch_as_new_process("a"), fetch("b")] == [
        "compiler",
        "memory",
        "disk",
        "compiler",
    ]


def test_memory_drops_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_KERNELS", 2)
    for key in "abac":
        fetch(key)
    assert [fetch("a"), fetch("b")] == ["memory", "disk"]


def test_a_change_to_the_package_changes_the_keys(monkeypatch):
    fetch("a")
    monkeypatch.setattr(kernel_cache, "_package_fingerprint", lambda: "edited")
    assert fetch_as_new_process("a") == "compiler"


def test_folder_and_entries_are_private(folder):
    fetch("a")
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:-1],
        lambda entry: entry + b"\0",
        lambda entry: entry[:-1] + b"?",
        lambda entry: entry.replace(b"format 1", b"format 9"),
    ],
    ids=["empty", "truncated", "extended", "garbled", "other version"],
)
def test_a_damaged_entry_is_rebuilt_and_replaced(folder, damage):
    fetch("kernel")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [fetch_as_new_process("kernel"), fetch_as_new_process("kernel")] == ["compiler", "disk"]


def test_another_keys_entry_is_refused(folder):
    fetch("a"), fetch("b")
    first, second = folder.iterdir()
    one, other = first.read_bytes(), second.read_bytes()
    first.write_bytes(other), second.write_bytes(one)
    assert [fetch_as_new_process("a"), fetch_as_new_process("b")] == ["compiler", "compiler"]


@pytest.mark.parametrize("replacement", ["pipe", "link", "writable by others"])
def test_only_private_plain_files_are_read(folder, tmp_path, replacement):
    fetch("a")
    (path,) = folder.iterdir()
    if replacement == "pipe":
        path.unlink()
        os.mkfifo(path)
    elif replacement == "link":
        path.symlink_to(path.rename(tmp_path / "elsewhere"))
    else:
        path.chmod(0o666)
    assert fetch_as_new_process("a") == "compiler"


def test_an_entry_that_the_loader_refuses_is_rebuilt():
    fetch("a")
    kernel_cache.clear()
    refusals = [RuntimeError("not an object file")]

    def load(code):
        if refusals:
            raise refusals.pop()
        return code

    assert fetch("a", load) == "compiler"


def sources_and_warnings(keys):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        return {fetch_as_new_process(key) for key in keys}, [warning.category for warning in seen]


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_not_used(folder, mode):
    fetch("a")
    folder.chmod(mode)
    assert sources_and_warnings("abb") == ({"compiler"}, [FusionWarning])


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_costs_one_warning(folder, monkeypatch, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    fetch("a")
    monkeypatch.setattr(os, "replace", refuse)
    assert sources_and_warnings("bcb") == ({"compiler"}, [FusionWarning])
    assert fetch_as_new_process("a") == "disk"
    assert len([*folder.iterdir()]) == 1


def test_another_users_folder_is_not_used(monkeypatch):
    fetch("a")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert sources_and_warnings("abb") == ({"compiler"}, [FusionWarning])


def test_a_write_that_stops_half_way_leaves_nothing(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        seen = sources_and_warnings(["a" * 1000, "b" * 100_000])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert seen == ({"compiler"}, [FusionWarning]) and not [*folder.iterdir()]


def test_a_folder_in_an_entrys_place_costs_one_warning(folder):
    fetch("a")
    (path,) = folder.iterdir()
    path.unlink(), path.mkdir()
    assert sources_and_warnings("aa") == ({"compiler"}, [FusionWarning])
    assert [fetch("b"), fetch_as_new_process("b")] == ["compiler", "disk"]


def test_a_package_with_no_source_files_shares_no_entry(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_cache, "PACKAGE", tmp_path / "fusedsl.zip/fusedsl")
    fingerprint = kernel_cache._package_fingerprint.__wrapped__
    assert fingerprint() != fingerprint()


def test_a_fused_function_survives_damaged_entries_in_silence(folder, device):
    def compiles_of_a_call():
        kernel_cache.clear()
        f = fuse(lambda x: x * 3 + 1)
        check(f, normal(40), device=device)
        return f.cache_info().compiles

    compiles_of_a_call()
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    with warnings.catch_warnings():
        warnings.simplefilter("error", FusionWarning)
        assert [compiles_of_a_call(), compiles_of_a_call()] == [1, 0]


def test_a_file_in_the_folders_place_costs_one_warning(folder):
    folder.touch()
    assert sources_and_warnings("aab") == ({"compiler"}, [FusionWarning])


def test_pruning_keeps_the_cap_the_latest_entries_and_other_files(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 20_000)
    disk_cache.write("oldest", bytes(1000))
    (folder / "notes.txt").write_bytes(bytes(50_000))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    for number in range(100):
        disk_cache.write(str(number), bytes(1000))
        assert sum(path.stat().st_size for path in folder.glob("*.kernel")) <= 20_000
    assert disk_cache.read("oldest") is None
    assert len([*folder.glob("*.kernel")]) > 10
    assert (folder / "notes.txt").exists()


def test_threads_that_miss_together_compile_once():
    barrier = threading.Barrier(16)

    def race(_):
        barrier.wait()
        return fetch("a")

    with ThreadPoolExecutor(16) as threads:
        assert sorted(threads.map(race, range(16))) == ["compiler"] + ["memory"] * 15


def test_an_interrupted_compile_leaves_the_cache_working():
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kernel_cache.compiled("a", interrupted, bytes, CompileCounts())
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(fetch, "a").result(timeout=60) == "compiler"


FORKS_AND_FILLS = """
import os, threading
from fusedsl.runtime.launching import CompileCounts
from fusedsl.runtime.kernel_cache import compiled

building, may_finish = threading.Event(), threading.Event()

def slow_build():
    building.set()
    may_finish.wait()
    return b"slow"

threading.Thread(target=compiled, args=("slow", slow_build, bytes, CompileCounts())).start()
building.wait()
os.register_at_fork(before=may_finish.set)
children = []
for _ in range(3):
    if not (child := os.fork()):
        keys = [str(number) * 1000 for number in range(40)]
        os._exit(any(compiled(key, key.encode, bytes, CompileCounts()) != key.encode() for key in keys))
    children.append(child)
assert not any(os.waitpid(child, 0)[1] for child in children)
"""


def test_processes_forked_during_a_compile_fill_one_folder(folder):
    subprocess.run([sys.executable, "-c", FORKS_AND_FILLS], check=True, timeout=120)
    assert len([*folder.iterdir()]) == 41
