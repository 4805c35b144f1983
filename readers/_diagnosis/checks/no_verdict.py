"""Names the sites that have no verdict, grouped by the reason."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.wording import (
    MAX_LISTED,
)
from sidecar.terms.words import shortlist


def check(analysis: Analysis) -> Iterator[Finding]:
    by_reason: dict[str, list[str]] = {}
    for site in analysis.diagnosis.sites:
        if site.reason:
            label = analysis.naming.site(site.model, site.site)
            by_reason.setdefault(site.reason, []).append(label)
    for reason, labels in by_reason.items():
        yield Finding("warning", f"No verdict for {shortlist(labels, MAX_LISTED)}: {reason}.")
