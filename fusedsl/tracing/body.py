"""Runs a function's body on proxies, and ends with its result or with a trace to keep."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusedsl.graph.symbolic import given
from fusedsl.runtime.arrays import ARRAY_TYPES, is_same_array
from fusedsl.runtime.kinds import note_writes, on_streams_of, result_kinds
from fusedsl.support.trees import Structure, children, leaves_of
from fusedsl.tracing import arguments, purity, selections
from fusedsl.tracing.dispatch import dispatch
from fusedsl.tracing.effects import held_by
from fusedsl.tracing.gradients.tape import Tape
from fusedsl.tracing.numbers import SymbolicNumber, named, symbolic
from fusedsl.tracing.outputs import Outputs
from fusedsl.tracing.proxy import Proxy
from fusedsl.tracing.session import Executor, Session, active
from fusedsl.tracing.storage import Storage
from fusedsl.tracing.trace import Trace, keep
from fusedsl.tracing.watcher import Watcher


@dataclass
class Finished:
    """A call whose body must run each time, and whose work is done."""

    result: Any
    obstacle: str


def run_body(
    function: Callable[..., Any],
    call: Any,
    structure: Structure,
    leaves: Sequence[Any],
    inputs: list[Any],
    executor: Executor,
) -> Trace | Finished:
    """`call` is (args, kwargs). `inputs` are its converted leaves, and gain the program's other inputs."""
    arrays, keeps_effects = arguments.resident(leaves, inputs), executor.keeps_effects
    device = arguments.default_device([x for _, x in arrays])
    session = Session(executor, dispatch, symbolic, inputs, device, Tape)
    kinds = result_kinds(arrays)
    session.kinds = dict(kinds)
    watcher = Watcher(session)
    names = arguments.leaf_names(function, structure)
    storages: dict[Storage, int] = {}
    outer, effects_stand, streams = active.get(), False, contextlib.ExitStack()
    try:
        active.set(session)
        streams.enter_context(on_streams_of(kinds))
        args, kwargs = _stand_ins(call, structure, leaves, names, watcher, storages)
        body = watcher.watch(function, watcher.root(function), getattr(function, "__name__", "the function"))
        try:
            result = body(*args, **kwargs)
        except Exception as error:
            if keeps_effects and error is not session.failure:  # the body's own: what it did so far stands
                watcher.give_up("it raised")
                with session.lock:
                    _finish(None, watcher, storages, leaves)
                effects_stand = True
            raise
        with session.lock:
            outcome = _finish(session.tape.concluded(result), watcher, storages, leaves)
            effects_stand = keeps_effects
            return outcome if isinstance(outcome, Finished) else keep(watcher, outcome, leaves, names, kinds)
    finally:
        active.set(outer)  # first, so that not even Ctrl-C leaves this session active
        streams.close()
        note_writes(
            session.changed.values() if keeps_effects and (session.has_flushed or watcher.obstacle) else ()
        )
        with session.lock:
            session.close()
        if not effects_stand:
            watcher.effects.undo()
        watcher.close()


def _stand_ins(
    call: Any,
    structure: Structure,
    leaves: Sequence[Any],
    names: list[str],
    watcher: Watcher,
    storages: dict[Storage, int],
) -> Any:
    session, slots = watcher.session, itertools.count()
    made: dict[int, Any] = {}

    def replace(value: Any, part: Structure, depth: int) -> Any:
        if part is not None:
            keys, items = children(value)
            seen = [replace(item, child, depth + 1) for item, child in zip(items, part[3], strict=True)]
            watcher.watch_class(type(value))
            if depth < 2:  # the call's own args and kwargs
                return seen if keys is None else dict(zip(keys, seen, strict=True))
            return watcher.lend(value, keys, items, seen)
        slot = next(slots)
        leaf = session.inputs[slot]
        if type(value) is list:
            if id(value) in made:
                watcher.give_up("it is given one long list twice")
            else:
                array = Proxy(session, session.mirror(leaf, slot=slot, name=names[slot], movable=True))
                made[id(value)] = watcher.lend_long_list(value, array, names[slot])
            return made[id(value)]
        if type(leaf) in ARRAY_TYPES:
            if id(value) not in made:
                storage = session.mirror(leaf, slot=slot, name=names[slot], original=value)
                storages[storage], made[id(value)] = slot, Proxy(session, storage)
            else:
                first = storages[made[id(value)]._storage]
                same = f"{watcher.root(is_same_array)}(given[{slot}], given[{first}])"
                watcher.require(same, "two arguments are no longer one array")
            return made[id(value)]
        if isinstance(leaf, enum.Enum):
            watcher.watch_class(type(leaf))
        if arguments.is_symbolic(leaf):
            return named(SymbolicNumber(session, given(slot), leaf), names[slot])
        return (
            leaf
            if leaf is None or purity.is_value(leaf)
            else watcher.watch(leaf, f"given[{slot}]", names[slot])
        )

    try:
        return replace(call, structure, 0)
    finally:
        made.clear()  # `replace` refers to itself, so it lives until the collector runs


def _finish(
    result: Any, watcher: Watcher, storages: dict[Storage, int], leaves: Sequence[Any]
) -> Outputs | Finished:
    session = watcher.session
    watcher.check_unseen_uses()
    deferrer = session.executor.deferrer
    result = selections.handed_on(result) if deferrer else result
    escapes = watcher.effects.stored()
    returned = leaves_of((result, [value for _, value in escapes]))
    escapes += held_by([*watcher.effects.unwatched, *returned])
    if escapes:
        watcher.give_up("it changes an object that outlives the call")
    if session.behind_copies and session.write_count:
        watcher.give_up("it writes to an array, and reads a tensor whose conjugate or negative bit is set")
    outputs = Outputs(result, [value for _, value in escapes], watcher, storages)
    session.seal(outputs.wanted)
    if watcher.obstacle is None and not session.has_flushed:
        return outputs
    results = session.run(last=True)
    obstacle = watcher.obstacle or "its graph breaks"
    if not session.executor.keeps_effects:
        return Finished(None, obstacle)
    made = outputs.make(leaves, session.inputs, results)
    made = deferrer.delivered(made) if deferrer else made
    for (store, _), value in zip(escapes, made[1:] if escapes else (), strict=True):
        store(value)
    return Finished(made[0] if escapes else made, obstacle)
