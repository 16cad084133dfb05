"""Decides whether a loop is unrolled, so that its turns fuse, or *rolled*: handed to a runner of its own."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusedsl.graph.terms import lies_between
from fusedsl.support.trees import map_leaves
from fusedsl.tracing.bytecode import operations as ops
from fusedsl.tracing.bytecode.outlining import AGAIN, Loop
from fusedsl.tracing.capture.gate import Gate, handles
from fusedsl.tracing.capture.iteration import remaining
from fusedsl.tracing.capture.objects import can_be_symbolic
from fusedsl.tracing.capture.values import MAX_ITEMS
from fusedsl.tracing.numbers import SymbolicNumber, force, peek, varies
from fusedsl.tracing.proxy import is_proxy

ALWAYS_UNROLLED = 4  # turns
MAX_UNROLLED = 32
MAX_UNROLLED_IF_VARYING = 8  # where the count is an argument, or a size that has been seen to change
MAX_UNROLLED_IF_ASSIGNING = 12
MAX_UNROLLED_IF_LITERAL = 128  # where the count is a constant, and each op works on whole arrays
MAX_UNROLLED_OPS = 400  # what one kernel holds
LIBRARY_OPS = 12  # that a library call counts as. It adds segments, and nothing fuses across it


@dataclass
class _Start:
    ops: int
    effects: int
    guards: int
    assignments: int
    joins: int
    array_ops: int
    library_calls: int
    turns: int = 0


@handles(ops.should_roll)
def _should_roll(gate: Gate, iterator: Any, is_first: bool, loop: Loop) -> bool:
    session, recorder = gate.session, gate.recorder
    if is_first or loop not in gate.loops:
        gate.loops[loop] = _Start(
            session.op_count,
            recorder.effect_count,
            len(session.facts.guards),
            session.assignment_count,
            session.join_count,
            session.executor.effort.array_ops,
            session.library_count,
        )
    start = gate.loops[loop]
    start.turns += not is_first
    # A gradient needs each turn's values, and Dask has to see the whole of its graph.
    if (
        session.tape.is_expected()
        or session.executor.deferrer
        or not all(map(is_proxy, gate.recipes.reached([iterator])))
    ):
        return False
    count, items = remaining(iterator) or (None, None)
    long_loops = session.executor.long_loops
    has_breaks, is_large = (
        recorder.effect_count > start.effects,
        session.op_count - start.ops > MAX_UNROLLED_OPS,
    )

    def decide() -> Any:
        if count is None:
            guards = itertools.islice(session.facts.guards, start.guards, None)
            is_steered = any(
                session.slots.varies(x, session.arrays) for x in guards if x.op is not lies_between
            )
            return has_breaks or is_large or is_steered or start.turns >= MAX_UNROLLED
        if not is_proxy(items) and type(peek(items)) is not range:  # such as layers, each of its own shape
            return bool(peek(count) > MAX_ITEMS)
        if not is_first:
            turns = start.turns + peek(count)
            size = session.op_count - start.ops + LIBRARY_OPS * (session.library_count - start.library_calls)
            will_be_large = size * turns > MAX_UNROLLED_OPS * start.turns
            # Unrolled, each assignment to a part of an array is a test for all of its elements.
            assigns_parts = session.assignment_count > start.assignments and turns > MAX_UNROLLED_IF_ASSIGNING
            array_ops = session.executor.effort.array_ops - start.array_ops
            # A turn that slices, rolls or pads its arrays would not fuse with the next.
            fuses = 0 < array_ops == session.op_count - start.ops and session.join_count == start.joins
            is_too_long = turns > MAX_UNROLLED and not fuses
            if (
                will_be_large
                or assigns_parts
                or is_too_long
                or (has_breaks and peek(count) > ALWAYS_UNROLLED)
            ):
                long_loops[loop] = turns
                return bool(peek(count) > 1)
            return False
        # Or each loop of a nest would unroll a turn of the next again, which doubles the work at each depth.
        if peek(count) >= long_loops.get(loop, math.inf):
            return True
        has_changed = type(count) is SymbolicNumber and recorder.history.setdefault(
            loop, peek(count)
        ) != peek(count)
        if varies(count):
            return bool(peek(count) > (ALWAYS_UNROLLED if has_changed else MAX_UNROLLED_IF_VARYING))
        most = MAX_UNROLLED if type(count) is SymbolicNumber else MAX_UNROLLED_IF_LITERAL
        return bool(peek(count) > (MAX_UNROLLED_IF_VARYING if has_changed else most))

    return bool(recorder.choose(decide))


@handles(ops.roll)
def _roll(
    gate: Gate, names: dict[str, Any], stack: tuple[Any, ...], cells: Any, values: Any, loop: Loop
) -> Any:
    session = gate.session
    if not session.executor.keeps_effects:
        return _one_turn(gate, loop.turn(names, cells), stack, values, loop)
    gate.settle([stack, cells, values])  # first, for the segments before the loop count before its own
    runner = session.executor.loop_runner(loop, names, session.surroundings(gate.is_handled()))
    exit_taken, state = gate.call_loop(runner, stack, cells, values)
    return force(exit_taken), gate.opened(state)


def _as_varying(gate: Gate, value: Any) -> Any:
    if not can_be_symbolic(value):
        return value
    return gate.objects.admit(gate.recorder.build(lambda: value), "item", is_symbolic=True)


def _one_turn(gate: Gate, turn: Any, stack: tuple[Any, ...], values: Any, loop: Loop) -> Any:
    """A plan shows one turn, and goes on as if that had been the last."""
    session, count = gate.session, remaining(stack[-1]) if loop.is_for else None
    items = [gate.call(next, stack[-1], ops.MISSING)] if loop.is_for else []
    if items and items[0] is ops.MISSING:
        return AGAIN, values[: len(loop.carried)]
    gate.settle([])
    carried = map_leaves(partial(_as_varying, gate), (*items, *values[: len(loop.carried)]), gate.is_shut)
    was_turn, session.is_turn = session.is_turn, True
    with session.executor.listing_loop(loop, count and peek(count[0]), gate.effort):  # type: ignore[attr-defined]
        exit_taken, state = gate.call(
            turn, *stack[: len(stack) - len(items)], *carried, *values[len(loop.carried) :]
        )
        gate.settle([])
    session.is_turn = was_turn
    if exit_taken != AGAIN or loop.is_for:
        return exit_taken, state
    if (outcome := loop.first_exit(state)) is None:
        session.executor.stop_short("how a loop ends depends on its values")
    return outcome
