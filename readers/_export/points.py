"""What a dashboard shows of a track at each update: metrics, incidents, curves and findings."""

import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from sidecar.readers._data.select import Where, select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import unpack_step
from sidecar.readers._diagnosis.measures.curves import SiteStep, choose_curve, fit_checks, fit_stats
from sidecar.readers._diagnosis.measures.health import read_health
from sidecar.readers._diagnosis.measures.stats import StatsSummary, summarise_stats
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._export.dashboard import Point, Track

_LAGS = tuple(4**power for power in range(8))
_SEVERITY = {"note": 1.0, "warning": 2.0, "fault": 3.0}


class Points:
    """The points of some rows of `read_updates`, which must not be empty."""

    def __init__(self, track: Track, updates: pd.DataFrame) -> None:
        self._model = track.model
        self._where: Where = select(attempt=track.attempt, model=track.model)
        self._first_steps = updates["first_step"].to_numpy(np.int64)
        self._last_steps = updates["last_step"].to_numpy(np.int64)
        self.all: list[Point] = []
        for x, row in zip(updates.index, updates.to_dict("records"), strict=True):
            point = Point(int(x), time.time() if np.isnan(row["time"]) else row["time"])
            point.scalars[f"{self._model}/step"] = float(row["last_step"])
            for name in ("loss", "grad_norm"):
                if row[f"has_{name}"]:
                    point.scalars[f"{self._model}/{name}"] = row[name]
            self.all.append(point)

    def add_measures(self, source: Source) -> None:
        """Adds the incidents, and each site's fit at the last recorded step of each update."""
        steps = range(int(self._first_steps[0]), int(self._last_steps[-1]) + 1)
        source = source.narrowed(self._where | select(step=steps))
        for row in source.read("incidents", {}, ["step", "kind"]).to_pylist():
            if point := self._at(row["step"]):
                point.scalars[f"{self._model}/incidents/{row['kind']}"] = 1.0
        latest: dict[tuple[int, str], tuple[Point, SiteStep]] = {}
        for stats in summarise_stats(source, {}):
            for site, fitted in _fits(stats):
                point = self._at(unpack_step(fitted.attempt_step)[1])
                # Of an update's passes, the last that has a curve stands for it.
                if point and (fitted.fit.reason is None or (point.x, site) not in latest):
                    latest[point.x, site] = point, fitted
        for (_, site), (point, fitted) in latest.items():
            _add_site(point, f"{self._model}/{site}", fitted)

    def add_findings(
        self, findings: Sequence[Finding], shown: dict[str, str], is_last: bool
    ) -> dict[str, str]:
        """Adds the findings of these steps that are not `shown` yet. Returns what is shown then.

        If no points follow, the last one also takes all other findings, and retracts those that
        are gone.
        """
        now = {} if is_last else dict(shown)
        for finding in findings:
            point = None if finding.step is None else self._at(finding.step)
            if point is None and not is_last:
                continue
            parts = self._model, "findings", finding.code or "other", finding.site
            tag = "/".join(filter(None, parts))
            text = " ".join(filter(None, [f"{finding.level}:", finding.text, finding.fix]))
            digest = f"{zlib.crc32(ascii((tag, text)).encode()):08x}"
            now[digest] = tag
            if digest not in shown:
                _add_text(point or self.all[-1], tag, text, _SEVERITY[finding.level])
        for tag in set(shown.values()) - set(now.values()):
            _add_text(self.all[-1], tag, "No longer found.", 0.0)
        return now

    def _at(self, step: int) -> Point | None:
        """The point of the update that a step belongs to."""
        index = int(np.searchsorted(self._last_steps, step))
        if index < len(self.all) and self._first_steps[index] <= step:
            return self.all[index]
        return None


def _fits(stats: StatsSummary) -> Iterator[tuple[str, SiteStep]]:
    """Each site at each recorded step."""
    timeline = stats.timeline
    attempt_steps = np.setdiff1d(timeline.stored, timeline.routine)
    health = read_health(stats)
    every_check = {step for site in health.values() for step in site.checked}
    checks = fit_checks(timeline, every_check)
    checked = {(site, each.attempt_step): each for site, each in checks}
    for site, recorded in fit_stats(stats, attempt_steps):
        chosen = choose_curve(recorded, checked.get((site, recorded.attempt_step)), health[site])
        yield site, replace(recorded, fit=chosen.fit, back=chosen.back)


def _add_site(point: Point, prefix: str, fitted: SiteStep) -> None:
    scalars = {"decay": fitted.fit.decay, "horizon": fitted.fit.horizon, "norm": fitted.norm}
    back = fitted.back
    for lag in _LAGS:
        index, remainder = divmod(lag, back.stride)
        if not remainder and index < len(back.values) and not np.isnan(back.values[index]):
            scalars[f"left/{lag}"] = back.values[index]
    for name, value in scalars.items():
        if value is not None:
            point.scalars[f"{prefix}/{name}"] = float(value)
    if fitted.state is not None and np.isfinite(fitted.norm or 0):
        point.curves[f"{prefix}/by_timestep"] = fitted.state


def _add_text(point: Point, tag: str, text: str, severity: float) -> None:
    """Adds a finding's words, and its level as a number that can be plotted beside the loss."""
    words = f"{tag}/text"
    point.texts[words] = "\n".join(filter(None, [point.texts.get(words), text]))
    point.scalars[tag] = max(severity, point.scalars.get(tag, 0.0))
