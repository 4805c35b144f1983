"""Each site's verdict at its latest sound step, and its history over training."""

import re
from dataclasses import dataclass, replace

import numpy as np

from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Moments, attempt_and_step
from sidecar.readers._diagnosis.measures.checked import REACH, fit_checks, fit_median
from sidecar.readers._diagnosis.measures.decay import Fit, Unfit, Verdict, fit_site, is_output
from sidecar.readers._diagnosis.measures.health_rows import HealthRows
from sidecar.readers._diagnosis.measures.shapes import Shape, module_of, read_shapes
from sidecar.readers._diagnosis.measures.sweep import Sweep
from sidecar.readers._diagnosis.measures.trace import Curve, SiteStep, trace
from sidecar.terms.health import Measured, Skipped
from sidecar.terms.signals import is_hypothetical

_FITTED_STEPS = 120
_FITS = 6000  # for a model of very many sites, which then gets fewer steps
_NEEDS_REACH = (Unfit.MIXED_LENGTHS, Unfit.EARLY_LOSS)
_LOOP = re.compile(r"(.*)\.loop\d+")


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
    """None unless it is shorter than the present window."""
    signals: tuple[str, ...]
    reason: str | None
    """Why the verdict is unknown."""
    history: tuple[Point, ...]
    timesteps: int = 0
    samples: int = 0
    """On one rank."""
    sequences: int = 0
    own_rows: bool = False
    """A sample's index is its row in a call, which the caller may have sorted or cut short."""


@dataclass(frozen=True)
class SiteTrace:
    """A `Site`, with the curves behind it."""

    site: Site
    sweep: Sweep
    steps: list[SiteStep]
    """A spread of the recorded steps, in order of time."""
    fitted: list[SiteStep]
    """The steps of `site.history`: those of `steps`, or else health checks."""
    latest: SiteStep
    """What `site` describes: one step, or the median of the last checks."""

    @property
    def carries(self) -> bool:
        """False if the site's curve says nothing of the recurrence, or a loop's says it better."""
        return self.latest.fit.unfit not in (Unfit.BYPASSED, Unfit.IN_LOOP)


@dataclass(frozen=True)
class _Judged:
    """The fits of a site, while it is being settled which of them describe it."""

    fitted: list[SiteStep]
    latest: SiteStep
    checked: list[SiteStep] | None
    """The fits of its health checks. None if they are not to be used."""
    is_custom: bool


def trace_sites(
    source: Source, sweep: Sweep, health: HealthRows, uses_checks: bool
) -> list[SiteTrace]:
    """Fits each site of a model at a spread of steps. Sites come in the model's order."""
    model = sweep.timeline.model
    steps: dict[str, list[SiteStep]] = {site: [] for site in sweep.last}
    for site, step in trace(source, sweep, _moments_to_fit(sweep)):
        steps[site].append(step)
    checked = fit_checks(health, model, list(steps) if uses_checks else [], _step_count(sweep))
    custom = {site for site, signal in sweep.elements if is_output(signal)}
    judged = {}
    for site, fitted in steps.items():
        latest = _latest(sweep, site, fitted)
        recorded = _Judged(fitted, latest, checked.get(site), site in custom)
        judged[site] = _judge(health, model, site, recorded, source.step is not None)
    shapes = read_shapes(source, model, {site: judged[site].latest.moment for site in steps})
    for site in steps:
        if _is_part_of_loop(site, judged, shapes):
            judged[site] = _withheld(judged[site], Unfit.IN_LOOP)
    return [_summarise(sweep, site, steps[site], judged[site], shapes[site]) for site in steps]


