"""Writes a body's scatters as integer atomics on zeroed scratch, so that no result depends on their order.

A maximum works on keys that sort as its values do. A float sum takes two passes: the first finds each
bin's largest exponent, and the second adds the values as two fixed-point words, scaled to that exponent.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from fusedsl.graph.primitives import COMPARISONS, FLOATS, ITEMSIZE
from fusedsl.schedule.cuda.rewrites import Rewriter, per_body
from fusedsl.schedule.loops.nest import Body, Buffer, Store

_BIAS = 1023
_NOT_FINITE = 2048  # a magnitude is 1 more than a float64's exponent field, and 0 for -0.0 and for no value


class ScatterStages(NamedTuple):
    """The bodies share new buffers, each with a new access. One more access gives the bits of a word."""

    passes: tuple[Body, ...]
    finish: Body  # over the bins
    scratch: tuple[str, ...]


def word_bits(points: int) -> int:
    """The most that a value may fill, if all of them must add up within an int64."""
    return 62 - points.bit_length()


class _Formula:
    """Adds values to a rewriter. A plain number comes in a tuple, and takes the type of the first operand."""

    def __init__(self, rewriter: Rewriter, bits_access: int) -> None:
        self.add, self.values = rewriter.add, rewriter.values
        self.bits = self.add("index", "int32", attr=bits_access, name="word_bits")

    def number(self, number: Any, dtype: str) -> int:
        return self.add("constant", dtype, attr=repr(float(number) if dtype in FLOATS else number))

    def __call__(self, op: str, *operands: int | tuple[Any]) -> int:
        typed = operands[1:] if op == "where" else operands
        dtype = next(self.values[each].dtype for each in typed if isinstance(each, int))
        args = (each if isinstance(each, int) else self.number(each[0], dtype) for each in operands)
        return self.add(op, "bool" if op in COMPARISONS else dtype, *args)

    def cast(self, at: int, dtype: str) -> int:
        return at if self.values[at].dtype == dtype else self.add("cast", dtype, at)

    def _flipped(self, signed: int) -> int:
        """Negative floats sort backwards as integers. Doing this twice changes nothing."""
        most = (1 << 8 * ITEMSIZE[self.values[signed].dtype] - 1) - 1
        return self("where", self("less", signed, (0,)), self("bitwise_xor", signed, (most,)), signed)

    def key(self, at: int) -> int:
        dtype = self.values[at].dtype
        width = 8 * ITEMSIZE[dtype]
        if dtype in FLOATS:
            ordered = self._flipped(self.add("bitcast", f"int{width}", at))
            at = self("where", self("equal", at, at), ordered, ((1 << width - 1) - 1,))
        return self("bitwise_xor", self.cast(at, f"uint{width}"), (1 << width - 1,))

    def of_key(self, key: int, dtype: str) -> int:
        width = 8 * ITEMSIZE[dtype]
        signed = self.cast(self("bitwise_xor", key, (1 << width - 1,)), f"int{width}")
        if dtype not in FLOATS:
            return signed
        value = self.add("bitcast", dtype, self._flipped(signed))
        return self("where", self("equal", key, (0,)), (-math.inf,), value)

    def magnitude(self, at: int) -> int:
        bits = self.add("bitcast", "int64", self.cast(at, "float64"))
        field = self("bitwise_and", self.cast(self("right_shift", bits, (52,)), "uint32"), (2047,))
        return self("where", self("equal", bits, (-(1 << 63),)), (0,), self("add", field, (1,)))

    def _shift(self, magnitude: int) -> int:
        return self("subtract", self("add", self.bits, (_BIAS,)), self.cast(magnitude, "int32"))

    def words(self, at: int, magnitude: int) -> list[int]:
        """In a bin that is not finite, they count the infinities of each sign, and a NaN as both."""
        value, is_finite = self.cast(at, "float64"), self("less", magnitude, (_NOT_FINITE,))
        scaled = self("ldexp", value, self._shift(magnitude))
        high = self("rint", scaled)
        low = self("rint", self("ldexp", self("subtract", scaled, high), self.bits))
        bounded = self("less", value, (math.inf,)), self("less", (-math.inf,), value)
        pairs = (
            (self.cast(word, "int64"), self("invert", test))
            for word, test in zip((high, low), bounded, strict=True)
        )
        return [
            self.cast(self("where", is_finite, word, self.cast(test, "int64")), "uint64")
            for word, test in pairs
        ]

    def of_words(self, magnitude: int, *words: int) -> int:
        high, low = (self.cast(word, "int64") for word in words)
        leading = self.cast(high, "float64")
        lost = self.cast(self("subtract", high, self.cast(leading, "int64")), "float64")
        tail = self("add", lost, self("ldexp", self.cast(low, "float64"), self("negative", self.bits)))
        total = self("ldexp", self("add", leading, tail), self("negative", self._shift(magnitude)))
        zero = self.number(0, "float64")
        up, down = (self("where", self("equal", word, (0,)), zero, (math.inf,)) for word in (high, low))
        total = self("where", self("less", magnitude, (_NOT_FINITE,)), total, self("subtract", up, down))
        return self("where", self("equal", magnitude, (0,)), (-0.0,), total)


@per_body
def scatter_stages(body: Body) -> ScatterStages:
    scatters = {store: body.values[store.value] for store in body.stores if store.level == "bins"}
    buffers, accesses, slots = [*body.buffers], [*body.accesses], {}
    for store, value in scatters.items():
        fields = (
            {"key": f"uint{8 * ITEMSIZE[value.dtype]}"} if value.op == "scatter_max" else {"total": "uint64"}
        )
        if value.op == "scatter_sum" and value.dtype in FLOATS:
            fields = {"magnitude": "uint32", "high": "uint64", "low": "uint64"}
        slots[store] = range(len(accesses), len(accesses) + len(fields))
        accesses += range(len(buffers), len(buffers) + len(fields))
        buffers += (Buffer(dtype, name) for name, dtype in fields.items())
    rewriter = Rewriter(replace(body, buffers=tuple(buffers), accesses=(*accesses, None)))
    rewriter.copy(lambda *_: None)
    do = _Formula(rewriter, len(accesses))

    def atomic(op: str, access: int, place: int, amount: int) -> Store:
        return Store(access, do.add(op, do.values[amount].dtype, place, amount), "bins")

    first, results = [], []
    second = rewriter.carried(store for store in body.stores if store not in scatters)
    for store, value in scatters.items():
        place, amount = (rewriter.moved[arg] for arg in value.args)
        own = slots[store]
        held = [do.add("load", rewriter.body.dtype_of(access), attr=access) for access in own]
        if value.op == "scatter_max":
            second.append(atomic(value.op, own[0], place, do.key(amount)))
            result = do.of_key(held[0], value.dtype)
        elif value.dtype in FLOATS:
            first.append(atomic("scatter_max", own[0], place, do.magnitude(amount)))
            largest = do.add("gather", "uint32", do("less_equal", (0,), place), place, attr=own[0])
            words = zip(own[1:], do.words(amount, largest), strict=True)
            second += (atomic(value.op, access, place, word) for access, word in words)
            result = do.of_words(*held)
        else:
            second.append(atomic(value.op, own[0], place, do.cast(amount, "uint64")))
            result = held[0]
        results.append(Store(store.access, do.cast(result, value.dtype), "point"))
    passes = tuple(rewriter.finish(stores) for stores in (first, second) if stores)
    scratch = tuple(buffer.dtype for buffer in buffers[len(body.buffers) :])
    return ScatterStages(passes, rewriter.finish(results), scratch)
