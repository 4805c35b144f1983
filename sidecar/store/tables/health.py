"""The `health` table: what each rank's health checks measured, by site and lag."""

import pyarrow as pa

from sidecar.protocol.record import HEALTH_BY_LAG, HEALTH_OF_SITE
from sidecar.store.columns import Columns
from sidecar.store.tables.table import RANK_STEP, Table, to_table

_KEY = {**RANK_STEP, "site": pa.string(), "measure": pa.string(), "lag": pa.int32()}
_SCHEMA = pa.schema({**_KEY, "value": pa.float64(), "samples": pa.int64()})


def _rows(by_lag: Columns) -> pa.Table:
    of_site = Columns(by_lag.records, HEALTH_OF_SITE)
    no_lags = pa.nulls(len(of_site.t), pa.int32())
    tables = []
    for columns, lags in ((by_lag, by_lag.t), (of_site, no_lags)):
        keys = columns.keys(columns.block)
        values = {**keys, "measure": keys["signal"], "lag": lags, **columns.measures}
        tables.append(to_table(_SCHEMA, values))
    return pa.concat_tables(tables)


HEALTH = Table(
    name="health", schema=_SCHEMA, key=tuple(_KEY), layout=HEALTH_BY_LAG, from_records=_rows
)
