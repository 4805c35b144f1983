"""Keeps the C heap from growing by gigabytes during a long backward pass.

Each timestep allocates and frees a gradient the size of a weight. Before glibc 2.38, the next
aligned allocation of that size does not fit the freed hole if a hook has kept anything small beside
it. So the holes pile up, until `malloc_trim` gives their pages back.
"""

import ctypes
import mmap
import sys
import time
from pathlib import Path

# Only glibc has it. On Windows, `CDLL(None)` raises.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_STATM = Path("/proc/self/statm")
_SECONDS_BETWEEN_LOOKS = 0.02
_MOST_GROWTH = 64 << 20


class HeapTrimmer:
    """For one pass: gives free pages back to the system whenever the process has grown much."""

    def __init__(self) -> None:
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._least: int | None = None

    def maybe_trim(self) -> None:
        """Trims the heap if it is time to. It is cheap enough to call from every hook."""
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
