"""Runs a function's body on proxies, and keeps the trace if later calls can skip the body."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fusedsl.graph.program import Program
from fusedsl.graph.source import Source
from fusedsl.graph.symbolic import Expr, given, in_order
from fusedsl.graph.trees import Structure, children, leaves_of
from fusedsl.runtime.arrays import ARRAY_TYPES, is_same_array, is_writeable, may_overlap, overlapping_pairs
from fusedsl.runtime.kinds import ResultKinds, kind_of, on_streams_of, result_kinds
from fusedsl.tracing import arguments, purity, selections
from fusedsl.tracing.dispatch import dispatch
from fusedsl.tracing.effects import held_by
from fusedsl.tracing.numbers import SymbolicNumber
from fusedsl.tracing.outputs import Maker, Outputs
from fusedsl.tracing.proxy import Proxy
from fusedsl.tracing.session import Host, Session, active
from fusedsl.tracing.storage import Storage
from fusedsl.tracing.watcher import Watcher

SIZES_CHANGED = "a size or number changed"
_MAX_COMPARED_IN_PAIRS = 16  # past this many arrays, sorting by address is quicker

# What evaluating a guard may raise once the thing that it was written for is gone.
_GUARD_ERRORS = (LookupError, AttributeError, TypeError, ValueError, ArithmeticError)


@dataclass(eq=False)
class Trace:
    """All that a call needs in order to skip the body."""

    program: Program
    # Checks what a plan's key does not cover. It appends the program's other inputs to the list of
    # leaves and returns None, or returns what has changed.
    admit: Callable[[list[Any]], str | None]
    fits: Callable[[list[Any]], bool | None]  # checks the sizes of admitted inputs
    guards: dict[Expr, Any]
    make_outputs: Maker
    names: list[str]
    kinds: ResultKinds  # of the arguments, whose libraries' streams a call runs on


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
    host: Host,
    *,
    keeps_effects: bool = True,
) -> Trace | Finished:
    """`call` is (args, kwargs). `inputs` are its converted leaves, and gain the program's other inputs."""
    arrays = arguments.resident(leaves, inputs)
    session = Session(host, dispatch, inputs, arguments.default_device([view for _, view in arrays]))
    kinds = result_kinds(arrays)
    session.kinds = dict(kinds)
    session.shows_op_indices = not keeps_effects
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
                    _finish(None, watcher, storages, leaves, keeps_effects)
                effects_stand = True
            raise
        with session.lock:
            outcome = _finish(result, watcher, storages, leaves, keeps_effects)
            effects_stand = keeps_effects
            return outcome if isinstance(outcome, Finished) else _keep(watcher, outcome, leaves, names, kinds)
    finally:
        active.set(outer)  # first, so that not even Ctrl-C leaves this session active
        streams.close()
        _note_writes(
            session.changed.values() if keeps_effects and (session.has_flushed or watcher.obstacle) else ()
        )
        with session.lock:
            session.close()
        if not effects_stand:
            watcher.effects.undo()
        watcher.close()


def _note_writes(arrays: Iterable[Any]) -> None:
    for array in arrays:
        if kind := kind_of(array):
            kind.note_write(array)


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
            return SymbolicNumber(session, given(slot), leaf)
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
    result: Any, watcher: Watcher, storages: dict[Storage, int], leaves: Sequence[Any], keeps_effects: bool
) -> Outputs | Finished:
    session = watcher.session
    watcher.check_unseen_uses()
    deferrer = session.host.deferrer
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
    has_work = any(piece.results or piece.writes or piece.checks for piece in session.pieces)
    results = session.host.run(session.program(), session.inputs, last=True) if has_work else ()
    obstacle = watcher.obstacle or "its graph breaks"
    if not keeps_effects:
        return Finished(None, obstacle)
    made = outputs.make(leaves, session.inputs, results)
    made = deferrer.delivered(made) if deferrer else made
    for (store, _), value in zip(escapes, made[1:] if escapes else (), strict=True):
        store(value)
    return Finished(made[0] if escapes else made, obstacle)


def _keep(
    watcher: Watcher, outputs: Outputs, leaves: Sequence[Any], names: list[str], kinds: ResultKinds
) -> Trace:
    session, source = watcher.session, watcher.source
    program, inputs = session.program(), session.inputs
    others = [
        watcher.captured.get(slot) or source.refer(inputs[slot]) for slot in range(len(leaves), len(inputs))
    ]
    source.line(f"given += [{', '.join(others)}]" if others else "pass")
    arrays = [slot for slot in [*range(len(leaves)), *watcher.captured] if type(inputs[slot]) in ARRAY_TYPES]
    written = {slot for piece in program.pieces for slot, _ in piece.writes}
    _guard_overlaps(watcher, arrays, set(arrays) if watcher.compares_identity else written)
    guards = session.facts.guards
    varies: set[Expr] = set()  # from one call to the next, under one plan's key
    for expr in in_order(guards):
        is_number = expr.op == "given" and expr.attr not in program.arrays
        if (
            is_number
            or expr.op is is_writeable
            or any(type(arg) is Expr and arg in varies for arg in expr.args)
        ):
            varies.add(expr)
    sizes = Source("given")
    sizes.require({expr: value for expr, value in guards.items() if expr not in varies})
    sizes.line("return True")
    source.require({expr: value for expr, value in guards.items() if expr in varies}, otherwise=SIZES_CHANGED)
    source.indent = "    "
    source.line(
        f"except {source.refer(_GUARD_ERRORS)}: return {source.refer('something that it read is gone')}"
    )
    make = _noting_writes(outputs.make, [outputs.original(storage) for storage in session.changed])
    return Trace(program, source.build(), sizes.build(), guards, make, names, kinds)


def _guard_overlaps(watcher: Watcher, arrays: list[int], watched: set[int]) -> None:
    """Later calls must repeat which of these inputs share memory with a watched one."""
    inputs, hold, changed = watcher.session.inputs, watcher.root, "other arrays share memory"
    if len(watched) > _MAX_COMPARED_IN_PAIRS:
        found = hold(overlapping_pairs(inputs, arrays, watched))
        watcher.require(
            f"{hold(overlapping_pairs)}(given, {hold(arrays)}, {hold(watched)}) == {found}", changed
        )
        return
    for a, b in itertools.combinations(arrays, 2):
        if a in watched or b in watched:
            overlap = f"{hold(may_overlap)}(given[{a}], given[{b}])"
            watcher.require(f"{overlap} == {may_overlap(inputs[a], inputs[b])}", changed)


def _noting_writes(make: Maker, written: list[Maker]) -> Maker:
    def note_and_make(*sources: Sequence[Any]) -> Any:
        _note_writes([original(*sources) for original in written])
        return make(*sources)

    return note_and_make if written else make
