"""Writes and reads the Parquet files of a run's tables."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sidecar.store.entries import File
from sidecar.store.sync import sync
from sidecar.store.tables import TABLES
from sidecar.terms.errors import UsageError

Piece = tuple[str, pa.Table]
"""A table's name, and some of its rows."""

_KEYS = ("attempt", "model", "step", "rank", "site", "signal", "kind", "status")
_VALUES = ("values.list.element", "values64.list.element")
_RISING = ("step", "time", "update", "t", "lag")
# zstd levels. On the statistics table, `_TIGHT` saves a further 3% and takes four times as long.
_FASTEST, _QUICK, _TIGHT = 1, 3, 15
# Limits of a row group, which is the least that a reader must load to get one step. Rows are
# written once they reach half of either limit.
_GROUP_ROWS = 1 << 16
_GROUP_BYTES = 16 << 20


def file_name(number: int) -> str:
    """The file name that the store's checkpoint `number` uses in each table's folder."""
    return f"part-{number:06d}.parquet"


def write_files(
    pieces: Iterable[Piece],
    paths: Mapping[str, Path],
    name: str,
    even_empty: Container[str],
    compress_more: bool = False,
) -> tuple[File, ...]:
    """Writes each table's rows to its temporary path, and syncs them. `name` is the final name.

    A table with no rows gets no file, unless it is in `even_empty`.
    """
    with contextlib.ExitStack() as stack:
        drafts = {
            table: stack.enter_context(contextlib.closing(_Draft(table, path, compress_more)))
            for table, path in paths.items()
        }
        for table, piece in pieces:
            drafts[table].add(piece)
        chosen = [draft for table, draft in drafts.items() if draft.rows or table in even_empty]
        with ThreadPoolExecutor(len(drafts)) as threads:  # so that their syncs overlap
            return tuple(threads.map(lambda draft: draft.finish(name), chosen))


def read_file(path: Path, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Yields some columns, a row group at a time. Fills in those that an older format lacks."""
    try:
        # Given a path, pyarrow would take one like `lr:0.1/...` for a URI.
        with pa.OSFile(str(path)) as stream, pq.ParquetFile(stream) as file:
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group, columns, use_threads=False)
                yield TABLES[table].fill(rows, columns)
    except pa.ArrowInvalid as error:
        raise UsageError(f"{path} is damaged: {error} `sidecar verify` lists the damage") from None


def has_every_column(path: Path, table: str) -> bool:
    """False for a readable file that lacks a column which its table has in this release."""
    with contextlib.suppress(OSError, pa.ArrowInvalid), pa.OSFile(str(path)) as stream:
        return set(pq.read_schema(stream).names) >= set(TABLES[table].schema.names)
    return True


def measure(pieces: Iterable[Piece]) -> Counter[str]:
    """Estimates each table's compressed size in bytes, without footers. Nothing is written."""
    sizes: Counter[str] = Counter()
    for table, piece in pieces:
        if piece.num_rows:
            counter = pa.MockOutputStream()
            with _open(counter, table, compress_more=False) as writer:
                writer.write_table(piece)
                sizes[table] += counter.size()  # before the footer
    return sizes


def checksum(path: Path) -> tuple[int, int]:
    """A file's size and CRC-32."""
    size = crc = 0
    with path.open("rb", buffering=0) as file:
        file.seek(0)  # on macOS, /dev/fd/N shares its position with descriptor N
        while chunk := file.read(1 << 18):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return size, crc


class _Draft:
    """A Parquet file being written. A thread encodes it while the caller builds the next rows."""

    def __init__(self, table: str, path: Path, compress_more: bool) -> None:
        self.rows, self._compress_more = 0, compress_more
        self._table, self._path, self._schema = table, path, TABLES[table].schema
        self._pieces: list[pa.Table] = []
        self._steps: list[int] = []
        self._writer: pq.ParquetWriter | None = None
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def close(self) -> None:
        """Stops the thread, and abandons the file if `finish` did not complete."""
        self._thread.shutdown()
        if self._writer is not None and self._writer.is_open:
            with contextlib.suppress(OSError, pa.ArrowException):  # do not mask the first error
                self._writer.close()
            self._writer.is_open = False

    def add(self, piece: pa.Table) -> None:
        """Takes rows, and starts writing them once there are enough for a row group."""
        if not piece.num_rows:
            return
        self.rows += piece.num_rows
        self._pieces.append(piece)
        rows = pa.concat_tables(self._pieces)
        if 2 * rows.num_rows >= _GROUP_ROWS or 2 * rows.get_total_buffer_size() >= _GROUP_BYTES:
            self._wait()
            self._pieces, self._writing = [], self._thread.submit(self._write, rows)

    def finish(self, name: str) -> File:
        """Writes the remaining rows, syncs the file, and returns its entry for the checkpoint."""
        self._wait()
        if self._pieces or not self.rows:
            self._write(pa.concat_tables(self._pieces or [self._schema.empty_table()]))
        assert self._writer is not None
        self._writer.close()
        measured = self._thread.submit(checksum, self._path)
        with self._path.open("rb+") as file:
            sync(file.fileno())
        steps = min(self._steps, default=None), max(self._steps, default=None)
        return File(self._table, name, self.rows, *measured.result(), *steps)

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _write(self, rows: pa.Table) -> None:
        self._writer = self._writer or _open(self._path, self._table, self._compress_more)
        groups = max(rows.num_rows // _GROUP_ROWS, rows.nbytes // _GROUP_BYTES) + 1
        self._writer.write_table(rows, row_group_size=rows.num_rows // groups + 1)
        self._steps += [
            each for each in pc.min_max(rows["step"]).as_py().values() if each is not None
        ]


def _open(place: Path | pa.NativeFile, table: str, compress_more: bool) -> pq.ParquetWriter:
    """A writer that gives each of a table's columns the encoding that suits it."""
    schema = TABLES[table].schema
    plain = [field.name for field in schema if not pa.types.is_list(field.type)]
    floats = [field.name for field in schema if field.type == pa.float64()]
    encodings = dict.fromkeys([*floats, *_VALUES], "BYTE_STREAM_SPLIT")
    encodings |= {column: "DELTA_BINARY_PACKED" for column in plain if column in _RISING}
    has_gradients = len(plain) < len(schema)  # large, and higher levels do not shrink them
    return pq.ParquetWriter(
        place,
        schema,
        compression="zstd",
        compression_level=_FASTEST if has_gradients else _TIGHT if compress_more else _QUICK,
        use_dictionary=[column for column in plain if column not in encodings],
        column_encoding=encodings,
        # DuckDB misses the NaNs in a column that has statistics.
        write_statistics=[column for column in plain if column in _KEYS],
        write_page_checksum=True,
        write_batch_size=1 << 14,
        store_schema=False,  # Arrow's copy of the schema is redundant, and doubles a small file
    )