def _step_count(sweep: Sweep) -> int:
    return int(np.clip(_FITS // max(len(sweep.last), 1), 2, _FITTED_STEPS))


def _moments_to_fit(sweep: Sweep) -> Moments:
    """Evenly spaced steps, each site's last, and those around the first NaN."""
    usable = sweep.timeline.usable
    if not len(usable):
        return usable
    count = _step_count(sweep)
    chosen = list(usable[np.linspace(0, len(usable) - 1, count).round().astype(int)])
    chosen += [moment for moment in sweep.last.values() if moment >= 0]
    if sweep.first_nonfinite is not None:
        chosen += [sweep.first_nonfinite, *usable[usable < sweep.first_nonfinite][-1:]]
    return np.unique(chosen)


def _last_conclusive(steps: list[SiteStep]) -> SiteStep:
    """A run may end in NaN, or on the short last batch of an epoch."""
    return next((step for step in reversed(steps) if step.fit.conclusive), steps[-1])


def _latest(sweep: Sweep, name: str, steps: list[SiteStep]) -> SiteStep:
    """The recorded step that describes a site."""
    if steps:
        return _last_conclusive(steps)
    moment = sweep.last[name]
    if moment < 0:  # the site has routine overflows only
        moment = int(sweep.timeline.stored[-1])
    return SiteStep(moment, fit_site(name, {}), Curve.of(np.empty(0)), None, None)


def _judge(health: HealthRows, model: str, name: str, recorded: _Judged, one_step: bool) -> _Judged:
    """What the health checks make of a site. `recorded` is what its statistics alone gave."""
    latest = recorded.latest
    bypassed = health.values(model, name, "bypassed")
    if any(bypassed):
        return _withheld(recorded, Unfit.BYPASSED)
    has_reach = any(is_hypothetical(signal) for signal in latest.fit.signals)
    if latest.fit.unfit is Unfit.BYPASSED or (has_reach and latest.fit.unfit is None):
        return recorded
    if recorded.checked is None:
        return recorded
    if not recorded.checked:
        # A check leaves out the samples whose gradient is near underflow, which may be all.
        was_tried = health.checks(model, name, Measured.WINDOW)
        was_skipped = any(health.checks(model, name, reason) for reason in Skipped)
        if latest.fit.unfit in _NEEDS_REACH and was_tried and not was_skipped:
            return _withheld(recorded, Unfit.TINY_ORIGIN)
        return recorded
    median = fit_median(health.checks(model, name, REACH))
    if one_step:  # its own curve if it has one, and else that of the check before it
        median = recorded.checked[-1]
        if median.moment != latest.moment and latest.fit.unfit is None:
            return recorded
    elif median is None:
        median = _last_conclusive(recorded.checked)
    if median.fit.unfit is not None and latest.fit.unfit is None:
        return recorded
    return replace(recorded, fitted=recorded.checked, latest=median)


def _withheld(judged: _Judged, why: Unfit) -> _Judged:
    """The same site with no verdict."""
    fit = Fit(signals=judged.latest.fit.signals, unfit=why)
    latest = replace(judged.latest, fit=fit, back=Curve.of(np.empty(0)))
    return replace(judged, fitted=[latest], latest=latest)


def _is_part_of_loop(name: str, judged: dict[str, _Judged], shapes: dict[str, Shape]) -> bool:
    """Whether a module is called at each iteration of a loop that has a verdict."""
    if not judged[name].is_custom:
        return False
    for other, loop in judged.items():
        path = _LOOP.fullmatch(other)
        if path is None or loop.latest.fit.unfit is not None:
            continue
        is_around = path[1] in ("model", "(model)") or name.startswith(f"{path[1]}.")
        if is_around and shapes[other].timesteps == shapes[name].timesteps:
            return True
    return False


def _summarise(
    sweep: Sweep, name: str, steps: list[SiteStep], judged: _Judged, shape: Shape
) -> SiteTrace:
    fit = judged.latest.fit
    history = (
        Point(*attempt_and_step(step.moment), step.fit.decay, step.fit.horizon, step.fit.verdict)
        for step in judged.fitted
    )
    is_own = judged.is_custom or bool(_LOOP.fullmatch(name))
    site = Site(
        sweep.timeline.model,
        name,
        *attempt_and_step(judged.latest.moment),
        decay=fit.decay,
        horizon=fit.horizon,
        horizon_reached=fit.reached,
        verdict=fit.verdict,
        truncation=fit.truncation,
        signals=fit.signals,
        reason=fit.unfit.value if fit.unfit else None,
        history=tuple(history),
        timesteps=shape.timesteps,
        samples=shape.samples,
        sequences=shape.sequences,
        own_rows=is_own or (shape.shrinks and module_of(name) == name),
    )
    return SiteTrace(site, sweep, steps, judged.fitted, judged.latest)
