"""The `stats` table: each rank's own statistics, one row per timestep."""

import pyarrow as pa

from sidecar.store.columns import Columns
from sidecar.store.tables.table import MEASURES, RANK_STEP, TIMESTEP, Table, to_table

_SCHEMA = pa.schema(
    {
        **RANK_STEP,
        **TIMESTEP,
        **MEASURES,
        "worst_sample": pa.int64(),
        "forward_nonfinite": pa.int64(),
        "forward_sample": pa.int64(),
        "entering": pa.int64(),
    }
)


def _rows(columns: Columns) -> pa.Table:
    measures = columns.rounded(columns.measures, columns.block)
    return to_table(_SCHEMA, {**columns.keys(columns.block), "t": columns.t, **measures})


STATS = Table(name="stats", schema=_SCHEMA, key=(*RANK_STEP, *TIMESTEP), from_records=_rows)
