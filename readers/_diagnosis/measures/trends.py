"""How the loss and the gradient's norm moved during training, and when training went wrong."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from sidecar.readers._data.select import select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import spread, unpack_step
from sidecar.readers._diagnosis.measures.health import read_measurements
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis

_MOST_STEPS = 500
_SOLVED, _FALLING = 0.02, 0.8

_MOST_CHECKS = 200
_NORM_STEPS = 200
_NORM_QUANTILE = 0.25  # under the median, as the norm often creeps up before it jumps
_USUAL_STEPS, _FEWEST_STEPS = 20, 5
_JUMP = 4.0  # standard deviations of the steps before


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


def loss_trend(site: SiteAnalysis) -> LossTrend | None:
    """From a site's first health check to its last. None if it is unknown, NaN or negative."""
    first_attempt, first_step = unpack_step(site.health.checked[0])
    attempt, end = unpack_step(site.health.checked[-1])
    since = first_step if attempt == first_attempt and end > first_step else 0
    half, three_quarters = (since + end) // 2, (since + 3 * end) // 4

    def mean(attempt: int, start: int, stop: int) -> float:
        steps = range(start, stop, 1 + (stop - start) // _MOST_STEPS)
        where = select(model=site.model, attempt=attempt, step=steps)
        rows = site.timeline.source.read("metrics", where, ["loss"]).drop_null()
        return float(rows["loss"].to_numpy().mean()) if len(rows) else np.nan

    means = (
        mean(first_attempt, first_step, first_step + 1),
        mean(attempt, half, three_quarters + 1),
        mean(attempt, three_quarters, end + 1),
    )
    if not (np.isfinite(means).all() and means[0] > 0 and min(means) >= 0):
        return None
    return LossTrend(*means)


class Onset(NamedTuple):
    """It went wrong after the step `first`, and by the step `last`."""

    attempt: int
    first: int
    last: int
    usual_norm: float | None
    norm_ratio: float
    """The greatest gradient norm from there on, over the usual one."""


def find_onset(source: Source, site: SiteAnalysis, measure: str, limit: float) -> Onset:
    """The health checks between which a measure passed a limit, or where the loss jumped."""
    checks = spread(site.health.checked, _MOST_CHECKS)
    found = list(read_measurements(site.timeline, checks, [measure], site.name))
    bad = [each.values.max() >= limit for each in found]
    # The split that leaves the fewest checks on the wrong side of it.
    at = min(int(np.argmin(np.cumsum([0, *(1 if each else -1 for each in bad)]))), len(found) - 1)
    attempt, last = unpack_step(found[at].attempt_step)
    earlier, first = unpack_step(found[max(at - 1, 0)].attempt_step)
    first = first if earlier == attempt else last
    steps = _metrics(source, site.model, attempt, range(max(first - _NORM_STEPS, 0), last + 1))
    before = steps["loss"].rolling(_USUAL_STEPS, min_periods=_FEWEST_STEPS)
    mean, spread_of_loss = before.mean().shift(), before.std().shift()
    from_there = steps["loss"][::-1].expanding().median()[::-1]
    has_jumped = (steps["loss"] > mean + _JUMP * spread_of_loss) & (
        from_there > mean + spread_of_loss
    )
    if has_jumped.any():
        first = last = int(steps.index[has_jumped][0]) - 1  # the update before the first bad loss
    usual = usual_norm(source, site.model, attempt, first + 1)
    highest = steps["grad_norm"][steps.index >= first].max()
    return Onset(
        attempt, first, last, usual, float(highest / usual) if usual and highest > 0 else 1.0
    )


def usual_norm(source: Source, model: str, attempt: int, step: int) -> float | None:
    """The usual gradient norm of the updates before a step, to two digits: a norm to clip at."""
    steps = _metrics(source, model, attempt, range(max(step - _NORM_STEPS, 0), step))
    # With accumulation, clipping sees the gradient after an update's last pass.
    is_last = steps["update"].diff(-1) < 0
    norms = steps["grad_norm"][is_last] if is_last.any() else steps["grad_norm"]
    norms = norms[np.isfinite(norms) & (norms > 0)]
    return float(f"{norms.quantile(_NORM_QUANTILE):.2g}") if len(norms) else None


def _metrics(source: Source, model: str, attempt: int, steps: range) -> pd.DataFrame:
    """By step, the mean over the ranks."""
    where = select(model=model, attempt=attempt, step=steps)
    rows = source.read("metrics", where, ["step", "update", "loss", "grad_norm"])
    means: pd.DataFrame = rows.to_pandas().astype(float).groupby("step").mean()
    return means
