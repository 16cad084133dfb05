"""What the schedulers need to know about a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache

KIB = 1 << 10
WARP = 32
MAX_THREADS = 1024  # in a block
LINE_BYTES = 128  # neighbouring threads should cover at least this much


@dataclass(frozen=True)
class DeviceProperties:
    arch: str
    multiprocessors: int
    max_threads_per_multiprocessor: int
    registers_per_multiprocessor: int
    shared_bytes_per_block: int  # the most that a kernel can opt in to
    shared_bytes_per_multiprocessor: int

    @property
    def max_cluster(self) -> int:
        """Blocks. Every GPU with clusters takes 8, and whole data-centre ones 16."""
        capability = int(self.arch.removeprefix("sm_").rstrip("af"))
        return 1 if capability < 90 else 16 if capability < 110 and self.multiprocessors > 100 else 8


# One well-known card for each compute capability.
_CARDS = {
    75: DeviceProperties("sm_75", 40, 1024, 65536, 64 * KIB, 64 * KIB),  # T4
    80: DeviceProperties("sm_80", 108, 2048, 65536, 163 * KIB, 164 * KIB),  # A100
    86: DeviceProperties("sm_86", 82, 1536, 65536, 99 * KIB, 100 * KIB),  # RTX 3090
    89: DeviceProperties("sm_89", 128, 1536, 65536, 99 * KIB, 100 * KIB),  # RTX 4090
    90: DeviceProperties("sm_90", 132, 2048, 65536, 227 * KIB, 228 * KIB),  # H100 SXM
    100: DeviceProperties("sm_100", 148, 2048, 65536, 227 * KIB, 228 * KIB),  # B200
    120: DeviceProperties("sm_120", 170, 1536, 65536, 99 * KIB, 100 * KIB),  # RTX 5090
}


@cache
def nominal_device(arch: str | None = None) -> DeviceProperties:
    """A typical card of architecture `arch`, to plan for when none is present. None is an H100."""
    if arch is None:
        return _CARDS[90]
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch) if isinstance(arch, str) else None
    if match is None or int(match[1]) < min(_CARDS):
        raise ValueError(f"arch must look like 'sm_90', and be sm_{min(_CARDS)} or later; got {arch!r}")
    nearest = max(capability for capability in _CARDS if capability <= int(match[1]))
    return replace(_CARDS[nearest], arch=arch)
