"""`primitives` in pure Python, for running generated kernels with no GPU and no compiler.

A pointer is a flat ndarray, or anything else that is indexed by position. Floats are NumPy
scalars. Integers are Python's, so, as in numba, arithmetic is wide until a type wraps it.

The thread functions here are for numba's simulator, which gives each CUDA thread an OS thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from fusedsl.codegen.cuda import vocabulary
from fusedsl.graph.philox import stream_word
from fusedsl.graph.primitives import FLOATS, INTEGERS
from fusedsl.schedule.cuda.device import MAX_THREADS, WARP
from fusedsl.support.locks import fork_safe_lock
from fusedsl.support.rounding import ceil_div

__all__ = sorted(vocabulary.NAMES)

inf, nan, unrolled = math.inf, math.nan, range


class Integer:
    """An integer type: calling it wraps a number to its width."""

    def __init__(self, name: str) -> None:
        self.dtype = np.dtype(name)
        self._least, self._mask = int(np.iinfo(name).min), (1 << 8 * self.dtype.itemsize) - 1

    def __call__(self, number: Any) -> int:
        if isinstance(number, np.floating) and not np.isfinite(number):
            return 0
        return ((int(number) - self._least) & self._mask) + self._least


class Float:
    def __init__(self, name: str) -> None:
        self.dtype = np.dtype(name)

    def __call__(self, number: Any) -> Any:
        if isinstance(number, int):  # by way of a float64, it could be rounded twice
            number = np.int64(number) if number < 0 else np.uint64(number)
        return self.dtype.type(number)


globals().update({name: Integer(name) for name in INTEGERS} | {name: Float(name) for name in FLOATS})


class Pointer:
    """Memory that gives Python integers, and has no negative indices to wrap around.

    `first` is where position 0 lies in `flat`.
    """

    def __init__(self, flat: Any, first: int = 0) -> None:
        self.flat, self.first = flat, first

    def _checked(self, at: int) -> int:
        if self.first + at < 0:
            raise IndexError(f"position {at} is before the start of the buffer")
        return self.first + int(at)

    def __getitem__(self, at: int) -> Any:
        return _plain(self.flat[self._checked(at)])

    def __setitem__(self, at: int, value: Any) -> None:
        if isinstance(value, int) and self.flat.dtype.kind in "iu":
            value = _INTEGERS[self.flat.dtype](value)
        self.flat[self._checked(at)] = value


_INTEGERS = {np.dtype(name): Integer(name) for name in INTEGERS}


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, np.integer) else value


def registers(dtype: Integer | Float, count: int) -> list[Any]:
    return [dtype(nan if isinstance(dtype, Float) else -1)] * count


def advance(array: Any, count: int) -> Pointer:
    return Pointer(array.flat, array.first + count) if isinstance(array, Pointer) else Pointer(array, count)


def load(array: Any, at: int) -> Any:
    return _plain(array[at])


def load_if(wanted: bool, array: Any, at: int) -> Any:
    flat = array.flat if isinstance(array, Pointer) else array
    return _plain(array[at] if wanted else flat.dtype.type(0))


def load_vector(array: Any, at: int, tile: list[Any], slot: int, count: int) -> None:
    for lane in range(count):
        tile[slot + lane] = load(array, at + lane)


read_vector = load_vector


def load_vector_if(wanted: bool, array: Any, at: int, tile: list[Any], slot: int, count: int) -> None:
    for lane in range(count):
        tile[slot + lane] = load_if(wanted, array, at + lane)


def store_vector(array: Any, at: int, tile: list[Any], slot: int, count: int) -> None:
    for lane in range(count):
        array[at + lane] = tile[slot + lane]


_atomically = fork_safe_lock()


def _atomic(fold: Callable[[int, int], int]) -> Callable[[Any, int, int], None]:
    def scatter(array: Any, place: int, amount: int) -> None:
        if place >= 0:
            with _atomically:
                array[place] = fold(int(array[place]), int(amount))

    return scatter


scatter_max = _atomic(max)
scatter_sum = scatter_sum_in_halves = _atomic(lambda total, amount: (total + amount) % 2**64)


def _rounded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` in float64, rounded to the type of its first operand."""
    return lambda x, *others: type(x)(function(*map(np.float64, (x, *others))))


def _fma(x: Any, y: Any, z: Any) -> Any:
    rough = np.longdouble(x) * y + z
    if isinstance(x, np.float32) or not 0 < abs(rough) + abs(x * y) < 1e308:
        return type(x)(rough)
    return np.float64(Fraction(x) * Fraction(y) + Fraction(z))  # which a long double is too short for


_NOT_IN_NUMPY = {
    "erf": _rounded(math.erf),
    "exp10": _rounded(lambda x: np.float_power(10, x)),
    "erfc": _rounded(math.erfc),
    "fma": _fma,
    "power": _rounded(np.float_power),  # np.power takes a square root for a scalar 0.5
    "ldexp": lambda x, exponent: np.ldexp(x, np.int32(exponent)),
}
globals().update(
    {
        name: _NOT_IN_NUMPY.get(name) or getattr(np, name.removeprefix("fast_"))
        for name in vocabulary.LIBDEVICE
    }
)


