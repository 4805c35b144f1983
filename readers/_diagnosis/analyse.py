"""Makes a diagnosis: takes the measures, then runs the checks on them."""

from dataclasses import replace

from sidecar.readers._data.events import read_events
from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks import run_checks
from sidecar.readers._diagnosis.measures.learning import is_adversarial, judge, read_checks
from sidecar.readers._diagnosis.measures.nonfinite import find_first_nonfinite
from sidecar.readers._diagnosis.measures.sites import analyse_sites
from sidecar.readers._diagnosis.measures.spikes import find_spikes
from sidecar.readers._diagnosis.measures.stats import find_odd_ranks, summarise_stats
from sidecar.readers._diagnosis.result import Diagnosis
from sidecar.readers._diagnosis.status import status_and_headline

_NEEDS_MORE_REACH = ("vanishing", "underflow", "truncated", "padding")


def analyse(source: Source, where: Where) -> Analysis:
    """Diagnoses the models and attempts that `where` chooses."""
    measured = _measure(source.cached(), where)
    findings = run_checks(measured)
    too_short = {(each.model, each.site) for each in findings if each.code in _NEEDS_MORE_REACH}
    sites = [
        replace(site, wants_longer=(site.model, site.name) in too_short) for site in measured.sites
    ]
    results = tuple(site.result for site in sites)
    diagnosis = replace(measured.diagnosis, sites=results, findings=findings)
    status, headline = status_and_headline(measured, findings)
    diagnosis = replace(diagnosis, status=status, headline=headline)
    return replace(measured, diagnosis=diagnosis, sites=sites)


def _measure(source: Source, where: Where) -> Analysis:
    """An analysis that has everything but its findings."""
    models = summarise_stats(source, where)
    timelines = [stats.timeline for stats in models]
    sites = [site for stats in models for site in analyse_sites(stats, len(models))]
    world_sizes = [size for timeline in timelines for size in timeline.world_sizes.values()]
    events = read_events(source, where)
    checks = read_checks(source, where)
    has_rival = any(map(is_adversarial, checks.values()))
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
        learning=tuple(judge(t, checks.get(t.model, []), has_rival) for t in timelines),
    )
    return Analysis(source, where, diagnosis, sites, events, checks)
