"""Names the sites that have no verdict, grouped by the reason."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.sites import Site
from sidecar.readers._diagnosis.wording import MAX_LISTED
from sidecar.terms.words import shortlist


def check(analysis: Analysis) -> Iterator[Finding]:
    by_reason: dict[str, list[Site]] = {}
    for site in analysis.diagnosis.sites:
        if site.reason:
            by_reason.setdefault(site.reason, []).append(site)
    for reason, sites in by_reason.items():
        labels = [analysis.naming.site(site.model, site.site) for site in sites]
        text = f"No verdict for {shortlist(labels, MAX_LISTED)}: {reason}."
        evidence = {"sites": [site.site for site in sites]}
        first = sites[0]
        yield Finding("note", text, "no_verdict", None, first.model, first.site, None, evidence)
