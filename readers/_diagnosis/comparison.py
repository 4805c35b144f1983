"""Several runs side by side: their findings and sites matched, and their losses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sidecar.readers._data.select import select
from sidecar.readers._data.series import Floats
from sidecar.readers._data.updates import Axis, natural_axis, read_updates
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._diagnosis.result import LEVELS, Finding, Level
from sidecar.readers._diagnosis.wording import plain

Change = Literal["new", "stays", "between", "gone"]

_CHANGES: tuple[Change, ...] = ("new", "stays", "between", "gone")
_LOSS_POINTS = 400
_END_SHARE = 0.05  # one batch's loss is noise, so each end of training is a mean over this share


@dataclass(frozen=True)
class MatchedFinding:
    """The findings that share a code, a model and a site."""

    code: str | None
    model: str | None
    site: str | None
    by_run: tuple[tuple[Finding, ...], ...]

    @property
    def change(self) -> Change:
        """From the first run to the last. "between" means that neither of those two has it."""
        if self.by_run[0]:
            return "stays" if self.by_run[-1] else "gone"
        return "new" if self.by_run[-1] else "between"

    @property
    def level(self) -> Level:
        """The gravest in any run."""
        return min((each.level for found in self.by_run for each in found), key=LEVELS.index)

    @property
    def latest(self) -> tuple[Finding, ...]:
        """As the last run that has it gives it."""
        return next(found for found in reversed(self.by_run) if found)


@dataclass(frozen=True)
class MatchedSite:
    """A site in each run, or None where a run lacks it."""

    model: str
    site: str
    by_run: tuple[SiteAnalysis | None, ...]


@dataclass(frozen=True)
class Loss:
    """A model's loss in its last attempt, averaged into a few hundred points."""

    axis: Axis
    x: Floats
    values: Floats
    start: float
    end: float


@dataclass(frozen=True)
class Compared:
    """The analyses of several runs, and what they have in common."""

    analyses: tuple[Analysis, ...]
    findings: tuple[MatchedFinding, ...]
    sites: tuple[MatchedSite, ...]
    losses: dict[str, tuple[Loss | None, ...]]
    """By model, and then by run."""

    def label(self, model: str | None, site: str | None) -> str:
        """A site's name, with its model's only where there are several."""
        names = [model, site] if len({each.model for each in self.sites}) > 1 else [site]
        return ":".join(plain(name) for name in names if name is not None)


def compare_analyses(analyses: Sequence[Analysis]) -> Compared:
    """Matches the runs. If each has one model they are matched whatever their names."""
    models = [list(dict.fromkeys(site.model for site in each.diagnosis.sites)) for each in analyses]
    renamed: dict[str, str] = {}
    if all(len(names) <= 1 for names in models):
        every = [name for names in models for name in names]
        renamed = dict.fromkeys(every, every[0]) if every else {}
    sites: dict[tuple[str, str], list[SiteAnalysis | None]] = {}
    losses: dict[str, list[Loss | None]] = {}
    for index, analysis in enumerate(analyses):
        for trace in analysis.sites:
            key = renamed.get(trace.model, trace.model), trace.name
            sites.setdefault(key, [None] * len(analyses))[index] = trace
        for model in models[index]:
            if loss := read_loss(analysis, model):
                losses.setdefault(renamed.get(model, model), [None] * len(analyses))[index] = loss
    return Compared(
        tuple(analyses),
        _match_findings(analyses, renamed),
        tuple(MatchedSite(*key, tuple(traces)) for key, traces in sites.items()),
        {model: tuple(by_run) for model, by_run in losses.items()},
    )


def _match_findings(
    analyses: Sequence[Analysis], renamed: dict[str, str]
) -> tuple[MatchedFinding, ...]:
    """Groups the findings, the gravest first. One without a code matches only its own words."""
    groups: dict[tuple[str | None, str | None, str | None, str], list[list[Finding]]] = {}
    for index, analysis in enumerate(analyses):
        for finding in analysis.diagnosis.findings:
            model = renamed.get(finding.model or "", finding.model)
            key = finding.code, model, finding.site, "" if finding.code else finding.text
            groups.setdefault(key, [[] for _ in analyses])[index].append(finding)
    matched = [
        MatchedFinding(code, model, site, tuple(map(tuple, by_run)))
        for (code, model, site, _), by_run in groups.items()
    ]
    matched.sort(key=lambda each: (LEVELS.index(each.level), _CHANGES.index(each.change)))
    return tuple(matched)


def read_loss(analysis: Analysis, model: str) -> Loss | None:
    """The model's loss, or None if none was recorded."""
    source = analysis.source
    where = analysis.where | select(model=model)
    attempts = source.distinct("metrics", "attempt", where)
    if not attempts:
        return None
    where |= select(attempt=max(map(int, attempts)))
    axis = natural_axis(source, where) or "step"
    updates = read_updates(source, where, axis)
    known = updates[updates["has_loss"]]
    if known.empty:
        return None
    x, losses = known.index.to_numpy(np.float64), known["loss"].to_numpy(np.float64)
    starts = np.arange(0, len(x), math.ceil(len(x) / _LOSS_POINTS))
    count = math.ceil(len(x) * _END_SHARE)
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.add.reduceat(losses, starts) / np.diff(starts, append=len(x))
        start, end = float(losses[:count].mean()), float(losses[-count:].mean())
    return Loss(axis, x[starts], values, start, end)
