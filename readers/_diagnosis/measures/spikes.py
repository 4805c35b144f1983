"""Steps whose gradient is far larger than that of the steps before."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sidecar.readers._data.series import Floats
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import attempt_and_step
from sidecar.readers._diagnosis.measures.sweep import Sweep, ratio

SPIKE = 10.0
_WINDOW = 10


@dataclass(frozen=True)
class Spike:
    """A step whose peak `l2` is `factor` times the usual one, and where that peak is."""

    model: str
    attempt: int
    step: int
    rank: int
    site: str
    t: int
    sample: int | None
    l2: float
    factor: float


def find_spikes(sweep: Sweep, source: Source | None = None) -> list[Spike]:
    """A model's spikes. One spreads through the sites, so each step gives only its steepest."""
    found: dict[int, Spike] = {}
    for site in sweep.last:
        if (peaks := sweep.peaks(site)) is None:
            continue
        l2, place = peaks.l2[peaks.l2 > 0], peaks.place[peaks.l2 > 0]
        factors = ratio(l2, _usual(l2, [attempt_and_step(moment)[0] for moment in place[:, 0]]))
        for span in np.flatnonzero(factors >= SPIKE):
            moment, rank, t, sample = place[span].tolist()
            if moment not in found or factors[span] > found[moment].factor:
                found[moment] = Spike(
                    sweep.timeline.model,
                    *attempt_and_step(moment),
                    rank=rank,
                    site=site,
                    t=t,
                    sample=sample if sample >= 0 else None,
                    l2=float(l2[span]),
                    factor=float(factors[span]),
                )
    return [found[moment] for moment in sorted(found)]


def _usual(l2: Floats, attempts: list[int]) -> Floats:
    """The median of the steps before. A restart may bring other weights, so it begins anew."""
    by_attempt = pd.Series(l2).groupby(np.array(attempts, np.int64))
    usual = by_attempt.transform(lambda own: own.rolling(_WINDOW, min_periods=2).median().shift())
    return np.asarray(usual, np.float64)
