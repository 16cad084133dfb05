"""Launches the turns of a loop as CUDA graphs.

Where each turn launches just what the last one did, one graph is replayed with no Python between its turns.
Other loops run every turn on the host, and their launches go out in batches.
"""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from fusedsl.graph.symbolic import Expr, call, given, in_order, pack
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.batches import Batcher
from fusedsl.runtime.cuda.captures import is_capturing
from fusedsl.runtime.cuda.driver import gpu_named
from fusedsl.runtime.cuda.replay import Recording
from fusedsl.runtime.cuda.streams import current_stream
from fusedsl.tracing.capture.objects import DeviceScalar
from fusedsl.tracing.replay.steps import Effect, Guard, Launch
from fusedsl.tracing.replay.tree import Stretch

TURNS_IN_A_GRAPH = 24  # after which 2, 3 or 4 arrays that take turns are back in their places
PLAIN_TURNS = 4  # before the graph, for the loop to own its arrays, and after it, for its numbers
MIN_TURNS = 4 * TURNS_IN_A_GRAPH
ANY_COUNTER = 1 << 70  # known by its identity wherever a turn hands it on
State = tuple[Any, ...]


def gpu_for(root: Stretch, counter: int, state: State) -> str | None:
    """Its GPU, if the latest turn only launched kernels, whatever that register and the numbers held."""
    turn = root.latest
    numbers = [counter, *(counter + 1 + at for at in numbers_in(state))]
    launch = turn.effects[0] if turn.result and turn.effects else None
    if not isinstance(launch, Launch) or Effect in map(type, turn.effects):
        return None
    entry, varying = launch.plans.latest, set(map(given, numbers))  # type: ignore[attr-defined]
    used = [operand for slot, operand in enumerate(launch.operands) if slot in entry.slots_read]
    for step in (*turn.checks, *turn.effects[1:]):
        if isinstance(step, Guard):
            used += [] if any(step.operand is call(type, each) for each in varying) else [step.operand]
        else:  # a number may be handed on as it is
            is_packed = getattr(step, "function", None) is pack
            used += [x for x in step.operands if not (is_packed and type(x) is Expr and x in varying)]
    return entry.only_gpu if varying.isdisjoint(in_order(used)) else None


def _array(value: Any) -> DeviceArray | None:
    return value.array if type(value) is DeviceScalar else value if type(value) is DeviceArray else None


def numbers_in(state: State) -> list[int]:
    return [at for at, value in enumerate(state) if _array(value) is None]


class LoopBatcher(Batcher):
    """Compiles for batches as soon as a turn has run, so that another trip count compiles nothing."""

    def __init__(self, root: Stretch, counter: int, is_range: bool) -> None:
        super().__init__()
        self._root, self._counter, self._is_range = root, counter, is_range

    def prepare(self, state: State) -> None:
        launchers, self.unprepared = self.unprepared, set()
        is_steady = launchers and self._is_range and self._suits_one_graph(state)
        for launcher in launchers:
            if is_steady:
                launcher.share = math.inf
            else:
                launcher.prepare()

    def _suits_one_graph(self, state: State) -> bool:
        """`launch_most` cannot copy two arrays back to one memory."""
        owners = {id(array): id(array.owner) for array in map(_array, state) if array is not None}
        return len({*owners.values()}) == len(owners) and bool(gpu_for(self._root, self._counter, state))


def launch_most(
    device: str,
    turn: Callable[[int, State], State | None],
    state: State,
    first_values: State,
    items: Iterator[int],
    copy: Callable[[Any, Any], None],
) -> int:
    """Runs most of the turns that remain, which leaves their results in the arrays of `state`.

    The result is how many it ran. `turn` gives None if it does not end as the traced one did.
    """
    gpu, is_closed = gpu_named(device), False
    stream, callers = (
        current_stream(gpu.index).handle,
        [a.owner for a in map(_array, first_values) if a is not None],
    )

    def work() -> None:
        nonlocal is_closed
        last: Any = state
        for done in range(1, TURNS_IN_A_GRAPH + 1):
            if (last := turn(ANY_COUNTER, last)) is None:
                return
            if done == PLAIN_TURNS:
                counters = [at for at in numbers_in(last) if last[at] is ANY_COUNTER]
        if any(last[at] is not state[at] and at not in counters for at in numbers_in(state)):
            return  # numbers that take turns, and that the last plain turns would not put right
        pairs = [(_array(old), _array(new)) for old, new in zip(state, last, strict=True)]
        moved: list[Any] = [
            *{(id(old), id(new)): (old, new) for old, new in pairs if old is not new}.values()
        ]
        taken = [*callers, *(old.owner for old, new in pairs if old is new and old is not None)]
        for old, new in moved:  # each is copied back, to memory that nothing else sees
            if (
                old is None
                or new is None
                or old.shape != new.shape
                or not old.writeable
                or any(old.owner is each for each in taken)
            ):
                return
            taken.append(old.owner)
        if not any(new.owner is each for _, new in moved for each in taken):
            collections.deque(itertools.starmap(copy, moved), 0)
            is_closed = True

    if is_capturing(gpu, stream):  # the user's own graph takes all the launches
        return 0
    with closing(Recording(gpu, work)) as recording:
        count = is_closed * ((operator.length_hint(items) - PLAIN_TURNS) // TURNS_IN_A_GRAPH)
        for _ in range(count):
            recording.replay(stream)
            collections.deque(itertools.islice(items, TURNS_IN_A_GRAPH), 0)
    return count * TURNS_IN_A_GRAPH
