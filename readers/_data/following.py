"""Follows a live run: takes snapshots until it ends, and finds the rows that each one adds."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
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
from sidecar.store.snapshot import Snapshot, open_snapshot
from sidecar.store.tables import TABLES
from sidecar.terms.errors import UsageError

PATIENCE = 20.0
"""Seconds to wait for a new sidecar after a crash. Ranks and `sidecar run` start one at once."""

_REST_FACTOR = 3  # training may share this machine, so most of the time is spent resting

Counts: TypeAlias = "pd.Series[Any]"
"""A number of rows for each key, which is known by its 64-bit hash."""

# The rows that agree in these columns are stored together, so one key can stand for them all.
_RECORD = ("attempt", "model", "step", "rank")


def snapshots(first: Snapshot, interval: float, patience: float) -> Iterator[tuple[Snapshot, bool]]:
    """Yields (snapshot, whether it is the last): `first`, and then one for each change.

    The last is of a finished run, or of one that has had no sidecar for `patience` seconds.
    """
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


def increments(looks: Iterable[tuple[Snapshot, bool]]) -> Iterator[tuple[Snapshot, Source]]:
    """Yields each snapshot that has new rows, with a `Source` of only those rows.

    Files never change, and a run only gains them. But a row is seen first in the journal and later
    again in a file, perhaps in another order. So the journal's rows are remembered by their keys,
    and forgotten once they have turned up in a file.
    """
    seen_files: set[File] = set()
    # By table: the rows that were yielded from the journal, and are in no file yet.
    given = dict.fromkeys(SCHEMAS, pd.Series(index=np.empty(0, np.uint64), dtype="int64"))
    for snapshot, is_last in looks:
        whole_files: list[File] = []
        rows = {table: [schema.empty_table()] for table, schema in SCHEMAS.items()}
        for file in snapshot.checkpoint.files:
            if file in seen_files or not file.rows:
                continue
            seen_files.add(file)
            table = file.table
            if len(given[table]):
                stored = _Part(snapshot, [file], {table: SCHEMAS[table].empty_table()})
                new, counts = _without(table, stored.read(table, {}), given[table])
                left = given[table].sub(counts, fill_value=0)
                given[table] = left[left > 0]
                rows[table].append(new)
            else:
                whole_files.append(file)  # read only when asked for: it may be large
        for table, tail in _settled_tail(snapshot, is_last).items():
            new, counts = _without(table, tail, given[table])
            given[table] = pd.concat([given[table], counts]).groupby(level=0).max()
            rows[table].append(new)
        joined = {table: pa.concat_tables(parts) for table, parts in rows.items()}
        if whole_files or any(table.num_rows for table in joined.values()):
            yield snapshot, _Part(snapshot, whole_files, joined)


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
