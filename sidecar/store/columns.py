"""The blocks of many records as whole columns, so that no Python runs per row."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sidecar.protocol.record import Layout, Values
from sidecar.store.entries import Bytes, RecordItem

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_ROUNDED = {"l2", "mean", "std", "abs_max", "rank_l2_min", "rank_l2_max"}


class Columns:
    """The rows of one kind that are present in some records, in the order of their blocks.

    `blocks` and `record_of_block` have one item for each block. `block`, `t` and each of
    `measures` have one for each row.
    """

    def __init__(self, records: Sequence[RecordItem], layout: Layout) -> None:
        self.records = records
        per_record = [item.entry.record.blocks_of(layout) for item in records]
        self.blocks = [block for blocks in per_record for block in blocks]
        counts = np.array([len(blocks) for blocks in per_record], np.int64)
        self.record_of_block: Ints = np.repeat(np.arange(len(records)), counts)
        rows = np.array([block.rows for block in self.blocks], np.int64)
        first = np.array([block.first for block in self.blocks], np.int64)
        self.block: Ints = np.repeat(np.arange(len(rows)), rows)
        self.t: Ints = np.arange(len(self.block)) + np.repeat(first - rows.cumsum() + rows, rows)

        values = self._read(len(layout.columns))
        present = values[layout.columns.index("samples")] > 0
        if not present.all():
            values = values.compress(present, axis=1)
            self.block, self.t = self.block[present], self.t[present]
        self.measures: dict[str, Floats] = dict(zip(layout.columns, values, strict=True))

    def of_records(self, field: str) -> Ints:
        """A field of each block's journal entry, such as its rank."""
        values = np.array([getattr(item.entry, field) for item in self.records], np.int64)
        return values[self.record_of_block]

    def keys(self, block: Ints) -> dict[str, Any]:
        """The columns that are the same throughout a block, for rows from these blocks."""
        headers = [item.entry.record for item in self.records]
        models = pa.array([header.model for header in headers], pa.string())
        steps = np.array([header.step for header in headers], np.int64)
        per_block: dict[str, NDArray[Any]] = {
            "attempt": self.of_records("attempt").astype(np.int32),
            "step": steps[self.record_of_block],
            "rank": self.of_records("rank").astype(np.int32),
            "sequence": np.array([each.sequence for each in self.blocks], np.int32),
            "length": np.array([each.length for each in self.blocks], np.int32),
        }
        return {
            **{name: values[block] for name, values in per_block.items()},
            "model": models.take(self.record_of_block).take(block),
            "site": pa.array([each.site for each in self.blocks], pa.string()).take(block),
            "signal": pa.array([each.signal for each in self.blocks], pa.string()).take(block),
        }

    def rounded(self, measures: Mapping[str, Floats], block: Ints) -> dict[str, Floats]:
        """The statistics of rows from these blocks, less the bits that are rounding noise.

        Those bits would be a third of a run, as nothing compresses them. The range stays float64's.
        """
        is_single = np.array([each.is_single for each in self.blocks], bool)[block]
        kept = dict(measures)
        for name in _ROUNDED.intersection(measures) if is_single.any() else ():
            fraction, exponent = np.frexp(measures[name])
            with np.errstate(all="ignore"):
                rounded = np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
            kept[name] = np.where(is_single, rounded, measures[name])
        return kept

    def _read(self, width: int) -> Floats:
        """Every row of every block, as `[columns, rows]`."""
        values, end = np.empty((width, len(self.t))), 0
        for block, record in zip(self.blocks, self.record_of_block.tolist(), strict=True):
            start, end = end, end + block.rows
            payload, shape = self.records[record].payload, (width, block.rows)
            values[:, start:end] = np.ndarray(shape, "<f8", payload, block.offset, order="F")
        return values


def read_values(values: Values, payload: Bytes) -> NDArray[Any]:
    """A block's gradients as `[rows, elements]`, without a copy."""
    flat = np.frombuffer(payload, values.wire, prod(values.shape), values.offset)
    return flat.reshape(values.shape[0], prod(values.shape[1:]))
