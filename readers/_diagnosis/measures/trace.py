"""Each site followed through training: its fit, and small copies of its curves for the figures."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sidecar.readers._data.select import select
from sidecar.readers._data.series import Floats, Series, read_series
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Moments, attempt_and_step
from sidecar.readers._diagnosis.measures.decay import Fit, fit_site
from sidecar.readers._diagnosis.measures.sweep import Sweep
from sidecar.terms.signals import Group, group_of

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
    def of(values: Floats, points: int = POINTS) -> "Curve":
        """Bins the values into at most `points` points."""
        stride = 1
        while len(values) > points * stride:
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

    moment: int
    fit: Fit
    back: Curve
    """The fitted curve, by steps back."""
    state: Curve | None
    """The norm of the job's whole state gradient, by timestep."""
    norm: float | None
    """The same norm over all timesteps."""


def trace(source: Source, sweep: Sweep, moments: Moments) -> Iterator[tuple[str, SiteStep]]:
    """Yields (site, its fit and curves at a step), in order of time."""
    timeline = sweep.timeline
    where = select(model=timeline.model, signal=[Group.STATE, Group.REACH, Group.INFLUENCE])
    rows = sweep.rows_per_step
    for moment, site, signals in read_series(source, where, moments, rows, "Fitting decays"):
        fit = fit_site(site, signals)
        world_size = timeline.world_sizes.get(attempt_and_step(moment)[0], 1)
        state, norm = None, None
        if parts := [series for name, series in signals.items() if group_of(name) == Group.STATE]:
            norms = norm_by_timestep(Series.join(parts)) / world_size
            state, norm = Curve.of(norms), float(np.hypot.reduce(norms[~np.isnan(norms)]))
        without_curve = replace(fit, curve=np.empty(0))  # only its small copy is kept
        yield site, SiteStep(moment, without_curve, Curve.of(fit.curve), state, norm)


def norm_by_timestep(rows: Series) -> Floats:
    """The norm over all ranks and sequences. NaN where absent, inf where not finite."""
    norms = np.sqrt(np.bincount(rows.t, rows.squares))
    norms[np.bincount(rows.t) == 0] = np.nan
    norms[rows.t[rows.nonfinite > 0]] = np.inf
    return norms
