"""Rows of a run, from its Parquet files and then the journal's tail, in batches of bounded size.

This walks row groups itself because pyarrow's dataset scanner reads ahead of a slow consumer
without a bound, and cannot prune by a list of steps together with name patterns.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sidecar.readers._data.select import Patterns, Where
from sidecar.readers._data.structure import Structures
from sidecar.store.schemas import SCHEMAS
from sidecar.store.snapshot import Snapshot
from sidecar.store.tables import TABLES
from sidecar.terms.errors import UsageError
from sidecar.terms.events import EventKind
from sidecar.terms.words import shortlist

Progress = Callable[[str, float], None]
"""Called with the name of a task and the fraction of it that is done."""

_BATCH_ROWS = 1 << 17
_NAMES = ("model", "site", "signal", "measure")
_NUMBERED = {"attempt": "steps", "sequence": "stats"}  # and the table that has them all


class Source:
    """Reads the tables of one snapshot of a run."""

    def __init__(
        self, snapshot: Snapshot, progress: Progress | None = None, name: str | None = None
    ) -> None:
        self.snapshot = snapshot
        self.progress: Progress = progress or (lambda task, done: None)
        self.name = name or str(snapshot.path)
        """What to call the run in a title or a message."""
        self.step: int | None = None
        """The one step that the user asked to see, if any."""
        self._within: dict[str, Where] = {}
        self._whole = self
        """The same run with nothing left out."""

    @property
    def title(self) -> str:
        """The run's name, and the step if one was chosen."""
        return self.name if self.step is None else f"{self.name} at step {self.step}"

    @cached_property
    def structures(self) -> Structures:
        """Where each site is in its model."""
        if self._whole is not self:
            return self._whole.structures
        where: Where = {"kind": Patterns("kind", (EventKind.SITES,), exact=True)}
        return Structures(self.distinct("events", "detail", where))

    def narrowed(self, where: Where, tables: Iterable[str] = SCHEMAS) -> "Source":
        """A copy in which `where` narrows every read of those of `tables` that have its columns."""
        narrow = copy(self)
        narrow._within = dict(self._within)
        for table in tables:
            applies = {name: where[name] for name in where if name in SCHEMAS[table].names}
            narrow._within[table] = self._within.get(table, {}) | applies
        return narrow

    def narrows(self, column: str) -> bool:
        """Whether `narrowed` chose among a column's values."""
        return any(column in where for where in self._within.values())

    def scan(
        self, table: str, where: Where, columns: Sequence[str] | None = None, task: str = ""
    ) -> Iterator[pa.RecordBatch]:
        """The chosen rows in stored order, in batches that are never empty.

        Names come dictionary-encoded, which is several times faster to read and to group by.
        """
        stored = SCHEMAS[table].names
        within = self._within.get(table, {})
        overridden = {column: within[column] for column in within if column in where}
        where = within | where
        if isinstance(sites := where.get("site"), Patterns) and not sites.exact:
            where["site"] = replace(sites, paths_of=self.structures.paths_of)
        wanted = list(columns or stored)
        needed = wanted + [column for column in where if column not in wanted]
        for batch in self._batches(table, where, needed, task):
            chosen = _filter(_filter(batch, where), overridden)
            if chosen.num_rows:
                yield chosen.select(wanted)

    def read(self, table: str, where: Where, columns: Sequence[str] | None = None) -> pa.Table:
        """The chosen rows as one table, with the stored types."""
        stored = SCHEMAS[table]
        schema = pa.schema([stored.field(column) for column in columns or stored.names])
        batches = [batch.cast(schema) for batch in self.scan(table, where, columns)]
        return pa.Table.from_batches(batches, schema)

    def distinct(self, table: str, column: str, where: Where | None = None) -> list[str]:
        """The values of a column, in order of first appearance."""
        found: dict[str, None] = {}
        for batch in self.scan(table, where or {}, [column]):
            found.update(dict.fromkeys(pc.unique(batch[column]).to_pylist()))
        return list(found)

    def check_names(self, table: str, where: Where) -> None:
        """Raises UsageError for a name, attempt or sequence that a run with rows does not have."""
        for column, chosen in where.items():
            if isinstance(chosen, Patterns):
                self._check_patterns(table, chosen)
            elif column in _NUMBERED and self.is_empty(_NUMBERED[column], {column: chosen}):
                known = sorted(self.distinct(_NUMBERED[column], column))
                if known:
                    raise UsageError(f"this run has no such {column}. It has {shortlist(known)}")

    def is_empty(self, table: str, where: Where) -> bool:
        """Whether the filter chooses no row."""
        return next(self.scan(table, where, ["step"]), None) is None

    def _check_patterns(self, table: str, chosen: Patterns) -> None:
        """Raises UsageError for the first pattern that chooses nothing."""
        column = chosen.column
        tables = _tables_that_list(column, table)
        for pattern in chosen.patterns:
            one: Where = {column: replace(chosen, patterns=(pattern,))}
            if not all(self.is_empty(each, one) for each in tables):
                continue
            if names := [name for each in tables for name in self.distinct(each, column)]:
                raise UsageError(f"this run has no {column} {pattern!r}. It has {shortlist(names)}")

    def _batches(
        self, table: str, where: Where, columns: list[str], task: str
    ) -> Iterator[pa.RecordBatch]:
        """The row groups that may hold chosen rows, then the journal's tail. Not yet filtered."""
        files = self._files(table, where)
        for number, path in enumerate(files):
            try:
                for done, batch in _read_file(path, where, columns, heavy=table == "tensors"):
                    if task:
                        self.progress(task, (number + done) / len(files))
                    yield TABLES[table].fill(batch, columns)
            except (OSError, pa.ArrowException) as error:
                raise UsageError(
                    f"cannot read {path}: {error}. Check the run with `sidecar verify`"
                ) from error
        for batch in self.snapshot.tail[table].select(columns).to_batches(_BATCH_ROWS):
            coded = [
                pc.dictionary_encode(batch[name]) if name in _NAMES else batch[name]
                for name in columns
            ]
            yield pa.record_batch(coded, names=columns)

    def _files(self, table: str, where: Where) -> Sequence[Path]:
        """The table's files that may hold the chosen steps."""
        steps = where.get("step")
        if steps is None or isinstance(steps, Patterns) or table == "events":
            return self.snapshot.files[table]
        if not steps.values:
            return []
        return self.snapshot.files_for(table, steps.values[0], steps.values[-1])


