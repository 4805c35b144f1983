"""Makes what was written to a file survive a power cut."""

import os
import sys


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
