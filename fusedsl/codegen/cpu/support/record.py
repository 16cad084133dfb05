"""The record that tells the native entry what to allocate and run, as 8-byte words.

After the words of `Header` come:

    each scalar    its `ScalarKind`
    each size      its value
    each phase     the function's address, its task count, whether it is parallel
    each result    the dtype, its bytes, whether to zero it, the rank, the shape, the strides
"""

from enum import IntEnum
from typing import NamedTuple

SCRATCH_ALIGNMENT = 64  # the header's byte counts are multiples of it


class Header(NamedTuple):
    given: int
    scalars: int
    sizes: int
    phases: int
    results: int
    shared_bytes: int
    private_bytes: int
    parallel_tasks: int  # the most in any parallel phase, and at least 1


class ScalarKind(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
