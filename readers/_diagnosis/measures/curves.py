"""A site's curve of gradient against lag, from `stats` or from health checks, and which to use."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from sidecar.readers._data.select import select
from sidecar.readers._data.series import Floats, Series, read_series
from sidecar.readers._data.timeline import AttemptSteps, Timeline, unpack_step
from sidecar.readers._diagnosis.measures.decay import Fit, NoVerdictReason, fit_norms, fit_site
from sidecar.readers._diagnosis.measures.health import Measurement, SiteHealth, read_measurements
from sidecar.readers._diagnosis.measures.norms import NormsByLag
from sidecar.readers._diagnosis.measures.stats import StatsSummary
from sidecar.terms.health import Measured, Skipped
from sidecar.terms.signals import Group, group_of, is_hypothetical

_NEEDS_REACH = (NoVerdictReason.MIXED_LENGTHS, NoVerdictReason.EARLY_LOSS)
POINTS = 256


@dataclass(frozen=True)
class Curve:
    """Values by timestep, binned for drawing.

    Point `i` is the greatest of `stride` timesteps from `i * stride` on. NaN is an absent
    timestep, and inf one that is not finite.
    """

    values: Floats
    stride: int

    @staticmethod
    def of(values: Floats) -> "Curve":
        """Bins the values into at most `POINTS` points."""
        stride = 1
        while len(values) > POINTS * stride:
            stride *= 2  # powers of two nest, so that curves of any lengths can share a grid
        return Curve(values, 1).coarsened(stride)

    def coarsened(self, stride: int) -> "Curve":
        """The same curve in wider bins."""
        starts = np.arange(0, len(self.values), stride // self.stride)
        return Curve(np.fmax.reduceat(self.values, starts), stride)

    @property
    def t(self) -> Floats:
        """The first timestep of each point."""
        return np.arange(len(self.values), dtype=np.float64) * self.stride


@dataclass(frozen=True)
class SiteStep:
    """A site at one step."""

    attempt_step: int
    fit: Fit
    back: Curve
    """The fitted curve, by lag."""
    state: Curve | None = None
    """The norm of the job's whole state gradient, by timestep."""
    norm: float | None = None
    """The same norm over all timesteps."""

    @staticmethod
    def of(attempt_step: int, fit: Fit) -> "SiteStep":
        """Keeps only a binned copy of the fit's curve."""
        return SiteStep(attempt_step, replace(fit, curve=np.empty(0)), Curve.of(fit.curve))

    def without_verdict(self, reason: NoVerdictReason) -> "SiteStep":
        return SiteStep.of(self.attempt_step, Fit(signals=self.fit.signals, reason=reason))


def choose_curve(recorded: SiteStep, checked: SiteStep | None, health: SiteHealth) -> SiteStep:
    """The curve that describes a site: the one from `stats`, or the one from health checks.

    The best is a recorded `reach` or `influence`, then the checks' reach, and then the plain state
    gradient. The best that has a verdict is used.
    """
    if any(health.values("bypassed")) or recorded.fit.reason is NoVerdictReason.BYPASSED:
        return recorded.without_verdict(NoVerdictReason.BYPASSED)
    if checked is None:
        # A check leaves out the samples whose gradient is near underflow, which may be all.
        was_run = health.recent(Measured.WINDOW) and not any(map(health.recent, Skipped))
        if recorded.fit.reason in _NEEDS_REACH and was_run and not health.recent(Measured.REACH):
            return recorded.without_verdict(NoVerdictReason.TINY_ORIGIN)
        return recorded
    has_reach = any(map(is_hypothetical, recorded.fit.signals))
    best_first = (recorded, checked) if has_reach else (checked, recorded)
    return next((each for each in best_first if each.fit.reason is None), checked)


def fit_stats(stats: StatsSummary, attempt_steps: AttemptSteps) -> Iterator[tuple[str, SiteStep]]:
    """Yields (site, its fit at a recorded step), in order of time."""
    source, model = stats.timeline.source, stats.timeline.model
    where = select(model=model, signal=[Group.STATE, Group.REACH, Group.INFLUENCE])
    found = read_series(source, where, attempt_steps, stats.rows_per_step, "Fitting decays")
    for attempt_step, site, signals in found:
        fit = fit_site(signals, source.structures.of(model, site).reverse)
        step = SiteStep.of(attempt_step, fit)
        if parts := [series for name, series in signals.items() if group_of(name) == Group.STATE]:
            world_size = stats.timeline.world_sizes.get(unpack_step(attempt_step)[0], 1)
            norms = norm_by_timestep(Series.join(parts)) / world_size
            norm = float(np.hypot.reduce(norms[~np.isnan(norms)]))
            step = replace(step, state=Curve.of(norms), norm=norm)
        yield site, step


def fit_checks(timeline: Timeline, attempt_steps: Iterable[int]) -> Iterator[tuple[str, SiteStep]]:
    """Yields (site, its fit at a health check). Each site's come in order of time."""
    for reach in read_measurements(timeline, attempt_steps, [Measured.REACH]):
        yield reach.site, SiteStep.of(reach.attempt_step, fit_check(reach))


def fit_median(checks: list[Measurement]) -> SiteStep | None:
    """Fits the median curve of some checks, since one step's is noisy. None if none has a curve."""
    sound = [(check, fit.curve) for check in checks if (fit := fit_check(check)).reason is None]
    if not sound:
        return None
    curves = [curve for _, curve in sound]
    # As far as half of the checks go: beyond that, the median would be that of a few long ones.
    length = sorted(map(len, curves))[len(curves) // 2]
    with np.errstate(divide="ignore"):
        median = np.exp(np.nanmedian(np.log(padded(curves, length)), axis=0))
    samples = np.nanmean(padded([check.samples for check, _ in sound], length), axis=0)
    norms = NormsByLag(median, median[None], samples, cut_short=False)
    fit = fit_norms(norms, (Measured.REACH.value,), is_bridged=True)
    return SiteStep.of(sound[-1][0].attempt_step, fit)


def fit_check(reach: Measurement) -> Fit:
    """Fits the reach that one health check measured."""
    norms, samples = np.zeros((2, reach.lags[-1] + 1))
    norms[reach.lags], samples[reach.lags] = reach.values, reach.samples
    end = int(np.flatnonzero(~np.isfinite(norms)).min(initial=len(norms)))
    finite = NormsByLag(norms[:end], norms[None, :end], samples[:end], end < len(norms))
    return fit_norms(finite, (Measured.REACH.value,))


def padded(rows: list[Floats], length: int) -> Floats:
    """Rows as one array, each cut to `length` or filled up with NaN."""
    table = np.full((len(rows), length), np.nan)
    for filled, row in zip(table, rows, strict=True):
        filled[: len(row)] = row[:length]
    return table


def norm_by_timestep(rows: Series) -> Floats:
    """The norm over all ranks and sequences. NaN where absent, inf where not finite."""
    norms = np.sqrt(np.bincount(rows.t, rows.squares))
    norms[np.bincount(rows.t) == 0] = np.nan
    norms[rows.t[rows.nonfinite > 0]] = np.inf
    return norms
