"""Threads, forks, processes and Ctrl-C. Afterwards the function must still work."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.compare import Reference, assert_same, check, fetched, normal, placed
from support.marks import heavy_on_cuda

import fusedsl
from fusedsl import fuse
from fusedsl.driver import caches, trees
from fusedsl.graph import symbolic
from fusedsl.runtime import kernel_cache
from fusedsl.runtime.cpu import compiler
from fusedsl.runtime.cuda.driver import gpu_at
from fusedsl.runtime.cuda.pool import pool_of
from fusedsl.tracing.session import active

PACKAGE = os.path.dirname(fusedsl.__file__)
DEADLOCK_SECONDS = 120


def centred(x, w):
    w += 1
    return x * w - x.mean(-1, keepdims=True)


def with_a_break(x, w):
    y = centred(x, w)
    return y * 2 if y.max() > -100 else y


@pytest.fixture
def eager_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@heavy_on_cuda
def test_sixteen_threads_call_compile_and_evict_at_once(device, monkeypatch, tmp_path, eager_thread_switches):
    monkeypatch.setenv("FUSEDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "MAX_KERNELS", 2)
    monkeypatch.setattr(trees, "MAX_STRETCHES", 4)
    kernel_cache.clear()
    functions = [fuse(centred, cache_size=3), fuse(with_a_break, cache_size=3)]

    def work(seed):
        dtype = ("f4", "f8")[seed % 3 == 0]
        arguments = normal(2 + seed % 5, 24, dtype=dtype, seed=seed), normal(24, dtype=dtype)
        f = functions[seed % 7 == 0]
        got, want = fetched(f(*placed(arguments, device))), f.__wrapped__(*placed(arguments, "cpu"))
        assert_same(got, want, reference=Reference(f.__wrapped__, *arguments))
        if seed % 50 == 0:
            f.cache_clear()
            fusedsl.empty_pools()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(1, 201)))
        list(pool.map(work, range(201, 240)))  # these clear no cache, which a slow thread might do last
    assert [f.cache_info().currsize for f in functions] == [3, 3]


def run_script(code, folder):
    prelude = f"import os, runpy, threading\nglobals().update(runpy.run_path({__file__!r}))\n"
    path = os.pathsep.join([os.path.dirname(PACKAGE), str(Path(__file__).parents[1])])
    environment = os.environ | {"FUSEDSL_CACHE_DIR": str(folder), "PYTHONPATH": path}
    command = [sys.executable, "-W", "error::UserWarning", "-c", prelude + textwrap.dedent(code)]
    subprocess.run(command, env=environment, check=True, timeout=DEADLOCK_SECONDS)


def check_new_kernels():
    for dtype in ("f4", "f8"):
        check(centred, normal(300, 700, dtype=dtype), normal(700, dtype=dtype))


def in_children(work, count):
    children = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(DEADLOCK_SECONDS / 2)
    assert [child.exitcode for child in children] == [0] * count


def test_forked_processes_fill_one_cache_while_their_parent_traces(tmp_path):
    run_script(
        """
        def trace_for_ever():
            while True:
                fuse(lambda x: x[1:] * 2)(normal(300_000))
                is_warm.set()

        is_warm = threading.Event()
        threading.Thread(target=trace_for_ever, daemon=True).start()
        is_warm.wait()
        in_children(check_new_kernels, 4)
        f = fuse(centred)
        check(f, normal(300, 700), normal(700))
        assert f.cache_info().compiles == 0 < f.cache_info().disk_hits
        """,
        tmp_path,
    )
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


def test_a_child_is_not_left_waiting_for_a_thread_that_was_planning(tmp_path):
    run_script(
        """
        def pause_in_the_key(frame, event, arg):
            if frame.f_code.co_qualname == "Program.key" and not inside.is_set():
                with symbolic._interning:
                    inside.set()
                    forking.wait()
                forked.wait()

        inside, forking, forked = (threading.Event() for _ in range(3))
        threading.setprofile(pause_in_the_key)
        threading.Thread(target=check_new_kernels).start()
        inside.wait()
        os.register_at_fork(before=forking.set, after_in_parent=forked.set)
        in_children(check_new_kernels, 1)
        """,
        tmp_path,
    )


@pytest.mark.gpu
def test_a_forked_child_is_told_that_it_has_no_gpu_and_keeps_the_cpu(tmp_path):
    run_script(
        """
        f, x = fuse(lambda x: x * 2), fusedsl.to_device(normal(9))
        f(x)

        def work():
            for use in (lambda: f(x), x.copy_to_host, lambda: fusedsl.to_device(normal(9))):
                with pytest.raises(RuntimeError, match="after a fork"):
                    use()
            check(f, normal(9))

        in_children(work, 1)
        check(f, normal(9), device="cuda")
        """,
        tmp_path,
    )


def places_to_interrupt(act, is_wanted, stop_at=None):
    """Python takes a signal as a function starts and as a builtin returns. One of them raises here."""
    places = {}

    def observe(frame, event, arg):
        if event in ("call", "c_return") and is_wanted(frame.f_code.co_filename):
            place = frame.f_code, frame.f_lasti, event
            places[place] = None
            if place == stop_at:
                raise KeyboardInterrupt

    sys.setprofile(observe)
    try:
        act()
    finally:
        sys.setprofile(None)
    return list(places)


def assert_nothing_is_held(device):
    locks = [kernel_cache._miss_lock, compiler._LOCK, caches._lock, symbolic._interning]
    if device == "cuda":
        locks.append(gpu_at(0).lock)
        idle = [pointer for shelf in pool_of(gpu_at(0))._shelves.values() for pointer in shelf.pointers]
        assert len(idle) == len(set(idle))
    assert not any(lock._is_owned() for lock in locks) and active.get() is None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a Ctrl-C inside `__del__`
@pytest.mark.parametrize(
    ("function", "modules"),
    [
        (
            centred,
            (
                "api/function",
                "driver/caches",
                "driver/pipeline",
                "driver/lookups",
                "tracing/capture/body",
                "tracing/replay/tree",
                "runtime/kernel_cache",
                "runtime/cuda/driver",
            ),
        ),
        pytest.param(with_a_break, ("",), marks=pytest.mark.heavy),
    ],
    ids=["where state is shared", "everywhere"],
)
def test_ctrl_c_at_each_place(function, modules, device):
    x, w = normal(4, 8), normal(8)
    prefixes = tuple(os.path.join(PACKAGE, module) for module in modules)
    assert all(os.path.exists(f"{prefix}.py") or os.path.isdir(prefix) for prefix in prefixes)

    def calls_until(place):
        f = fuse(function, cache_size=1)
        calls = [placed((rows, w), device) for rows in (x, x, x, x[:3])]
        kernel_cache.clear()
        try:
            return f, places_to_interrupt(
                lambda: [fetched(f(*call)) for call in calls], lambda file: file.startswith(prefixes), place
            )
        except KeyboardInterrupt:
            return f, None

    def context():
        return device == "cuda" and int(gpu_at(0).api.cuCtxGetCurrent()[1])

    calls_until(None)
    before, places, interrupted = context(), calls_until(None)[1], 0
    for place in places:
        f, finished = calls_until(place)
        interrupted += finished is None
        assert_nothing_is_held(device)
        assert context() == before, place
        check(f, x[:2], w, device=device, again=False)
        assert f.cache_info().currsize == 1, place
    assert interrupted > 0.8 * len(places) > 30


def test_ctrl_c_while_an_entry_is_written_leaves_it_whole_or_absent(monkeypatch, tmp_path):
    def fetch():
        kernel_cache.clear()
        assert kernel_cache.compiled("key", lambda: b"code", bytes, kernel_cache.CompileCounts()) == b"code"

    def is_wanted(file):
        return file.endswith("_cache.py")

    monkeypatch.setenv("FUSEDSL_CACHE_DIR", str(tmp_path / "all"))
    kernel_cache._package_fingerprint()
    for at, place in enumerate(places_to_interrupt(fetch, is_wanted)):
        monkeypatch.setenv("FUSEDSL_CACHE_DIR", str(tmp_path / str(at)))
        with pytest.raises(KeyboardInterrupt):
            places_to_interrupt(fetch, is_wanted, place)
        fetch()
        assert [path.suffix for path in (tmp_path / str(at)).iterdir()] == [".kernel"]


@pytest.mark.parametrize("stage", ["_user_call", "plan_program", "_run_passes"])
def test_a_real_signal_while_tracing_planning_or_compiling(stage, ctrl_c, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDSL_CACHE_DIR", str(tmp_path))
    kernel_cache.clear()
    f, x, w = fuse(centred), normal(4, 8), normal(8)
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(lambda frame, *_: frame.f_code.co_name == stage and ctrl_c())
        try:
            f(x, w)
        finally:
            sys.setprofile(None)
    assert_same(w, normal(8), exact=True)
    assert_nothing_is_held("cpu")
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(check, f, x, w).result(DEADLOCK_SECONDS)


def test_a_real_signal_while_kernels_run(ctrl_c):
    f, x = fuse(lambda x: np.tanh(x) * np.sin(x)), normal(2_000_000)
    f(x)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.02, ctrl_c).start()
        while True:
            f(x)
    check(f, x)
