"""The tables in which each row is one journal entry: `events`, `metrics` and `incidents`."""

from collections.abc import Sequence

import pyarrow as pa

from sidecar.store.entries import Event, IncidentRow, MetricsRow
from sidecar.store.tables.table import RANK_STEP, TIME, Table, attributes, to_table

_WHEN = {**RANK_STEP, "time": TIME, "update": pa.int64(), "micro": pa.int64()}


def _log(name: str, entry: type, columns: dict[str, pa.DataType], key: Sequence[str] = ()) -> Table:
    """A table whose columns are the fields of one kind of entry."""
    schema = pa.schema(columns)

    def rows(entries: Sequence[object]) -> pa.Table:
        return to_table(schema, attributes(entries, *columns))

    return Table(name=name, schema=schema, key=tuple(key), from_entries={entry: rows})


EVENTS = _log(
    "events",
    Event,
    {
        "time": TIME,
        "attempt": pa.int32(),
        "rank": pa.int32(),
        "step": pa.int64(),
        "kind": pa.string(),
        "detail": pa.string(),
    },
)
METRICS = _log(
    "metrics", MetricsRow, {**_WHEN, "loss": pa.float64(), "grad_norm": pa.float64()}, [*RANK_STEP]
)
# It has no key: a forward pass that backward never reached shares its number with the next step.
INCIDENTS = _log(
    "incidents",
    IncidentRow,
    {
        **_WHEN,
        "kind": pa.string(),
        "factor": pa.float64(),
        "captured": pa.string(),
        "reason": pa.string(),
        "detail": pa.string(),
        "file": pa.string(),
    },
)
