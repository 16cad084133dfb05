"""Runs a rolled loop. One turn is a function of the loop's variables, with a tree of traces of its own."""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import numpy as np

from fusedsl.driver import graphs
from fusedsl.driver.graphs import LoopBatcher
from fusedsl.driver.trees import TOO_SMALL_TURNS, Tree
from fusedsl.runtime.arrays import ARRAY_TYPES
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.runtime.cuda.driver import opened
from fusedsl.runtime.cuda.streams import chosen
from fusedsl.tracing.bytecode.outlining import AGAIN, Loop
from fusedsl.tracing.capture.body import Body, RunPlain
from fusedsl.tracing.capture.polyfills import TURNS_IN_A_BLOCK, several_turns
from fusedsl.tracing.capture.values import Service
from fusedsl.tracing.effort import PLAIN_LOOP_COST, Effort
from fusedsl.tracing.gradients.autograd import Recorded
from fusedsl.tracing.replay.steps import Effect, Launch, Read
from fusedsl.tracing.replay.tree import MAX_CHILDREN, Stop, Stretch, resumed
from fusedsl.tracing.replay.writing import TurnsWriter
from fusedsl.tracing.session import Surroundings

ALLOWANCE = 4_000_000  # for misses, as `Tree` counts them
_REPEATS = 256  # turns between two looks at all that a turn reads, which another thread may have changed
MIN_BLOCKED_SIZE = 1 << 17  # elements. Smaller arrays stay in the caches from turn to turn
MAX_BLOCKED_OPS = 32
_RANGE_ITERATOR: Any = type(iter(range(0)))
_INERT: Any = (_RANGE_ITERATOR, type(iter([])), type(iter(())), type(iter(np.zeros(0))))
Trace = Callable[[Tree, Stop], Any]


def why_plain(effort: Effort) -> str | None:
    """Of a loop, from its first turn."""
    return TOO_SMALL_TURNS if effort.may_run_plain and effort.gain <= 0 else None


def _is_inert(items: Any) -> bool:
    """Whether to advance it runs none of the user's code, and raises nothing."""
    if type(items) is map:  # as over the rows of a DeviceArray
        function, keys, *_ = cast(Any, items).__reduce__()[1]
        return (
            type(keys) is _RANGE_ITERATOR and getattr(function, "__func__", None) is DeviceArray.__getitem__
        )
    if type(items) not in (zip, enumerate):
        return type(items) in _INERT
    _, parts, *is_strict = items.__reduce__()
    return not is_strict and all(_is_inert(each) for each in parts if type(each) is not int)


def _is_elementwise(tree: Tree) -> bool:
    """Whether a turn is one small kernel, in which each point depends on that point alone."""
    turn = tree.root.latest
    if not turn.result or list(map(type, turn.effects[:1])) != [Launch] or Effect in map(type, turn.effects):
        return False
    has_windows = any(type(step) is Read and step.function is operator.getitem for step in turn.checks)
    launch: Any = turn.effects[0]
    return launch.plans.latest.is_elementwise and not has_windows and tree.effort.ops <= MAX_BLOCKED_OPS


