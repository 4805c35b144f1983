"""Reads the `health` table, with the ranks pooled. Only a few checks are ever in memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from sidecar.readers._data.select import Where, select
from sidecar.readers._data.series import Floats, Ints
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import AttemptSteps, Timeline, in_chunks, pack_steps
from sidecar.terms.health import POOLED_SAMPLES, Measured

RECENT = 10
"""The number of checks that describe a site as it is now."""
_MOST_POOLED = 80
_DEPENDENCE_TEST = (Measured.DEPENDENCE, Measured.TAIL, Measured.FIRST, Measured.WINDOW)
_KEYS = ["site", "measure", "attempt_step", "lag"]
_COLUMNS = ["attempt", "step", "site", "measure", "lag", "value", "samples"]


@dataclass(frozen=True)
class Measurement:
    """One measure of one site at one health check."""

    site: str
    measure: str
    attempt_step: int
    lags: Ints
    """In rising order. A measure of the whole site has the one lag -1."""
    values: Floats
    """The mean over ranks, weighted by their samples."""
    samples: Floats


@dataclass
class SiteHealth:
    """A site's first health check and its recent ones. It is empty in a run that has none."""

    reverse: bool
    checked: AttemptSteps
    """Every check of the site, but those on which a GradScaler overflowed."""
    first: dict[str, Measurement] = field(default_factory=dict)
    latest: dict[str, list[Measurement]] = field(default_factory=dict)

    def recent(self, measure: str) -> list[Measurement]:
        """A measure at the recent checks, in order of time."""
        return self.latest.get(measure, [])

    def values(self, measure: str) -> list[float]:
        """Like `recent`, for a measure of the whole site."""
        return [float(each.values[0]) for each in self.recent(measure)]

    def now(self, measure: str) -> float | None:
        """The median of the finite `values`."""
        values = [value for value in self.values(measure) if np.isfinite(value)]
        return float(np.median(values)) if values else None

    def at_first(self, measure: str) -> float | None:
        """A measure's greatest value at the first check."""
        first = self.first.get(measure)
        return float(first.values.max()) if first and np.isfinite(first.values).all() else None

    def curve(self, measure: str) -> Floats:
        """The median at each lag. A lag that a check lacks counts as 0 if a later one is there."""
        checks = self.recent(measure)
        table = np.full((len(checks), max((c.lags[-1] + 1 for c in checks), default=0)), np.nan)
        for row, check in zip(table, checks, strict=True):
            row[: check.lags[-1]] = 0
            row[check.lags] = check.values
        return np.nanmedian(table, axis=0) if checks else np.empty(0)

    @cached_property
    def reach(self) -> Floats:
        return self.curve(Measured.REACH)


def read_health(source: Source, timeline: Timeline, sites: Iterable[str]) -> dict[str, SiteHealth]:
    """The health of each of a model's sites."""
    model, checked = timeline.model, _checked_steps(source, timeline)
    health = {
        site: SiteHealth(
            source.structures.of(model, site).reverse,
            np.setdiff1d(np.fromiter(checked[site], np.int64), timeline.routine),
        )
        for site in sites
    }
    ends = [
        np.union1d(each.checked[:1], each.checked[-RECENT:]).tolist() for each in health.values()
    ]
    for found in read_measurements(source, model, set().union(*ends)):
        if (site := health.get(found.site)) is not None:
            if found.attempt_step in site.checked[:1]:
                site.first[found.measure] = found
            if found.attempt_step in site.checked[-RECENT:]:
                site.latest.setdefault(found.measure, []).append(found)
    _extend_small_batches(source, timeline, health)
    return health


def _checked_steps(source: Source, timeline: Timeline) -> dict[str, set[int]]:
    """The steps at which each site was checked."""
    found = defaultdict(set)
    for batch in source.scan("health", timeline.where, ["attempt", "step", "site"]):
        rows = pd.DataFrame({"site": batch["site"].to_pandas(), "step": pack_steps(batch)})
        for site, attempt_step in rows.drop_duplicates().itertuples(index=False):
            found[site].add(attempt_step)
    return found


def _extend_small_batches(
    source: Source, timeline: Timeline, health: dict[str, SiteHealth]
) -> None:
    """The dependence test pools small batches, so it needs more than the `RECENT` checks."""
    ranks = max(timeline.world_sizes.values(), default=1)
    wanted: dict[str, set[int]] = {}
    for name, site in health.items():
        batches = [each.samples[0] for each in site.recent(Measured.WINDOW)]
        count = min(len(site.checked) // 2, _MOST_POOLED)
        if batches and np.median(batches) < POOLED_SAMPLES * ranks and count > RECENT:
            wanted[name] = set(site.checked[-count:].tolist())
            site.latest |= {measure: [] for measure in _DEPENDENCE_TEST}
    steps = set().union(*wanted.values())
    for found in read_measurements(source, timeline.model, steps, _DEPENDENCE_TEST):
        if found.attempt_step in wanted.get(found.site, ()):
            health[found.site].latest[found.measure].append(found)


def read_measurements(
    source: Source,
    model: str,
    attempt_steps: Iterable[int],
    measures: Iterable[str] | None = None,
    site: str | None = None,
) -> Iterator[Measurement]:
    """The measurements at some steps. Those of one site and measure come in order of time."""
    chosen = select(model=model, site=site, measure=measures, exact=True)
    for steps in in_chunks(attempt_steps, RECENT):
        yield from _pool_ranks(source, chosen | steps)


def _pool_ranks(source: Source, where: Where) -> Iterator[Measurement]:
    sums = None
    for batch in source.scan("health", where, _COLUMNS):
        rows = batch.to_pandas().astype({"site": str, "measure": str})
        rows = rows.assign(attempt_step=pack_steps(batch), lag=rows["lag"].fillna(-1))
        # A sum would skip a NaN, and an infinity says as much: the value is not finite.
        rows["value"] = rows["value"].fillna(np.inf) * rows["samples"]
        rows = pd.concat([sums, rows[[*_KEYS, "value", "samples"]]])
        sums = rows.groupby(_KEYS, as_index=False).sum()
    if sums is None:
        return
    lags, samples = sums["lag"].to_numpy(np.int64), sums["samples"].to_numpy(np.float64)
    values = sums["value"].to_numpy() / samples
    for (site, measure, step), at in sorted(sums.groupby(_KEYS[:3]).indices.items()):
        yield Measurement(site, measure, int(step), lags[at], values[at], samples[at])
