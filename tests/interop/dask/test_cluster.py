"""Two worker processes on this machine, with more data than their memory holds."""

import os
from collections import Counter

import dask
import dask.array as da
import distributed
import numpy as np
import pytest

from fusedsl import fuse

MEMORY_LIMIT = 500 << 20
ROWS, COLUMNS, ROWS_IN_A_CHUNK = 5 << 16, 1024, 1 << 12  # 1.25 GiB in chunks of 16 MiB


@pytest.fixture
def client(tmp_path):
    settings = {"temporary-directory": os.fspath(tmp_path), "scheduler": None}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=MEMORY_LIMIT,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_workers_stream_the_data_and_compile_each_kernel_once(client):
    # All that the workers run is defined here, so that it travels by value, as from a notebook.
    def count_work():
        from fusedsl.driver import pipeline
        from fusedsl.runtime import disk_cache, kernel_cache

        log = kernel_cache.log_for_test = {"compiled": [], "traced": []}
        disk_cache.read = lambda key: None  # or one worker would find the other's kernels
        disk_cache.write = lambda key, code: log["compiled"].append(key)
        run_body = pipeline.run_body
        pipeline.run_body = lambda f, *args, **kwargs: (
            log["traced"].append(f.function.__name__) or run_body(f, *args, **kwargs)
        )

    def report():
        from fusedsl.runtime import kernel_cache
        from fusedsl.runtime.cpu import limits, native

        return kernel_cache.log_for_test, limits.thread_count(), native.idle_bytes()

    def rows(numbers):
        return ((numbers[:, None] % 7 + 1) * np.linspace(1, 2, COLUMNS)).astype(np.float32)

    def statistics(x, gain):
        y = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * gain + x
        return y.mean(0), y.var(0), y.argmax(0)

    def row_sums(by):
        return fuse(lambda x: (x * by).sum(-1))

    client.run(count_work)
    numbers = da.arange(ROWS, chunks=ROWS_IN_A_CHUNK)
    x = numbers.map_blocks(rows, chunks=(ROWS_IN_A_CHUNK, COLUMNS), new_axis=1, meta=np.empty((0, 0), "f4"))
    assert x.nbytes > 2 * MEMORY_LIMIT
    processes = client.run(os.getpid)
    sample, repeats = rows(np.arange(7)).astype(float), np.bincount(np.arange(ROWS) % 7)
    fused = fuse(statistics, strict=True)
    for gain in (1.0, 0.5):
        y = (sample - sample.mean(-1, keepdims=True)) / sample.std(-1, keepdims=True) * gain + sample
        mean, variance, position = dask.compute(*fused(x, gain))
        np.testing.assert_allclose(mean, np.average(y, 0, repeats), 1e-5)
        np.testing.assert_allclose(variance, np.average((y - mean) ** 2, 0, repeats), 1e-5)
        assert (position == 6).all()
    some = x[: 8 * ROWS_IN_A_CHUNK]
    for by in (2.0, 3.0):
        sums = some.map_blocks(row_sums(by), drop_axis=1, meta=np.empty(0, "f4")).compute()
        np.testing.assert_allclose(sums, np.resize(sample.sum(-1) * by, len(sums)), 1e-5)

    assert client.run(os.getpid) == processes  # none was restarted for want of memory
    reports = client.run(report).values()
    assert len(reports) == 2
    for log, threads, idle_bytes in reports:
        assert set(Counter(log["compiled"]).values()) == {1} and len(log["compiled"]) < 12
        assert log["traced"] in (["<lambda>"], ["<lambda>"] * 2)
        assert idle_bytes <= MEMORY_LIMIT // 8
        assert threads == int(os.environ.get("FUSEDSL_NUM_THREADS") or 1)
