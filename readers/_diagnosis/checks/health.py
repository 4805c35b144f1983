"""The findings on how training goes: one for each cause and module."""

from collections.abc import Iterator
from dataclasses import replace

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks._health_notes import untested
from sidecar.readers._diagnosis.checks._health_rules import Judge
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.loss_trend import loss_trend
from sidecar.readers._diagnosis.measures.shapes import module_of
from sidecar.readers._diagnosis.measures.site_health import health_of_sites
from sidecar.readers._diagnosis.measures.sites import SiteTrace
from sidecar.readers._diagnosis.wording import MAX_LISTED
from sidecar.terms.words import counted


def check(analysis: Analysis) -> Iterator[Finding]:
    by_model: dict[str, list[SiteTrace]] = {}
    for trace in analysis.traces:
        by_model.setdefault(trace.site.model, []).append(trace)
    ranks = max(analysis.diagnosis.world_size, 1)
    for model, traces in by_model.items():
        sites = health_of_sites(analysis.health, traces, ranks)
        moments = max((site.moments for site in sites), key=len)
        loss = None
        if len(moments) > 1:
            loss = loss_trend(analysis.source, model, moments[0], moments[-1])
        judges = [Judge(analysis, site, sites, loss) for site in sites]
        found = [finding for judge in judges if (finding := judge.stuck_or_exploding())]
        if not found:  # those would make the gradient vanish too, and have another fix
            found = [finding for judge in judges if (finding := judge.out_of_reach(ranks))]
        yield from _one_per_module(found)
        yield from untested(analysis, sites, ranks)


def _one_per_module(findings: list[Finding]) -> Iterator[Finding]:
    """The layers of a module share their fix. The lowest speaks for them."""
    alike: dict[tuple[str | None, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.code, module_of(finding.site or "")), []).append(finding)
    for first, *others in list(alike.values())[:MAX_LISTED]:
        sites = [each.site for each in (first, *others)]
        yield replace(first, evidence={**first.evidence, "sites": sites})
    if rest := list(alike.values())[MAX_LISTED:]:
        text = f"Findings like these hold for {counted(len(rest), 'more module')}."
        yield Finding("note", text, "more", model=findings[0].model)