def where(condition: bool, x: Any, y: Any) -> Any:
    return x if condition else y


def minimum(x: Any, y: Any) -> Any:
    return x if x < y or x != x else y


def maximum(x: Any, y: Any) -> Any:
    return x if x > y or x != x else y


least, greatest, absolute, gcd = minimum, maximum, abs, math.gcd


def quotient(x: int, y: int) -> int:
    return (x - modulo(x, y)) // y


def modulo(x: int, y: int) -> int:
    return -(-x % abs(y)) if x < 0 else x % abs(y)


def divide_index(index: int, multiplier: Any, shift: int) -> int:
    """`multiplier` must be a NumPy scalar: its type says how wide the product is."""
    return ((int(index) * int(multiplier) >> 8 * int(multiplier.itemsize)) + int(index)) >> int(shift)


def integer_power(x: int, y: int) -> int:
    return pow(x, max(y, 0), 1 << 64)


def bitwise_count(x: int) -> int:
    return x.bit_count()


def bitcast(dtype: Integer | Float, x: Any) -> Any:
    source = np.dtype(f"i{dtype.dtype.itemsize}").type(x) if isinstance(x, int) else x
    return _plain(source.view(dtype.dtype))


def from_float16(bits: int) -> np.float32:
    return np.float32(np.uint16(bits).view(np.float16))


def to_float16(x: Any) -> int:
    return int(np.float16(x).view(np.uint16))


def from_bfloat16(bits: int) -> np.float32:
    return np.uint32(bits << 16).view(np.float32)


def to_bfloat16(x: np.float32) -> int:
    bits = int(x.view(np.uint32))
    return 0x7FFF if x != x else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def _in_halves(
    op: str, widen: Callable[[int], Any], narrow: Callable[[Any], int]
) -> Callable[[int, int], int]:
    return lambda x, y: narrow(getattr(np, op)(widen(x), widen(y)))


globals().update({f"{op}_float16": _in_halves(op, from_float16, to_float16) for op in vocabulary.HALF_OPS})
globals().update({f"{op}_bfloat16": _in_halves(op, from_bfloat16, to_bfloat16) for op in vocabulary.HALF_OPS})
divide_float16 = np.divide
philox32, philox64 = (partial(stream_word, width=width) for width in (32, 64))


def _simulator() -> Any:
    """numba's simulator puts a module for the current thread in place of a kernel's `cuda`."""
    from numba.cuda.simulator.kernel import _get_kernel_context

    return _get_kernel_context()


def thread_index() -> int:
    return int(_simulator().threadIdx.x)


def block_index() -> int:
    return int(_simulator().blockIdx.x)


def block_count() -> int:
    return int(_simulator().gridDim.x)


def barrier() -> None:
    _simulator().syncthreads()


def shared_memory(dtype: Integer | Float, byte_offset: int) -> Pointer:
    memory = _simulator().shared.array(0, np.dtype(np.uint8))[byte_offset:]
    return Pointer(memory[: len(memory) - len(memory) % dtype.dtype.itemsize].view(dtype.dtype))


_offered: list[Any] = [None] * MAX_THREADS  # the simulator runs one block at a time


def shuffle(value: Any, lane: int) -> Any:
    thread = thread_index()
    _offered[thread] = value
    barrier()
    taken = _offered[thread - thread % WARP + lane % WARP]
    barrier()
    return taken


def shuffle_xor(value: Any, mask: int) -> Any:
    return shuffle(value, thread_index() ^ mask)


def shuffle_up(value: Any, distance: int) -> Any:
    lane = thread_index() % WARP
    return shuffle(value, lane - distance if lane >= distance else lane)


# Blocks run one at a time, so whatever one waits for is there already.


def arrives_last(counters: Any, at: int, count: int) -> bool:
    counters[at] = (counters[at] + 1) % count
    return bool(counters[at] == 0)


def take_ticket(words: Any) -> int:
    words[0] += 1
    return int(words[0]) - 1


def publish(dtype: Integer | Float, words: Any, at: int, value: Any) -> None:
    bits = int.from_bytes(dtype.dtype.type(value).tobytes(), "little")
    for half in range(ceil_div(dtype.dtype.itemsize, 4)):
        words[at + half] = 1 << 32 | (bits >> 32 * half) & 0xFFFFFFFF


def wait_for(dtype: Integer | Float, words: Any, at: int) -> Any:
    found = [int(words[at + half]) for half in range(ceil_div(dtype.dtype.itemsize, 4))]
    if not all(word >> 32 for word in found):
        raise RuntimeError("a block waits for one that has not started")
    return _plain(np.array(found).astype(np.uint32).view(dtype.dtype)[0])


def _needs_a_cluster(*arguments: Any) -> Any:
    raise NotImplementedError("numba's simulator runs one block at a time: plan with arch='sm_80'")


cluster_started = cluster_wait = cluster_barrier = in_block = _needs_a_cluster
