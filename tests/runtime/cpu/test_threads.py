"""The thread team. Each test has its own interpreter, because the team starts once."""

import os
import sys

import pytest

from fusedsl.runtime.cpu import limits

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("threads", ["1", "2", "7"])
def test_each_task_runs_once_and_phases_run_in_order(run_script, threads):
    run_script(
        """
        for length in (1, 2, 3, 7, 33, 1000, 100_003):
            values = np.arange(length)
            phases = [("stash", length, True), ("unstash_reversed", length, True), ("add", length, True)]
            launch = kernel(phases, length, sizes=[length - 1], scratch=(8 * length, 8))
            for turn in range(30):
                assert (launch(values + turn)[0] == length - 1 + 2 * turn).all()
                time.sleep(turn % 5 * 1e-4)  # around the moment that workers fall asleep
        """,
        threads,
    )


def test_all_threads_work_at_once_each_with_its_own_scratch(run_script):
    run_script("""
        launch = kernel([("meet", 4, True)], 4, scratch=(1, 100))
        for _ in range(3):
            (privates,) = launch(np.array([0, 4]))
            assert np.diff(np.sort(privates)).min() >= 100 and not (privates % 64).any()
            time.sleep(0.02)
    """)


def test_callers_neither_hold_the_gil_nor_wait_for_each_other(run_script):
    run_script("""
        meeting = np.array([0, 3])
        caller = threading.Thread(target=kernel([("meet", 2, True)], 2), args=[meeting])
        caller.start()
        while meeting[0] < 2:
            time.sleep(0.001)
        assert kernel([("add", 50, True)], 50)(np.arange(50))[0].tolist() == list(range(50))
        meeting[1] = 0
        caller.join()
    """)


def test_concurrent_callers_get_their_own_results(run_script):
    run_script("""
        from concurrent.futures import ThreadPoolExecutor

        def call(seed):
            length = 20_000 * (1 + seed % 3)
            values = np.arange(length) + seed
            phases = [("stash", length, True), ("unstash_reversed", length, True)]
            launch = kernel(phases, length, sizes=[length - 1], scratch=(8 * length, 8))
            return all((launch(values)[0] == values[::-1]).all() for _ in range(20))

        with ThreadPoolExecutor(6) as executor:
            assert all(executor.map(call, range(48)))
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_the_middle_of_a_kernel_gets_its_own_team(run_script):
    run_script("""
        meeting = np.array([0, 5])
        caller = threading.Thread(target=kernel([("meet", 4, True)], 4), args=[meeting])
        caller.start()
        while meeting[0] < 4:
            time.sleep(0.001)
        child = os.fork()
        if not child:
            os.environ["FUSEDSL_NUM_THREADS"] = "6"
            (privates,) = kernel([("meet", 6, True)], 6, scratch=(0, 8))(np.array([0, 6]))
            os._exit(len(set(privates)))
        meeting[1] = 0
        caller.join()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6
    """)


def test_the_interpreter_exits_while_kernels_run(run_script):
    run_script("""
        launch, values = kernel([("add", 100_000, True)], 100_000), np.arange(100_000)
        survivor = launch(values)

        def call_forever():
            while True:
                launch(values)

        for _ in range(2):
            threading.Thread(target=call_forever, daemon=True).start()
        time.sleep(0.05)
    """)


@needs_linux
def test_workers_start_late_and_sleep_when_idle(run_script):
    run_script("""
        def states():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            return [open(f"/proc/self/task/{task}/stat").read().rsplit(")")[-1].split()[0] for task in others]

        kernel([("add", 9, False)], 9)(np.arange(9))
        assert states() == []
        kernel([("add", 9, True)], 9)(np.arange(9))
        while states() != ["S"] * 3:
            time.sleep(0.01)
    """)


@needs_linux
def test_the_default_count_follows_affinity(run_script):
    code = """
        from fusedsl.runtime.cpu.limits import thread_count
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(thread_count())
    """
    assert run_script(code, threads="") == "1\n"


@pytest.mark.parametrize("setting", ["0", "-2", "1.5", "many", "100000"])
def test_a_bad_setting_is_named(monkeypatch, kernel, setting):
    monkeypatch.setenv("FUSEDSL_NUM_THREADS", setting)
    limits.thread_count.cache_clear()
    with pytest.raises(ValueError, match=f"FUSEDSL_NUM_THREADS must be .* not '{setting}'"):
        kernel([], 1)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "5000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_control_group_quotas(tmp_path, groups, files, cores):
    write_control_groups(tmp_path, groups, files)
    assert limits.cpu_quota(tmp_path) == cores


def test_a_control_group_bounds_the_memory(tmp_path):
    write_control_groups(tmp_path, "0::/app", {"memory.max": "max", "app/memory.max": "1000000"})
    assert limits.memory_bytes(tmp_path) == 1_000_000


def write_control_groups(root, groups, files):
    tree = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
