"""Binds a compiled kernel and the sizes of one call into a builtin function."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Callable, Sequence

from fusedsl.codegen.cpu.support.record import SCRATCH_ALIGNMENT, Header, ScalarKind
from fusedsl.graph.primitives import INTEGERS
from fusedsl.runtime.cpu import compiler, limits, native
from fusedsl.runtime.launching import Allocation, CompileCounts, Launch
from fusedsl.support.rounding import round_up

# A function's name, its task count, and whether threads may share the tasks.
Phase = tuple[str, int, bool]

# A function with fewer has no drafts, so that its kernels also serve larger arrays.
MANY_KERNELS = 6

_SCALAR_KINDS = {"bool": ScalarKind.BOOL} | dict.fromkeys(INTEGERS, ScalarKind.INTEGER)


def bind(
    key: str,
    make_ir: Callable[[], str],
    phases: Sequence[Phase],
    sizes: Sequence[int],
    scratch_bytes: tuple[int, int],
    given: int,
    scalar_dtypes: Sequence[str],
    results: Sequence[Allocation],
    counts: CompileCounts,
    *,
    is_brief: bool = False,
) -> Launch:
    """A launch that takes `given` ndarrays, whose types it does not check, and then the scalars.

    `key` decides the module that `make_ir` prints. The phases run in order, each to its end, as
    `void name(i64* frame, i64 first_task, i64 end_task, i8* scratch, i8* private)`. The frame's
    8-byte slots hold the buffers' addresses (given, then results), the scalars (as i64 or double)
    and `sizes`. `scratch_bytes` are those shared within a call and those private to each thread.

    A launch that `is_brief` may get a *draft*: code that is compiled in a quarter of the time.
    """
    limits.thread_count()  # A bad setting is reported whatever the size of the first call.
    is_draft = (
        is_brief and counts.compiles + counts.disk_hits >= MANY_KERNELS and not compiler.is_at_hand(key)
    )
    code = compiler.cached(
        key + "\ndraft" * is_draft,
        lambda: compiler.compile_ir(make_ir(), compiler.host_target(), optimise=not is_draft),
        compiler.load,
        counts,
    )
    shared, private = (round_up(size, SCRATCH_ALIGNMENT) for size in scratch_bytes)
    parallel_tasks = max([1, *(tasks for _, tasks, parallel in phases if parallel)])
    header = Header(
        given, len(scalar_dtypes), len(sizes), len(phases), len(results), shared, private, parallel_tasks
    )
    words = [*header, *(_SCALAR_KINDS.get(str(dtype), ScalarKind.FLOAT) for dtype in scalar_dtypes), *sizes]
    for name, tasks, parallel in phases:
        words += code.address(name), tasks, parallel
    return _launcher(words, results, code)


@functools.lru_cache(maxsize=256)
def allocator(result: Allocation) -> Launch:
    """A launch that takes nothing, runs nothing and returns one new array."""
    return _launcher([*Header(0, 0, 0, 0, 1, 0, 0, 1)], [result], None)


def _launcher(words: list[int], results: Sequence[Allocation], code: compiler.LoadedCode | None) -> Launch:
    for shape, strides, dtype, zeroed in results:
        words += id(dtype), math.prod(shape) * dtype.itemsize, zeroed, len(shape), *shape, *strides
    try:
        record = array("q", words).tobytes()
    except OverflowError:
        raise ValueError("array is too big: its size in bytes does not fit in 63 bits") from None
    return native.runtime().launcher(record, code, tuple(results))
