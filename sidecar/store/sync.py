"""Makes what was written to a file survive a power cut."""

import os
import sys
from collections.abc import Sequence

from sidecar.store.entries import Bytes


def write_durably(descriptor: int, pieces: Sequence[Bytes], offset: int = 0) -> int:
    """Writes the pieces at `offset`, and syncs them. Returns their size."""
    with open(descriptor, "wb", buffering=1 << 16, closefd=False) as file:
        file.seek(offset)
        file.writelines(pieces)
    sync(descriptor)
    return sum(map(len, pieces))


def sync(descriptor: int) -> None:
    """As `os.fsync`, which on macOS leaves the data in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError:
            pass  # network filesystems refuse it. A real failure shows in fsync too.
    os.fsync(descriptor)
