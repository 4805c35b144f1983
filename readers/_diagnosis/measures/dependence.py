"""Finds inputs that the model needs, but that lie too far back for the gradient to reach.

hooks/_health/dependence.py correlates the "error", the state's gradient at the last timestep with
a loss, with the input `lag` timesteps earlier. This file pools those tests and compares them with
`reach`, the fraction of the gradient that is left at that lag. The window is the span of
timesteps that was backpropagated through. docs/findings.md states the thresholds below.
"""

from dataclasses import dataclass

import numpy as np

from sidecar.readers._data.series import Floats
from sidecar.readers._diagnosis.measures.health import Measurement, SiteHealth
from sidecar.terms.health import FEWEST_SAMPLES, Measured

OUT_OF_REACH = 1e-4
FEWEST_TESTS = 3
WEAKEST = 0.1
_BY_CHANCE = 0.01  # the significance level for a site, Bonferroni-corrected over its lags
_SAME_ERROR = 0.3
_TIMES_NEAR = 2.0


@dataclass(frozen=True)
class Dependence:
    """The error's correlation with the input at one lag, or with all from there back (a tail)."""

    measure: Measured
    lag: int
    strength: float
    """The mean correlation."""
    median: float
    z: float
    tests: int
    log_chance: float
    """An upper bound on the log p-value, under the null hypothesis of independence."""
    is_before_window: bool


@dataclass(frozen=True)
class UnreachedDependence:
    """A significant dependence at a lag where the gradient has vanished or been truncated."""

    dependence: Dependence
    reach: float | None
    """The fraction of the gradient left at that lag, or at the window's end if that is nearer."""
    near: float
    """The strongest correlation among the lags that the gradient does reach."""
    window: int


def independent_tests(site: SiteHealth, measure: Measured) -> list[Measurement]:
    """Picks health checks that share no samples, as small batches are pooled across checks."""
    batches = {check.attempt_step: check.samples[0] for check in site.recent(Measured.WINDOW)}
    tested = {check.attempt_step: check.samples[0] for check in site.recent(Measured.DEPENDENCE)}
    chosen, used = set(), 0.0
    for attempt_step in sorted(batches, reverse=True):
        if used <= 0 and attempt_step in tested:
            chosen.add(attempt_step)
            used = tested[attempt_step]
        used -= batches[attempt_step]
    return [check for check in site.recent(measure) if check.attempt_step in chosen]


def times_seen(site: SiteHealth, others: list[SiteHealth]) -> float:
    """Estimates how often recent checks saw each sample, from the site with the most repeats."""
    repeated = max(np.mean(each.values(Measured.REPEATED) or [0]) for each in others)
    return 1 + float(repeated) * max(len(site.recent(Measured.WINDOW)) - 1, 0)


def dependences(site: SiteHealth, measure: Measured, ranks: int, seen: float) -> list[Dependence]:
    """The dependence at each lag that has had enough tests. `seen` is from `times_seen`."""
    checks = independent_tests(site, measure)
    if len(checks) < FEWEST_TESTS:
        return []
    windows = {check.attempt_step: check.values[0] for check in site.recent(Measured.WINDOW)}
    values = np.full((len(checks), max(max(c.lags[-1], 0) + 1 for c in checks)), np.nan)
    samples, is_before = np.zeros((2, *values.shape))
    for k, check in enumerate(checks):
        values[k, check.lags], samples[k, check.lags] = check.values, check.samples
        is_before[k, check.lags] = check.lags >= windows[check.attempt_step]
    found = []
    for lag, column in enumerate(values.T):
        known = np.isfinite(column)
        if known.sum() >= FEWEST_TESTS:
            at = lag
            if measure is Measured.FIRST:
                at = round(site.now(Measured.LENGTH) or 1) - 1
            summary = _summary(column[known], samples[known, lag], ranks, seen)
            found.append(Dependence(measure, at, *summary, is_before[known, lag].mean() > 0.5))
    return found


