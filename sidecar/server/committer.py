"""Writes batches to the journal and the journal to Parquet, and tries again if a write fails."""

import contextlib
import errno
import os
import time
from typing import Any

from sidecar.protocol import settings
from sidecar.server.batch import BatchBuilder
from sidecar.server.forecast import RecordRate, forecast
from sidecar.server.size_limit import Usage
from sidecar.store.entries import Item
from sidecar.store.writer import Writer
from sidecar.terms.events import EventKind
from sidecar.terms.terminal import say

_PAUSE, _LONGEST_PAUSE = 0.25, 4.0
_MOST_RULES = 1000  # the `rules` events have them all
_ROOM_FOR_SMALL_FILES = 10 << 20
_RANKS_PER_JOURNAL = 512
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_YOUNGEST_FILE, _OLDEST_FILE = 60.0, 6 * 3600.0
_SLOW = 1 << 20  # bytes a second, up to which tight files take some 3% of a core


def checkpoint_interval(uptime: float) -> float:
    """Seconds between checkpoints: few in a short run, and some fifty files in a quiet week."""
    return min(max(_YOUNGEST_FILE, uptime / 4), _OLDEST_FILE)


class Committer:
    """Makes batches durable, in the journal or as Parquet, and retries on failure."""

    def __init__(self, writer: Writer, builder: BatchBuilder) -> None:
        self.write_error = ""
        """Why nothing can be written for now. The sidecar takes nothing in meanwhile."""
        self._writer, self._builder = writer, builder
        self._limit = settings.journal_bytes()
        self._weight = 0
        self._started = self._checkpointed = time.monotonic()
        self._retry_at, self._pause = 0.0, _PAUSE
        self._write_errors: set[str] = set()
        self.path = writer.path
        """Where the run's folder was last seen."""
        self._rate = None if writer.crashed else RecordRate()  # a run is forecast once
        self._update_usage()

    @property
    def room(self) -> int:
        """The bytes that the journal takes before its next checkpoint."""
        return self._capacity - self._weight

    @property
    def _capacity(self) -> int:
        # Waiting records are copied at each checkpoint, which must not cost more than the rest.
        # So the journal also holds at least one step of all ranks.
        registry = self._builder.registry
        ranks = len(registry.attempts.get(registry.latest_attempt, ()))
        limit = self._limit * max(1, ranks / _RANKS_PER_JOURNAL)
        return max(int(min(limit, self._builder.limit.journal_bytes)), self._writer.carried_bytes)

    def commit(self, last: bool = False) -> bool:
        """Writes the current batch. Returns whether all that was received is now durable.

        Raises FolderLost if it never will be.
        """
        self._check_folder()
        if self.write_error and not last and time.monotonic() < self._retry_at:
            return False
        try:
            # These come first: after a crash, only what is not in the journal is sent again.
            self._update_manifest()
            self._builder.save_files(self._writer.save)
            batch = self._builder.batch(last)
            weight = self._builder.weight  # after `batch`, which may add to it
            # A backlog, or what would fill the journal, goes straight to Parquet.
            if weight >= min(self.room, self._capacity // 2) and not self.write_error:
                self._checkpoint(batch)
            elif batch:
                before = self._writer.journal_bytes
                self._writer.append(batch)
                self._weight += max(weight, self._writer.journal_bytes - before)
            self._builder.written()
        except OSError as error:
            self._fail(error)
            return False
        self._update_usage()
        if self.room > 0:
            self.write_error = ""
        if not last:
            self._forecast(batch)
        return True

    def checkpoint_if_due(self, now: bool = False) -> None:
        """Turns the journal into Parquet files if it is full or old, or if `now` is set."""
        moment = time.monotonic()
        old = moment - self._checkpointed > checkpoint_interval(moment - self._started)
        # Small files are mostly footer, for which a small limit has no room.
        old &= self._builder.limit.left_for_tables > _ROOM_FOR_SMALL_FILES
        if self._weight and (now or old or self.room <= 0) and moment >= self._retry_at:
            try:
                self._checkpoint([])
            except OSError as error:
                self._fail(error)

    def finish(self) -> None:
        """Writes the last files. Raises OSError, with the fix, if it cannot."""
        try:
            if not self.commit(last=True):
                raise OSError(self.write_error)
            self._writer.checkpoint(
                finished=True, compress_more=self._has_time_to_compress(self._weight)
            )
        except OSError as error:
            self._writer.folder.check()
            path = self.path
            raise OSError(
                f"cannot finish the files of {path}: {error.strerror or error}. What was "
                f"acknowledged is in the journal: mend the cause, then `sidecar recover {path}`"
            ) from None

    def _checkpoint(self, batch: list[Item]) -> None:
        weight = self._weight + (self._builder.weight if batch else 0)
        self._writer.checkpoint(more=batch, compress_more=self._has_time_to_compress(weight))
        self._update_usage()
        self._pause = _PAUSE
        self._weight, self._checkpointed, self.write_error = 0, time.monotonic(), ""

    def _update_usage(self) -> None:
        writer = self._writer
        self._builder.limit.usage = Usage(
            writer.table_bytes, writer.saved_bytes, writer.journal_bytes
        )

    def _has_time_to_compress(self, weight: int) -> bool:
        """Whether data arrives slowly enough to leave time for zstd's slower level."""
        return weight <= _SLOW * max(1.0, time.monotonic() - self._checkpointed)

    def _check_folder(self) -> None:
        """Raises FolderLost if the folder was deleted, and follows it if it was moved."""
        self._writer.folder.check()
        path = self._writer.folder.where()
        if path is not None and path != self.path:
            self._builder.event(
                EventKind.FOLDER_MOVED, {"from": os.fsencode(self.path).decode(errors="replace")}
            )
            say(f"{self.path} was moved to {path}, and its run goes on there")
            self.path = path

    def _forecast(self, batch: list[Item]) -> None:
        """Says how fast the run grows, as soon as that can be told."""
        if self._rate is None:
            return
        self._rate.note(batch)
        if seconds := self._rate.seconds():
            self._rate = None
            with contextlib.suppress(OSError):
                free = self._writer.folder.free_bytes()
                say(
                    forecast(
                        self._writer.bytes_written(), seconds, free, self._builder.limit.max_size
                    )
                )

    def _update_manifest(self) -> None:
        """Copies to run.json what the ranks have said of their job."""
        manifest, about = self._writer.manifest, self._builder.about
        rules = list(manifest.get("rules") or [])
        for rule in self._builder.rules:
            if len(rules) < _MOST_RULES and rule not in rules:  # every rank sends them
                rules.append(rule)
        fields: dict[str, Any] = {"rules": rules}
        if about is not None:
            fields |= {
                "job": manifest.get("job") or self._builder.registry.job,
                "command": manifest.get("command") or about.command,
                "settings": about.settings | {"max_size": self._builder.limit.max_size},
                "versions": manifest.get("versions", {}) | {"torch": about.versions.get("torch")},
            }
        with contextlib.suppress(RecursionError):  # JSON nested too deeply to write
            self._writer.update_manifest(**fields)

    def _fail(self, error: OSError) -> None:
        """Notes a failed write, sets the time to retry, and reports each cause once."""
        self._writer.folder.check()
        self.write_error = os.strerror(error.errno) if error.errno else str(error)
        self._retry_at = time.monotonic() + self._pause
        self._pause = min(1.5 * self._pause, _LONGEST_PAUSE)
        if self.write_error not in self._write_errors:
            self._write_errors.add(self.write_error)
            kind = EventKind.DISK_FULL if error.errno in _FULL else EventKind.WRITE_FAILED
            self._builder.event(kind, {"error": self.write_error})
            say(
                f"cannot write to {self.path}: {self.write_error}. Ranks keep what their "
                "rings hold, and the sidecar keeps trying"
            )
