"""Faults to plant in fusedsl, which the random programs must catch."""

import contextlib
import os
import tempfile
from unittest import mock

from fusedsl.codegen.cpu.vectors import Lanes
from fusedsl.codegen.cuda.kernel import Kernel
from fusedsl.graph.facts import Facts
from fusedsl.runtime import kernel_cache


@contextlib.contextmanager
def _planted(owner, name, faulty):
    """Faulty kernels must neither come from a cache nor stay in one."""
    kernel_cache.clear()
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, FUSEDSL_CACHE_DIR=folder),
            mock.patch.object(owner, name, faulty),
        ):
            yield
    finally:
        kernel_cache.clear()


def dropped_barrier():
    line = Kernel.line
    return _planted(Kernel, "line", lambda self, text: line(self, text.replace("barrier()", "pass")))


def wrong_tail():
    """The last element of a partial vector is left out."""
    first_lanes = Lanes.first_lanes
    return _planted(Lanes, "first_lanes", lambda self, count, lanes: first_lanes(self, count - 1, lanes))


def missing_guard():
    """That two sizes were equal is not checked again in later calls."""
    equal = Facts.equal
    return _planted(Facts, "equal", lambda self, a, b: self.peek(a) == self.peek(b) or equal(self, a, b))


FAULTS = {fault.__name__: fault for fault in (dropped_barrier, wrong_tail, missing_guard)}