class LoopRunner(Service):
    def __init__(
        self,
        loop: Loop,
        names: dict[str, Any],
        surroundings: Surroundings,
        trace: Trace,
        copy: Callable[[Any, Any], None],
        attach: Callable[[Recorded], Any],
    ) -> None:
        self.loop, self._names, self._trace, self._copy, self._attach = loop, names, trace, copy, attach
        labels = ["the loop", *(f"item{at or ''}" for at in range(loop.stacked)), *loop.parameters]
        self._body = Body(
            operator.call, labels, (), surroundings, range(1, 1 + loop.stacked + len(loop.carried))
        )
        self._trees: dict[Hashable, Tree] = {}
        self._turn = None if loop.cells else loop.turn(names, ())
        self._repeaters: dict[Stretch, Callable[..., Any] | None] = {}
        self.gain = 0  # of its latest run
        self.why_plain: str | None = None
        self.__name__ = "the loop"

    def _tree_for(self, body: Body, size: int) -> Tree:
        """One for each order of magnitude, for the gain depends on that."""
        if (key := (body.function, size.bit_length() // 3)) not in self._trees:
            tree = self._trees[key] = Tree(body, ALLOWANCE)
            tree.root.is_of_turn = True
            if self._turn is None:
                tree.history["the loop"] = None  # its cells differ from call to call
        return self._trees[key]

    def __call__(self, stack: tuple[Any, ...], cells: tuple[Any, ...], values: tuple[Any, ...]) -> Any:
        """As `operations.roll`."""
        size = max((math.prod(each.shape) for each in values if type(each) in ARRAY_TYPES), default=0)
        loop, tree = self.loop, self._tree_for(self._body, size)
        state, fixed = values[: len(loop.carried)], values[len(loop.carried) :]
        head = (self._turn or loop.turn(self._names, cells), *stack[: len(stack) - loop.is_for])
        items = zip(stack[-1]) if loop.is_for else itertools.repeat(())
        gain, exit_taken = tree.gain, AGAIN
        count = operator.length_hint(stack[0]) if loop.is_for and type(stack[0]) is _RANGE_ITERATOR else 0
        batcher = LoopBatcher(tree.root, len(head), count > 0)
        if not tree.pause and count > len(TURNS_IN_A_BLOCK) and size >= MIN_BLOCKED_SIZE:
            exit_taken, state = self._turns(tree, head, itertools.islice(items, 1), state, fixed, batcher)
            if not (exit_taken or tree.pause) and _is_elementwise(tree) and not loop.has_other_exits:
                exit_taken, state = self._in_blocks(size, head[0], stack[0], state, fixed)
                tree.note_turns(count)
                count = 0
        if not (exit_taken or tree.pause) and count >= graphs.MIN_TURNS:
            exit_taken, state = self._turns(
                tree, head, itertools.islice(items, graphs.PLAIN_TURNS), state, fixed, batcher
            )
            if not (exit_taken or tree.pause):
                self._launch_as_graph(tree, head, stack[0], state, values)
        if not (exit_taken or tree.pause):
            exit_taken, state = self._turns(tree, head, items, state, fixed, batcher)
        batcher.prepare(state)
        self.gain = max(tree.gain - gain, 0) or -PLAIN_LOOP_COST
        self.why_plain = tree.why_plain if tree.pause else None
        if exit_taken or not tree.pause:
            return exit_taken, state
        tree.pause -= 1
        return loop.rest(self._names, cells)(*stack, *state, *fixed)

    def _turns(
        self, tree: Tree, head: Any, items: Iterator[Any], state: Any, fixed: Any, batcher: LoopBatcher
    ) -> Any:
        try:
            outcome = self._follow(tree, head, items, state, fixed, batcher)
            if opened:
                batcher.send()  # and again below, in case Ctrl-C comes now
            return outcome
        finally:
            chosen.batcher = None
            if opened:
                batcher.send()

    def _follow(
        self, tree: Tree, head: Any, items: Iterator[Any], state: Any, fixed: Any, batcher: LoopBatcher
    ) -> Any:
        """Each turn that is replayed whole is followed by a run of those that take the same path."""
        root, item, may_batch = (
            tree.root,
            None,
            not self.loop.is_for or type(items) is itertools.islice or _is_inert(items),
        )
        while item is not None or not tree.pause:
            try:
                if item is None and (item := next(items, None)) is None:
                    break
            except Exception as error:  # noqa: BLE001  # the loop's own frame raises it again
                return self.loop.raised(error, state)
            turns = 1
            if opened and may_batch:
                chosen.batcher = batcher
            outcome, item = root.follow(registers := (*head, *item, *state, *fixed)), None
            goes_on = may_batch and type(outcome) is tuple and not (outcome[0] or tree.pause)
            if goes_on and batcher.unprepared:  # the next turn may bring more
                batcher.prepare(outcome[1])
            elif goes_on and (repeat := self._repeater(root, len(head))):
                counter, state, registers = itertools.count(), outcome[1], ()
                run = map(operator.itemgetter(0), zip(itertools.islice(items, _REPEATS), counter))  # noqa: B905
                outcome = repeat(head, run, state, fixed)
                turns += next(counter)
                if type(outcome) is tuple:
                    outcome, item = (AGAIN, outcome[0]), outcome[1]
            exit_taken, state = (
                outcome if type(outcome) is tuple else self._missed(tree, outcome, registers, batcher)
            )
            tree.note_turns(turns)
            if exit_taken:
                return exit_taken, state
        return AGAIN, state

    def _in_blocks(self, size: int, turn: Any, items: Any, state: Any, fixed: Any) -> Any:
        """Several turns are traced as one, so that they make one pass over memory."""
        _, (whole,), *_ = items.__reduce__()
        count, length = operator.length_hint(items), len(TURNS_IN_A_BLOCK)
        starts = iter(whole[len(whole) - count :][: count - count % length : length])
        labels = ["the loop", "carried", "step", *self._body.labels[1:]]
        body = Body(several_turns, labels, (), self._body.surroundings, range(3, 4 + len(state)))
        tree, head = self._tree_for(body, size), (turn, len(state), whole.step)
        batcher = LoopBatcher(tree.root, len(head), is_range=False)
        outcome = self._turns(tree, head, zip(starts), state, fixed, batcher)
        batcher.prepare(outcome[1])
        collections.deque(
            itertools.islice(items, (count // length - operator.length_hint(starts)) * length), 0
        )
        return outcome

    def _repeater(self, root: Stretch, first_item: int) -> Callable[..., Any] | None:
        turn = root.latest
        if turn not in self._repeaters:
            # The exit is the first item of the last thing that a turn builds.
            built = [*turn.checks, *turn.effects][-1:]
            goes_on = turn.result and [step.operands[:1] for step in built if type(step) is Read] == [
                (AGAIN,)
            ]
            is_whole = (goes_on or turn.result == [(AGAIN, ())]) and Effect not in map(type, turn.effects)
            writer = TurnsWriter(turn, first_item, int(self.loop.is_for), len(self.loop.carried))
            self._repeaters = {} if len(self._repeaters) > MAX_CHILDREN else self._repeaters
            self._repeaters[turn] = writer.function() if is_whole else None
        return self._repeaters.get(turn)

    def _launch_as_graph(self, tree: Tree, head: Any, items: Any, state: Any, values: Any) -> None:
        if not (gpu := graphs.gpu_for(tree.root, len(head), state)):
            return
        traced = tree.root.latest

        def turn(counter: int, state: Any) -> Any:
            outcome = traced.run((*head, counter, *state, *values[len(state) :]))
            return outcome[1] if type(outcome) is tuple and outcome[0] == AGAIN else None

        tree.note_turns(graphs.launch_most(gpu, turn, state, values, items, self._copy))

    def _missed(self, tree: Tree, outcome: Any, registers: tuple[Any, ...], batcher: LoopBatcher) -> Any:
        is_first = not tree.root.children
        batcher.send()
        if type(outcome := resumed(outcome)) is Stop:
            batcher.is_tracing = True
            outcome = self._trace(tree, outcome)
            batcher.is_tracing = False
        chosen.batcher = None
        if type(outcome) is Recorded:  # the turn has read a tensor that requires grad
            return self._attach(outcome)
        reason = outcome.reason if type(outcome) is RunPlain else why_plain(tree.effort) if is_first else None
        if reason and tree.effort.may_run_plain:
            tree.pause, tree.why_plain = math.inf, reason
        return tree.body.function(*registers) if type(outcome) is RunPlain else outcome
