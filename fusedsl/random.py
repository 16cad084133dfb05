"""Random numbers that kernels make for themselves, from a key, a count of draws and a position."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedsl.api.function import fuse
from fusedsl.graph.dtypes import FLOAT32, FLOAT64
from fusedsl.graph.philox import stream_word
from fusedsl.tracing.rules import draws
from fusedsl.tracing.session import active

__all__ = ["Generator", "default_rng"]

_CHILDREN = 2**64 - 1  # no generator makes this many draws, so these words are free to be keys


@fuse
def _drawn(draw: Callable[..., Any], *args: Any) -> Any:
    return draw(*args)


class Generator:
    """Has the methods of NumPy's generator, but not its streams. `default_rng` makes one."""

    def __init__(self, key: int) -> None:
        self.key, self.draws, self.children = key, 0, 0

    def __repr__(self) -> str:
        return f"<fusedsl.random.Generator with key {self.key:#x}, after {self.draws} draws>"

    def random(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        """Uniform in [0, 1)."""
        return self._floats(draws.random, size, dtype, out)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        return self._floats(draws.standard_normal, size, dtype, out)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return self._next(draws.uniform, size, FLOAT64, _parameter(low), _parameter(high))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._next(draws.normal, size, FLOAT64, _parameter(loc), _parameter(scale))

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return self._next(draws.exponential, size, FLOAT64, _parameter(scale))

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        """From `low` up to `high`, or from 0 up to `low`. `endpoint` includes the upper end."""
        if np.dtype(dtype).kind not in "biu":
            raise TypeError(f"Unsupported dtype {np.dtype(dtype)!r} for integers")
        first, end = (0, _parameter(low)) if high is None else (_parameter(low), _parameter(high))
        return self._next(draws.integers, size, np.dtype(dtype), first, end, bool(endpoint))

    def spawn(self, n_children: int) -> list[Generator]:
        """New generators, whose streams are independent of this one's and of each other's."""
        if n_children < 0:
            raise ValueError("n_children must not be negative")
        first = self.children
        self.children = first + n_children
        return [Generator(stream_word(first + at, _CHILDREN, self.key, 64)) for at in range(n_children)]

    def _floats(self, draw: Callable[..., Any], size: Any, dtype: Any, out: Any) -> Any:
        kind = np.dtype(dtype)
        if kind not in (FLOAT32, FLOAT64):
            raise TypeError(f"Unsupported dtype {kind!r} for {draw.__name__}")
        if out is None:
            return self._next(draw, size, kind)
        if out.dtype != kind:
            raise TypeError(f"Supplied output array has the wrong type. Expected {kind}, got {out.dtype}")
        if size is not None and out.shape != (tuple(size) if np.ndim(size) else (size,)):
            raise ValueError("size must match out.shape when used together")
        out[...] = self._next(draw, out.shape, kind)
        return out

    def _next(self, draw: Callable[..., Any], size: Any, dtype: Any, *parameters: Any) -> Any:
        args = self.key, self.draws, size, dtype, *parameters
        # A fused function joins a trace only if it is given something traced, and a fixed size is not.
        result = draw(*args) if (session := active.get()) and session.is_open else _drawn(draw, *args)
        self.draws += 1
        return result


def _parameter(value: Any) -> Any:
    return np.array(value) if isinstance(value, list | tuple | range) else value


def default_rng(seed: Any = None) -> Generator:
    """The seed is as NumPy takes one: None, an integer, a sequence of them or a `SeedSequence`."""
    if isinstance(seed, Generator):
        return seed
    if isinstance(seed, int | np.integer) and 0 <= seed < 2**64:
        return Generator(seed if isinstance(seed, int) else operator.index(seed))
    sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return Generator(int(sequence.generate_state(1, np.uint64)[0]))