def _tables_that_list(column: str, table: str) -> tuple[str, ...]:
    """The tables in which to look for a name that was asked of `table`."""
    if column == "model":
        return ("steps",)  # it has dropped steps too
    if column == "site" and table == "health":
        return "health", "stats"  # a site may have no measure
    return (table,)


def _read_file(
    path: Path, where: Where, columns: list[str], heavy: bool
) -> Iterator[tuple[float, pa.RecordBatch]]:
    """Yields (fraction of the file done, batch), skipping row groups without a chosen row."""
    # Opened by us, because pyarrow would take a relative path with a colon for a URI.
    with pa.OSFile(str(path)) as stream:
        file = pq.ParquetFile(
            stream,
            read_dictionary=[name for name in _NAMES if name in columns],
            page_checksum_verification=True,
            pre_buffer=False,
        )
        leaves = {file.schema.column(i).path: i for i in range(file.metadata.num_columns)}
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            if not group.num_rows or not _may_hold(group, leaves, where):
                continue
            if heavy and where:  # the keys are small, and may spare us megabytes of gradients
                keys = file.read_row_group(index, list(where)).to_batches()
                if not any(_filter(batch, where).num_rows for batch in keys):
                    continue
            for batch in file.iter_batches(_BATCH_ROWS, [index], columns, use_threads=False):
                yield (index + 1) / file.num_row_groups, batch


def _may_hold(group: pq.RowGroupMetaData, leaves: dict[str, int], where: Where) -> bool:
    """Whether a row group's statistics allow a chosen row."""
    for column, chosen in where.items():
        known = group.column(leaves[column]).statistics if column in leaves else None
        if known is not None and known.has_min_max and not chosen.may_hold(known.min, known.max):
            return False
    return True


def _filter(batch: pa.RecordBatch, where: Where) -> pa.RecordBatch:
    keep = None
    for column, chosen in where.items():
        mask = chosen.mask(batch[column])
        keep = mask if keep is None else keep & mask
    return batch if keep is None or keep.all() else batch.filter(keep)
