"""Each site's verdict as it is now, and its history over training."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sidecar.readers._data.timeline import AttemptSteps, Timeline, spread, unpack_step
from sidecar.readers._diagnosis.measures.curves import (
    SiteStep,
    choose_curve,
    fit_checks,
    fit_median,
    fit_stats,
)
from sidecar.readers._diagnosis.measures.decay import Fit, NoVerdictReason, Verdict, is_output
from sidecar.readers._diagnosis.measures.health import SiteHealth, read_health
from sidecar.readers._diagnosis.measures.stats import StatsSummary
from sidecar.terms.health import Measured
from sidecar.terms.signals import Group, group_of
from sidecar.terms.sites import SiteKind, SiteStructure

_FITTED_STEPS = 120
_FITS, _STEPS_IN_RUN = 6000, 240  # many sites, or many models, get fewer steps each


@dataclass(frozen=True)
class HistoryPoint:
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
    history: tuple[HistoryPoint, ...]
    timesteps: int = 0
    samples: int = 0
    """On one rank."""
    sequences: int = 0
    own_rows: bool = False
    """A sample's index is its row in a call, which the caller may have sorted or cut short."""


class Shape(NamedTuple):
    """A site's size at one step. Each number is the greatest on any one rank."""

    timesteps: int = 0
    samples: int = 0
    sequences: int = 0
    shrinks: bool = False
    """Some timesteps had fewer samples than others."""


_NO_SHAPE = Shape()


@dataclass(frozen=True, eq=False)
class SiteAnalysis:
    """All that is known of one site: what checks and figures are given."""

    model: str
    name: str
    structure: SiteStructure
    stats: StatsSummary
    health: SiteHealth
    steps: list[SiteStep]
    """A spread of the recorded steps, in order of time."""
    history: list[SiteStep]
    """The curves over training: those of `steps`, or those of health checks."""
    latest: SiteStep
    """The curve that has the verdict: one step's, or the median of the last checks."""
    peak: float | None
    """The most that the gradient grows on its way back, over several checks if there are any."""
    shape: Shape = _NO_SHAPE

    @property
    def timeline(self) -> Timeline:
        return self.stats.timeline

    @property
    def is_fused(self) -> bool:
        return self.structure.kind is SiteKind.FUSED

    @property
    def is_custom(self) -> bool:
        """Whether it is a module or a tap whose maths we do not know."""
        return any(site == self.name and is_output(signal) for site, signal in self.stats.elements)

    @property
    def shows_recurrence(self) -> bool:
        """False if the state bypasses the site, or if a loop around it has the verdict."""
        return self.latest.fit.reason not in (NoVerdictReason.BYPASSED, NoVerdictReason.IN_LOOP)

    @property
    def last_check(self) -> int:
        """The step of its last health check, or else that of its curve."""
        checked = self.health.checked
        return unpack_step(checked[-1] if len(checked) else self.latest.attempt_step)[1]

    @cached_property
    def result(self) -> Site:
        """Its entry in `Diagnosis.sites`, before any finding withdraws its `truncation`."""
        fit, shape = self.latest.fit, self.shape
        history = (
            HistoryPoint(
                *unpack_step(step.attempt_step), step.fit.decay, step.fit.horizon, step.fit.verdict
            )
            for step in self.history
        )
        is_own = self.is_custom or self.structure.kind is SiteKind.LOOP
        return Site(
            self.model,
            self.name,
            *unpack_step(self.latest.attempt_step),
            decay=fit.decay,
            horizon=fit.horizon,
            horizon_reached=fit.reached,
            verdict=fit.verdict,
            truncation=fit.truncation,
            signals=fit.signals,
            reason=fit.reason.value if fit.reason else None,
            history=tuple(history),
            timesteps=shape.timesteps,
            samples=shape.samples,
            sequences=shape.sequences,
            own_rows=is_own or (shape.shrinks and not self.is_fused),
        )


