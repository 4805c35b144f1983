"""The `steps` table: whether each rank stored or dropped each chosen step."""

import struct
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sidecar.store.columns import Columns
from sidecar.store.entries import Dropped
from sidecar.store.tables.table import RANK_STEP, TIME, Table, attributes, to_table
from sidecar.terms.reasons import StepStatus

_SCHEMA = pa.schema(
    {
        **RANK_STEP,
        "world_size": pa.int32(),
        "time": TIME,
        "update": pa.int64(),
        "micro": pa.int64(),
        "loss_scale": pa.float64(),
        "overflow": pa.bool_(),
        "status": pa.string(),
        "reason": pa.string(),
        "approximate": pa.bool_(),
    }
)


def _stored_rows(columns: Columns) -> pa.Table:
    entries = [item.entry for item in columns.records]
    headers = [entry.record for entry in entries]
    overflow = np.zeros(len(entries), bool)
    overflow[columns.record_of_block[columns.block[columns.measures["nonfinite"] > 0]]] = True
    overflow &= np.array([header.scaler for header in headers], bool)
    scales = [struct.unpack_from("<d", item.payload)[0] for item in columns.records]
    return to_table(
        _SCHEMA,
        {
            **attributes(entries, "attempt", "rank", "world_size"),
            **attributes(headers, "model", "step", "time", "update", "micro", "approximate"),
            "loss_scale": np.array(scales, np.float64),
            "overflow": pa.array(overflow),
            "status": [StepStatus.STORED] * len(entries),
            "reason": [None] * len(entries),
        },
    )


def _dropped_rows(drops: Sequence[Dropped]) -> pa.Table:
    fields = ("attempt", "rank", "world_size", "model", "step", "update", "micro", "reason")
    ranges = to_table(
        _SCHEMA,
        {
            **attributes(drops, *fields, "time"),
            "loss_scale": [None] * len(drops),
            "overflow": [None] * len(drops),
            "status": [StepStatus.DROPPED] * len(drops),
            "approximate": [False] * len(drops),
        },
    )
    # Each range is repeated once for each of its steps.
    counts = np.array([drop.count for drop in drops], np.int64)
    strides = np.array([drop.stride for drop in drops], np.int64)
    source = np.repeat(np.arange(len(drops)), counts)
    within = np.arange(len(source)) - (counts.cumsum() - counts)[source]
    steps = np.array([drop.step for drop in drops], np.int64)[source] + within * strides[source]
    table = ranges.take(source)
    return table.set_column(table.schema.get_field_index("step"), "step", pa.array(steps))


STEPS = Table(
    name="steps",
    schema=_SCHEMA,
    key=tuple(RANK_STEP),
    defaults={"approximate": False},
    from_records=_stored_rows,
    from_entries={Dropped: _dropped_rows},
)
