"""The `metrics` table: each rank's loss and gradient norm, at every step."""

from collections.abc import Sequence

import pyarrow as pa

from sidecar.store.entries import MetricsRow
from sidecar.store.tables.table import RANK_STEP, TIME, Table, attributes, microseconds, to_table

_SCHEMA = pa.schema(
    {
        **RANK_STEP,
        "time": TIME,
        "update": pa.int64(),
        "micro": pa.int64(),
        "loss": pa.float64(),
        "grad_norm": pa.float64(),
    }
)


def _rows(rows: Sequence[MetricsRow]) -> pa.Table:
    # From lists, in which NaN is a value and None is null.
    columns = attributes(rows, *_SCHEMA.names)
    return to_table(_SCHEMA, {**columns, "time": [microseconds(row.time) for row in rows]})


METRICS = Table(
    name="metrics", schema=_SCHEMA, key=tuple(RANK_STEP), from_entries={MetricsRow: _rows}
)
