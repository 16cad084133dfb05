"""What a back end and a runtime tell each other about a launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass
class CompileCounts:
    """What was really compiled, read from disk or warned about on behalf of one fused function."""

    compiles: int = 0
    disk_hits: int = 0
    warned_about: set[str] = field(default_factory=set)  # library calls that went by way of the host
    # In a profile's own copy of the function: takes a step and what runs it, and gives that with a clock on.
    probe: Callable[[Any, Callable[..., Any]], Callable[..., Any]] | None = None


class Allocation(NamedTuple):
    """A new array, dense in some order of its axes and aligned to at least 16 bytes.

    Its dtype may be complex where the nest's buffer has the type of one part.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, none negative
    dtype: np.dtype[Any]
    zeroed: bool = False


# Takes the nest's buffers that are not allocated, then its scalars (Python or NumPy numbers, each
# exact in its type), and returns the allocated arrays. It is safe to call from many threads.
Launch = Callable[..., tuple[Any, ...]]
