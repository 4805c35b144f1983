"""Where, within a step that spiked, the excess gradient enters. From there it spreads back."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from sidecar.readers._data.select import select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Timeline, unpack_step
from sidecar.terms.signals import Group, group_of

_COLUMNS = ["step", "site", "signal", "sequence", "t", "l2", "worst_sample"]
_USUAL_STEPS = 5
_LEAST_RATIO = 3.0
_MATERIAL = 0.01  # of the usual peak: far down the tail, ratios are noise
_COMPARABLE = 30.0


class Excess(NamedTuple):
    """The first timestep, on the way back, at which a site's gradient is far above the usual."""

    site: str
    t: int
    sample: int | None
    l2: float
    ratio: float


def find_excess(
    source: Source,
    timeline: Timeline,
    attempt: int,
    step: int,
    rank: int,
    factor: float,
    unusual: set[tuple[int, int]],
) -> Excess | None:
    """Compares a step with the stored steps before it, except those in `unusual`."""
    stored = map(unpack_step, timeline.usable)
    earlier = [s for a, s in stored if a == attempt and s < step and (a, s) not in unusual]
    steps = [*earlier[-_USUAL_STEPS:], step]
    where = select(model=timeline.model, attempt=attempt, step=steps, rank=rank)
    rows = source.read("stats", where, _COLUMNS).to_pandas()
    rows = rows[rows["signal"].map(group_of) == Group.STATE]
    now, before = rows[rows["step"] == step], rows[rows["step"] != step]
    threshold = max(_LEAST_RATIO, math.sqrt(factor))
    found = []
    for (site, signal, _), curve in now.groupby(["site", "signal", "sequence"], sort=False):
        usual = before[(before["site"] == site) & (before["signal"] == signal)]
        reverse = source.structures.of(timeline.model, str(site)).reverse
        backward = curve.sort_values("t", ascending=reverse)
        if (excess := _first_excess(str(site), backward, usual, threshold)) is not None:
            found.append(excess)
    if not found:
        return None
    # It enters at the site nearest the loss, and reaches the others from there.
    greatest = max(each.ratio for each in found)
    found = [each for each in found if each.ratio * _COMPARABLE >= greatest]
    return next(each for each in found if each.site == found[-1].site)


def _first_excess(
    site: str, curve: pd.DataFrame, usual: pd.DataFrame, threshold: float
) -> Excess | None:
    l2 = curve["l2"].to_numpy()
    if len(usual) and usual["l2"].max() > 0:
        by_t = usual.groupby("t")["l2"].max()
        peak = by_t.max()
        expected = by_t[by_t > 0].reindex(curve["t"], fill_value=peak).to_numpy()
    else:  # with nothing to compare it with, the largest part of the curve is the excess
        peak = l2.max() / threshold**2
        expected = np.full_like(l2, peak)
    if not peak > 0:
        return None
    with np.errstate(over="ignore"):
        ratios = l2 / expected
    above = np.flatnonzero((ratios >= threshold) & (l2 >= _MATERIAL * peak))
    if not len(above):
        return None
    row = curve.iloc[above[0]]
    sample = None if pd.isna(row["worst_sample"]) else int(row["worst_sample"])
    return Excess(site, int(row["t"]), sample, float(row["l2"]), float(ratios[above[0]]))
