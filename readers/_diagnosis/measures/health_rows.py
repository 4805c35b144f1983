"""The `health` table, with the ranks pooled. Only a bounded number of checks is ever in memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sidecar.readers._data.select import Integers, Patterns, Where, select
from sidecar.readers._data.series import Floats, Ints
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Moments, Timeline, attempt_and_step, moments_of

RECENT = 10
"""The number of checks that describe a site as it is now."""
_AT_ONCE = 10
_KEYS = ["site", "measure", "moment", "lag"]
_COLUMNS = ["attempt", "step", "site", "measure", "lag", "value", "samples"]


@dataclass(frozen=True)
class Check:
    """One measure of one site at one health check."""

    moment: int
    lags: Ints
    """In rising order. A measure of the whole site has the one lag -1."""
    values: Floats
    """The mean over ranks, weighted by their samples."""
    samples: Floats


class HealthRows:
    """The health checks of the chosen models."""

    def __init__(self, source: Source, timelines: list[Timeline]) -> None:
        self._source = source
        self._moments: dict[tuple[str, str], Moments] = {}
        self._recent: defaultdict[tuple[str, str, str], list[Check]] = defaultdict(list)
        for timeline in timelines:
            self._load(timeline)

    def __bool__(self) -> bool:
        return bool(self._moments)

    def moments(self, model: str, site: str) -> Moments:
        """Every check of a site, but those on which a GradScaler overflowed."""
        return self._moments.get((model, site), np.empty(0, np.int64))

    def checks(self, model: str, site: str, measure: str) -> list[Check]:
        """A measure at the site's last `RECENT` checks, in order of time."""
        return self._recent.get((model, site, measure), [])

    def values(self, model: str, site: str, measure: str) -> list[float]:
        """Like `checks`, for a measure of the whole site."""
        return [float(check.values[0]) for check in self.checks(model, site, measure)]

    def read(
        self, model: str, moments: Moments, measure: str | None = None, site: str | None = None
    ) -> Iterator[tuple[str, str, Check]]:
        """Yields (site, measure, check) at some moments, each site's in order of time."""
        places = [attempt_and_step(moment) for moment in moments]
        for attempt in sorted({attempt for attempt, _ in places}):
            steps = sorted(step for each, step in places if each == attempt)
            for start in range(0, len(steps), _AT_ONCE):
                where = select(model=model, attempt=attempt, site=site, exact=True)
                where["step"] = Integers(steps[start : start + _AT_ONCE])
                if measure is not None:
                    where["measure"] = Patterns("measure", (measure,), exact=True)
                yield from self._pooled(where)

    def _load(self, timeline: Timeline) -> None:
        """Finds each site's checks, and reads the last ones."""
        model, found = timeline.model, defaultdict(set)
        for batch in self._source.scan("health", timeline.where, ["attempt", "step", "site"]):
            rows = pd.DataFrame({"site": batch["site"].to_pandas(), "moment": moments_of(batch)})
            for site, moment in rows.drop_duplicates().itertuples(index=False):
                found[site].add(moment)
        recent: dict[str, set[int]] = {}
        for site, moments in found.items():
            self._moments[model, site] = np.setdiff1d(list(moments), timeline.routine)
            recent[site] = set(self._moments[model, site][-RECENT:].tolist())
        wanted = np.array(sorted(set().union(*recent.values())), np.int64)
        for site, measure, check in self.read(model, wanted):
            if check.moment in recent[site]:
                self._recent[model, site, measure].append(check)

    def _pooled(self, where: Where) -> Iterator[tuple[str, str, Check]]:
        sums = None
        for batch in self._source.scan("health", where, _COLUMNS):
            rows = batch.to_pandas().astype({"site": str, "measure": str})
            rows = rows.assign(moment=moments_of(batch), lag=rows["lag"].fillna(-1))
            # A sum would skip a NaN, and an infinity says as much: the value is not finite.
            rows["value"] = rows["value"].fillna(np.inf) * rows["samples"]
            rows = pd.concat([sums, rows[[*_KEYS, "value", "samples"]]])
            sums = rows.groupby(_KEYS, as_index=False).sum()
        if sums is None:
            return
        lags, samples = sums["lag"].to_numpy(np.int64), sums["samples"].to_numpy(np.float64)
        values = sums["value"].to_numpy() / samples
        for (site, measure, moment), at in sorted(sums.groupby(_KEYS[:3]).indices.items()):
            yield site, measure, Check(int(moment), lags[at], values[at], samples[at])
