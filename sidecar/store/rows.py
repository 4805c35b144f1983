"""Journal entries as rows of `stats`, `steps` and `events`."""

import struct
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sidecar.store.columns import Columns, to_table
from sidecar.store.entries import Dropped, Event
from sidecar.terms.reasons import StepStatus


def stats_table(columns: Columns) -> pa.Table:
    return to_table("stats", {**columns.keys(columns.block), "t": columns.t, **columns.measures})


def stored_steps(columns: Columns) -> pa.Table:
    entries = [held.entry for held in columns.records]
    headers = [entry.record for entry in entries]
    overflow = np.zeros(len(entries), bool)
    overflow[columns.record_of_block[columns.block[columns.measures["nonfinite"] > 0]]] = True
    overflow &= np.array([header.scaler for header in headers], bool)
    scales = [struct.unpack_from("<d", held.payload)[0] for held in columns.records]
    return to_table(
        "steps",
        {
            **_fields(entries, "attempt", "rank", "world_size"),
            **_fields(headers, "model", "step", "update", "micro"),
            "time": [_microseconds(header.time) for header in headers],
            "loss_scale": np.array(scales, np.float64),
            "overflow": pa.array(overflow),
            "status": [StepStatus.STORED] * len(entries),
            "reason": [None] * len(entries),
        },
    )


def dropped_steps(drops: Sequence[Dropped]) -> pa.Table:
    fields = ("attempt", "rank", "world_size", "model", "step", "update", "micro", "reason")
    ranges = to_table(
        "steps",
        {
            **_fields(drops, *fields),
            "time": [_microseconds(drop.time) for drop in drops],
            "loss_scale": [None] * len(drops),
            "overflow": [None] * len(drops),
            "status": [StepStatus.DROPPED] * len(drops),
        },
    )
    counts = np.array([drop.count for drop in drops], np.int64)
    strides = np.array([drop.stride for drop in drops], np.int64)
    source = np.repeat(np.arange(len(drops)), counts)
    within = np.arange(len(source)) - (counts.cumsum() - counts)[source]
    steps = np.array([drop.step for drop in drops], np.int64)[source] + within * strides[source]
    table = ranges.take(source)
    return table.set_column(table.schema.get_field_index("step"), "step", pa.array(steps))


def events_table(events: Sequence[Event]) -> pa.Table:
    fields = _fields(events, "attempt", "rank", "step", "kind", "detail")
    return to_table("events", {**fields, "time": [_microseconds(each.time) for each in events]})


def _fields(entries: Sequence[object], *names: str) -> dict[str, list[object]]:
    return {name: [getattr(entry, name) for entry in entries] for name in names}


def _microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)
