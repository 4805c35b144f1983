"""Where a model's loss began, and whether it is still falling."""

from dataclasses import dataclass

import numpy as np

from sidecar.readers._data.select import Integers, select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import unpack_step

_MOST_STEPS = 500
_SOLVED, _FALLING = 0.02, 0.8


@dataclass(frozen=True)
class LossTrend:
    """Means over ranks and steps. None is negative, so their ratios have a meaning."""

    start: float
    """At the first step alone: too high a learning rate shows in the second."""
    earlier: float
    """In the third quarter of the run."""
    recent: float
    """In its last quarter."""

    @property
    def left(self) -> float:
        """The recent loss as a share of the first."""
        return self.recent / self.start

    @property
    def is_learning(self) -> bool:
        """The loss is nearly gone, or still falls quickly."""
        return self.left < _SOLVED or self.recent < _FALLING * self.earlier


def loss_trend(source: Source, model: str, first: int, last: int) -> LossTrend | None:
    """Between two steps. None if the loss is not known, not finite, or negative."""
    first_attempt, first_step = unpack_step(first)
    attempt, end = unpack_step(last)
    since = first_step if attempt == first_attempt and end > first_step else 0
    half, three_quarters = (since + end) // 2, (since + 3 * end) // 4
    means = (
        _mean(source, model, first_attempt, first_step, first_step + 1),
        _mean(source, model, attempt, half, three_quarters + 1),
        _mean(source, model, attempt, three_quarters, end + 1),
    )
    if not (np.isfinite(means).all() and means[0] > 0 and min(means) >= 0):
        return None
    return LossTrend(*means)


def _mean(source: Source, model: str, attempt: int, start: int, stop: int) -> float:
    where = select(model=model, attempt=attempt)
    where["step"] = Integers(range(start, stop, 1 + (stop - start) // _MOST_STEPS))
    losses = source.read("metrics", where, ["loss"])["loss"].drop_null().to_numpy()
    return float(losses.mean(dtype=np.float64)) if len(losses) else np.nan
