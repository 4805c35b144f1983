"""Says why a run has no stored step."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.terms.reasons import DropReason
from sidecar.terms.words import LOOKED_FOR

_FIND_A_SITE = (
    f"Looked for: {LOOKED_FOR}. For a module that takes a whole sequence in one call, such as a "
    "scan, use --signals influence. Name any other module with --sites."
)


def check(analysis: Analysis) -> Iterator[Finding]:
    diagnosis = analysis.diagnosis
    if diagnosis.sites:
        return
    if diagnosis.drops:
        has_no_site = all(drop.reason == DropReason.UNREACHED for drop in diagnosis.drops)
        text = "No step was stored: every chosen step was dropped."
        yield Finding("warning", text, "empty_run", _FIND_A_SITE if has_no_site else None)
    elif diagnosis.state == "live":
        yield Finding(
            "note",
            "No step has been recorded yet. The first comes with a backward pass.",
            "empty_run",
        )
    else:
        yield Finding(
            "warning",
            "No step was recorded. Recording needs a backward pass through a recurrent module.",
            "empty_run",
            _FIND_A_SITE,
        )
