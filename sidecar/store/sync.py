"""Makes what was written to a file survive a power cut."""

import os
import sys

from sidecar.store.entries import Bytes

_PIECES_PER_WRITE = 512  # under IOV_MAX


def write_durably(descriptor: int, pieces: list[Bytes], offset: int = 0) -> int:
    """Writes the pieces at `offset`, and syncs them. Returns their size."""
    start, index = offset, 0
    while index < len(pieces):
        # A buffered file would be simpler, but takes half as long again for records of 40 kB.
        written = os.pwritev(descriptor, pieces[index : index + _PIECES_PER_WRITE], offset)
        offset += written
        while index < len(pieces) and written >= len(pieces[index]):
            written -= len(pieces[index])
            index += 1
        if written:
            pieces[index] = memoryview(pieces[index])[written:]
    sync(descriptor)
    return offset - start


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
