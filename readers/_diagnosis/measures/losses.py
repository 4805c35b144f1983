"""A model's loss and gradient norm over training, on one axis and in a bounded number of points."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from sidecar.readers._data.select import Where, integers, select
from sidecar.readers._data.series import Floats
from sidecar.readers._data.source import Source, join_batches
from sidecar.readers._data.updates import Axis, natural_axis

_POINTS = 1000
_MOST_INCIDENTS = 200
_END_SHARE = 0.05  # one batch's loss is noise, so the final loss is a mean over this share
_FIRST_POINTS = 3  # and the first over only these, as it falls quickly
_COLUMNS = ["step", "update", "micro", "loss", "grad_norm"]
_POOLING = {"x": "min", "loss": "sum", "count": "sum", "grad_norm": "max", "nonfinite": "max"}


@dataclass(frozen=True)
class LossCurve:
    """Each point pools all ranks over one or more updates, and leaves out what is not finite."""

    axis: Axis
    passes: float
    """Backward passes for each update."""
    points: pd.DataFrame
    """`attempt`, `x`, the mean `loss` of an update, the greatest `grad_norm`, and `nonfinite`."""
    incidents: list[tuple[int, int, str]]
    """The attempt, x and kind of the first ones."""
    baseline: float | None
    """The loss of the best constant prediction, for one update."""

    @property
    def kept(self) -> pd.DataFrame:
        """The job as one run: without the updates that a later attempt did again."""
        starts = self.points.groupby("attempt")["x"].min()
        restarts = starts[::-1].cummin().shift(fill_value=np.iinfo(np.int64).max)
        return self.points[self.points["x"] < self.points["attempt"].map(restarts)]

    @property
    def smoothed(self) -> Floats:
        """The loss of `kept`, as a moving mean over a twentieth of the run."""
        loss = self.kept["loss"]
        mean = loss.rolling(len(loss) // 40 * 2 + 1, center=True, min_periods=1).mean()
        return np.asarray(mean.where(loss.notna()), np.float64)

    @property
    def ends(self) -> tuple[float, float]:
        """The loss at the start and at the end. Either is NaN if a loss there was not finite."""
        loss = self.kept["loss"].to_numpy()
        count = math.ceil(len(loss) * _END_SHARE)
        return float(loss[: min(count, _FIRST_POINTS)].mean()), float(loss[-count:].mean())


def read_losses(source: Source, where: Where, baseline: float | None) -> LossCurve | None:
    """Reads the `metrics` of the one model that `where` chooses. None if it has none.

    An update's loss is the sum over its passes, as its gradient is. So a loss that was divided by
    the number of micro-batches can be compared with that of a run without accumulation.
    `baseline` is that of one pass.
    """
    where = where | select(step=source.steps)
    parts, incidents, passes = [], [], 1.0
    axis: Axis = "step"
    for attempt in sorted(map(int, source.distinct("metrics", "attempt", where))):
        own = where | select(attempt=attempt)
        axis = natural_axis(source, own) or "step"
        points, passes = _read_attempt(source, own, axis)
        parts.append(points.assign(attempt=attempt))
        rows = source.read("incidents", own, [axis, "kind"]).sort_by(axis).drop_null()
        incidents += [
            (attempt, row[axis], row["kind"]) for row in rows[:_MOST_INCIDENTS].to_pylist()
        ]
    if not parts:
        return None
    per_update = None if baseline is None else baseline * passes
    return LossCurve(axis, passes, pd.concat(parts, ignore_index=True), incidents, per_update)


def _read_attempt(source: Source, where: Where, axis: Axis) -> tuple[pd.DataFrame, float]:
    """The points of one attempt, and its passes for each update."""
    stride, sums, starts = 1, None, []
    for batch in join_batches(source.scan("metrics", where, _COLUMNS), 100_000):
        rows = _points(batch, axis)
        # Where updates begin: an unfinished last update must not lower the count of passes.
        x, first_steps = rows["x"].to_numpy(), integers(batch["step"]) - integers(batch["micro"])
        starts += [(x[at], first_steps[at]) for at in (x.argmin(), x.argmax())]
        while (max(starts)[0] - min(starts)[0]) // stride >= _POINTS:
            stride *= 2
        rows = pd.concat([sums, rows])
        sums = rows.groupby(rows["x"].to_numpy() // stride).agg(_POOLING)
    assert sums is not None
    updates, steps = np.subtract(max(starts), min(starts))
    passes = float(steps / updates) if axis == "update" and updates else 1.0
    loss = passes * sums["loss"] / sums["count"].replace(0, np.nan)
    return sums.drop(columns="count").assign(loss=loss), passes


def _points(batch: pa.RecordBatch, axis: Axis) -> pd.DataFrame:
    """Each row as a point of its own, with the columns of `_POOLING`."""
    loss, norm = (batch[name].to_numpy(zero_copy_only=False) for name in ("loss", "grad_norm"))
    is_finite = np.isfinite(loss)
    return pd.DataFrame(
        {
            "x": integers(batch[axis]),
            "loss": np.where(is_finite, loss, 0),
            "count": is_finite.astype(np.int64),
            "grad_norm": np.where(np.isfinite(norm), norm, np.nan),
            "nonfinite": ~is_finite & batch["loss"].is_valid().to_numpy(zero_copy_only=False),
        }
    )
