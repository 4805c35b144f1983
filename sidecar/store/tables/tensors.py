"""The `tensors` table: full gradients, one row per timestep, with the samples present at it."""

from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sidecar.protocol.record import Values
from sidecar.store.columns import Columns, Ints, read_values
from sidecar.store.entries import Bytes
from sidecar.store.tables.table import RANK_STEP, TIMESTEP, Table, to_table

_SCHEMA = pa.schema(
    {
        **RANK_STEP,
        **TIMESTEP,
        "length": pa.int32(),
        "batch": pa.int64(),
        "dtype": pa.string(),
        "shape": pa.list_(pa.int64()),
        "sample_index": pa.list_(pa.int64()),
        "values": pa.list_(pa.float32()),
        "values64": pa.list_(pa.float64()),
    }
)
_COLUMN_OF_WIRE = {"float32": "values", "float64": "values64"}


def _rows(columns: Columns) -> pa.Table:
    chosen = [index for index, block in enumerate(columns.blocks) if block.values is not None]
    if not chosen:
        return _SCHEMA.empty_table()
    bounds = np.searchsorted(columns.block, np.arange(len(columns.blocks) + 1))
    keys = columns.keys(columns.block)
    tables = []
    for index in chosen:
        block, span = columns.blocks[index], slice(bounds[index], bounds[index + 1])
        t = columns.t[span]
        if block.values is None or not len(t):
            continue
        payload = columns.records[columns.record_of_block[index]].payload
        own = _block_columns(block.values, payload, t - block.first)
        shared = {name: column[span] for name, column in keys.items()}
        tables.append(to_table(_SCHEMA, {**shared, "t": t, **own}))
    return pa.concat_tables([_SCHEMA.empty_table(), *tables])


def _block_columns(values: Values, payload: Bytes, rows: Ints) -> dict[str, Any]:
    """The columns that come from one block's tensor, without a copy if all of it is present."""
    count = len(rows)
    data = read_values(values, payload)
    if count < len(data):
        data = data[rows]
    shapes = np.tile(np.array(values.shape[1:], np.int64), (count, 1))
    columns: dict[str, Any] = {
        name: pa.nulls(count, _SCHEMA.field(name).type)
        for name in ("batch", "sample_index", "values", "values64")
    }
    if values.mask_offset is not None:
        steps, batch = values.shape[:2]
        mask = np.frombuffer(payload, np.uint8, steps * batch, values.mask_offset)
        present = mask.reshape(steps, batch)[rows] != 0
        if not present.all():
            data = data.reshape(count, batch, prod(values.shape[2:]))[present]
        shapes[:, 0] = present.sum(axis=1)
        columns["batch"] = np.full(count, batch)
        columns["sample_index"] = _lists(present.nonzero()[1], shapes[:, 0])
    columns["dtype"] = pa.repeat(pa.scalar(values.dtype, pa.string()), count)
    columns["shape"] = _lists(shapes, np.full(count, shapes.shape[1]))
    columns[_COLUMN_OF_WIRE[values.wire]] = _lists(data, shapes.prod(axis=1))
    return columns


def _lists(values: NDArray[Any], lengths: Ints) -> pa.Array:
    """An Arrow array of lists with these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return pa.ListArray.from_arrays(pa.array(offsets), pa.array(values.ravel()))


TENSORS = Table(name="tensors", schema=_SCHEMA, key=(*RANK_STEP, *TIMESTEP), from_records=_rows)
