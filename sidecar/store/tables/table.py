"""How a table is declared, the columns that several share, and helpers that build their rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from sidecar.protocol.record import STATISTICS, Layout
from sidecar.store.columns import Columns

TIME = pa.timestamp("us", tz="UTC")
STEP = {"attempt": pa.int32(), "model": pa.string(), "step": pa.int64()}
RANK_STEP = {**STEP, "rank": pa.int32()}
TIMESTEP = {"site": pa.string(), "signal": pa.string(), "sequence": pa.int32(), "t": pa.int32()}
MEASURES = {
    "length": pa.int32(),
    "samples": pa.int64(),
    "count": pa.int64(),
    "l2": pa.float64(),
    "mean": pa.float64(),
    "std": pa.float64(),
    "abs_max": pa.float64(),
    "zeros": pa.int64(),
    "nonfinite": pa.int64(),
    "clipped": pa.int64(),
}


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table's name and columns, and the functions that make its rows from the journal."""

    name: str
    schema: pa.Schema
    """It must have a `step` column, by which files are indexed."""
    key: tuple[str, ...] = ()
    """The columns in which no two rows agree, which `sidecar verify` checks. Empty for a log."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The value of a column in the files of an older format, which lack it. Null if not given."""
    layout: Layout = STATISTICS
    """The kind of block that `from_records` and `from_sealed_steps` are given."""
    from_records: Callable[[Columns], pa.Table] | None = None
    """Makes rows from each rank's record, as soon as that is stored."""
    from_sealed_steps: Callable[[Columns], pa.Table] | None = None
    """Makes rows from whole steps, once no rank can add to them. Records are in rank order."""
    from_entries: Mapping[type, Callable[[Sequence[Any]], pa.Table]] = field(default_factory=dict)
    """Makes rows from journal entries that are not records, by their type."""

    def fill(self, rows: Any, columns: Sequence[str]) -> Any:
        """These columns of an Arrow table or batch, with the default for any that it lacks."""
        for name in columns:
            if name not in rows.schema.names:
                default = pa.scalar(self.defaults.get(name), self.schema.field(name).type)
                rows = rows.append_column(name, pa.repeat(default, rows.num_rows))
        return rows.select(columns)


def to_table(schema: pa.Schema, columns: Mapping[str, Any]) -> pa.Table:
    """A table from lists, numpy arrays or Arrow arrays.

    NaN is a value in a list, and null in a numpy array. Times are given in Unix seconds.
    """
    arrays = [_to_array(columns[column.name], column.type) for column in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def attributes(entries: Sequence[object], *names: str) -> dict[str, list[object]]:
    """One column for each named attribute of the entries."""
    return {name: [getattr(entry, name) for entry in entries] for name in names}


def _to_array(values: Any, kind: pa.DataType) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    if kind == TIME:
        values = [None if seconds is None else round(seconds * 1e6) for seconds in values]
    if not isinstance(values, np.ndarray):
        return pa.array(values, kind)
    valid = None
    family = "f" if kind == pa.float64() else "i"
    with np.errstate(invalid="ignore"):
        typed = np.ascontiguousarray(values, f"{family}{kind.byte_width}")
        if values.dtype.kind == "f":
            same = typed == values  # false for NaN, and for what the integer cannot hold
            if not same.all():
                valid = pa.py_buffer(np.packbits(same, bitorder="little"))
    return pa.Array.from_buffers(kind, len(typed), [valid, pa.py_buffer(typed)])
