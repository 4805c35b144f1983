"""Several runs side by side: their findings and sites matched, and their losses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.losses import LossCurve
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._diagnosis.result import LEVELS, Finding, Level
from sidecar.readers._diagnosis.wording import plain
from sidecar.terms.events import EventKind

Change = Literal["new", "stays", "between", "gone"]

_CHANGES: tuple[Change, ...] = ("new", "stays", "between", "gone")


@dataclass(frozen=True)
class MatchedFinding:
    """The findings that share a code, a model and a site."""

    code: str | None
    model: str | None
    site: str | None
    by_run: list[list[Finding]]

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
    def latest(self) -> list[Finding]:
        """As the last run that has it gives it."""
        return next(found for found in reversed(self.by_run) if found)


@dataclass(frozen=True)
class MatchedSite:
    """A site in each run, or None where a run lacks it."""

    model: str
    site: str
    by_run: list[SiteAnalysis | None]


class Compared:
    """The analyses of several runs, with their findings, sites and losses matched."""

    def __init__(self, analyses: Sequence[Analysis]) -> None:
        self.analyses = analyses
        models = [list(each.sites_by_model | each.losses) for each in analyses]
        renamed: dict[str, str] = {}
        if all(len(names) <= 1 for names in models):  # they match, whatever their names
            every = [name for names in models for name in names]
            renamed = dict.fromkeys(every, every[0]) if every else {}
        sites: dict[tuple[str, str], list[SiteAnalysis | None]] = {}
        self.losses: dict[str, list[LossCurve | None]] = {}
        """By model, and then by run."""
        for index, analysis in enumerate(analyses):
            for site in analysis.sites:
                key = renamed.get(site.model, site.model), site.name
                sites.setdefault(key, [None] * len(analyses))[index] = site
            for model, curve in analysis.losses.items():
                if curve.points["loss"].notna().any():
                    name = renamed.get(model, model)
                    self.losses.setdefault(name, [None] * len(analyses))[index] = curve
        self.sites = [MatchedSite(*key, by_run) for key, by_run in sites.items()]
        self.findings = _match_findings(analyses, renamed)
        self.settings = _different_settings(analyses)

    def label(self, model: str | None, site: str | None) -> str:
        """A site's name, with its model's only where there are several."""
        models = {each.model for each in self.sites} | set(self.losses)
        names = [model, site] if len(models) > 1 else [site]
        return ":".join(plain(name) for name in names if name is not None)


def _match_findings(analyses: Sequence[Analysis], renamed: dict[str, str]) -> list[MatchedFinding]:
    """Groups the findings, the gravest first. One without a code matches only its own words."""
    groups: dict[tuple[str | None, str | None, str | None, str], list[list[Finding]]] = {}
    for index, analysis in enumerate(analyses):
        for finding in analysis.diagnosis.findings:
            model = renamed.get(finding.model or "", finding.model)
            key = finding.code, model, finding.site, "" if finding.code else finding.text
            groups.setdefault(key, [[] for _ in analyses])[index].append(finding)
    matched = [MatchedFinding(*key[:3], by_run) for key, by_run in groups.items()]
    return sorted(matched, key=lambda each: (LEVELS.index(each.level), _CHANGES.index(each.change)))


def _settings(analysis: Analysis) -> dict[str, Any]:
    """What is known of how a run was made."""
    manifest = analysis.source.snapshot.manifest
    found: dict[str, Any] = {"ranks": analysis.diagnosis.world_size or None}
    for site in analysis.sites[:1]:
        found |= {"timesteps": site.shape.timesteps, "samples": site.shape.samples}
    for curve in list(analysis.losses.values())[:1]:
        found |= {"passes per update": round(curve.passes)}
    for checks in list(analysis.learning_checks.values())[:1]:
        rates = [rate for check in checks if (rate := check.seen.parameters.rate) is not None]
        found["highest learning rate"] = max(rates, default=None)
    rules = "; ".join(
        each["rule"]
        for event in analysis.events_of_kind(EventKind.RULES)[-1:]
        for each in event.detail["rules"]
    )
    known = (manifest.get("settings") or {}) | (manifest.get("versions") or {})
    return {**found, "rules": rules or None, **known}


def _different_settings(analyses: Sequence[Analysis]) -> dict[str, tuple[Any, ...]]:
    """The settings in which the runs differ, and each run's value."""
    each = [_settings(analysis) for analysis in analyses]
    commands = [list(map(str, a.source.snapshot.manifest.get("command") or ())) for a in analyses]
    arguments = [_arguments(command) for command in commands]
    for settings, own in zip(each, arguments, strict=True):
        different = [word for word in own if not all(word in other for other in arguments)]
        settings["command"] = " ".join(different) or None
    names = dict.fromkeys(["command", *(name for settings in each for name in settings)])
    by_name = {name: tuple(settings.get(name) for settings in each) for name in names}
    return {name: values for name, values in by_name.items() if values.count(values[0]) < len(each)}


def _arguments(command: list[str]) -> list[str]:
    """A command's words, with each option joined to its value, as in "--lr 0.1"."""
    joined: list[str] = []
    for before, word in zip(["", *command], command, strict=False):
        if before.startswith("-") and "=" not in before and not word.startswith("--"):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined
