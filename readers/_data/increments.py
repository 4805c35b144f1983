"""The rows that one snapshot of a run adds to the snapshots before it.

Files never change, and a run only gains them. But a row is seen first in the journal and later
again in a file, perhaps in another order. So the journal's rows are remembered by their keys, and
forgotten once they have turned up in a file.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec.structs import replace

from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source
from sidecar.store.entries import File
from sidecar.store.replay import Replay
from sidecar.store.schemas import SCHEMAS
from sidecar.store.snapshot import Snapshot
from sidecar.store.tables import TABLES

Counts: TypeAlias = "pd.Series[Any]"
"""A number of rows for each key, which is known by its 64-bit hash."""

# The rows that agree in these columns are stored together, so one key can stand for them all.
_RECORD = ("attempt", "model", "step", "rank")


class Increments:
    """Remembers which rows of a run have been given out."""

    def __init__(self) -> None:
        self._files: set[File] = set()
        self._journalled: dict[str, Counts] = {
            table: pd.Series(index=np.empty(0, np.uint64), dtype="int64") for table in SCHEMAS
        }
        """By table: the rows that were given out from the journal, and are in no file yet."""

    def take(self, snapshot: Snapshot, is_last: bool) -> Source | None:
        """The rows of `snapshot` that no earlier call gave, or None if there are none."""
        whole_files: list[File] = []
        rows = {table: [schema.empty_table()] for table, schema in SCHEMAS.items()}
        for file in snapshot.checkpoint.files:
            if file in self._files or not file.rows:
                continue
            self._files.add(file)
            if len(self._journalled[file.table]):
                rows[file.table].append(self._rest_of_file(snapshot, file))
            else:
                whole_files.append(file)  # read only when asked for: it may be large
        for table, tail in _settled_tail(snapshot, is_last).items():
            new, counts = _without(table, tail, self._journalled[table])
            given = pd.concat([self._journalled[table], counts])
            self._journalled[table] = given.groupby(level=0).max()
            rows[table].append(new)
        joined = {table: pa.concat_tables(parts) for table, parts in rows.items()}
        if not whole_files and not any(table.num_rows for table in joined.values()):
            return None
        return _Part(snapshot, whole_files, joined)

    def _rest_of_file(self, snapshot: Snapshot, file: File) -> pa.Table:
        """A file's rows, less those that were given out from the journal."""
        table = file.table
        rows = _Part(snapshot, [file], {table: SCHEMAS[table].empty_table()}).read(table, {})
        new, counts = _without(table, rows, self._journalled[table])
        left = self._journalled[table].sub(counts, fill_value=0)
        self._journalled[table] = left[left > 0]
        return new


class _Part(Source):
    """Some of a snapshot's files, and other rows in place of its journal's."""

    def __init__(self, whole: Snapshot, files: Sequence[File], rows: dict[str, pa.Table]) -> None:
        part = copy(whole)
        part.checkpoint = replace(whole.checkpoint, files=tuple(files))
        part.tail = rows
        super().__init__(part)
        self._whole = Source(whole)

    def check_names(self, table: str, where: Where) -> None:
        """Accepts any name: the rest of the run may have what these rows lack."""


def _settled_tail(snapshot: Snapshot, is_last: bool) -> dict[str, pa.Table]:
    """The journal's rows that can no longer change.

    After a crash, a step that waits for a rank is aggregated with the ranks that came. A new
    sidecar may yet hear from the others.
    """
    if snapshot.state == "crashed" and not is_last:
        return Replay(snapshot.journal.items).tables()
    return snapshot.tail


def _without(table: str, rows: pa.Table, given: Counts) -> tuple[pa.Table, Counts]:
    """The rows beyond the `given` number of each key, and the number of all `rows` by key."""
    # A log has no key and may repeat a row, so its rows are told apart by all their values.
    names = [name for name in TABLES[table].key if name in _RECORD] or rows.column_names
    columns = pd.DataFrame({name: _comparable(rows[name]) for name in names})
    keys = pd.util.hash_pandas_object(columns, index=False)
    is_new = keys.groupby(keys).cumcount() >= keys.map(given).fillna(0)
    return rows.filter(pa.array(is_new.to_numpy(), pa.bool_())), keys.value_counts()


def _comparable(column: pa.ChunkedArray) -> Any:
    """A column for pandas, in a type that does not depend on whether it holds a null."""
    if pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type):
        return column.cast(pa.int64()).fill_null(-1).to_numpy()
    return column.cast(pa.string()).fill_null("").dictionary_encode().to_pandas()
