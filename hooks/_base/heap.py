"""Keeping the C heap from swelling during a long backward pass.

Each timestep allocates and frees a gradient the size of a weight. Before glibc 2.38, an aligned
allocation never fits the hole that its twin left, so whatever small thing a hook keeps beside the
hole strands it. A few hundred timesteps can strand gigabytes.
"""

import ctypes
import mmap
import time
from pathlib import Path

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
_STATM = Path("/proc/self/statm")
_SECONDS_BETWEEN_LOOKS = 0.02
_MOST_GROWTH = 64 << 20


class HeapTrimmer:
    """For one pass: gives free pages back to the system whenever the process has grown much."""

    def __init__(self) -> None:
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._least: int | None = None

    def tend(self) -> None:
        """Cheap enough to call from every hook."""
        if time.monotonic() < self._next_look or _TRIM is None or not _STATM.exists():
            return
        size = _resident_bytes()
        if self._least is None or size < self._least:
            self._least = size
        elif size > self._least + _MOST_GROWTH:
            _TRIM(0)
            self._least = _resident_bytes()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS


def _resident_bytes() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
