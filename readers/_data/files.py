"""Reads a run's Parquet files a row group at a time, and caches what a diagnosis has read.

This walks row groups itself because pyarrow's dataset scanner reads ahead of a slow consumer
without a bound, and cannot prune by a list of steps together with name patterns.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sidecar.readers._data.select import Integers, Where, filter_rows
from sidecar.store.tables import TABLES
from sidecar.terms.errors import UsageError

NAMES = ("model", "site", "signal", "measure")
"""The columns that are read dictionary-encoded, which is several times faster."""
_CACHE_BYTES = 200 << 20
_THREADS = 2  # training may share this machine
_ENTRY_BYTES = 2000  # what even an empty batch takes

Reduce = Callable[[pa.RecordBatch], pa.RecordBatch]
"""Turns rows into fewer rows. It must keep the `model` column."""


class Query(NamedTuple):
    """What to read of a table. `columns` include those of `where`."""

    table: str
    where: Where
    columns: tuple[str, ...]
    reduce: Reduce | None = None

    def apply(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The chosen rows of a batch, reduced."""
        batch = filter_rows(batch, self.where)
        return self.reduce(batch) if self.reduce and batch.num_rows else batch


class FileCache:
    """An LRU cache of query results. Files never change, so it stays valid as a live run grows."""

    def __init__(self) -> None:
        self._results: OrderedDict[Hashable, list[pa.RecordBatch]] = OrderedDict()
        self._bytes, self._lock = 0, Lock()
        self.ranges: dict[Path, list[dict[str, Any]]] = {}
        """By file, row group and column: the least and the greatest value."""

    def get(self, key: Hashable, read: Callable[[], list[pa.RecordBatch]]) -> list[pa.RecordBatch]:
        """Returns the cached result for `key`, calling `read` if there is none."""
        known = self._results.get(key)
        result = read() if known is None else known
        with self._lock:
            self._bytes += 0 if key in self._results else _size(result)
            self._results[key] = result
            self._results.move_to_end(key)
            while self._bytes > _CACHE_BYTES:
                self._bytes -= _size(self._results.popitem(last=False)[1])
        return result


def _size(batches: list[pa.RecordBatch]) -> int:
    return _ENTRY_BYTES + sum(int(batch.get_total_buffer_size()) for batch in batches)


def read_files(
    paths: list[Path], query: Query, cache: FileCache | None
) -> Iterator[Iterable[pa.RecordBatch]]:
    """Yields each file's matching rows. Prefetches in threads if `query.reduce` keeps them few."""
    files = [_read_file(path, query, cache) for path in paths]
    if query.reduce is None:
        yield from files
        return
    with ThreadPoolExecutor(_THREADS) as threads:
        for start in range(0, len(files), 4 * _THREADS):
            yield from threads.map(list, files[start : start + 4 * _THREADS])


def _read_file(path: Path, query: Query, cache: FileCache | None) -> Iterator[pa.RecordBatch]:
    """The chosen rows of a file. Row groups that can hold none of them are not read."""
    file = _LazyFile(path, query.columns)
    try:
        ranges = cache.ranges if cache else {}
        if path not in ranges:
            ranges[path] = file.ranges()
        for index, known in enumerate(ranges[path]):
            if not all(
                c.may_hold(*known[name]) for name, c in query.where.items() if name in known
            ):
                continue
            if cache is None:
                yield from file.read(index, query)
                continue
            # For more cache hits, the key omits the model, and any steps outside this row group.
            shared = {name: chosen for name, chosen in query.where.items() if name != "model"}
            if isinstance(steps := shared.get("step"), Integers) and "step" in known:
                shared["step"] = steps.between(*known["step"])
            key = path, index, repr(shared), query.columns, query.reduce
            model = {name: query.where[name] for name in query.where.keys() - shared.keys()}
            for batch in cache.get(key, partial(file.read, index, query._replace(where=shared))):
                yield filter_rows(batch, model) if batch.num_rows else batch
    except (OSError, pa.ArrowException) as error:
        raise UsageError(
            f"cannot read {path}: {error}. Check the run with `sidecar verify`"
        ) from error
    finally:
        file.close()


class _LazyFile:
    """A Parquet file that is opened when it is first needed."""

    def __init__(self, path: Path, columns: tuple[str, ...]) -> None:
        self._path, self._names = path, [name for name in NAMES if name in columns]
        self._opened: Any = None

    @property
    def _file(self) -> Any:
        if self._opened is None:
            self._opened = pq.ParquetFile(
                pa.OSFile(str(self._path)),  # pyarrow would take a path with a colon for a URI
                read_dictionary=self._names,
                page_checksum_verification=True,
                pre_buffer=False,
            )
        return self._opened

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close(force=True)

    def ranges(self) -> list[dict[str, Any]]:
        """The least and the greatest attempt, model, step and rank of each row group."""
        metadata = self._file.metadata
        keys = {
            name: index
            for index, name in enumerate(metadata.schema.names)
            if name in ("attempt", "model", "step", "rank")
        }
        found = []
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            known = {name: group.column(index).statistics for name, index in keys.items()}
            found.append({n: (s.min, s.max) for n, s in known.items() if s and s.has_min_max})
        return found

    def read(self, index: int, query: Query) -> list[pa.RecordBatch]:
        """The chosen rows of one row group."""
        if query.table == "tensors" and query.where:  # check for a match before loading gradients
            keys = self._batches(index, query.table, list(query.where))
            if not any(filter_rows(batch, query.where).num_rows for batch in keys):
                return []
        return list(map(query.apply, self._batches(index, query.table, list(query.columns))))

    def _batches(self, index: int, table: str, columns: list[str]) -> list[pa.RecordBatch]:
        rows = self._file.read_row_group(index, columns, use_threads=False)
        batches: list[pa.RecordBatch] = TABLES[table].fill(rows, columns).to_batches()
        return [batch for batch in batches if batch.num_rows]
