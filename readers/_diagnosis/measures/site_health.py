"""What the health checks say of each site, over several checks."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from sidecar.readers._data.series import Floats
from sidecar.readers._data.timeline import Moments, attempt_and_step
from sidecar.readers._diagnosis.measures.health_rows import RECENT, Check, HealthRows
from sidecar.readers._diagnosis.measures.sites import SiteTrace
from sidecar.terms.health import POOLED_SAMPLES, Measured, Skipped

_MOST_CHECKS = 80
_TESTS = (Measured.DEPENDENCE, Measured.TAIL, Measured.FIRST, Measured.WINDOW)

_Checks: TypeAlias = dict[tuple[str, str], list[Check]]
"""By site and measure."""


@dataclass(frozen=True)
class SiteHealth:
    """A site's first check and its recent ones. It has none in a run without health checks."""

    trace: SiteTrace
    rows: HealthRows
    first_checks: _Checks
    more_checks: _Checks
    """Of the dependence test. With small batches it needs more than the recent ones."""

    @property
    def model(self) -> str:
        return self.trace.site.model

    @property
    def name(self) -> str:
        return self.trace.site.site

    @property
    def moments(self) -> Moments:
        return self.rows.moments(self.model, self.name)

    @property
    def step(self) -> int:
        """Of the last check."""
        return attempt_and_step(self.moments[-1])[1] if len(self.moments) else self.trace.site.step

    def checks(self, measure: Measured | Skipped) -> list[Check]:
        """In order of time."""
        more = self.more_checks.get((self.name, measure))
        return more or self.rows.checks(self.model, self.name, measure)

    def now(self, measure: Measured) -> float | None:
        """The median of a measure of the whole site, over the recent checks where it is finite."""
        values = np.array([check.values[0] for check in self.checks(measure)])
        values = values[np.isfinite(values)]
        return float(np.median(values)) if len(values) else None

    def at_first(self, measure: Measured) -> float | None:
        """A measure's greatest value at the first check."""
        for check in self.first_checks.get((self.name, measure), []):
            if np.isfinite(check.values).all():
                return float(check.values.max())
        return None

    def curve(self, measure: Measured) -> Floats:
        """The median at each lag. A lag that a check lacks counts as 0 if a later one is there."""
        checks = self.checks(measure)
        table = np.full((len(checks), max((c.lags[-1] + 1 for c in checks), default=0)), np.nan)
        for row, check in zip(table, checks, strict=True):
            row[: check.lags[-1]] = 0
            row[check.lags] = check.values
        return np.nanmedian(table, axis=0) if checks else np.empty(0)

    @property
    def repeated(self) -> float:
        """The share of its samples that two checks have in common."""
        shares = [check.values[0] for check in self.checks(Measured.REPEATED)]
        return float(np.mean(shares)) if shares else 0.0

    @cached_property
    def reach(self) -> Floats:
        return self.curve(Measured.REACH)


def health_of_sites(rows: HealthRows, traces: list[SiteTrace], ranks: int) -> list[SiteHealth]:
    """For the sites of one model."""
    model = traces[0].site.model
    first_moments: dict[str, int] = {}
    further: dict[str, set[int]] = {}
    for site in (trace.site.site for trace in traces):
        moments = rows.moments(model, site)
        if len(moments):
            first_moments[site] = moments[0]
        batches = [check.samples[0] for check in rows.checks(model, site, Measured.WINDOW)]
        if batches and np.median(batches) < POOLED_SAMPLES * ranks and len(moments) > 2 * RECENT:
            further[site] = set(moments[-min(len(moments) // 2, _MOST_CHECKS) :])
    first: _Checks = defaultdict(list)
    for site, measure, check in rows.read(model, np.unique(list(first_moments.values()))):
        if check.moment == first_moments.get(site):
            first[site, measure].append(check)
    more: _Checks = defaultdict(list)
    for test in _TESTS:
        wanted = np.array(sorted(set().union(*further.values())), np.int64)
        for site, measure, check in rows.read(model, wanted, test):
            if check.moment in further.get(site, ()):
                more[site, measure].append(check)
    return [SiteHealth(trace, rows, first, more) for trace in traces]