def analyse_sites(stats: StatsSummary, models: int) -> list[SiteAnalysis]:
    """Fits each site of a model at a spread of steps. Sites come in the model's order."""
    timeline, source = stats.timeline, stats.timeline.source
    count = max(min(_FITTED_STEPS, _FITS // max(len(stats.last), 1), _STEPS_IN_RUN // models), 2)
    health = read_health(stats)
    steps = _by_site(fit_stats(stats, _steps_to_fit(stats, count)))
    # A health check pools a site's sequences, so it cannot describe a chosen one.
    wanted = set() if source.narrows("sequence") else _checks_to_fit(stats, health.values(), count)
    checks = _by_site(fit_checks(timeline, wanted))
    sites = [
        _analyse_site(stats, name, health[name], steps[name], checks[name]) for name in stats.last
    ]
    shapes = _read_shapes(timeline, {site.name: site.latest.attempt_step for site in sites})
    sites = [replace(site, shape=shapes.get(site.name, _NO_SHAPE)) for site in sites]
    loops = [site for site in sites if site.structure.kind is SiteKind.LOOP]
    return [_leave_verdict_to_loop(site, loops) for site in sites]


def _by_site(fits: Iterable[tuple[str, SiteStep]]) -> dict[str, list[SiteStep]]:
    steps = defaultdict(list)
    for site, step in fits:
        steps[site].append(step)
    return steps


def _steps_to_fit(stats: StatsSummary, count: int) -> AttemptSteps:
    """Evenly spaced steps, each site's last, and those around the first NaN."""
    usable = stats.timeline.usable
    chosen = [*spread(usable, count), *(step for step in stats.last.values() if step >= 0)]
    if stats.first_nonfinite is not None:
        chosen += [stats.first_nonfinite, *usable[usable < stats.first_nonfinite][-1:]]
    return np.unique(np.array(chosen, np.int64))


def _checks_to_fit(stats: StatsSummary, sites: Iterable[SiteHealth], count: int) -> set[int]:
    """Evenly spaced health checks, and each site's last."""
    each = [site.checked for site in sites if len(site.checked)]
    every = np.intersect1d(np.concatenate([np.empty(0, np.int64), *each]), stats.timeline.stored)
    return {*spread(every, count), *(checked[-1] for checked in each)}


def _analyse_site(
    stats: StatsSummary,
    name: str,
    health: SiteHealth,
    steps: list[SiteStep],
    checks: list[SiteStep],
) -> SiteAnalysis:
    """Chooses the curve that has a site's verdict, from its recorded steps and health checks."""
    source, model = stats.timeline.source, stats.timeline.model
    recorded = _last_conclusive(steps)
    if recorded is None:  # it has no signal that gives a curve, or only routine overflows
        last = stats.last[name] if stats.last[name] >= 0 else int(stats.timeline.stored[-1])
        recorded = SiteStep.of(last, Fit(reason=NoVerdictReason.NOT_RECORDED))
    median = fit_median(health.recent(Measured.REACH)) if checks else None
    checked = median or _last_conclusive(checks)
    if checks and len(source.steps or ()) == 1:  # an earlier check stands in only if it has to
        is_usable = checks[-1].attempt_step == recorded.attempt_step or recorded.fit.reason
        checked = checks[-1] if is_usable else None
    latest = choose_curve(recorded, checked, health)
    history = checks if latest is checked else steps if latest is recorded else [latest]
    shown = [step for step in history if source.shows(unpack_step(step.attempt_step)[1])]
    structure, peak = source.structures.of(model, name), (median or latest).fit.peak
    return SiteAnalysis(
        model, name, structure, stats, health, steps, shown or [latest], latest, peak
    )


def _last_conclusive(steps: list[SiteStep]) -> SiteStep | None:
    """The last step with a usable curve. A run may end in NaN, or on a very short sequence."""
    conclusive = [step for step in steps if step.fit.conclusive] or steps
    return conclusive[-1] if conclusive else None


def _leave_verdict_to_loop(site: SiteAnalysis, loops: list[SiteAnalysis]) -> SiteAnalysis:
    """Gives no verdict to a custom module that a loop calls: it is only part of the recurrence."""
    for loop in loops:
        owner = loop.structure.module
        is_inside = not owner or site.structure.module.startswith(f"{owner}.")
        is_alike = loop.shape.timesteps == site.shape.timesteps
        if is_inside and is_alike and loop.latest.fit.reason is None and site.is_custom:
            latest = site.latest.without_verdict(NoVerdictReason.IN_LOOP)
            return replace(site, latest=latest, history=[latest])
    return site


def _read_shapes(timeline: Timeline, attempt_steps: dict[str, int]) -> dict[str, Shape]:
    """The shape of each site, at the step that is given for it."""
    sequences: dict[str, dict[tuple[int, int], set[int]]] = defaultdict(lambda: defaultdict(set))
    sizes: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    columns = ["rank", "site", "signal", "sequence", "length", "samples"]
    for attempt_step in set(attempt_steps.values()):
        for batch in timeline.source.scan("stats", timeline.at(attempt_step), columns):
            distinct = pa.table(batch).group_by(columns, use_threads=False).aggregate([])
            for rank, site, signal, sequence, length, samples in zip(
                *distinct.to_pydict().values(), strict=True
            ):
                if attempt_steps.get(site) == attempt_step:
                    sizes[site] = max(sizes[site][0], length), max(sizes[site][1], samples)
                    is_state = group_of(signal) == Group.STATE
                    sequences[site][rank, sequence].update([samples] if is_state else [])
    return {
        site: Shape(
            *sizes[site],
            sequences=max(Counter(rank for rank, _ in samples).values()),
            shrinks=any(len(counts) > 1 for counts in samples.values()),
        )
        for site, samples in sequences.items()
    }
