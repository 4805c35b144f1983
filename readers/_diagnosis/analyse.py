"""Makes a diagnosis: takes the measures, then runs the checks on them."""

from dataclasses import replace

from sidecar.readers._data.events import read_events
from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks.registry import run_checks
from sidecar.readers._diagnosis.measures.clipped import find_clipped
from sidecar.readers._diagnosis.measures.health_rows import HealthRows
from sidecar.readers._diagnosis.measures.nonfinite import find_first_nonfinite
from sidecar.readers._diagnosis.measures.ranks import find_odd_ranks
from sidecar.readers._diagnosis.measures.sites import trace_sites
from sidecar.readers._diagnosis.measures.spikes import find_spikes
from sidecar.readers._diagnosis.measures.sweep import sweep_models
from sidecar.readers._diagnosis.result import Diagnosis

_NEEDS_MORE_REACH = ("vanishing", "truncated", "padding")  # so no shorter window is offered


def analyse(source: Source, where: Where) -> Analysis:
    """Diagnoses the models and attempts that `where` chooses."""
    measured = _measure(source, where)
    findings = run_checks(measured)
    too_short = {(each.model, each.site) for each in findings if each.code in _NEEDS_MORE_REACH}
    traces = [
        replace(trace, site=replace(trace.site, truncation=None))
        if (trace.site.model, trace.site.site) in too_short
        else trace
        for trace in measured.traces
    ]
    sites = tuple(trace.site for trace in traces)
    diagnosis = replace(measured.diagnosis, sites=sites, findings=findings)
    return replace(measured, diagnosis=diagnosis, traces=traces)


def _measure(source: Source, where: Where) -> Analysis:
    """An analysis that has everything but its findings."""
    sweeps = sweep_models(source, where)
    timelines = [sweep.timeline for sweep in sweeps]
    health = HealthRows(source, timelines)
    # A health check pools a site's sequences, so it cannot describe a chosen one.
    uses_checks = "sequence" not in source._within
    traces = [each for sweep in sweeps for each in trace_sites(source, sweep, health, uses_checks)]
    world_sizes = [size for timeline in timelines for size in timeline.world_sizes.values()]
    events = read_events(source, where)
    diagnosis = Diagnosis(
        state=source.snapshot.state,
        steps=sum(len(timeline.stored) for timeline in timelines),
        world_size=max(world_sizes, default=0),
        sites=tuple(trace.site for trace in traces),
        first_nonfinite=find_first_nonfinite(source, sweeps),
        overflows=sum(len(timeline.routine) for timeline in timelines),
        spikes=tuple(spike for sweep in sweeps for spike in find_spikes(sweep, source)),
        odd_ranks=tuple(odd for sweep in sweeps for odd in find_odd_ranks(sweep)),
        clipped=tuple(clipped for sweep in sweeps for clipped in find_clipped(sweep)),
        drops=tuple(drop for timeline in timelines for drop in timeline.drops),
        events=dict(events.counts),
    )
    return Analysis(source, where, diagnosis, traces, events, health)
