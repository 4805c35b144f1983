"""The temporary file in which a command's processes leave their lines for the summary."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sidecar.protocol.launch import Report

_PREFIX = "grad-sidecar-reports-"
_GRACE = 60.0  # seconds, in which a new file may not be locked yet


@contextlib.contextmanager
def reports_file() -> Iterator[str]:
    """Gives the path of a new file, which is locked until it is removed."""
    _remove_stale()
    descriptor, path = tempfile.mkstemp(prefix=_PREFIX, suffix=".jsonl")
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield path
    finally:
        Path(path).unlink(missing_ok=True)
        os.close(descriptor)


def read_reports(path: str) -> list[Report]:
    """Every whole line of the file."""
    reports = []
    with contextlib.suppress(FileNotFoundError):  # /tmp is cleaned during some long jobs
        for line in Path(path).read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError):
                reports.append(msgspec.json.decode(line, type=Report))
    return reports


def _remove_stale() -> None:
    """Removes the files of launchers that were killed together with their whole process group."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*.jsonl"):
        with contextlib.suppress(OSError):
            status = path.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _GRACE:
                with path.open("rb+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
