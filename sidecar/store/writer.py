"""The one writer of a run: append to the journal, and now and then turn it into files.

A checkpoint writes the journal's rows to Parquet, then replaces the journal with one that lists
those files. A crash in between leaves files that no journal lists: `open_run` ignores them, and
the next checkpoint writes them again under the same names. Every method that fails, on a full
disk say, leaves the run as it was and may be called again.
"""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sidecar.protocol.folder import JOURNAL, MANIFEST, make_writable
from sidecar.protocol.record import SCALE_BYTES
from sidecar.store.columns import read_values
from sidecar.store.entries import Bytes, Checkpoint, File, Item, RecordItem, Sealed, State
from sidecar.store.journal import encode_batch, read_journal
from sidecar.store.manifest import new_manifest, read_manifest
from sidecar.store.open_folder import OpenFolder
from sidecar.store.parquet import (
    Piece,
    file_name,
    has_every_column,
    measure,
    read_file,
    write_files,
)
from sidecar.store.replay import Replay
from sidecar.store.saved import SAVED, listed
from sidecar.store.schemas import FORMAT_VERSION
from sidecar.store.sync import write_durably
from sidecar.store.tables import TABLES
from sidecar.terms.errors import UsageError
from sidecar.terms.signals import is_share


class Writer:
    """Creates the run, or continues it. Raises UsageError if another writer has it.

    A new run's manifest gets the fields of `manifest`.
    """

    def __init__(self, path: Path, manifest: dict[str, Any] | None = None) -> None:
        self.path = path
        self._descriptor = -1
        self.is_new = not (path / MANIFEST).exists()
        make_writable(path)
        if self.is_new:
            _check_vacant(path, TABLES, 0)
        else:
            read_manifest(path)
        self.folder = OpenFolder(path)
        try:
            self.is_new = not (path / MANIFEST).exists()
            if self.is_new:
                self._create(manifest or {})
            self.manifest = read_manifest(path)
            self._checkpoint, found = read_journal(path)
            self.crashed = not self.is_new and not self._checkpoint.finished
            self.torn, self.damaged = found.torn, found.damaged
            self._items = found.items
            self.saved_bytes = sum(file.size for file in listed(found.items))
            _check_vacant(path, self._missing_tables(), self._checkpoint.number + 1)
            self.update_manifest(format_version=FORMAT_VERSION)  # before any newer entry is written
            if found.damaged:  # the next checkpoint would replace the evidence
                aside = Path(JOURNAL).with_name(f"damaged-{self._checkpoint.number:06d}")
                self.folder.replace(str(aside), (path / JOURNAL).read_bytes())
            self.checkpoint()
            self._add_new_columns()
            self._files_before = len(self._checkpoint.files)
        except BaseException:
            self.close()
            raise

    def replay(self) -> Replay:
        """The entries that the journal holds now."""
        return Replay(self._items)

    def append(self, items: Sequence[Item]) -> None:
        """Returns once the items are durable."""
        self.folder.check()
        pieces = encode_batch(items, self.journal_bytes)
        self.journal_bytes += write_durably(self._descriptor, pieces, self.journal_bytes)
        self._items += items

    def checkpoint(
        self, finished: bool = False, more: Sequence[Item] = (), compress_more: bool = False
    ) -> None:
        """Moves the journal's rows, and those of `more`, to files.

        Finishing also aggregates the steps that still wait for a rank.
        """
        replay = Replay([*self._items, *more])
        if finished:
            replay.seal_all()
        number = self._checkpoint.number + 1
        files = self._write_tables(replay.pieces(), number, self._missing_tables(), compress_more)
        self._start_journal(
            Checkpoint(number if files else number - 1, self._checkpoint.files + files, finished),
            [
                *(Item(State(key, value)) for key, value in replay.state.items()),
                *(Item(Sealed(*series, step)) for series, step in replay.sealed.items()),
                *map(_carry, replay.waiting()),
            ],
        )

    def save(self, name: str, data: Bytes) -> None:
        """Writes an incident's file, whose data and weights only the owner may read."""
        self.folder.make_folder(SAVED)
        self.folder.replace(name, data, mode=0o600)
        self.saved_bytes += len(data)

    def bytes_written(self) -> Counter[str]:
        """By table, the bytes that this writer's rows take, or will take once they are in files."""
        replay = self.replay()
        replay.seal_all()
        sizes = measure(replay.pieces())
        for file in self._checkpoint.files[self._files_before :]:
            sizes[file.table] += file.size
        return sizes

    def update_manifest(self, **fields: Any) -> None:
        """Changes fields of run.json."""
        manifest = self.manifest | fields
        if manifest != self.manifest:
            self._write_manifest(manifest)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
        self.folder.close()

    def _create(self, fields: dict[str, Any]) -> None:
        self._start_journal(Checkpoint(0, self._write_tables([], 0, set(TABLES)), False), [])
        self._write_manifest(new_manifest() | fields)  # last: with it, the folder is a run

    def _add_new_columns(self) -> None:
        """Rewrites the tables to which this release adds a column.

        pandas and DuckDB silently drop the columns that a folder's first file lacks.
        """
        files, number = self._checkpoint.files, self._checkpoint.number + 1
        first = {file.table: self.path / file.table / file.name for file in reversed(files)}
        outdated = {table for table, path in first.items() if not has_every_column(path, table)}
        if outdated:
            pieces = (
                (table, rows)
                for table, name in ((f.table, f.name) for f in files if f.table in outdated)
                for rows in read_file(self.path / table / name, table, TABLES[table].schema.names)
            )
            kept = tuple(file for file in files if file.table not in outdated)
            files = kept + self._write_tables(pieces, number, outdated)
            self._start_journal(Checkpoint(number, files, False), self._items[1:])
        # Also after a crash just here, which leaves the replaced files.
        for table in first:
            oldest = next(file.name for file in files if file.table == table)
            for path in (self.path / table).glob("part-*.parquet"):
                if path.name < oldest:
                    self.folder.remove(f"{table}/{path.name}")

    def _missing_tables(self) -> set[str]:
        """The tables that the release which last wrote this run did not have."""
        return set(TABLES) - {file.table for file in self._checkpoint.files}

    def _write_tables(
        self, pieces: Iterable[Piece], number: int, new: set[str], compress_more: bool = False
    ) -> tuple[File, ...]:
        """Writes one file for each table that has rows or is `new`, and moves it into place."""
        name, folder = file_name(number), self.folder
        for table in new:
            folder.make_folder(table)
        with contextlib.ExitStack() as stack:
            # pyarrow writes without the GIL only to a file that it opens itself.
            drafts = {
                table: Path(f"/dev/fd/{stack.enter_context(folder.draft(f'scratch-{table}'))}")
                for table in TABLES
            }
            files = write_files(pieces, drafts, name, even_empty=new, compress_more=compress_more)
            for table in TABLES:
                if any(file.table == table for file in files):
                    folder.publish(f"scratch-{table}", f"{table}/{name}")
                else:
                    folder.remove(f"{table}/{name}")
        return files

    def _start_journal(self, checkpoint: Checkpoint, kept: list[Item]) -> None:
        """Replaces the journal, atomically, with one that holds a checkpoint and `kept`."""
        items = [Item(checkpoint), *kept]
        with self.folder.draft("scratch") as draft:
            size = write_durably(draft, encode_batch(items, 0))
            descriptor = os.dup(draft)
            try:
                self.folder.publish("scratch", JOURNAL)
            except BaseException:
                os.close(descriptor)
                raise
        old, self._descriptor = self._descriptor, descriptor
        self._checkpoint, self._items, self.journal_bytes = checkpoint, items, size
        self.carried_bytes = size  # what each checkpoint must copy to the next journal
        self.table_bytes = sum(file.size for file in checkpoint.files)
        with contextlib.suppress(OSError):  # the checkpoint stands, so nothing may raise now
            os.close(old)

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        self.folder.replace(MANIFEST, (json.dumps(manifest, indent=2) + "\n").encode())
        self.manifest = manifest


def _carry(item: RecordItem) -> Item:
    """A record cut down to what its aggregate needs: statistics, and the values of shares."""
    record, source = item.entry.record, memoryview(item.payload)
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
    return Item(replace(item.entry, record=record, carried=True), payload)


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
