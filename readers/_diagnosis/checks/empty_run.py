"""Says why a run has no stored step."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding


def check(analysis: Analysis) -> Iterator[Finding]:
    diagnosis = analysis.diagnosis
    if diagnosis.sites:
        return
    if diagnosis.drops:
        yield Finding("warning", "No step was stored: every chosen step was dropped.")
    elif diagnosis.state == "live":
        yield Finding(
            "note", "No step has been recorded yet. The first comes with a backward pass."
        )
    else:
        yield Finding(
            "warning",
            "No step was recorded. Recording needs a backward pass through a recurrent module; "
            "name any other module with --sites.",
        )
