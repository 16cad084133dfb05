"""Finds the runs of updates that are cheaper to store part by part than to compute for a whole array.

As a value, an update is a test at each element of its array. That fuses well where the array is computed
anyway, and is hopeless for one row of a large matrix.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fusedsl.graph.node import Node
from fusedsl.graph.program import Piece
from fusedsl.graph.symbolic import call, product
from fusedsl.graph.updates import patches_of
from fusedsl.graph.views import IndexMap, Order, dense_strides, mapped_strides
from fusedsl.schedule.fusion.roots import Roots
from fusedsl.schedule.fusion.writes import are_apart, box_of
from fusedsl.schedule.loops.memory import Place

BY_PARTS = ("update", "concatenate")
MAX_PLAIN_PATCHES = 16  # of an input. So many are stored one by one whatever its size, if nothing reads them
MAX_COVERING_PATCHES = 64  # they are compared in pairs
HIDDEN_PASSES = 2  # instructions that take as long as these do hide behind the traffic with memory
MAX_CHANNELS = 4
LINE_BYTES, TEST_COST, MIN_SAVING = 64, 3, 1.3


class _Prices(NamedTuple):
    """In loads and stores of one element."""

    instruction: float
    launch: int
    most_wasted: int  # instructions of one patch. The CPU branches around more
    spread: int  # instructions that find one element of a patch that `_is_spread`


_ON_CPU, _ON_GPU = _Prices(1 / 8, 1 << 13, 12, 40), _Prices(1 / 40, 1 << 18, 64, 0)


@dataclass(eq=False)
class Chain:
    """`base` and each of its `updates` lie in the same memory in turn. The first may be a concatenation."""

    base: Node
    updates: list[Node]
    home: Place | None  # an input's, or else None until memory is made
    order: Order = None  # of that memory
    needs_base: bool = True  # not if it is there already, or will be overwritten unseen

    @property
    def end(self) -> Node:
        return self.updates[-1] if self.updates else self.base


def find_chains(
    piece: Piece, roots: Roots, readers: Counter[Node], inputs: Mapping[int, Place]
) -> list[Chain]:
    """One for each input that the piece writes, and for each array of its own where that pays."""
    taken: set[Node] = set()
    chains, last_risk = [], max((node.id for node in roots.risks()), default=-1)

    def ending_in(node: Node, home: Place | None, order: Order) -> Chain:
        # What came before a possible error was done to a copy, and must not reach an input until after it.
        updates = [u for u in _updates_under(node, roots, taken) if not home or u.id > last_risk][::-1]
        base = updates[0].args[0] if updates else node
        is_there = home is not None and base.op == "input" and base.attr[0] == home.memory.slot
        is_joined = any(first.op == "concatenate" for first in updates[:1])  # its "base" is just a piece
        return Chain(base, updates, home, order, needs_base=not (is_there or is_joined))

    for slot, node in piece.writes:
        chain = ending_in(node, inputs[slot], None)
        is_plain = len(chain.updates) <= MAX_PLAIN_PATCHES and all(
            readers[u] == 1 and u.op == "update" for u in chain.updates
        )
        if (
            chain.updates
            and not (is_plain and not chain.needs_base)
            and not _pays(chain, roots, readers, True)
        ):
            chain = Chain(node, [], inputs[slot])
        taken.update(chain.updates)
        chains.append(chain)
    orders = dict(piece.results)
    for node in reversed(roots.live):
        if node.op in BY_PARTS and (chain := ending_in(node, None, orders.get(node))).updates:
            taken.update(chain.updates)
            chains += [chain] if _pays(chain, roots, readers, node in orders) else []
    return chains


def _updates_under(node: Node, roots: Roots, taken: set[Node]) -> Iterator[Node]:
    while node.op in BY_PARTS and node not in taken and node not in roots.by_library and roots.operands(node):
        yield node
        if node.op == "concatenate":
            return
        node = node.args[0]


def _pays(chain: Chain, roots: Roots, readers: Counter[Node], is_stored: bool) -> bool:
    """Also settles whether the base is needed."""
    facts, end = roots.facts, chain.end
    prices, size = _ON_CPU if roots.device(end) == "cpu" else _ON_GPU, roots.size[end]
    patches = [each for update in chain.updates for each in patches_of(update)]
    wasted = sum(
        (size - roots.size[p]) * (TEST_COST + min(roots.cost[p], prices.most_wasted)) for _, p in patches
    )
    wasted += size * prices.spread * sum(_is_spread(*each, end, roots, is_stored) for each in patches)
    as_value = size * is_stored + max(wasted * prices.instruction - HIDDEN_PASSES * size, 0)
    as_value += size * _reads_across(chain, readers)  # for a buffer
    by_parts = sum(_footprint(*each, chain, roots) + prices.launch for each in patches)
    facts.force(call(_magnitude, product(end.shape), prices.launch))  # a plan serves only sizes like these
    if as_value < MIN_SAVING * by_parts:
        return False
    chain.needs_base = chain.needs_base and not _is_covered(chain, roots, readers)
    return as_value >= MIN_SAVING * (by_parts + size * chain.needs_base)


def _reads_across(chain: Chain, readers: Counter[Node]) -> bool:
    """Whether points of an input would read what others overwrite: a row, a column or a shifted line."""
    states = (chain.base, *chain.updates)
    patches, rank = [patch for each in chain.updates for _, patch in patches_of(each)], len(chain.end.shape)
    is_shift = rank == 1 and any(patch.op == "view" and patch.args[0] in states for patch in patches)
    is_read = any(readers[state] > 1 for state in states)
    return bool(chain.home) and (is_shift or (is_read and any(len(each.shape) < rank for each in patches)))


def _is_spread(index_map: IndexMap, patch: Node, whole: Node, roots: Roots, is_stored: bool) -> bool:
    """Whether a kernel over the whole array would find this patch's elements lane by lane."""
    peek = roots.facts.peek
    if whole.shape and 1 < peek(whole.shape[-1]) <= MAX_CHANNELS:  # as the pixels of an image have
        is_of_bytes = is_stored and whole.op == "update" and whole.dtype.itemsize == 1
        if is_of_bytes or patch in roots.has_gather:
            return True
    lines = [each for each, extent in zip(index_map, whole.shape, strict=True) if peek(extent) > MAX_CHANNELS]
    return any(abs(peek(step)) > 1 for line in lines[-1:] for _, step in line.steps)  # as in `x[::2]`


