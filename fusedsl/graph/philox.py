"""Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

LOW_WORD = (1 << 32) - 1
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def halves(number: Any) -> tuple[Any, Any]:
    return number & LOW_WORD, number >> 32


def _product(word: Any, factor: int) -> tuple[Any, Any]:
    return halves(word * factor)


def philox(
    counter: Sequence[Any], key: Sequence[Any], product: Callable[[Any, int], tuple[Any, Any]] = _product
) -> tuple[Any, Any, Any, Any]:
    """Four random 32-bit words, from four of a counter and two of a key.

    A word is anything with integer operators. If it cannot hold 64 bits, `product` gives both halves.
    """
    (a, b, c, d), (first, second) = counter, key
    for _ in range(10):
        (a_low, a_high), (c_low, c_high) = product(a, _MULTIPLIERS[0]), product(c, _MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ first, c_low, a_high ^ d ^ second, a_low
        first, second = (first + _KEY_STEPS[0]) & LOW_WORD, (second + _KEY_STEPS[1]) & LOW_WORD
    return a, b, c, d


def stream_word(position: Any, draw: Any, key: Any, width: int) -> Any:
    """The primitives `philox32` and `philox64`, on Python integers or uint64 arrays."""
    a, b, c, d = philox((*halves(position >> (2 if width == 32 else 1)), *halves(draw)), halves(key))
    is_second = (position >> (width == 32)) & 1
    pair = (a | b << 32) * (1 - is_second) | (c | d << 32) * is_second
    return pair if width == 64 else (pair >> 32 * (position & 1)) & LOW_WORD
