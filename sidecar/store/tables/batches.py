"""The `batches` table: the dataset index of each sample of a stored step, where that is certain."""

import pyarrow as pa

from sidecar.protocol.record import BATCH
from sidecar.store.columns import Columns
from sidecar.store.tables.table import RANK_STEP, Table, to_table

_KEY = {**RANK_STEP, "sample": pa.int32()}
_SCHEMA = pa.schema({**_KEY, "dataset_index": pa.int64()})


def _rows(columns: Columns) -> pa.Table:
    values = {**columns.keys(columns.block), "sample": columns.t, **columns.measures}
    return to_table(_SCHEMA, values)


BATCHES = Table(name="batches", schema=_SCHEMA, key=tuple(_KEY), layout=BATCH, from_records=_rows)
