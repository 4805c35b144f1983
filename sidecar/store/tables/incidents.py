"""The `incidents` table: the steps at which a gradient spiked, or a value was not finite."""

from collections.abc import Sequence

import pyarrow as pa

from sidecar.store.entries import IncidentRow
from sidecar.store.tables.table import RANK_STEP, TIME, Table, attributes, microseconds, to_table

_SCHEMA = pa.schema(
    {
        **RANK_STEP,
        "time": TIME,
        "update": pa.int64(),
        "micro": pa.int64(),
        "kind": pa.string(),
        "factor": pa.float64(),
        "captured": pa.string(),
        "reason": pa.string(),
        "detail": pa.string(),
        "file": pa.string(),
    }
)


def _rows(rows: Sequence[IncidentRow]) -> pa.Table:
    columns = attributes(rows, *_SCHEMA.names)
    return to_table(_SCHEMA, {**columns, "time": [microseconds(row.time) for row in rows]})


# It has no key: a forward pass that backward never reached shares its number with the next step.
INCIDENTS = Table(name="incidents", schema=_SCHEMA, from_entries={IncidentRow: _rows})
