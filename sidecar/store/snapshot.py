"""A consistent view of a run at one moment, whether it is live, crashed, copied or finished."""

import filecmp
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from sidecar.protocol.folder import JOURNAL, copied_from, is_live
from sidecar.store.journal import read_journal
from sidecar.store.manifest import read_manifest
from sidecar.store.replay import Replay
from sidecar.store.tables import TABLES


class Snapshot:
    """Every acknowledged row of a run: each is in one of `files`, or else in `tail`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest: dict[str, Any] = read_manifest(path)
        # Asked on both sides of the read, so that a run which starts or ends meanwhile is not
        # taken for a crashed one.
        live = is_live(path)
        self.checkpoint, self.journal = read_journal(path)
        self.state: Literal["live", "crashed", "copied", "finished"]
        """The state "copied" is that of a copy made before the sidecar had finished the run."""
        if self.checkpoint.finished:
            self.state = "finished"
        elif live or is_live(path):
            self.state = "live"
        elif (original := copied_from(path)) is not None and not _ended_alike(original, path):
            self.state = "copied"
        else:
            self.state = "crashed"

    @cached_property
    def files(self) -> dict[str, list[Path]]:
        """Each table's finished files, oldest first."""
        return {table: self.files_for(table) for table in TABLES}

    def files_for(
        self, table: str, first_step: int | None = None, last_step: int | None = None
    ) -> list[Path]:
        """The files that may hold steps from `first_step` to `last_step`, both included."""
        files = [file for file in self.checkpoint.files if file.table == table]
        if first_step is not None:
            files = [f for f in files if f.last_step is not None and f.last_step >= first_step]
        if last_step is not None:
            files = [f for f in files if f.first_step is not None and f.first_step <= last_step]
        return [self.path / table / file.name for file in files]

    @cached_property
    def tail(self) -> dict[str, pa.Table]:
        """Each table's rows that are in no file yet.

        In a live run, a step that still waits for a rank is not in `aggregate`. In a crashed one
        it is, with the ranks that came, as `sidecar recover` would write it.
        """
        replay = Replay(self.journal.items)
        if self.state != "live":
            replay.seal_all()
        return replay.tables()


def _ended_alike(original: Path, copy: Path) -> bool:
    """Whether a run has no sidecar, and has not moved on since it was copied."""
    try:
        return not is_live(original) and filecmp.cmp(original / JOURNAL, copy / JOURNAL, False)
    except (OSError, ValueError):
        return False


def open_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    """A run as it is now. Raises UsageError if it is missing, is no run, or has a newer format."""
    return Snapshot(Path(path))
