"""A run's tables as Arrow IPC files, a batch at a time."""

import pyarrow as pa

from sidecar.readers._data.events import about_models
from sidecar.readers._export.format import Format, Request
from sidecar.store.schemas import SCHEMAS


def _write(request: Request) -> dict[str, int]:
    """Writes TABLE.arrow for each table, and returns the rows in each file.

    A filter applies to the tables that have its column.
    """
    source, where = request.source, request.where
    written = {}
    for table in request.tables:
        schema = SCHEMAS[table]
        applies = {column: chosen for column, chosen in where.items() if column in schema.names}
        path, rows = request.folder / f"{table}.arrow", 0
        with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
            for batch in source.scan(table, applies, task=f"Writing {table}"):
                chosen = about_models(batch, where) if table == "events" else batch
                writer.write_batch(chosen.cast(schema))
                rows += chosen.num_rows
        written[path.name] = rows
    return written


FORMAT = Format(_write, item="row", copies_tables=True)
