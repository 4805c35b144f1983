"""Looking at a run again and again, until it ends."""

import math
import time
from collections.abc import Iterator

from sidecar.store.snapshot import Snapshot, open_snapshot
from sidecar.terms.errors import UsageError

PATIENCE = 20.0
"""Seconds to wait for a new sidecar after a crash. Ranks and `sidecar run` start one at once."""

_REST_FACTOR = 3  # training may share this machine, so most of the time is spent resting


def snapshots(first: Snapshot, interval: float, patience: float) -> Iterator[tuple[Snapshot, bool]]:
    """Yields (snapshot, whether it is the last): `first`, and then one for each change.

    The last is of a finished run, or of one that has had no sidecar for `patience` seconds.
    """
    if not 0 < interval < math.inf:
        raise UsageError(f"interval must be a positive number of seconds, not {interval!r}")
    if not patience >= 0:
        raise UsageError(f"patience must be 0 or more seconds, not {patience!r}")
    return _look(first, interval, patience)


def _look(first: Snapshot, interval: float, patience: float) -> Iterator[tuple[Snapshot, bool]]:
    latest, seen = first, None
    deadline = math.inf
    rest = interval
    while True:
        if latest.state == "crashed":
            deadline = min(deadline, time.monotonic() + patience)
        else:
            deadline = math.inf
        is_last = latest.state == "finished" or time.monotonic() >= deadline
        if is_last or _version(latest) != seen:
            seen = _version(latest)
            yield latest, is_last
        if is_last:
            return
        time.sleep(rest)
        started = time.monotonic()
        latest = open_snapshot(first.path)
        if latest.manifest.get("id") != first.manifest.get("id"):
            raise UsageError(f"{first.path} was replaced by another run while it was followed")
        if _version(latest) != seen:
            _ = latest.tail  # made here, so that its cost counts toward the rest
        rest = max(interval, _REST_FACTOR * (time.monotonic() - started))


def _version(snapshot: Snapshot) -> tuple[str, int, int]:
    """Changes whenever the run's rows or its state do."""
    return snapshot.state, snapshot.checkpoint.number, len(snapshot.journal.items)
