"""Reads the `health` table, with the ranks pooled. Only a few checks are ever in memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sidecar.readers._data.select import Where, integers, select
from sidecar.readers._data.series import Floats, Ints, run_starts
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import AttemptSteps, Timeline, in_chunks, pack_steps
from sidecar.readers._diagnosis.measures.stats import StatsSummary
from sidecar.terms.health import POOLED_SAMPLES, Measured

RECENT = 10
"""The number of checks that describe a site as it is now."""
_MOST_POOLED = 80
_DEPENDENCE_TEST = (Measured.DEPENDENCE, Measured.TAIL, Measured.FIRST, Measured.WINDOW)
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
    """Every check of the site, but those with a NaN state or a GradScaler's overflow."""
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


def read_health(stats: StatsSummary) -> dict[str, SiteHealth]:
    """The health of each of a model's sites."""
    timeline, source = stats.timeline, stats.timeline.source
    model, checked = timeline.model, _checked_steps(timeline)
    spoilt = np.union1d(timeline.routine, np.fromiter(stats.forward_nonfinite, np.int64))
    health = {
        site: SiteHealth(
            source.structures.of(model, site).reverse,
            np.setdiff1d(np.fromiter(checked[site], np.int64), spoilt),
        )
        for site in stats.last
    }
    ends = [
        np.union1d(each.checked[:1], each.checked[-RECENT:]).tolist() for each in health.values()
    ]
    for found in read_measurements(timeline, set().union(*ends)):
        if (site := health.get(found.site)) is not None:
            if found.attempt_step in site.checked[:1]:
                site.first[found.measure] = found
            if found.attempt_step in site.checked[-RECENT:]:
                site.latest.setdefault(found.measure, []).append(found)
    _extend_small_batches(timeline, health)
    return health


def _checked_steps(timeline: Timeline) -> dict[str, set[int]]:
    """The steps at which each site was checked."""
    found = defaultdict(set)
    for batch in timeline.source.scan("health", timeline.where, ["attempt", "step", "site"]):
        sites, steps = batch["site"], pack_steps(batch)
        rows = run_starts(sites.indices.to_numpy(), steps)
        for site, step in zip(sites.take(rows).to_pylist(), steps[rows].tolist(), strict=True):
            found[site].add(step)
    return found


def _extend_small_batches(timeline: Timeline, health: dict[str, SiteHealth]) -> None:
    """Reads more than the `RECENT` checks for small batches, which the dependence test pools."""
    ranks = max(timeline.world_sizes.values(), default=1)
    wanted: dict[str, set[int]] = {}
    for name, site in health.items():
        batches = [each.samples[0] for each in site.recent(Measured.WINDOW)]
        count = min(len(site.checked) // 2, _MOST_POOLED)
        if batches and np.median(batches) < POOLED_SAMPLES * ranks and count > RECENT:
            wanted[name] = set(site.checked[-count:].tolist())
            site.latest |= {measure: [] for measure in _DEPENDENCE_TEST}
    steps = set().union(*wanted.values())
    for found in read_measurements(timeline, steps, _DEPENDENCE_TEST):
        if found.attempt_step in wanted.get(found.site, ()):
            health[found.site].latest[found.measure].append(found)


def read_measurements(
    timeline: Timeline,
    attempt_steps: Iterable[int],
    measures: Iterable[str] | None = None,
    site: str | None = None,
) -> Iterator[Measurement]:
    """The measurements at some steps. Those of one site and measure come in order of time."""
    chosen = select(model=timeline.model, site=site, measure=measures, exact=True)
    for steps in in_chunks(attempt_steps, RECENT):
        yield from _pool_ranks(timeline.source, chosen | steps)


def _pool_ranks(source: Source, where: Where) -> Iterator[Measurement]:
    """The mean over ranks at each lag, weighted by their samples."""
    sums: dict[tuple[str, str, int], Floats] = {}
    for batch in source.scan("health", where, _COLUMNS):
        steps, lags = pack_steps(batch), integers(batch["lag"], null=-1)
        samples = integers(batch["samples"])
        # Pooled, a NaN and an infinity say the same: the value is not finite.
        values = np.nan_to_num(
            batch["value"].to_numpy(zero_copy_only=False), nan=np.inf, posinf=np.inf
        )
        rows = np.stack([np.ones(len(lags)), samples, values * samples])
        names = [batch[name].indices.to_numpy() for name in ("site", "measure")]
        starts = run_starts(*names, steps, lags - np.arange(len(lags)))  # lags that count up
        keys = zip(
            *(batch[n].take(starts).to_pylist() for n in ("site", "measure")),
            steps[starts].tolist(),
            strict=True,
        )
        for key, part, lag in zip(
            keys, np.split(rows, starts[1:], axis=1), lags[starts], strict=True
        ):
            total, end = sums.get(key, np.zeros((3, 0))), lag + 1 + part.shape[1]
            if total.shape[1] < end:
                total = sums[key] = np.concatenate([total, np.zeros((3, end - total.shape[1]))], 1)
            total[:, lag + 1 : end] += part
    for key, (present, samples, weighted) in sorted(sums.items()):
        at = np.flatnonzero(present)
        yield Measurement(*key, at - 1, weighted[at] / samples[at], samples[at])