def _summary(
    values: Floats, samples: Floats, ranks: int, seen: float
) -> tuple[float, float, float, int, float]:
    """The fields of a `Dependence` from `strength` to `log_chance`.

    Under independence, one process's correlation times `scale` is at worst chi-square minus 1.
    """
    distinct = samples.sum() / ranks / seen
    batch = np.maximum(np.minimum(samples / ranks, distinct), FEWEST_SAMPLES)
    scale, freedom = np.sqrt(batch * (batch - 3)), max(len(values) / seen, 1) * ranks
    excess = float((values * scale).mean())
    log_chance = 0.0
    if excess > 0:  # Chernoff's bound
        log_chance = -freedom * (excess - float(np.log1p(excess))) / 2
    mean, median = float(np.average(values, weights=scale)), float(np.median(values))
    return mean, median, excess * (freedom / 2) ** 0.5, len(values), log_chance


def find_unreached(
    site: SiteHealth, others: list[SiteHealth], ranks: int
) -> UnreachedDependence | None:
    """Finds a significant dependence that the gradient misses. `others` are the model's sites."""
    seen = times_seen(site, others)
    by_lag = dependences(site, Measured.DEPENDENCE, ranks, seen)
    if not by_lag:
        return None
    window = round(site.now(Measured.WINDOW) or 1)
    reach = _reach_by_any_path(site, others)

    def reach_at(lag: int) -> float | None:
        return float(reach[min(lag, window - 1, len(reach) - 1)]) if len(reach) else None

    def is_reached(each: Dependence) -> bool:
        share = reach_at(each.lag)
        return not each.is_before_window and (share is None or share >= OUT_OF_REACH)

    # With autocorrelated inputs, near lags explain far ones, so a far lag must beat the near ones.
    near = max((each.strength for each in by_lag if is_reached(each)), default=0.0)
    near = max(near, 0.0)
    single = by_lag + dependences(site, Measured.FIRST, ranks, seen)
    tails = dependences(site, Measured.TAIL, ranks, seen)
    # Keep only the tails in which the gradient reaches no lag.
    tails = [t for t in tails if t.is_before_window or not (reach[t.lag :] >= OUT_OF_REACH).any()]
    for candidates in (single, tails):
        found = [
            each
            for each in candidates
            if not is_reached(each)
            and each.strength >= max(near + WEAKEST, near * _TIMES_NEAR)
            and each.median >= WEAKEST / 2
            and each.log_chance <= np.log(_BY_CHANCE / len(candidates))
        ]
        if found:
            strongest = max(each.strength for each in found)
            clear = [each for each in found if each.strength >= 0.8 * strongest]
            furthest = max(clear, key=lambda each: each.lag)
            return UnreachedDependence(furthest, reach_at(furthest.lag), near, window)
    return None


def _reach_by_any_path(site: SiteHealth, others: list[SiteHealth]) -> Floats:
    """The best reach at each lag: through this site, another layer, attention or pooling."""
    reach = site.reach.copy()
    if not len(reach):
        # A custom site (no `gates` measure) falls back on its total gradient, which bounds reach.
        return site.curve(Measured.ARRIVING) if site.now(Measured.GATES) is None else reach
    ways = []
    for other in others:
        if other.now(Measured.WINDOW) != site.now(Measured.WINDOW):
            continue
        if other.reverse == site.reverse:
            ways.append(other.reach)
        elif len(other.curve(Measured.ARRIVING)) <= 1:  # its loss is at one end only
            ways.append(other.reach[: round(site.now(Measured.LENGTH) or 0)][::-1])
    likeness = site.curve(Measured.SAME_ERROR)
    ways.append(site.curve(Measured.ARRIVING)[: len(likeness)] * (likeness >= _SAME_ERROR))
    for way in ways:
        shared = min(len(way), len(reach))
        reach[:shared] = np.maximum(reach[:shared], way[:shared])
    return reach
