"""Rows of a run, from its Parquet files and then the journal's tail, in batches of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidecar.readers._data.files import NAMES, FileCache, Query, Reduce, read_files
from sidecar.readers._data.select import LARGEST, Integers, Patterns, Where, filter_rows
from sidecar.readers._data.structure import Structures
from sidecar.store.schemas import SCHEMAS
from sidecar.store.snapshot import Snapshot
from sidecar.terms.errors import UsageError
from sidecar.terms.events import EventKind
from sidecar.terms.words import shortlist

Progress = Callable[[str, float], None]
"""Called with the name of a task and the fraction of it that is done."""

_BATCH_ROWS = 1 << 17
_SMALL_TABLE = 500_000  # rows. A diagnosis holds such a table in memory.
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
        self.steps: range | None = None
        """The steps that the user asked to see, if not all."""
        self._cache, self._uses_cache = FileCache(), False
        self._small_tables: dict[str, dict[str | None, pa.RecordBatch]] = {}
        """By table: all its rows under None, and each model's under its name."""
        self._within: dict[str, Where] = {}
        self._whole = self
        """The same run with nothing left out."""

    @property
    def title(self) -> str:
        """The run's name, and the steps if some were chosen."""
        steps = self.steps
        if steps is None:
            return self.name
        if len(steps) == 1:
            return f"{self.name} at step {steps[0]}"
        end = "" if steps.stop >= LARGEST else f" to {steps[-1]}"
        return f"{self.name} from step {steps.start}{end}"

    def shows(self, step: int | None) -> bool:
        """Whether a step is among those that the user asked to see."""
        return self.steps is None or step is None or step in self.steps

    def later(self, snapshot: Snapshot) -> "Source":
        """A newer snapshot of the run, whose diagnosis will not read the same files again."""
        source = Source(snapshot, self.progress, self.name)
        if snapshot.manifest.get("id") == self.snapshot.manifest.get("id"):
            source._cache = self._cache
        return source

    def cached(self) -> "Source":
        """A copy that remembers what it reads, as a diagnosis asks for the same rows often."""
        source = copy(self)
        source._uses_cache, source._small_tables = True, {}
        return source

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
        self,
        table: str,
        where: Where,
        columns: Sequence[str] | None = None,
        task: str = "",
        reduce: Reduce | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """The chosen rows in stored order, in batches that are never empty.

        Names come dictionary-encoded. With `reduce`, the batches are what it makes of the rows.
        """
        within = self._within.get(table, {})
        overridden = {column: within[column] for column in within if column in where}
        where = within | where
        if isinstance(sites := where.get("site"), Patterns) and not sites.exact:
            where["site"] = replace(sites, paths_of=self.structures.paths_of)
        wanted = list(columns or SCHEMAS[table].names)
        query = Query(table, where, tuple(dict.fromkeys([*wanted, *where])), reduce)
        may_keep = self._uses_cache and reduce is None and table != "tensors"  # its rows are large
        is_small = may_keep and self._rows[table] <= _SMALL_TABLE
        for batch in self._from_memory(query) if is_small else self._batches(query, task):
            if batch.num_rows and (chosen := filter_rows(batch, overridden)).num_rows:
                yield chosen if reduce else chosen.select(wanted)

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

    @cached_property
    def _rows(self) -> dict[str, int]:
        """The number of rows of each table."""
        rows = {table: tail.num_rows for table, tail in self.snapshot.tail.items()}
        for file in self.snapshot.checkpoint.files:
            rows[file.table] += file.rows
        return rows

    def _batches(self, query: Query, task: str = "") -> Iterator[pa.RecordBatch]:
        """The chosen rows of the files, then those of the journal's tail."""
        table, steps = query.table, query.where.get("step")
        files = self.snapshot.files_for(table)
        if isinstance(steps, Integers) and len(steps.values) and not steps.or_null:
            files = self.snapshot.files_for(table, steps.values[0], steps.values[-1])
        cache = self._cache if self._uses_cache else None
        for done, batches in enumerate(read_files(files, query, cache), 1):
            yield from batches
            if task:
                self.progress(task, done / len(files))
        for batch in self.snapshot.tail[table].select(query.columns).to_batches(_BATCH_ROWS):
            coded = [
                pc.dictionary_encode(batch[name]) if name in NAMES else batch[name]
                for name in query.columns
            ]
            yield query.apply(pa.record_batch(coded, names=query.columns))

    def _from_memory(self, query: Query) -> Iterator[pa.RecordBatch]:
        """A small table is read once and split by model, so that many models cost no more."""
        table, where = query.table, dict(query.where)
        if table not in self._small_tables:
            everything = self._batches(Query(table, {}, tuple(SCHEMAS[table].names)))
            rows = next(join_batches(everything, _SMALL_TABLE), None)
            self._small_tables[table] = {} if rows is None else {None: rows}
        parts, model = self._small_tables[table], None
        if isinstance(chosen := where.get("model"), Patterns) and len(chosen.patterns) == 1:
            if list(parts) == [None]:
                parts.update(by_model(parts[None]))
            (model,) = chosen.patterns
            del where["model"]
        if model in parts:
            yield filter_rows(parts[model].select(query.columns), where)


def join_batches(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """The same rows, joined until a batch has more than `rows`."""
    waiting: list[pa.RecordBatch] = []
    count = 0
    for batch in chain(batches, [None]):
        if batch is not None and batch.num_rows:
            waiting.append(batch)
            count += batch.num_rows
        if waiting and (batch is None or count > rows):
            yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()
            waiting, count = [], 0


def by_model(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Each model's rows of a batch."""
    names, codes = batch["model"].dictionary.to_pylist(), batch["model"].indices.to_numpy()
    ordered = batch.take(np.argsort(codes, kind="stable")) if len(names) > 1 else batch
    start = 0
    for name, count in zip(names, np.bincount(codes).tolist(), strict=False):
        if count:
            yield name, ordered.slice(start, count)
        start += count


def _tables_that_list(column: str, table: str) -> tuple[str, ...]:
    """The tables in which to look for a name that was asked of `table`."""
    if column == "model":
        return ("steps",)  # it has dropped steps too
    if column == "site" and table == "health":
        return "health", "stats"  # a site may have no measure
    return (table,)
