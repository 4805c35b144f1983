"""A run's status, and the headline that says it in a few words."""

from collections import Counter

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.result import LEVELS, Finding, Status
from sidecar.terms.health import Skipped
from sidecar.terms.words import counted


def status_and_headline(analysis: Analysis, findings: tuple[Finding, ...]) -> tuple[Status, str]:
    """The headline holds no text from the run."""
    levels, codes = Counter(each.level for each in findings), {each.code for each in findings}
    if parts := [counted(levels[level], level) for level in LEVELS[:-1] if levels[level]]:
        if "not_learning" in codes:
            parts.insert(0, "does not learn")
        if "command_failed" in codes:
            parts.insert(0, "the command failed")
        return "problems", ", ".join(parts)
    if not analysis.diagnosis.learning:
        return "unknown", "nothing to judge yet"
    if (doubt := _doubt(analysis)) is not None:
        return "unknown", f"no problem found, but {doubt}"
    return "healthy", "healthy"


def _doubt(analysis: Analysis) -> str | None:
    """The first thing that could not be told."""
    sites = [site for site in analysis.sites if site.carries]
    if analysis.sites and all(site.result.verdict == "unknown" for site in analysis.sites):
        return "no site has a verdict"
    if not (analysis.checks or any(len(site.health.checked) for site in sites)):
        return "no health check ran"
    for each in analysis.diagnosis.learning:
        if each.verdict == "improving":
            return "it does not learn yet, though its loss is falling"
        if each.verdict != "learns":
            return each.reason or "it has not learnt so far"
    if analysis.models_with_sites - analysis.sites_by_model.keys():
        return "no gradient reached its recurrent layers"
    for site in sites:
        if not len(site.health.checked) or any(map(site.health.recent, Skipped)):
            return "not every site could be checked"
    return None
