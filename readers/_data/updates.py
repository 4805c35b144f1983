"""A model's training on the optimizer's axis: one row for each update, over all ranks."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source

Axis = Literal["update", "step"]

_COMBINE = {
    "first_step": "min",
    "last_step": "max",
    "time": "max",
    "loss_sum": "sum",
    "losses": "sum",
    "loss_nan": "max",
    "grad_norm": "max",
    "grad_norm_nan": "max",
}


def natural_axis(source: Source, where: Where) -> Axis | None:
    """The axis on which one attempt of a model lines up with its optimizer.

    That is `update`, unless every pass was an update and `start_step` numbered them from where an
    earlier job stopped. None if no optimizer has been seen to step.
    """
    stepped = accumulates = False
    offsets: set[int] = set()
    for table in ("steps", "metrics"):
        for batch in source.scan(table, where, ["step", "update", "micro"]):
            step, update, micro = (column.to_numpy() for column in batch.drop_null().columns)
            stepped |= bool(update.any())
            accumulates |= bool(micro.any())
            offsets.update([(step - update).min(), (step - update).max()] if len(step) else [])
    if not stepped:
        return None
    # Without `metrics`, `every` may pick only first passes, so `micro` alone would not tell.
    is_shifted = len(offsets) == 1 and min(offsets) > 0
    return "step" if is_shifted and not accumulates else "update"


def first_position(source: Source, where: Where, axis: Axis) -> int:
    """Where one attempt of a model begins on an axis."""
    batches = (
        batch for table in ("steps", "metrics") for batch in source.scan(table, where, [axis])
    )
    known = (pc.min(batch[axis]).as_py() for batch in batches)
    return min((int(each) for each in known if each is not None), default=0)


def read_updates(source: Source, where: Where, axis: Axis) -> pd.DataFrame:
    """One attempt of one model, indexed by its place on the axis.

    `first_step` and `last_step` are the passes at that place, and `time` the latest one's, in Unix
    seconds. `loss` is their mean and `grad_norm` their greatest. Either may be NaN, so `has_loss`
    and `has_grad_norm` say whether there was one.
    """
    parts = [part.groupby("x").agg(_COMBINE) for part in _passes(source, where, axis)]
    if not parts:
        parts = [pd.DataFrame(columns=list(_COMBINE), dtype=np.float64)]
    sums = pd.concat(parts).groupby(level=0).agg(_COMBINE)
    updates = sums[["first_step", "last_step", "time"]].copy()
    updates["loss"] = (sums["loss_sum"] / sums["losses"]).mask(sums["loss_nan"] > 0)
    updates["has_loss"] = sums["losses"] > 0
    updates["grad_norm"] = sums["grad_norm"].mask(sums["grad_norm_nan"] > 0)
    updates["has_grad_norm"] = sums["grad_norm"].notna() | (sums["grad_norm_nan"] > 0)
    return updates


def _passes(source: Source, where: Where, axis: Axis) -> Iterator[pd.DataFrame]:
    """The rows of `steps` and `metrics`, in the columns of `_COMBINE`.

    pandas skips NaN as if it were missing, so a NaN that was recorded gets a column of its own.
    """
    for table, measured in (("steps", []), ("metrics", ["loss", "grad_norm"])):
        for batch in source.scan(table, where, ["step", "update", "time", *measured]):
            batch = batch.filter(batch["update"].is_valid())  # a long run of drops has none
            loss, has_loss = _values(batch, "loss")
            norm, has_norm = _values(batch, "grad_norm")
            yield pd.DataFrame(
                {
                    "x": batch[axis].to_numpy(),
                    "first_step": batch["step"].to_numpy(),
                    "last_step": batch["step"].to_numpy(),
                    "time": batch["time"].cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6,
                    "loss_sum": loss,
                    "losses": has_loss.astype(np.int64),
                    "loss_nan": has_loss & np.isnan(loss),
                    "grad_norm": norm,
                    "grad_norm_nan": has_norm & np.isnan(norm),
                }
            )


def _values(batch: pa.RecordBatch, column: str) -> tuple[np.ndarray, np.ndarray]:
    """A float column with NaN for null, and where it is not null. A missing one is all null."""
    if column not in batch.column_names:
        return np.full(batch.num_rows, np.nan), np.zeros(batch.num_rows, bool)
    values = batch[column]
    return values.to_numpy(zero_copy_only=False), values.is_valid().to_numpy(zero_copy_only=False)
