"""Runs a rolled loop. One turn is a function of the loop's variables, with a tree of traces of its own."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from fusedsl.driver import graphs
from fusedsl.driver.trees import Tree
from fusedsl.runtime.arrays import ARRAY_TYPES
from fusedsl.tracing.bytecode.outlining import AGAIN, Loop
from fusedsl.tracing.capture.body import Body, RunPlain
from fusedsl.tracing.capture.values import Service
from fusedsl.tracing.effort import Effort
from fusedsl.tracing.gradients.autograd import Recorded
from fusedsl.tracing.replay.steps import Effect, Read
from fusedsl.tracing.replay.tree import MAX_CHILDREN, Stop, Stretch
from fusedsl.tracing.replay.writing import TurnsWriter
from fusedsl.tracing.session import Surroundings

ALLOWANCE = 4_000_000  # for misses, as `Tree` counts them
_BATCH = 256  # turns between two looks at all that a turn reads, which another thread may have changed
Trace = Callable[[Tree, Stop], Any]


def why_plain(effort: Effort) -> str | None:
    """Of a loop, from its first turn."""
    if effort.may_run_plain and effort.gain <= 0:
        return "its turns work on too few elements for kernels to pay"
    return None


def _is_long_range(items: Any) -> bool:
    return type(items) is type(iter(range(0))) and operator.length_hint(items) >= graphs.MIN_TURNS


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
        self._trees: dict[
            int, Tree
        ] = {}  # by the order of magnitude of the arrays, on which the gain depends
        self._turn = None if loop.cells else loop.turn(names, ())
        self._repeaters: dict[Stretch, Callable[..., Any] | None] = {}
        self.gain = 0  # of its latest run
        self.why_plain: str | None = None
        self.__name__ = "the loop"

    def _tree_for(self, values: tuple[Any, ...]) -> Tree:
        largest = max((math.prod(each.shape) for each in values if type(each) in ARRAY_TYPES), default=0)
        if (magnitude := largest.bit_length() // 3) not in self._trees:
            tree = self._trees[magnitude] = Tree(self._body, ALLOWANCE)
            if self._turn is None:
                tree.history["the loop"] = None  # its cells differ from call to call
        return self._trees[magnitude]

    def __call__(self, stack: tuple[Any, ...], cells: tuple[Any, ...], values: tuple[Any, ...]) -> Any:
        """As `operations.roll`."""
        loop, tree = self.loop, self._tree_for(values)
        state, fixed = values[: len(loop.carried)], values[len(loop.carried) :]
        head = (self._turn or loop.turn(self._names, cells), *stack[: len(stack) - loop.is_for])
        items = zip(stack[-1]) if loop.is_for else itertools.repeat(())
        runs, exit_taken = tree.runs, AGAIN
        if loop.is_for and not tree.effort.may_run_plain and _is_long_range(stack[-1]):
            exit_taken, state = self._turns(
                tree, head, itertools.islice(items, graphs.PLAIN_TURNS), state, fixed
            )
            if not (exit_taken or tree.pause):
                self._launch_as_graph(tree, head, stack[-1], state, values)
        if not (exit_taken or tree.pause):
            exit_taken, state = self._turns(tree, head, items, state, fixed)
        self.gain = (tree.runs - runs) * max(tree.effort.gain, 0)
        self.why_plain = tree.why_plain if tree.pause else None
        if exit_taken or not tree.pause:
            return exit_taken, state
        tree.pause -= 1
        return loop.rest(self._names, cells)(*stack, *state, *fixed)

    def _turns(self, tree: Tree, head: Any, items: Iterator[Any], state: Any, fixed: Any) -> Any:
        """Each turn that is replayed whole is followed by a batch of those that take the same path."""
        root, exit_taken, item = tree.root, AGAIN, next(items, None)
        while item is not None:
            tree.runs += 1
            outcome, item = root.follow(registers := (*head, *item, *state, *fixed)), None
            if type(outcome) is tuple and not outcome[0] and (repeat := self._repeater(root, len(head))):
                counter = itertools.count()
                batch = map(operator.itemgetter(0), zip(itertools.islice(items, _BATCH), counter))  # noqa: B905
                outcome = repeat(head, batch, outcome[1], fixed)
                tree.runs += next(counter)
                if type(outcome) is tuple:
                    outcome, item = (AGAIN, outcome[0]), outcome[1]
            exit_taken, state = outcome if type(outcome) is tuple else self._missed(tree, outcome, registers)
            if exit_taken or (tree.pause and item is None):
                break
            item, registers = next(items, None) if item is None else item, ()
        return exit_taken, state

    def _repeater(self, root: Stretch, first_item: int) -> Callable[..., Any] | None:
        turn = root.children[0] if root.children else root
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
        numbers = [len(head), *(len(head) + 1 + at for at in graphs.numbers_in(state))]
        if not tree.root.children or not (gpu := graphs.gpu_for(traced := tree.root.children[0], numbers)):
            return

        def turn(state: Any) -> Any:
            outcome = traced.run((*head, 0, *state, *values[len(state) :]))
            return outcome[1] if type(outcome) is tuple and outcome[0] == AGAIN else None

        tree.runs += graphs.launch_most(gpu, turn, state, values, items, self._copy)

    def _missed(self, tree: Tree, outcome: Any, registers: tuple[Any, ...]) -> Any:
        is_first = not tree.root.children
        if type(outcome) is Stop:
            outcome = self._trace(tree, outcome)
        if type(outcome) is Recorded:  # the turn has read a tensor that requires grad
            return self._attach(outcome)
        reason = outcome.reason if type(outcome) is RunPlain else why_plain(tree.effort) if is_first else None
        if reason and tree.effort.may_run_plain:
            tree.pause, tree.why_plain = math.inf, reason
        return operator.call(*registers) if type(outcome) is RunPlain else outcome
