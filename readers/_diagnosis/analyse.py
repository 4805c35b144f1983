"""Makes a diagnosis: takes the measures, runs the checks on them, and sets the status."""

from collections import Counter
from dataclasses import replace

from sidecar.readers._data.events import read_events
from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks import run_checks
from sidecar.readers._diagnosis.measures.learning import is_adversarial, judge_learning, read_checks
from sidecar.readers._diagnosis.measures.nonfinite import find_first_nonfinite
from sidecar.readers._diagnosis.measures.sites import analyse_sites
from sidecar.readers._diagnosis.measures.spikes import find_spikes
from sidecar.readers._diagnosis.measures.stats import find_odd_ranks, summarise_stats
from sidecar.readers._diagnosis.result import LEVELS, Diagnosis, Finding, Status
from sidecar.terms.health import Skipped
from sidecar.terms.words import counted

_NEEDS_MORE_REACH = ("vanishing", "underflow", "truncated", "padding")


def analyse(source: Source, where: Where) -> Analysis:
    """Diagnoses the models and attempts that `where` chooses."""
    measured = _measure(source.cached(), where)
    findings = run_checks(measured)
    # Where a finding asks for more reach, no shorter window is offered.
    too_short = {(each.model, each.site) for each in findings if each.code in _NEEDS_MORE_REACH}
    sites = tuple(
        replace(site, truncation=None) if (site.model, site.site) in too_short else site
        for site in measured.diagnosis.sites
    )
    diagnosis = replace(measured.diagnosis, sites=sites, findings=findings)
    status, headline = _status(measured, findings)
    return replace(measured, diagnosis=replace(diagnosis, status=status, headline=headline))


def _measure(source: Source, where: Where) -> Analysis:
    """An analysis that has everything but its findings."""
    models = summarise_stats(source, where)
    timelines = [stats.timeline for stats in models]
    sites = [site for stats in models for site in analyse_sites(stats, len(models))]
    world_sizes = [size for timeline in timelines for size in timeline.world_sizes.values()]
    events = read_events(source, where)
    checks = read_checks(source, where)
    in_gan = any(map(is_adversarial, checks.values()))
    diagnosis = Diagnosis(
        state=source.snapshot.state,
        steps=sum(len(timeline.stored) for timeline in timelines),
        world_size=max(world_sizes, default=0),
        sites=tuple(site.result for site in sites),
        first_nonfinite=find_first_nonfinite(source, models),
        overflows=sum(len(timeline.routine) for timeline in timelines),
        spikes=tuple(spike for stats in models for spike in find_spikes(stats)),
        odd_ranks=tuple(odd for stats in models for odd in find_odd_ranks(stats)),
        clipped=tuple(clipped for stats in models for clipped in stats.clipped()),
        drops=tuple(drop for timeline in timelines for drop in timeline.drops),
        events=dict(events.counts),
        learning=tuple(judge_learning(t, checks.get(t.model, []), in_gan) for t in timelines),
    )
    return Analysis(source, where, diagnosis, sites, events, checks)


def _status(analysis: Analysis, findings: tuple[Finding, ...]) -> tuple[Status, str]:
    """The status, and the headline that says it in a few words, none of them from the run."""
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
    """The first reason why a run with no warning cannot be called healthy, or None."""
    sites = [site for site in analysis.sites if site.shows_recurrence]
    if analysis.sites and all(site.result.verdict == "unknown" for site in analysis.sites):
        return "no site has a verdict"
    if not (analysis.learning_checks or any(len(site.health.checked) for site in sites)):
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
