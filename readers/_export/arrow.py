"""A run's tables as Arrow IPC files, a batch at a time."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from sidecar.readers._data.events import about_models
from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source
from sidecar.readers._data.staging import staged
from sidecar.store.schemas import SCHEMAS
from sidecar.terms.errors import UsageError
from sidecar.terms.words import counted, shortlist


def copy_tables(source: Source, where: Where, tables: Sequence[str], folder: Path) -> list[str]:
    """Fills a new or empty folder with a file for each table. Returns a line about each.

    No `tables` means all of them. A filter applies to the tables that have its column.
    """
    for table in tables:
        if table not in SCHEMAS:
            raise UsageError(f"there is no table {table!r}. Choose from {shortlist(SCHEMAS)}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is in the way. Remove it, or choose a new folder with -o")
    lines = []
    with staged(folder, folder=True) as draft:
        source.check_names("stats", where)
        for table in dict.fromkeys(tables or SCHEMAS):
            name = f"{table}.arrow"
            rows = _copy(source, where, table, draft / name)
            lines.append(f"Wrote {folder / name} ({counted(rows, 'row')})")
    return lines


def _copy(source: Source, where: Where, table: str, path: Path) -> int:
    """Writes one table, and returns the number of its rows."""
    schema, rows = SCHEMAS[table], 0
    applies = {column: chosen for column, chosen in where.items() if column in schema.names}
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
        for batch in source.scan(table, applies, task=f"Writing {table}"):
            chosen = about_models(batch, where) if table == "events" else batch
            writer.write_batch(chosen.cast(schema))
            rows += chosen.num_rows
    return rows
