"""The one writer of a run: append to the journal, and now and then turn it into files.

A checkpoint writes the journal's rows to Parquet, then replaces the journal with one that lists
those files. A crash in between leaves files that no journal lists: `open_run` ignores them, and
the next checkpoint writes them again under the same names. Every method that fails, on a full
disk say, leaves the run as it was and may be called again.
"""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sidecar.protocol.folder import JOURNAL, LOCK, MANIFEST, make_writable
from sidecar.protocol.record import SCALE_BYTES
from sidecar.store import journal
from sidecar.store.columns import read_values
from sidecar.store.entries import Bytes, Checkpoint, File, Held, Item, Sealed, State
from sidecar.store.manifest import new_manifest, read_manifest
from sidecar.store.parquet import Piece, file_name, write_files
from sidecar.store.replay import Replay, read_journal
from sidecar.store.schemas import FORMAT_VERSION
from sidecar.store.tables import TABLES
from sidecar.terms.errors import UsageError
from sidecar.terms.signals import is_share

_LOCK_WAIT = 1.0  # readers take the lock for an instant, to see whether the run is live
_PIECES_PER_WRITE = 512  # under IOV_MAX


class Writer:
    """Creates the run, or continues it. Raises UsageError if another writer has it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._scratch = (path / JOURNAL).with_name("scratch")
        self._descriptor = -1
        self.is_new = not (path / MANIFEST).exists()
        make_writable(path)
        if self.is_new:
            _check_vacant(path, TABLES, 0)
        else:
            read_manifest(path)
        self._lock = _take_lock(path)
        try:
            self.is_new = not (path / MANIFEST).exists()
            if self.is_new:
                self._create()
            self.manifest = read_manifest(path)
            self._checkpoint, found = read_journal(path)
            self.crashed = not self.is_new and not self._checkpoint.finished
            self.torn, self.damaged = found.torn, found.damaged
            self._items = found.items
            _check_vacant(path, self._missing_tables(), self._checkpoint.number + 1)
            self.describe(format_version=FORMAT_VERSION)  # before any newer entry is written
            if found.damaged:
                self._set_aside()
            self.checkpoint()
        except BaseException:
            self.close()
            raise

    def replay(self) -> Replay:
        """The entries that the journal holds now."""
        return Replay(self._items)

    def append(self, items: Sequence[Item]) -> None:
        """Returns once the items are durable."""
        size = _write(self._descriptor, journal.encode_batch(items, self._size), self._size)
        self._size += size
        self._items += items

    def checkpoint(self, finished: bool = False, more: Sequence[Item] = ()) -> None:
        """Moves the journal's rows, and those of `more`, to files.

        Finishing also seals the steps that still wait.
        """
        replay = Replay([*self._items, *more])
        if finished:
            replay.seal_all()
        number = self._checkpoint.number + 1
        files = self._write_tables(replay.pieces(), number, new=self._missing_tables())
        self._start_journal(
            Checkpoint(number if files else number - 1, self._checkpoint.files + files, finished),
            [
                *(Item(State(key, value)) for key, value in replay.state.items()),
                *(Item(Sealed(*series, step)) for series, step in replay.sealed.items()),
                *map(_carry, replay.waiting()),
            ],
        )

    def save(self, name: str, data: Bytes) -> None:
        """Writes a file at this path within the run. It appears whole, or not at all."""
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        _sync_folder(self.path)
        self._replace(path, data)

    def describe(self, **fields: Any) -> None:
        """Changes fields of run.json."""
        manifest = self.manifest | fields
        if manifest != self.manifest:
            self._write_manifest(manifest)

    def close(self) -> None:
        for descriptor in (self._descriptor, self._lock):
            if descriptor >= 0:
                os.close(descriptor)
        self._descriptor = self._lock = -1

    def _create(self) -> None:
        self._start_journal(Checkpoint(0, self._write_tables([], 0, new=set(TABLES)), False), [])
        self._write_manifest(new_manifest() | {"rules": []})  # last: with it, the folder is a run

    def _missing_tables(self) -> set[str]:
        """The tables that the release which last wrote this run did not have."""
        return set(TABLES) - {file.table for file in self._checkpoint.files}

    def _write_tables(
        self, pieces: Iterable[Piece], number: int, new: set[str]
    ) -> tuple[File, ...]:
        """Writes one file for each table that has rows or is `new`, and moves it into place."""
        name = file_name(number)
        for table in new:
            (self.path / table).mkdir(exist_ok=True)
        drafts = {table: self._scratch.with_name(f"scratch-{table}") for table in TABLES}
        try:
            files = write_files(pieces, drafts, name, even_empty=new)
            for table, draft in drafts.items():
                if any(file.table == table for file in files):
                    os.replace(draft, self.path / table / name)
                    _sync_folder(self.path / table)
                else:
                    (self.path / table / name).unlink(missing_ok=True)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
        return files

    def _start_journal(self, checkpoint: Checkpoint, kept: list[Item]) -> None:
        """Replaces the journal, atomically, with one that holds a checkpoint and `kept`."""
        items = [Item(checkpoint), *kept]
        descriptor = os.open(self._scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            size = _write(descriptor, journal.encode_batch(items, 0), 0)
            os.replace(self._scratch, self.path / JOURNAL)
        except BaseException:
            os.close(descriptor)
            self._scratch.unlink(missing_ok=True)
            raise
        old, self._descriptor = self._descriptor, descriptor
        self._checkpoint, self._items, self._size = checkpoint, items, size
        self.carried = size
        with contextlib.suppress(OSError):  # the checkpoint stands, so nothing may raise now
            os.close(old)
        _sync_folder(self._scratch.parent)

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        self._replace(self.path / MANIFEST, (json.dumps(manifest, indent=2) + "\n").encode())
        self.manifest = manifest

    def _replace(self, path: Path, data: Bytes) -> None:
        """Gives a file these contents, atomically and durably."""
        try:
            with open(self._scratch, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(self._scratch, path)
        finally:
            self._scratch.unlink(missing_ok=True)
        _sync_folder(path.parent)

    def _set_aside(self) -> None:
        """Keeps a copy of a damaged journal, which the next checkpoint would replace."""
        log = self.path / JOURNAL
        log.with_name(f"damaged-{self._checkpoint.number:06d}").write_bytes(log.read_bytes())


def _carry(held: Held) -> Item:
    """A record cut down to what its aggregate needs: statistics, and the values of shares."""
    record, source = held.entry.record, memoryview(held.payload)
    payload = bytearray(source[:SCALE_BYTES])
    blocks = []
    for block in record.blocks:
        offset, values = len(payload), None
        payload += source[block.offset : block.offset + block.size]
        if block.values is not None and is_share(block.signal):
            values = replace(block.values, offset=len(payload), mask_offset=None)
            payload += read_values(block.values, source).tobytes()
            payload += bytes(-len(payload) % 8)
        blocks.append(replace(block, offset=offset, values=values))
    record = replace(record, blocks=tuple(blocks), size=len(payload))
    return Item(replace(held.entry, record=record, carried=True), payload)


def _write(descriptor: int, pieces: list[Bytes], offset: int) -> int:
    """Writes the pieces at `offset`, and syncs them. Returns their size."""
    start, index = offset, 0
    while index < len(pieces):
        written = os.pwritev(descriptor, pieces[index : index + _PIECES_PER_WRITE], offset)
        offset += written
        while index < len(pieces) and written >= len(pieces[index]):
            written -= len(pieces[index])
            index += 1
        if written:
            pieces[index] = memoryview(pieces[index])[written:]
    os.fsync(descriptor)
    return offset - start


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # some network filesystems cannot, and need not
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _check_vacant(path: Path, tables: Iterable[str], number: int) -> None:
    """Raises UsageError if a user's files lie where these tables' folders will be.

    An interrupted start may have left each table's first file, which has this number.
    """
    for name in tables:
        place = path / name
        if place.is_file() or any(file.name != file_name(number) for file in place.glob("*")):
            if number == 0:
                raise UsageError(f"{place} is in the way of a new run. Choose another folder")
            raise UsageError(f"{place} is in the way of a table that the run needs. Move it away")


def _take_lock(path: Path) -> int:
    """Locks the run for this writer. Returns the descriptor that holds the lock."""
    (path / LOCK).parent.mkdir(exist_ok=True)
    descriptor = os.open(path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + _LOCK_WAIT
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        except BlockingIOError:
            if time.monotonic() > deadline:
                os.close(descriptor)
                raise UsageError(
                    f"another sidecar is already writing to {path}. "
                    "Stop it first, or choose another folder"
                ) from None
            time.sleep(0.02)
        except OSError as error:
            os.close(descriptor)
            raise OSError(
                f"cannot lock {path}: {error.strerror}. Choose a filesystem that supports flock"
            ) from None
