"""The `events` table: a log of what happened to the ranks and the sidecar."""

from collections.abc import Sequence

import pyarrow as pa

from sidecar.store.entries import Event
from sidecar.store.tables.table import TIME, Table, attributes, microseconds, to_table

_SCHEMA = pa.schema(
    {
        "time": TIME,
        "attempt": pa.int32(),
        "rank": pa.int32(),
        "step": pa.int64(),
        "kind": pa.string(),
        "detail": pa.string(),
    }
)


def _rows(events: Sequence[Event]) -> pa.Table:
    columns = attributes(events, "attempt", "rank", "step", "kind", "detail")
    return to_table(_SCHEMA, {**columns, "time": [microseconds(each.time) for each in events]})


EVENTS = Table(name="events", schema=_SCHEMA, from_entries={Event: _rows})
