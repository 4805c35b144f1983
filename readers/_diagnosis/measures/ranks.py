"""Ranks whose gradients differ in size from the others' for most of a run."""

from dataclasses import dataclass

import numpy as np

from sidecar.readers._data.series import Floats
from sidecar.readers._diagnosis.measures.stats import StatsSummary, ratio

ODD_RANK = 3.0


@dataclass(frozen=True)
class OddRank:
    """A rank whose peak gradient norm at a site is typically `factor` times the median rank's."""

    model: str
    site: str
    rank: int
    factor: float


def find_odd_ranks(stats: StatsSummary) -> list[OddRank]:
    """Ranks that differ from the others for most of the run, each at the site where it is worst."""
    found: dict[int, OddRank] = {}
    for site in stats.last:
        if (peaks := stats.peaks(site)) is None or len(peaks.by_rank) < 2:
            continue
        for rank, factor in _against_the_others(peaks.by_rank).items():
            odd = OddRank(stats.timeline.model, site, rank, factor)
            if _gap(odd) >= np.log(ODD_RANK):
                found[rank] = max(found.get(rank, odd), odd, key=_gap)
    return sorted(found.values(), key=_gap, reverse=True)


def _gap(odd: OddRank) -> float:
    """How far a rank is from the others, in either direction, on a log scale."""
    return float(abs(np.log(odd.factor))) if odd.factor else np.inf


def _against_the_others(by_rank: Floats) -> dict[int, float]:
    """Each rank's typical peak, as a multiple of the median rank's. See `Peaks.by_rank`."""
    present, flowing = by_rank >= 0, by_rank > 0
    shared = (present.sum(axis=0) >= 2) & flowing.any(axis=0)
    if not shared.any():
        return {}
    peaks = np.where(present, by_rank, np.nan)[:, shared]
    # The lower median is one rank's own value, so that of two ranks the greater is the odd one.
    usual = _lower_median(np.where(peaks > 0, peaks, np.nan))
    factors = _lower_median(ratio(peaks, usual).T)
    return {rank: float(factor) for rank, factor in enumerate(factors) if factor >= 0}


def _lower_median(columns: Floats) -> Floats:
    """The lower median of each column, ignoring NaNs. np.nanquantile would loop in Python."""
    middle = np.maximum(np.count_nonzero(~np.isnan(columns), axis=0) - 1, 0) // 2
    return np.take_along_axis(np.sort(columns, axis=0), middle[None], axis=0).ravel()