def _magnitude(size: int, unit: int) -> int:
    return (size // unit * 2).bit_length() // 2


def _footprint(index_map: IndexMap, patch: Node, chain: Chain, roots: Roots) -> int:
    """The elements in the cache lines that it writes."""
    peek, itemsize = roots.facts.peek_all, patch.dtype.itemsize
    whole = chain.home.memory.strides if chain.home else dense_strides(chain.end.shape, chain.order, itemsize)
    extents = peek(patch.shape)
    strides = peek(mapped_strides(index_map, len(extents), whole)[0])
    gap = min((abs(stride) for stride, extent in zip(strides, extents, strict=True) if extent > 1), default=0)
    return int(math.prod(extents) * max(min(gap, LINE_BYTES), itemsize) // itemsize)


def _is_covered(chain: Chain, roots: Roots, readers: Counter[Node]) -> bool:
    """Whether patches fill the array before anything reads it."""
    unread = sum(1 for _ in itertools.takewhile(lambda update: readers[update] == 1, chain.updates))
    first = chain.updates[: min(unread + 1, MAX_COVERING_PATCHES)]
    written = sum(product(update.args[1].shape) for update in first)
    boxes = (box_of(update.attr, update.args[1].shape) for update in first)
    return roots.facts.can_assume_equal(written, product(chain.end.shape)) and all(
        are_apart(a, b, roots.facts) for a, b in itertools.combinations(boxes, 2)
    )
