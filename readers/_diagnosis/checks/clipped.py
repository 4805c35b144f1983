"""Notes how much of each signal the rules changed."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.wording import (
    MAX_LISTED,
    plain,
    rounded,
)
from sidecar.terms.words import shortlist


def check(analysis: Analysis) -> Iterator[Finding]:
    shares = []
    for clipped in sorted(analysis.diagnosis.clipped, key=lambda clipped: -clipped.share):
        site = analysis.naming.site(clipped.model, clipped.site)
        shares.append(f"{rounded(100 * clipped.share)}% of {site} {plain(clipped.signal)}")
    if shares:
        yield Finding("note", f"Rules changed {shortlist(shares, MAX_LISTED)}.", "clipped")
