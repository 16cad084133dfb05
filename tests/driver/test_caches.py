"""What is reused from call to call, and what must not be."""

import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.compare import check, normal, placed

from fusedsl import fuse


def layer_norm(x, gain):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain


@fuse
def doubled(x):
    """Twice x."""
    return x * 2


def test_shapes_share_a_trace_and_kernels(device):
    f = fuse(layer_norm)
    for rows, columns in [(3, 520), (9, 528), (5, 520), (7, 536)]:
        check(f, normal(rows, columns), normal(columns), device=device, kernels=1)
    info = f.cache_info()
    assert (info.traces, info.misses, info.currsize) == (1, 4, 4) and info.compiles <= 2


def test_numbers_are_parameters(device):
    f = fuse(lambda x, lr, step: x * (lr / (1 - 0.9**step)) + float(step))
    for step in range(1, 30):
        check(f, normal(40), 0.01 * step, step, device=device, exact=True)
    info = f.cache_info()
    assert (info.traces, info.misses) == (1, 1) and info.compiles <= 1


def test_a_branch_on_a_number_is_guarded():
    f = fuse(lambda x, n: x + 1 if n > 3 else x - n)
    for n in (5, 6, 2, 1, 7):
        check(f, normal(9), n)
    assert f.cache_info().traces == 2


def test_a_numbers_type_is_guarded():
    f = fuse(lambda x, n: x * 2**n)
    for n in (2, -1, 3):
        check(f, np.arange(5), n)


def test_a_number_that_does_not_fit_raises_in_a_cached_plan():
    f, x = fuse(lambda x, n: x + n), np.ones(4, np.uint8)
    check(f, x, 3)
    with pytest.raises(OverflowError):
        f(x, 300)


def test_forced_values_stop_compiling():
    @fuse
    def f(x):
        return x * float(x[0]) + 0.12345

    for seed in range(6):
        check(f, normal(9, seed=seed), exact=True)
    assert f.cache_info().compiles <= 3


def test_the_least_recently_used_plan_goes_first():
    f = fuse(lambda x: x + 1, cache_size=2)
    for size in (3, 4, 3, 5, 3, 4):
        f(normal(size))
    info = f.cache_info()
    assert (info.hits, info.misses, info.evictions, info.currsize) == (2, 4, 2, 2)
    f.cache_clear()
    assert f.cache_info() == (0,) * 7


def test_functions_share_kernels():
    first, second = fuse(lambda a: a * 1.2345 - 7), fuse(lambda b: b * 1.2345 - 7)
    first(normal(30)), second(normal(30))
    assert (first.cache_info().compiles, second.cache_info().compiles) == (1, 0)


def test_a_new_process_reads_kernels_from_disk(tmp_path):
    script = (
        "import sys, numpy, fusedsl; assert not {'numba', 'llvmlite', 'cuda'} & set(sys.modules);"
        "f = fusedsl.fuse(lambda x: (x * 3).sum()); assert f(numpy.ones(9)) == 27;"
        "print(f.cache_info().compiles, f.cache_info().disk_hits)"
    )
    environment = os.environ | {"FUSEDSL_CACHE_DIR": str(tmp_path / "kernels")}
    runs = [
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in range(2)
    ]
    assert [run.split() for run in runs] == [["1", "0"], ["0", "1"]]


def test_a_miss_says_why():
    f = fuse(lambda x, y, n: x + y if n > 3 else x - y)
    x = normal(4, 5)
    steps = [
        ((x, x + 1, 5), "first call"),
        ((x[:3], x[:3] + 1, 5), "trace was reused"),
        ((x, x + 1, 2), "n > 3"),
        ((x, x[:1], 2), "y.shape[0]"),
        ((x, x.astype(float), 2), "y is now a 2-d float64 array"),
    ]
    for args, reason in steps:
        f(*args)
        assert reason in f.last_miss


def test_caches_keep_no_array_alive(device):
    def make(weights):
        return fuse(lambda x: (x * weights).reshape(-1)), fuse(lambda x: x * weights if x.sum() > 0 else x)

    x = placed(normal(3, 4), device)
    functions = make(normal(4))
    references = [weakref.ref(each) for each in (x, *(f(x) for f in functions))]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_threads_call_and_evict_at_once():
    f = fuse(layer_norm, cache_size=3)

    def work(seed):
        x, gain = normal(2 + seed % 7, 24, seed=seed), normal(24)
        np.testing.assert_allclose(f(x, gain), layer_norm(x, gain), atol=1e-5)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(200)))
    assert f.cache_info().currsize == 3


def test_a_fused_function_keeps_its_name_and_pickles():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    copy = pickle.loads(pickle.dumps(fuse(np.tanh, max_segment_size=1)))
    check(copy, normal(9), kernels=1)
