"""Each site's verdict at its latest sound step, and its history over training."""

from dataclasses import dataclass

import numpy as np

from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Moments, attempt_and_step
from sidecar.readers._diagnosis.measures.decay import Verdict, fit_site
from sidecar.readers._diagnosis.measures.sweep import Sweep
from sidecar.readers._diagnosis.measures.trace import Curve, SiteStep, trace

_FITTED_STEPS = 120
_FITS = 6000  # for a model of very many sites, which then gets fewer steps


@dataclass(frozen=True)
class Point:
    """A site at one step of training."""

    attempt: int
    step: int
    decay: float | None
    horizon: int | None
    verdict: Verdict


@dataclass(frozen=True)
class Site:
    """A site at the latest step that can be judged, and over training."""

    model: str
    site: str
    attempt: int
    step: int
    decay: float | None
    horizon: int | None
    horizon_reached: bool
    """False where 1% was still left when the sequence ended: the true horizon is longer."""
    verdict: Verdict
    truncation: int | None
    signals: tuple[str, ...]
    reason: str | None
    """Why the verdict is unknown."""
    history: tuple[Point, ...]


@dataclass(frozen=True)
class SiteTrace:
    """A `Site`, with the curves behind it."""

    site: Site
    sweep: Sweep
    steps: list[SiteStep]
    """The fitted steps, in order of time."""
    latest: SiteStep
    """The step that `site` describes."""


def trace_sites(source: Source, sweep: Sweep) -> list[SiteTrace]:
    """Fits each site of a model at a spread of steps. Sites come in the model's order."""
    steps: dict[str, list[SiteStep]] = {site: [] for site in sweep.last}
    for site, step in trace(source, sweep, _moments_to_fit(sweep)):
        steps[site].append(step)
    return [_summarise(sweep, site, fitted) for site, fitted in steps.items()]


def _moments_to_fit(sweep: Sweep) -> Moments:
    """Evenly spaced steps, each site's last, and those around the first NaN."""
    usable = sweep.timeline.usable
    if not len(usable):
        return usable
    count = int(np.clip(_FITS // max(len(sweep.last), 1), 2, _FITTED_STEPS))
    chosen = list(usable[np.linspace(0, len(usable) - 1, count).round().astype(int)])
    chosen += [moment for moment in sweep.last.values() if moment >= 0]
    if sweep.first_nonfinite is not None:
        chosen += [sweep.first_nonfinite, *usable[usable < sweep.first_nonfinite][-1:]]
    return np.unique(chosen)


def _latest(sweep: Sweep, name: str, steps: list[SiteStep]) -> SiteStep:
    """The last conclusive step: a run may end in NaN, or on the short last batch of an epoch."""
    for step in reversed(steps):
        if step.fit.conclusive:
            return step
    if steps:
        return steps[-1]
    moment = sweep.last[name]
    if moment < 0:  # the site has routine overflows only
        moment = int(sweep.timeline.stored[-1])
    return SiteStep(moment, fit_site(name, {}), Curve.of(np.empty(0)), None, None)


def _summarise(sweep: Sweep, name: str, steps: list[SiteStep]) -> SiteTrace:
    latest = _latest(sweep, name, steps)
    fit = latest.fit
    site = Site(
        sweep.timeline.model,
        name,
        *attempt_and_step(latest.moment),
        decay=fit.decay,
        horizon=fit.horizon,
        horizon_reached=fit.reached,
        verdict=fit.verdict,
        truncation=fit.truncation,
        signals=fit.signals,
        reason=fit.unfit.value if fit.unfit else None,
        history=tuple(
            Point(
                *attempt_and_step(step.moment), step.fit.decay, step.fit.horizon, step.fit.verdict
            )
            for step in steps
        ),
    )
    return SiteTrace(site, sweep, steps, latest)
