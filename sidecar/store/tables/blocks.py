"""The tables that copy the rows of a record's blocks.

`stats` has each rank's own statistics, by timestep. `health` has what its health checks measured,
by site and lag. `batches` has the dataset index of each sample, where that is certain.
"""

import pyarrow as pa

from sidecar.protocol.record import BATCH, HEALTH_BY_LAG, HEALTH_OF_SITE
from sidecar.store.columns import Columns
from sidecar.store.tables.table import MEASURES, RANK_STEP, TIMESTEP, Table, to_table


def _stats_rows(columns: Columns) -> pa.Table:
    measures = columns.rounded(columns.measures, columns.block)
    return to_table(STATS.schema, {**columns.keys(columns.block), "t": columns.t, **measures})


def _health_rows(by_lag: Columns) -> pa.Table:
    of_site = Columns(by_lag.records, HEALTH_OF_SITE)
    no_lags = pa.nulls(len(of_site.t), pa.int32())
    tables = []
    for columns, lags in ((by_lag, by_lag.t), (of_site, no_lags)):
        keys = columns.keys(columns.block)
        values = {**keys, "measure": keys["signal"], "lag": lags, **columns.measures}
        tables.append(to_table(HEALTH.schema, values))
    return pa.concat_tables(tables)


def _batches_rows(columns: Columns) -> pa.Table:
    values = {**columns.keys(columns.block), "sample": columns.t, **columns.measures}
    return to_table(BATCHES.schema, values)


_INTEGERS = ("worst_sample", "forward_nonfinite", "forward_sample", "entering")
STATS = Table(
    name="stats",
    schema=pa.schema({**RANK_STEP, **TIMESTEP, **MEASURES, **dict.fromkeys(_INTEGERS, pa.int64())}),
    key=(*RANK_STEP, *TIMESTEP),
    from_records=_stats_rows,
)

_HEALTH_KEY = {**RANK_STEP, "site": pa.string(), "measure": pa.string(), "lag": pa.int32()}
HEALTH = Table(
    name="health",
    schema=pa.schema({**_HEALTH_KEY, "value": pa.float64(), "samples": pa.int64()}),
    key=tuple(_HEALTH_KEY),
    layout=HEALTH_BY_LAG,
    from_records=_health_rows,
)

BATCHES = Table(
    name="batches",
    schema=pa.schema({**RANK_STEP, "sample": pa.int32(), "dataset_index": pa.int64()}),
    key=(*RANK_STEP, "sample"),
    layout=BATCH,
    from_records=_batches_rows,
)
