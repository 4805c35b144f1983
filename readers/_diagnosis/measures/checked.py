"""A site's curve from its health checks, for runs that did not record `reach` at every step."""

from dataclasses import replace

import numpy as np

from sidecar.readers._data.series import Floats
from sidecar.readers._diagnosis.measures.decay import Fit, fit_norms
from sidecar.readers._diagnosis.measures.health_rows import Check, HealthRows
from sidecar.readers._diagnosis.measures.norms import BackwardNorms
from sidecar.readers._diagnosis.measures.trace import Curve, SiteStep

REACH = "reach"


def fit_checks(
    health: HealthRows, model: str, sites: list[str], most: int
) -> dict[str, list[SiteStep]]:
    """Fits each site at up to `most` checks spread over training."""
    steps: dict[str, list[SiteStep]] = {site: [] for site in sites}
    each = [health.moments(model, site) for site in sites]
    every = np.unique(np.concatenate([np.empty(0, np.int64), *each]))
    if len(every):
        spread = every[np.linspace(0, len(every) - 1, most).round().astype(int)]
        chosen = np.unique(np.concatenate([spread, *(moments[-1:] for moments in each)]))
        for site, _, check in health.read(model, chosen, REACH):
            if site in steps:
                steps[site].append(_step(check.moment, _fit(check)))
    return steps


def fit_median(checks: list[Check]) -> SiteStep | None:
    """Fits the median curve of some checks, since one step's is noisy. None if none has a curve."""
    fits = {check.moment: (check, _fit(check)) for check in checks}
    sound = {moment: pair for moment, pair in fits.items() if pair[1].unfit is None}
    if not sound:
        return None
    curves = [fit.curve for _, fit in sound.values()]
    # As far as half of the checks go: beyond that, the median would be that of a few long ones.
    length = sorted(map(len, curves))[len(curves) // 2]
    with np.errstate(divide="ignore"):
        logs = np.log(_table(curves, length))
    median = np.exp(np.nanmedian(logs, axis=0))
    samples = np.nanmean(_table([check.samples for check, _ in sound.values()], length), axis=0)
    back = BackwardNorms(median, median[None], samples, cut_short=False)
    return _step(max(sound), fit_norms(back, (REACH,), is_bridged=True))


def _fit(check: Check) -> Fit:
    norms, samples = np.zeros((2, check.lags[-1] + 1))
    norms[check.lags], samples[check.lags] = check.values, check.samples
    end = int(np.flatnonzero(~np.isfinite(norms)).min(initial=len(norms)))
    back = BackwardNorms(norms[:end], norms[None, :end], samples[:end], end < len(norms))
    return fit_norms(back, (REACH,))


def _table(rows: list[Floats], length: int) -> Floats:
    """Rows cut to one length, or filled up with NaN."""
    table = np.full((len(rows), length), np.nan)
    for filled, row in zip(table, rows, strict=True):
        filled[: len(row)] = row[:length]
    return table


def _step(moment: int, fit: Fit) -> SiteStep:
    return SiteStep(moment, replace(fit, curve=np.empty(0)), Curve.of(fit.curve), None, None)
