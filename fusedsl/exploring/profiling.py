"""Makes the calls that a profile reports: fused, fused with a clock on each segment, and undecorated."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

from fusedsl.api.function import FusedFunction, FusedMethod
from fusedsl.api.plan import Plan
from fusedsl.errors import FusionError
from fusedsl.exploring.argument_copies import copied
from fusedsl.exploring.costs import least_traffic
from fusedsl.exploring.profile import Profile, SegmentTime
from fusedsl.exploring.roofs import measure_bandwidth
from fusedsl.exploring.stopwatch import Stopwatch, Tally
from fusedsl.interop.dask.detection import is_dask_array
from fusedsl.runtime.arrays import Spec
from fusedsl.runtime.cuda.driver import gpu_named
from fusedsl.runtime.cuda.timing import wait_for
from fusedsl.support.trees import leaves_of

WARM_UP_CALLS = 2  # a number may become a parameter only in the second
MIN_ROUNDS, MAX_ROUNDS = 3, 30
BUDGET_SECONDS = 1.0
# How NumPy code fails on arrays that are not NumPy's.
_CANNOT_RUN = (TypeError, ValueError, AttributeError, RuntimeError, IndexError, FusionError)


def profile_of(fused: Any, args: Any, kwargs: Any) -> Profile:
    plain, args, kwargs = _unbound(fused.__wrapped__, args, kwargs)
    _refuse_what_has_no_time(leaves_of((args, kwargs)))
    options = (fused.__func__ if type(fused) is FusedMethod else fused)._values
    whole, clocked, stopwatch = FusedFunction(plain, options), FusedFunction(plain, options), Stopwatch()
    clocked._driver.caches.counts.probe = stopwatch.probe
    for function in [whole, clocked] * WARM_UP_CALLS:
        _time(function, (args, kwargs), ())
    unused = copied((args, kwargs))
    plan = clocked.plan(*unused[0], **unused[1])
    del unused
    gpus = {segment.device for segment in plan.segments} - {"cpu"}
    timed = functools.partial(_time, arguments=(args, kwargs), gpus=gpus)
    try:
        plain_times, failure = [timed(plain)[0]], None
    except _CANNOT_RUN as error:
        plain_times, failure = [], f"{type(error).__name__}: {error}"

    # The three take turns, so that a busy spell of the machine slows them alike.
    times: list[float] = []
    tallies, deadline = [], time.perf_counter() + BUDGET_SECONDS
    while len(times) < MIN_ROUNDS or (len(times) < MAX_ROUNDS and time.perf_counter() < deadline):
        # The first call after the undecorated one finds the threads asleep, which is no time of Python's.
        times.append(min(timed(whole)[0], timed(whole)[0]))
        tallies.append(timed(clocked, during=stopwatch.timing(plan.segments)))
        if plain_times and (len(plain_times) < 2 or sum(plain_times) < BUDGET_SECONDS):
            plain_times.append(timed(plain)[0])
    seconds, tally = min(times), min(tallies, key=lambda each: each[0])[1]
    # Reading a clock takes time, and the parts must not add up to more than the whole.
    scale = min(1, seconds / (sum(tally.seconds.values()) or 1))
    rows = _rows(plan, tally, scale)
    return Profile(plan, rows, seconds, min(plain_times, default=None), failure, scale * tally.seconds[None])


def _unbound(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """What a method or a partial holds is an argument too, and is copied like the others."""
    if type(function) is MethodType:
        return _unbound(function.__func__, (function.__self__, *args), kwargs)
    if type(function) is functools.partial:
        return _unbound(function.func, (*function.args, *args), function.keywords | kwargs)
    return function, args, kwargs


def _refuse_what_has_no_time(leaves: list[Any]) -> None:
    if Spec in map(type, leaves):
        raise TypeError("profile runs the function, and a spec has no data: pass arrays, or use .plan()")
    if any(map(is_dask_array, leaves)):
        raise TypeError("profile times one chunk's kernels: pass it a chunk, such as x.blocks[0].compute()")


def _time(
    function: Callable[..., Any],
    arguments: Any,
    gpus: Collection[str],
    during: AbstractContextManager[Any] | None = None,
) -> tuple[float, Any]:
    """The seconds of one call on fresh copies, until the GPUs are idle, and what `during` gave."""
    args, kwargs = copied(arguments)
    _wait_for(gpus)
    with during or nullcontext() as given:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        _wait_for(gpus)
        seconds = time.perf_counter() - start
    del result  # Only now: to free it is no part of the call.
    return seconds, given


def _wait_for(gpus: Collection[str]) -> None:
    for device in gpus:
        wait_for(gpu_named(device))


def _rows(plan: Plan, tally: Tally, scale: float) -> list[SegmentTime]:
    bandwidth = functools.cache(measure_bandwidth)
    rows = []
    for index, segment in enumerate(plan.segments):
        seconds, calls = scale * tally.seconds[index], tally.calls[index]
        traffic = least_traffic(segment._scheduled.nest) if segment._scheduled else None
        share = None
        if traffic and seconds:
            # Segments of about one size share a measurement.
            share = calls * traffic / seconds / bandwidth(segment.device, 1 << traffic.bit_length() - 1)
        rows.append(SegmentTime(index, seconds, calls, traffic, share))
    return rows
